"""Ignored regions, objects with only a box, and detections over the limit."""

import numpy as np
import pytest
from detectron2.evaluation import COCOEvaluator
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import raydet
from raydet.evaluation.scoring import Detections
from raydet.run.dry_run import dry_run
from raydet.run.resolve import Resolver
from tests.support.drawn import photos, write_set
from tests.support.jobs import column
from tests.support.scored import scored, val_of

CLASSES = ("cat", "dog", "hen")
TRIANGLE = {"segmentation": [[8, 8, 32, 8, 8, 24]]}


def coco_evaluator(cfg, dataset_name, output_folder):
    return COCOEvaluator(dataset_name, ("bbox", "segm"), output_dir=output_folder, use_fast_impl=False)


@settings(max_examples=15)
@given(st.integers(0, 999))
def test_an_ignored_region_scores_as_a_crowd_of_every_class_does_in_pycocotools(seed):
    random = np.random.default_rng(seed)

    def box(side):
        return [*random.uniform(0, 100, 2).tolist(), side, side]

    images = [[*((label, box(30)) for label in range(3)), (-1, box(70), True)] for _ in range(3)]
    rows = [[image, *box(30), random.random(), random.integers(3)] for image in range(3) for _ in range(30)]
    rows += [[image, *own[label][1], 0.5, label] for image, own in enumerate(images) for label in range(2)]
    annotations = [
        {"image_id": image, "category_id": each, "bbox": own, "area": 900, "iscrowd": len(crowd)}
        for image, objects in enumerate(images)
        for label, own, *crowd in objects
        for each in (range(3) if crowd else [label])
    ]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": id_} for id_ in range(3)],
        "categories": [{"id": id_} for id_ in range(3)],
    }
    truth.dataset["annotations"] = [own | {"id": id_} for id_, own in enumerate(annotations, 1)]
    truth.createIndex()
    expected = COCOeval(truth, truth.loadRes(np.array(rows)), "bbox")
    expected.evaluate()
    expected.accumulate()
    expected.summarize()
    ours = scored(val_of(images, CLASSES), rows)
    assert ours.scorer.score(ours.detections)["bbox/AP"] == pytest.approx(100 * expected.stats[0])
    assert ours.box_ap.mean() == pytest.approx(100 * expected.stats[0])


@pytest.mark.parametrize("count", [50, 51, 100, 101])
def test_the_limit_leaves_room_for_a_false_alarm_beside_each_object(tiny, count):
    """All the false alarms come first, so the precision at full recall is a half."""
    boxes = [(5 * (number % 12), 5 * (number // 12), 4, 4) for number in range(count)]
    entry = write_set("set", photos([0]), objects=[[("bolt", box) for box in boxes]])
    resolved = Resolver()(tiny({"data": {"train": [entry], "val": [entry]}}))
    rows = np.array([[0, 60, 60, 4, 4, 0.9, 0]] * count + [[0, *box, 0.8, 0] for box in boxes], float)
    rows = rows[: resolved.builder.max_detections or 100]
    assert resolved.scoring_rules.scorer(resolved.datasets.val[0]).score(Detections(rows))["bbox/AP"] == pytest.approx(
        50
    )


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({}, None),
        ({"training.batched_losses": False}, "this model trains with its own losses"),
        ({"data.mapper": "detectron2.data:DatasetMapper"}, "the mapper is your own"),
    ],
)
def test_a_job_that_takes_crowds_for_background_says_so(tiny, overrides, cause):
    entry = write_set(
        "set", photos([0]), objects=[[("bolt", (8, 8, 24, 16)), ("bolt", (40, 0, 24, 64), {"ignore": 1})]]
    )
    notes = dry_run(Resolver()(tiny({"data": {"train": [entry]}} | overrides))).notes
    assert [cause in note for note in notes if "for background" in note] == ([True] if cause else [])


@pytest.mark.parametrize(
    "more",
    [
        {
            "model.overrides.INPUT.CROP.ENABLED": True,
            "evaluation.evaluator": "tests.evaluation.test_what_does_not_count:coco_evaluator",
        },
        {"data.mapper": "detectron2.data:DatasetMapper"},
    ],
)
def test_a_run_with_objects_that_have_only_a_box_trains_and_validates(tiny, more):
    outlined, boxed = ("bolt", (8, 8, 24, 16), TRIANGLE), ("nut", (40, 40, 16, 16))
    train, val = (
        write_set(name, photos(seeds), ("bolt", "nut"), [[boxed], *[[outlined]] * 4])
        for name, seeds in (("train", range(5)), ("val", range(5, 10)))
    )
    settings = {
        "model.config": "raydet/mask_rcnn_r18",
        "training.steps": 2,
        "model.overrides.MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0,
        "validation_loss.every": 2,
    }
    settings |= {"augment": ["copy_paste", "mosaic"], "data": {"train": [train], "val": [val]}} | more
    result = raydet.train(tiny(settings))
    assert {"bbox/AP-nut", "segm/AP-bolt"} <= result.metrics.keys() and "segm/AP-nut" not in result.metrics
    assert column(result.folder, "val_loss_mask")[2] > 0
