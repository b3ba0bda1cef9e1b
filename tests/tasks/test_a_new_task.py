"""A shape beside the box works from its task's class and its entry in `TASKS` alone."""

import json
import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from detectron2.modeling import META_ARCH_REGISTRY
from PIL import Image
from pyarrow import parquet

import raydet
from raydet import InputError
from raydet.api import predicting
from raydet.inference.export.exporting import export
from raydet.store.predictions import encode_part
from raydet.tasks import TASKS, ShapeTask
from tests.support.jobs import edit_json, write_coco
from tests.support.toy import Toy

BOX = (0, 0, 60, 60)  # the toy's
PREDICTED = [30, 30, 40, 10, 0]
MAGENTA = (255, 0, 255)


class TurnedBoxTask(ShapeTask):
    """A centre, two sides and an angle. It takes the place of raydet's own, as hotcoco scores no other new shape."""

    name = key = output = "obb"
    part = "ToyWithTurnedBoxes"
    field = "pred_obb"
    target = "gt_obb"
    noun = "turned_box"

    def draw(self, pen, shape, scale, colour, width):
        pen.circle((shape[0] * scale, shape[1] * scale), 8, MAGENTA)


@META_ARCH_REGISTRY.register()
class ToyWithTurnedBoxes(Toy):
    def forward(self, samples):
        outputs = super().forward(samples)
        if not self.training:
            for sample, output in zip(samples, outputs, strict=True):
                height, width = sample["image"].shape[1:]
                if "height" in sample:  # an export scales the boxes itself
                    output["instances"].pred_boxes.scale(sample["width"] / width, sample["height"] / height)
                output["instances"].pred_obb = torch.tensor([PREDICTED], dtype=torch.float32)
        return outputs


@pytest.fixture
def train(toy, monkeypatch):
    """Trains on images with one object each, which has the given turned box, or none."""
    monkeypatch.setitem(TASKS, "obb", TurnedBoxTask())

    def run(label):
        def add_label(content):
            for annotation in content["annotations"]:
                annotation["obb"] = label

        overrides = {"model.overrides.MODEL.META_ARCHITECTURE": "ToyWithTurnedBoxes", "training.steps": 1}
        for role in ("train", "val"):
            file = write_coco(f"{role}.json", [[("car", BOX)]] * 2, size=(96, 96))
            edit_json(file, add_label)
            overrides[f"data.{role}"] = [{"path": str(file)}]
        return raydet.train(toy(overrides))

    return run


@pytest.mark.parametrize(("angle", "ap"), [(0, 100), (math.pi / 2, 0)])
def test_it_is_scored_by_its_own_overlap(train, angle, ap):
    """At a right angle, the two share 100 of their 700 pixels."""
    metrics = train([*PREDICTED[:4], angle]).metrics
    assert (metrics["obb/AP"], metrics["bbox/AP"]) == pytest.approx((ap, 100))


def test_it_chooses_the_best_weights(train):
    assert train(PREDICTED).best.metric == "obb/AP"


def test_data_without_its_labels_is_refused(train):
    with pytest.raises(InputError, match="needs turned_box labels"):
        train(None)


def test_it_is_written_as_a_prediction(train):
    predicting.predict(train(PREDICTED).folder, ["val0.png"], "out", 0.5, False, None, 0)
    assert [row["obb"] for row in json.loads(Path("out/detections.json").read_text())] == [PREDICTED]


def test_it_has_a_column_in_parquet(monkeypatch):
    monkeypatch.setitem(TASKS, "obb", TurnedBoxTask())
    content = encode_part([{"file_name": "a.png", "obb": PREDICTED}], True, dict)
    assert parquet.read_table(pa.BufferReader(content))["obb"].to_pylist() == [PREDICTED]


def test_it_is_drawn(train):
    predicting.predict(train(PREDICTED).folder, ["val0.png"], "out", 0.5, True, None, 0)
    (drawn,) = Path("out/images").iterdir()
    assert np.array(Image.open(drawn))[30, 30] == pytest.approx(np.array(MAGENTA), abs=20)


def test_it_is_exported(train):
    folder = train(PREDICTED).folder
    file = export(folder, "exported", "torchscript", None, print)
    *_, obb = torch.jit.load(file)(torch.zeros(96, 96, 3, dtype=torch.uint8))
    assert obb.tolist() == [PREDICTED]
