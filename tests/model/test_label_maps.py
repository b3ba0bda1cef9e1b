"""Semantic and panoptic models are scored, reported and used."""

import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image

import raydet
from raydet import InputError
from raydet.api import predicting
from raydet.evaluation.segmentation import MapScorer
from raydet.run.resolve import Resolver
from raydet.tasks.semantic import semantic_png
from tests.model.test_families import SMALL
from tests.support.scenes import NAMES

PANOPTIC_FPN = {"config": "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml", "weights": "none", "overrides": SMALL}


@pytest.mark.parametrize(("kind", "floor"), [("panoptic", 2), ("both_separated", 1)])
def test_pq_equals_a_hand_calculation(scene_job, kind, floor):
    """In the first image a zebra of 32x32 pixels lies on a floor, and in the second an apple."""
    model = {"model": PANOPTIC_FPN} if kind == "both_separated" else {}
    resolved = Resolver()(scene_job("PanopticNet", kind, model))
    val = resolved.datasets.val[0]
    scorer = MapScorer(replace(val, records=val.records.take(np.arange(2))), resolved.builder.data_metadata)
    for index in (0, 1):
        ids = np.array(Image.open(scene_job.folder / f"val/pan/{index}.png"))[..., 0]
        if index == 0:  # a quarter of the zebra is taken for floor
            top = np.flatnonzero((ids == 2).any(1))[0]
            ids[top : top + 8] = 1
        segments = [{"id": 1, "category_id": floor, "isthing": False}, {"id": 2, "category_id": 0, "isthing": True}]
        scorer.add(index, {"panoptic_seg": (torch.tensor(ids), segments)})  # so the apple is called a zebra
    scores = {name.partition("/")[2]: value for name, value in scorer.finish().scores.items()}
    zebra, apple, ground = 0.75 / (1 + 0.5), 0, (3072 / (3072 + 256) + 1) / 2
    expected = {"PQ-zebra": zebra, "PQ-apple": apple, "PQ-floor": ground, "PQ": (zebra + apple + ground) / 3}
    expected |= {"PQ_th": zebra / 2, "PQ_st": ground, "RQ": (2 / 3 + 0 + 1) / 3, "SQ": (0.75 + 0 + ground) / 3}
    assert {name: scores[name] / 100 for name in expected} == pytest.approx(expected)


@pytest.fixture(scope="module")
def panoptic(workspace, scene_job):
    """The run of a project's model, which returns the labels."""
    with workspace(charts=True):
        return raydet.train(scene_job("PanopticNet", "panoptic", {"validation_loss.every": 2}))


@pytest.fixture(scope="module")
def predicted(workspace, scene_job, panoptic):
    """The folder of the second of two predictions on the eight validation images."""
    with workspace():
        for _ in range(2):
            predicting.predict(panoptic.folder, [str(scene_job.folder / "val/img")], "out", 0.5, True, None, 0)
        return Path("out").absolute()


def test_a_panoptic_project_is_chosen_by_pq_and_also_gets_miou(panoptic):
    assert (panoptic.best.metric, panoptic.best.value) == ("panoptic_seg/PQ", 100)
    assert panoptic.metrics["sem_seg/mIoU"] == 100


def test_a_panoptic_run_is_scored_again_later(panoptic):
    assert raydet.evaluate(panoptic.folder)["panoptic_seg/PQ"] == 100


def test_the_report_shows_label_maps(panoptic):
    page = Path(panoptic.folder, "report.html").read_text()
    assert "Label maps of val_panoptic" in page
    assert page.count('alt="prediction"') == 6


def test_a_second_prediction_sets_the_first_ones_maps_aside(predicted):
    assert len(list(predicted.parent.glob("out*/sem_seg/*.png"))) == 2 * 8


def test_a_predicted_semantic_map_is_numbered_as_the_labels_are(predicted, scene_job):
    assert np.array_equal(Image.open(predicted / "sem_seg/1.png"), Image.open(scene_job.folder / "val/sem/1.png"))
    assert json.loads((predicted / "label_maps.json").read_text())["classes"] == NAMES


def test_a_predicted_panoptic_map_is_in_cocos_format(predicted, scene_job):
    is_apple = np.array(Image.open(scene_job.folder / "val/sem/1.png")) == 1
    ids = np.array(Image.open(predicted / "panoptic_seg/1.png"), int) @ (1, 256, 256**2)
    segments = json.loads((predicted / "panoptic_seg/1.json").read_text())["segments_info"]
    assert [(item["category_name"], item["isthing"]) for item in segments] == [("apple", True), ("floor", False)]
    assert np.array_equal(ids == segments[0]["id"], is_apple)


def test_a_panoptic_model_on_a_semantic_set_is_chosen_by_miou(scene_job):
    result = raydet.train(scene_job("PanopticNet", "semantic"))
    assert (result.best.metric, result.best.value) == ("sem_seg/mIoU", 100)


def test_panoptic_fpn_gets_pq_on_a_separated_set_and_refuses_a_joint_one(scene_job):
    settings = {"model": PANOPTIC_FPN, "training": {"steps": 1, "batch_size": 2, "lr": 0.0001}}
    settings["model.overrides.MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT"] = 0
    metrics = raydet.train(scene_job("", "both_separated", settings)).metrics
    assert {"panoptic_seg/PQ", "panoptic_seg/PQ-floor", "sem_seg/mIoU", "segm/AP"} <= metrics.keys()
    with pytest.raises(InputError, match="register_coco_panoptic_separated"):
        Resolver()(scene_job("", "panoptic", settings))


def test_sets_whose_label_maps_are_numbered_differently_are_refused(scene_job, monkeypatch):
    monkeypatch.setitem(DatasetCatalog.data, "other", DatasetCatalog["val_semantic"])
    MetadataCatalog.get("other").set(stuff_classes=NAMES[::-1])
    with pytest.raises(InputError, match="different `stuff_classes`"):
        Resolver()(scene_job("SemanticNet", "semantic", {"data.val": ["other"]}))


@pytest.mark.parametrize("highest", [255, 256, 900])
def test_a_written_label_map_keeps_every_class_number(highest):
    labels = np.array([[0, 7], [highest, 1]])
    assert np.array_equal(Image.open(io.BytesIO(semantic_png(labels))), labels)
