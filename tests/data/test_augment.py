"""`augment`, `tiling` and `evaluation.max_detections`."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks, Boxes, Instances, Keypoints, PolygonMasks
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import raydet
from raydet import InputError
from raydet.api.checking import check
from raydet.data.loader import TrainLoader
from raydet.data.transforms.augment import Augmenter, Context
from raydet.evaluation.scoring import Detections, Scorer
from raydet.job.schema import Augmentation, Tiling
from raydet.model.tiling import tiles
from raydet.run.resolve import Resolver
from raydet.tasks.masks import bit_masks
from raydet.utils.seeds import seeded
from tests.support.jobs import ALL_FIVE, differing, tiny_job_file, write_coco
from tests.support.ranks import train_on_ranks

EVERY_KIND = [
    {"target": "mosaic", "chance": 0.7, "until": 0.75},
    "copy_paste",
    "scale_jitter",
    "color_jitter",
    {"target": "RandomRotation", "angle": [-10, 10], "expand": False},
    {"target": "tests.data.test_augment:darken", "by": 2},
]


def darken(sample, by):
    return sample | {"image": sample["image"] // by}


def one_square(label, left, top, as_bits):
    """A black image in which channel `label` is white inside the object."""
    image = torch.zeros(3, 60, 80, dtype=torch.uint8)
    image[label, top : top + 24, left : left + 24] = 255
    right, bottom = left + 24, top + 24
    masks = PolygonMasks([[np.array([left, top, right, top, right, bottom, left, bottom], float)]])
    objects = Instances(
        (60, 80),
        gt_boxes=Boxes(torch.tensor([[left, top, right, bottom]])),
        gt_classes=torch.tensor([label]),
        gt_masks=BitMasks(image[label][None] > 0) if as_bits else masks,
        gt_keypoints=Keypoints(torch.tensor([[[left + 12, top + 12, 2]]])),
    )
    return {"image": image, "instances": objects, "unlabelled_classes": torch.arange(3) == (label + 1) % 3}


@pytest.mark.parametrize(
    "entry", ["mosaic", "scale_jitter", "copy_paste", {"target": "RandomRotation", "angle": [-30, 30]}, "RandomFlip"]
)
@given(st.integers(0, 10**6), st.booleans())
def test_boxes_masks_and_keypoints_stay_on_their_objects(entry, seed, as_bits):
    augmenter = Augmenter([Augmentation.model_validate(entry)], 1, Context())
    with seeded(seed):
        first, *others = (one_square(label, *np.random.randint(0, 36, 2), as_bits) for label in (0, 1, 2, 1))
        sample = augmenter.apply(first, [0], iter(others))
    objects = sample["instances"]
    assert objects.image_size == sample["image"].shape[1:]
    for row in range(len(objects)):
        mask, is_white = bit_masks(objects).tensor[row], sample["image"][objects.gt_classes[row]] > 127
        assert is_white[mask].float().mean() > 0.8
        assert objects.gt_boxes.tensor[row].tolist() == pytest.approx(
            BitMasks(mask[None]).get_bounding_boxes().tensor[0].tolist(), abs=2
        )
        x, y, visible = objects.gt_keypoints.tensor[row, 0].tolist()
        assert not visible or is_white[max(int(y) - 1, 0) : int(y) + 1, max(int(x) - 1, 0) : int(x) + 1].any()
    assert sample["unlabelled_classes"].tolist() == [entry == "mosaic", True, entry == "mosaic"]


def test_mosaics_other_images_follow_the_samplers_weights_and_stop_near_the_end(tiny):
    resolved = Resolver()(tiny({"augment": {"target": "mosaic", "chance": 0.5, "until": 0.9}, "training.steps": 1000}))
    loader = TrainLoader(resolved.datasets.train, dict, 4, balance="equal")
    loader.augmenter = resolved.builder.augmenter()
    others = {step: loader.request(step).all_images[4:] for step in range(1, 1001)}
    drawn = np.concatenate(list(others.values()))
    assert len(drawn) == pytest.approx(900 * 4 * 0.5 * 3, rel=0.05)
    assert (drawn >= 12).mean() == pytest.approx(0.5, abs=0.03)  # the last 4 of the 16 images are the second source
    assert max(step for step in others if others[step]) in range(895, 901)


def test_an_augmented_and_tiled_run_resumes_exactly_on_two_ranks(tiny, shapes):
    settings = ALL_FIVE | {"model.config": "raydet/mask_rcnn_r18", "augment": EVERY_KIND, "tiling.size": 96}
    whole = train_on_ranks(tiny(settings | {"name": "whole"}), 2)
    train_on_ranks(tiny(settings), 2, stop_at=3)
    assert differing(whole, train_on_ranks(tiny(settings), 2)) == []
    assert raydet.load_model(whole)(shapes / "images/studio_val_000.png")["instances"].pred_masks.shape[1:] == (
        128,
        128,
    )
    with pytest.raises(InputError, match="augment was"):
        raydet.train(tiny(settings | {"augment": []}))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("mosiac", "Did you mean 'mosaic'"),
        ("copy_paste", "needs masks"),
        ({"target": "scale_jitter", "scale": [2, 1]}, "scale must be"),
        ({"target": "tests.data.test_augment:darken", "chance": 0.001}, "darken' fails on"),
    ],
)
def test_a_bad_entry_is_refused_before_step_1(tiny, entry, message):
    with pytest.raises(InputError, match=message):
        raydet.train(tiny({"augment": [entry]}))
    assert not Path("runs/run").exists()


def test_the_sheet_of_check_shows_the_augmentations(shapes, tmp_path):
    sheets = [
        check(tiny_job_file(shapes, tmp_path), {"augment": own}, Path(f"{len(own)}.png"))
        for own in ([], EVERY_KIND[-1:])
    ]
    plain, dark = (np.array(Image.open(found["sheet"])).mean() for found in sheets)
    assert dark < 0.7 * plain


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30), st.integers(8, 65)), min_size=16, max_size=16))
def test_merging_what_each_tile_shows_gives_each_object_once(cells):
    corners = [(number % 4 * 100 + x, number // 4 * 100 + y, side) for number, (x, y, side) in enumerate(cells)]
    truth = [[x, y, x + side, y + side] for x, y, side in corners]
    assert merged_from_tiles(truth) == sorted(truth)


@pytest.mark.parametrize(
    "truth",
    [
        [[100, 40, 145, 80], [120, 40, 175, 80]],  # they overlap, and look alike in the strip that two tiles share
        [[left, 40, left + 40, 80] for left in range(100, 180, 12)],
        [[20, 30, 380, 70]],  # longer than three tiles
        [],
    ],
)
def test_merging_keeps_crowded_objects_apart_and_joins_a_long_one(truth):
    assert merged_from_tiles(truth) == truth


def merged_from_tiles(truth):
    """Each view finds exactly what it shows of the objects."""
    torch.manual_seed(0)
    truth, found = torch.tensor(truth).float().view(-1, 4), []
    views = tiles.views_of(Tiling(size=150, overlap=0.2), torch.tensor(400), torch.tensor(400))
    for left, top, right, bottom in views.tolist():
        boxes = Boxes(truth - torch.tensor([left, top] * 2))
        whole = boxes.area()
        boxes.clip((bottom - top, right - left))
        scores, classes = 0.6 + 0.3 * torch.rand(len(truth)), torch.zeros(len(truth)).long()
        seen = Instances((0, 0), pred_boxes=boxes, scores=scores, pred_classes=classes)
        found.append(seen[boxes.area() > 0.25 * whole])
    return sorted(tiles.merge(found, views, 100).pred_boxes.tensor.tolist())


def test_a_mask_from_two_tiles_stays_inside_its_merged_box():
    def filled(left, top, right, bottom):
        mask = torch.zeros(1, 100, 100, dtype=torch.bool)
        mask[:, top:bottom, left:right] = True
        boxes, classes = Boxes(torch.tensor([[left, top, right, bottom]])), torch.zeros(1).long()
        return Instances((100, 100), pred_boxes=boxes, scores=torch.ones(1), pred_classes=classes, pred_masks=mask)

    views = torch.tensor([(0, 0, 100, 100), (50, 0, 150, 100)])
    merged = tiles.merge([filled(60, 20, 90, 50), filled(12, 22, 42, 52)], views, 100)
    assert merged.pred_boxes.tensor.tolist() == [[61, 21, 91, 51]]
    assert BitMasks(merged.pred_masks).get_bounding_boxes().tensor.tolist() == [[61, 21, 91, 51]]


def test_a_training_tile_has_the_boxes_that_it_shows(tiny):
    file = write_coco("big.json", [[("cat", (200, 100, 40, 30))]], size=(300, 400))
    picture = Image.new("RGB", (400, 300))
    picture.paste("white", (200, 100, 240, 130))
    picture.save("big0.png")
    resolved = Resolver()(
        tiny({"data": {"train": [{"path": str(file)}]}, "tiling": {"size": 96, "whole_image": False}})
    )
    loader = TrainLoader(resolved.datasets.train, resolved.builder.mapper(True), 40)
    samples = [sample for sample in next(loader.batches([1])) if len(sample["instances"])]
    assert len(samples) > 25
    for sample in samples:
        assert (
            sample["instances"].gt_boxes.tensor.tolist()
            == BitMasks(sample["image"][:1] > 0).get_bounding_boxes().tensor.tolist()
        )


def test_max_detections_reaches_the_model_and_scores_as_pycocotools_does(tiny):
    cells = [("cat", (x * 8, y * 8, 7, 7)) for x in range(12) for y in range(12)]
    sets = [{"path": str(write_coco("crowded.json", [cells], size=(96, 96)))}]
    job = {"data": {"train": sets, "val": sets}, "model.config": "raydet/aligned_r18", "training.steps": 1}
    low = {"evaluation.max_detections": 100}
    assert any("max_detections to 288" in str(problem) for problem in Resolver()(tiny(job | low)).datasets.problems)
    job = tiny(job | {"evaluation.max_detections": 150, "model.overrides.MODEL.RETINANET.SCORE_THRESH_TEST": 0})
    job = raydet.job.jobfile.override(job, {"model.overrides.MODEL.RETINANET.NMS_THRESH_TEST": 1})
    assert len(raydet.load_model(raydet.train(job).folder)("crowded0.png")["instances"]) == 150

    rng = np.random.default_rng(0)
    rows = np.array([[0, *(np.array(box) + rng.normal(0, 0.5, 4)), rng.random(), 0] for _, box in cells])
    scores = Scorer(Resolver()(job).datasets.val[0], ["bbox"], ["f"], most=150).score(Detections(rows))
    content = json.loads(Path("crowded.json").read_text())
    content["annotations"] = [own | {"area": 49, "iscrowd": 0} for own in content["annotations"]]
    Path("truth.json").write_text(json.dumps(content | {"info": {}}))
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO("truth.json")
        oracle = COCOeval(truth, truth.loadRes(rows + np.eye(7)[6]), "bbox")
        oracle.params.maxDets = [150]
        oracle.evaluate()
        oracle.accumulate()
    assert scores["bbox/AP"] == pytest.approx(100 * oracle.eval["precision"][:, :, 0, 0, 0].mean())
