"""The aligned detector's assignment and losses, against hand calculations."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raydet.model.architectures.aligned import assign, quality_focal_loss
from raydet.model.architectures.aligned_head import BINS, AlignedHead, Distances
from raydet.model.losses.batch import Batch

HEAD = AlignedHead([8, 16], channels=8, classes=2, depth=1, norm="")
ANCHORS = torch.tensor([[left, 0.0, left + 8, 8] for left in range(0, 32, 8)])  # points at x = 4, 12, 20 and 28


def assigned_to(objects, classes, boxes, scores):
    batch = Batch(None, None, torch.tensor([objects]).float(), torch.tensor([classes]), None)
    assigned, weights = assign(batch, ANCHORS, torch.tensor([scores]).logit(), torch.tensor([boxes]).float())
    return assigned.labels[0].tolist(), assigned.quality[0].tolist(), weights[0].tolist()


def test_points_inside_an_object_are_trained_by_how_well_score_and_box_go_together():
    boxes = [[0, 0, 16, 8], [0, 0, 10, 8], [0, 0, 20, 8], [0, 0, 20, 8]]  # IoUs of 0.8, 0.5, 1 and 1
    scores = [[0.9, 0.25], [0.9, 0.64], [0.9, 0.9], [0.9, 0.9]]
    labels, quality, weights = assigned_to([[0, 0, 20, 8]], [1], boxes, scores)
    first, second = 0.5 * 0.8**3, 0.8 * 0.5**3
    assert labels == [1, 1, 2, 2]  # the last two have perfect boxes, but are not inside
    assert quality == pytest.approx([0.8, 0.8 * second / first, 0, 0])
    assert weights == pytest.approx([first / (first + second), second / (first + second), 0, 0])


def test_a_point_in_two_objects_goes_to_the_one_that_its_box_fits():
    boxes = [[0, 0, 16, 8], [8, 0, 30, 8], [8, 0, 32, 8], [8, 0, 32, 8]]
    labels, _, weights = assigned_to([[0, 0, 16, 8], [8, 0, 32, 8]], [0, 1], boxes, [[0.5, 0.5]] * 4)
    assert labels == [0, 1, 1, 1]
    assert (weights[0], sum(weights[1:])) == pytest.approx((1, 1))


def test_an_object_between_the_points_has_one_and_padding_has_none():
    labels, _, weights = assigned_to([[13, 3, 15, 5], [0, 0, 0, 0]], [1, -1], ANCHORS.tolist(), [[0.5, 0.5]] * 4)
    assert (labels, weights) == ([2, 1, 2, 2], [0, 1, 0, 0])


def test_the_quality_focal_loss_is_the_papers():
    loss = quality_focal_loss(torch.tensor([math.log(3)] * 2), torch.tensor([0.25, 0.75]))  # both scores are 0.75
    assert loss.tolist() == pytest.approx([0.5**2 * -(0.25 * math.log(0.75) + 0.75 * math.log(0.25)), 0])


def test_sure_sides_give_the_box_of_their_bins():
    sides = torch.full((1, 4, BINS), -100.0)
    sides[0, range(4), [0, 5, 10, 15]] = 0
    (box,) = Distances().apply_deltas(HEAD.distances(sides.flatten(1)), ANCHORS[:1])
    assert box.tolist() == pytest.approx([4, 4 - 20 * math.sinh(1), 4 + 20 * math.sinh(2), 4 + 20 * math.sinh(3)])


@given(st.lists(st.floats(-5, 40), min_size=4, max_size=4))
def test_the_bins_are_trained_towards_a_distribution_whose_mean_is_the_distance(distances):
    sides = torch.zeros(1, 4 * BINS, requires_grad=True)
    loss = HEAD.distribution_loss(sides, torch.tensor([distances]))
    loss.backward()
    target = 1 / BINS - 4 * sides.grad.view(4, BINS)  # cross-entropy's gradient is the prediction less the target
    assert loss.item() == pytest.approx(math.log(BINS))
    assert target.min() > -1e-5
    assert (target > 1e-5).sum(1).max() <= 2
    reachable = [min(max(distance, 0), 2.5 * math.sinh(3)) for distance in distances]
    assert (target @ HEAD.bins).tolist() == pytest.approx(reachable, abs=1e-3)
