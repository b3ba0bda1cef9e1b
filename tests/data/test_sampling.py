from collections import Counter

import numpy as np
import pytest
import torch
from detectron2.data.samplers import RepeatFactorTrainingSampler
from detectron2.structures import BitMasks, Boxes, BoxMode, Instances, Keypoints, PolygonMasks
from hypothesis import given
from hypothesis import strategies as st

from raydet import InputError
from raydet.data import readers
from raydet.data.readers.catalog import from_dicts
from raydet.data.sampling import image_weights
from raydet.data.sampling.plan import draw_sizes, share_out
from raydet.data.sampling.sampler import WeightedSampler
from raydet.data.transforms.resize import letterbox
from raydet.job.schema import Dataset, RandomSize, Sampling
from tests.support.jobs import shared


def records(*images):
    """Each image is its source and its labels."""
    box = {"bbox": [0, 0, 1, 1], "bbox_mode": BoxMode.XYWH_ABS}
    return from_dicts(
        {"file_name": "x", "source": source, "annotations": [box | {"category_id": label} for label in labels]}
        for source, labels in images
    )


@pytest.mark.parametrize(
    ("balance", "expected"),
    [(False, [1, 1, 1]), (True, [1, 9.1, 9.9]), ("equal", [1, 10, 90]), ({"a": 0.6, "b": 0.3, "c": 0.1}, [1, 5, 15])],
)
def test_balance_gives_the_documented_weights(balance, expected):
    three = records(*[("a", [0])] * 900, *[("b", [0])] * 90, *[("c", [0])] * 10)
    assert image_weights.image_weights(three, Sampling(repeat_threshold=0, balance=balance))[
        [0, 900, 990]
    ] == pytest.approx(expected)


def test_one_source_is_balanced_already_and_an_unknown_one_is_refused():
    one = records(("a", [0]), ("a", [0]))
    assert image_weights.image_weights(one, Sampling(repeat_threshold=0, balance=True)).tolist() == [1, 1]
    with pytest.raises(InputError, match="the sources are a"):
        image_weights.image_weights(one, Sampling(repeat_threshold=0, balance={"b": 1}))


def test_repeat_factors_ignore_negative_classes_and_multiply_with_balance():
    four = records(("a", [0, 0]), ("a", [0, -1]), ("a", []), ("b", [0, 1]))
    assert image_weights.image_weights(four, Sampling(repeat_threshold=1)) == pytest.approx(
        [(4 / 3) ** 0.5, (4 / 3) ** 0.5, 1, 2]
    )
    assert image_weights.image_weights(four, Sampling(repeat_threshold=1, balance="equal")) == pytest.approx(
        [(4 / 3) ** 0.5, (4 / 3) ** 0.5, 1, 6]
    )


def test_repeating_by_instances_takes_the_geometric_mean_of_both_shares():
    # Class 0 is in 3 of 4 images and has 4 of 5 boxes. Class 1 is in 1 of 4, and has 1 of 5.
    four = records(("a", [0, 0]), ("a", [0]), ("a", []), ("a", [0, 1]))
    common, rare = (1 / (3 / 4 * 4 / 5) ** 0.5) ** 0.5, (1 / (1 / 4 * 1 / 5) ** 0.5) ** 0.5
    weights = image_weights.image_weights(four, Sampling(repeat_threshold=1, repeat_by="instances"))
    assert weights == pytest.approx([common, common, 1, rare])


@pytest.mark.parametrize("threshold", [0.001, 0.05, 0.5])
def test_repeat_factors_are_detectron2s_on_lvis(threshold):
    lvis = readers.read(Dataset(path=str(shared("formats/lvis"))), "lvis").records
    theirs = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(list(lvis), threshold)
    assert image_weights.repeat_factors(lvis, threshold) == pytest.approx(theirs.numpy(), rel=1e-6)


def test_images_are_drawn_as_often_as_their_weights_say():
    weights = np.array([1, 1.5, 2, 7.25, 1, 3.1])
    plan = WeightedSampler(weights, 4, seed=0, groups=np.array([0, 1, 0, 1, 1, 0], bool))
    drawn = Counter(image for step in range(1, 4001) for image in plan.images(step))
    assert [drawn[image] / 16000 for image in range(6)] == pytest.approx(weights / weights.sum(), rel=0.03)


@given(
    st.lists(st.booleans(), min_size=1, max_size=12),
    st.integers(1, 7),
    st.integers(0, 99),
    st.permutations(range(1, 12)),
)
def test_a_batch_depends_on_the_seed_and_its_step_alone_and_holds_one_aspect_ratio(groups, batch, seed, order):
    def plan():
        return WeightedSampler(np.full(len(groups), 1.5), batch, seed, np.array(groups))

    visited = plan()
    for step in order:
        images = visited.images(step)
        assert images == plan().images(step)
        assert len(images) == batch
        assert len({groups[image] for image in images}) == 1


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 8))
def test_any_number_of_ranks_shares_out_a_batch_exactly_once(batch, ranks, largest):
    shares = [share_out(batch, rank, ranks, largest) for rank in range(ranks)]
    pieces = [piece for share in shares for piece in share]
    assert sorted(place for piece in pieces if piece.weight for place in piece.places) == list(range(batch))
    assert len({len(share) for share in shares}) == 1
    assert all(1 <= len(piece.places) <= largest for piece in pieces)
    assert sum(piece.weight for piece in pieces) == pytest.approx(ranks)


def test_sizes_start_at_the_base_and_reach_both_ends_of_the_range():
    sizes = draw_sizes(RandomSize(ratio_range=(14, 15), base=(480, 640), interval=10), seed=0, steps=500).tolist()
    assert sizes[0] == [480, 640]
    assert set(map(tuple, sizes[1:])) == {(448, 576), (480, 640)}


def test_boxes_masks_and_keypoints_follow_an_image_into_its_size():
    mask = torch.zeros(1, 20, 40, dtype=torch.bool)
    mask[:, 4:12, 8:20] = True
    instances = Instances(
        (20, 40),
        gt_boxes=Boxes(torch.tensor([[8.0, 4, 20, 12]])),
        gt_masks=BitMasks(mask),
        outlines=PolygonMasks([[[8, 4, 20, 4, 20, 12]]]),
        gt_keypoints=Keypoints([[[8, 4, 2]]]),
    )
    sample = letterbox({"image": mask.expand(3, -1, -1).to(torch.uint8) * 255, "instances": instances}, (96, 80))
    moved = sample["instances"]
    assert sample["image"].shape == (3, 96, 80)
    assert sample["image"][0, 9:23, 17:39].eq(255).all()
    for boxes in (moved.gt_boxes, moved.gt_masks.get_bounding_boxes(), moved.outlines.get_bounding_boxes()):
        assert boxes.tensor.tolist() == [[16, 8, 40, 24]]
    assert moved.gt_keypoints.tensor.tolist() == [[[16, 8, 2]]]
