"""The IoU and the NMS of rotated boxes, against shapely."""

import math

import numpy as np
import pytest
import torch
from detectron2.structures import Instances, RotatedBoxes, pairwise_iou_rotated
from hypothesis import example, given, settings
from hypothesis import strategies as st

from raydet.model.architectures.rotated_head import decode, encode
from raydet.model.tiling import tiles
from raydet.tasks import RotatedBoxTask
from raydet.utils import private, rotated
from tests.support.bars import polygon, true_iou

ANGLES = st.floats(-7, 7, width=32) | st.sampled_from([0, math.pi / 4, math.pi / 2, math.pi, 1e-6])
SIDES = st.floats(1, 100, width=32) | st.sampled_from([0.25, 10, 300])
PLACES = st.floats(-40, 40, width=32) | st.sampled_from([0, 10])
BOXES = st.tuples(PLACES, PLACES, SIDES, SIDES, ANGLES)


@st.composite
def pairs(draw):
    x, y, width, height, angle = first = draw(BOXES)
    along = (x + width * math.cos(angle), y + width * math.sin(angle))
    related = [
        first,
        (x, y, height, width, angle + math.pi / 2),  # the same box by its other side
        (*along, width, height, angle),  # touching along an edge
        (x, y, width / 2, height, angle),  # inside, on two edges
        (x, y, width, height, angle + 1e-3),
    ]
    return first, draw(BOXES | st.sampled_from(related))


@settings(max_examples=600)
@given(pair=pairs())
@example(pair=((0, 0, 2, 2, 0), (2, 2, 2, 2, 0)))  # touching at a corner
@example(pair=((4000, 3000, 300, 0.25, 0.5), (4000, 3000, 300, 0.25, 0.5)))
def test_iou_is_shapelys_and_has_finite_gradients(pair):
    boxes = torch.tensor(pair, dtype=torch.float32, requires_grad=True)
    overlaps = rotated.iou(boxes, boxes.flip(0))
    assert overlaps.tolist() == pytest.approx([true_iou(*boxes.tolist())] * 2, abs=1e-4)
    overlaps.sum().backward()
    assert boxes.grad.isfinite().all()


def test_a_square_turned_by_45_degrees_shares_an_octagon_with_itself():
    square = torch.tensor([5.0, 5, 10, 10, 0])
    assert rotated.iou(square, square + torch.tensor([0, 0, 0, 0, math.pi / 4])) == pytest.approx(math.sqrt(0.5))


def test_a_box_without_area_overlaps_nothing_and_has_finite_gradients():
    boxes = torch.tensor([[0.0, 0, 0, 0, 0], [0, 0, 4, 0, 1], [0, 0, 4, 4, 0]], requires_grad=True)
    overlaps = rotated.iou(boxes[:, None], boxes)
    overlaps.sum().backward()
    assert overlaps.flatten().tolist() == pytest.approx([0] * 8 + [1], abs=1e-6)
    assert boxes.grad.isfinite().all()


def crowd(seed, count):
    random = np.random.default_rng(seed)
    columns = [random.uniform(0, 60, (count, 2)), random.uniform(4, 30, (count, 2)), random.uniform(-4, 4, count)]
    return torch.from_numpy(np.column_stack(columns))


def test_the_gradients_are_those_of_finite_differences():
    assert torch.autograd.gradcheck(rotated.iou, (crowd(0, 60).requires_grad_(), crowd(1, 60).requires_grad_()))


def test_detectron2s_angles_run_the_other_way():
    if not private.detectron2_is_compiled():
        pytest.skip("this detectron2 has no compiled part")
    boxes = crowd(0, 30).float()
    theirs = RotatedBoxes(rotated.to_detectron2(boxes))
    assert torch.allclose(pairwise_iou_rotated(theirs, theirs), rotated.iou(boxes[:, None], boxes), atol=1e-3)


def greedy(boxes, scores, labels, threshold):
    kept = []
    for row in sorted(range(len(boxes)), key=lambda row: -scores[row]):
        if all(labels[other] != labels[row] or true_iou(boxes[other], boxes[row]) <= threshold for other in kept):
            kept.append(row)
    return kept


@settings(max_examples=15)
@given(seed=st.integers(0, 999), count=st.integers(0, 60), threshold=st.sampled_from([0.05, 0.3, 0.6]))
@example(seed=0, count=600, threshold=0.05)  # more than are searched at once
def test_nms_is_the_greedy_one(seed, count, threshold):
    random = np.random.default_rng(seed)
    boxes, scores, labels = crowd(seed, count), random.integers(1, 20, count) / 20, random.integers(0, 2, count)
    kept = rotated.nms(boxes, torch.from_numpy(scores), torch.from_numpy(labels), threshold)
    assert kept.tolist() == greedy(boxes.tolist(), scores, labels, threshold)


def test_nms_keeps_every_other_box_of_a_long_chain():
    """Each box is a duplicate of the one before alone, so no fixed number of rounds would settle it."""
    boxes = torch.tensor([[4.0 * step, 4 * step, 16, 4, math.pi / 4] for step in range(60)])
    assert rotated.nms(boxes, torch.linspace(1, 0.1, 60), torch.zeros(60), 0.3).tolist() == list(range(0, 60, 2))


@given(box=BOXES)
def test_the_upright_box_is_shapelys_bounds(box):
    assert rotated.upright(torch.tensor(box)).tolist() == pytest.approx(polygon(box).bounds, abs=1e-3)


@settings(max_examples=200)
@given(box=BOXES)
def test_the_heads_outputs_hold_any_box_whichever_side_is_called_its_width(box):
    x, y, width, height, angle = box
    both = torch.tensor([box, (x, y, height, width, angle + math.pi / 2)], dtype=torch.float64)
    outputs = encode(both)
    assert outputs[0].tolist() == pytest.approx(outputs[1].tolist(), abs=1e-6)
    assert true_iou(decode(rotated.upright(both), outputs)[0].tolist(), box) > 0.99


def merged(views, *found):
    """Each of `found` has a view's boxes, in its own pixels."""
    parts = []
    for (left, top, right, bottom), boxes in zip(views, found, strict=True):
        fields = {"scores": torch.full([len(boxes)], 0.9), "pred_classes": torch.zeros(len(boxes)).long()}
        own = Instances((bottom - top, right - left), pred_obb=torch.tensor(boxes).view(-1, 5), **fields)
        parts.append(RotatedBoxTask().with_boxes(own))
    return tiles.merge(parts, torch.tensor(views), 100).pred_obb.tolist()


def test_tiles_keep_apart_slanting_neighbours_whose_upright_boxes_are_nearly_the_same():
    one, other = [80, 50, 50, 3, math.pi / 4], [83, 47, 50, 3, math.pi / 4]
    found = merged([[0, 0, 120, 100], [40, 0, 160, 100]], [one], [[other[0] - 40, *other[1:]]])
    assert np.array(found) == pytest.approx(np.array([one, other]), abs=1e-4)


def test_the_pieces_of_a_slanting_object_in_two_tiles_become_the_whole():
    """It runs from (20, 20) to (140, 110), and each tile shows two thirds of it."""
    angle = math.atan2(3, 4)
    (found,) = merged([[0, 0, 100, 130], [60, 0, 160, 130]], [[60, 50, 100, 8, angle]], [[40, 80, 100, 8, angle]])
    assert found == pytest.approx([80, 65, 150, 8, angle], abs=1e-3)
