"""A model that returns the labels gets a full score on every metric, and one that returns nothing gets 0."""

import re

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from hypothesis import example, given, settings
from pycocotools import mask as rle
from torch import nn

from raydet.engine.assembly import build_evaluator
from raydet.engine.smoke_test import let_everything_through
from tests.laws.formats import TASKS_AND_FORMATS, WITH_ROTATED_BOXES, segment_ids, segments
from tests.laws.made_up import CLASSES, CROWDED, PLANS, SIDE, Plan, made_up_job

SCORED_AS = {
    "boxes": {"bbox"},
    "masks": {"bbox", "segm"},
    "keypoints": {"bbox", "keypoints"},
    "rotated": {"bbox", "obb"},
    "semantic": {"sem_seg"},
    "panoptic": {"bbox", "segm", "sem_seg", "panoptic_seg"},
}
NOT_MEANT_TO_BE_FULL = re.compile(r"/AR(1|10)$|on_training_images$")  # the recall of so few detections


class Oracle(nn.Module):
    """It reads from the pixels which image or tile it is shown, and returns what is marked there, up to its limit.

    It finds crowds and ignored regions too, and is surest of what does not count. An object with only a box gets an
    empty mask, and keypoints in the corner of the view.
    """

    def __init__(self, marks, classes, task, limit):
        super().__init__()
        self.marks, self.classes, self.task, self.limit = marks, classes, task, limit
        self.anchor = nn.Parameter(torch.zeros(1))

    def forward(self, samples):
        return [self._output(sample["image"]) for sample in samples]

    def _output(self, image):
        marks, (left, top), size = self.marks[int(image[2].min())], image[:2, 0, 0].tolist(), tuple(image.shape[1:])
        output = {"instances": self._instances(marks, left, top, size)}
        if self.task in ("semantic", "panoptic"):
            ids = torch.from_numpy(segment_ids(marks))
            output["sem_seg"] = torch.stack([ids != 1, ids == 1]).float()
        if self.task == "panoptic":
            output["panoptic_seg"] = ids, segments(marks)
        return output

    def _instances(self, marks, left, top, size):
        counts = [mark.kind == "whole" or (mark.kind == "painted" and mark.has(self.task)) for mark in marks]
        found = Instances(
            size,
            pred_boxes=Boxes(
                torch.tensor([mark.corners for mark in marks]).view(-1, 4) - torch.tensor([left, top] * 2)
            ),
            scores=torch.tensor([0.8 if it_counts else 0.9 for it_counts in counts]),
            pred_classes=torch.tensor([self.classes.index(mark.name) for mark in marks], dtype=torch.long),
        )
        masks, points = np.zeros((len(marks), SIDE, SIDE), bool), np.zeros((len(marks), 3, 3), np.float32)
        for row, mark in enumerate(marks):
            if mark.has(self.task):
                masks[row] = rle.decode(mark.rle)
                points[row, : len(mark.keypoints), :2] = mark.keypoints - (left, top)
                points[row, len(mark.keypoints) :] = points[row, 0]
        if self.task in ("masks", "panoptic"):
            found.pred_masks = torch.from_numpy(masks[:, top : top + size[0], left : left + size[1]].copy())
        if self.task == "keypoints":
            found.pred_keypoints = torch.from_numpy(points)
        if self.task == "rotated":
            boxes = [mark.obb for mark in marks]
            found.pred_obb = torch.tensor(boxes).view(-1, 5) - torch.tensor([left, top, 0, 0, 0])
        found.pred_boxes.clip(size)
        return found[found.pred_boxes.nonempty()][: self.limit]


def scores_of(resolved, marks, task):
    builder = resolved.builder
    oracle = Oracle(marks, resolved.datasets.classes, task, builder.max_detections or 100)
    scores = build_evaluator(resolved.job, builder, resolved.traits, resolved.datasets.val)(
        oracle, is_final=True
    ).scores
    return {name: value for name, value in scores.items() if not NOT_MEANT_TO_BE_FULL.search(name)}


@pytest.mark.parametrize(("task", "form"), TASKS_AND_FORMATS + WITH_ROTATED_BOXES)
@settings(max_examples=3)
@given(plan=PLANS)
@example(plan=CROWDED)
@example(plan=Plan(2, 40, 1, False))
@example(plan=Plan(1, 16, 2, True))
def test_the_labels_score_100_and_nothing_scores_0(task, form, plan):
    with made_up_job(task, form, plan, is_scored=True) as (resolved, marks):
        exact, nothing = scores_of(resolved, marks, task), scores_of(resolved, [[]] * len(marks), task)
    assert {name.split("/")[0] for name in exact} >= SCORED_AS[task]
    assert task == "semantic" or {f"bbox/AP-{name}" for name in CLASSES} <= exact.keys()
    assert exact == pytest.approx(dict.fromkeys(exact, 100))
    # Where a model finds nothing, it still gives every pixel a class: the water.
    of_things = {
        name: value for name, value in nothing.items() if re.search("bbox|obb/|segm/|keypoints|_th|-things", name)
    }
    assert of_things == dict.fromkeys(of_things, 0)
    assert nothing.get("sem_seg/mIoU", 0) < 50


@pytest.mark.parametrize("task", ["boxes", "masks", "keypoints", "rotated"])
def test_a_real_model_gives_as_many_detections_as_the_oracle_may(task):
    with made_up_job(task, "coco", CROWDED, is_scored=True) as (resolved, _):
        builder = resolved.builder
        model = builder.build_model(torch.device("cpu")).eval()
        sample = builder.mapper(is_train=False)(resolved.datasets.val[0].records[2])
    let_everything_through(model)
    with torch.no_grad():
        assert len(model([sample])[0]["instances"]) > 100
