"""What a model's predictions hold, and the settings that limit them."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torch import nn

from raydet.tasks import BoxTask, shape_tasks
from raydet.utils.errors import InputError


def completed(instances: Instances) -> Instances:
    """With boxes, scores and classes. A mask-only model's boxes are those around its masks."""
    if not instances.get_fields() or not len(instances):
        empty = {
            "pred_boxes": Boxes(torch.zeros(0, 4)),
            "scores": torch.zeros(0),
            "pred_classes": torch.zeros(0).long(),
        }
        instances = Instances(instances.image_size, **empty | instances.get_fields())
    if not BoxTask().is_in(instances):
        for task in shape_tasks():
            may_be_malformed = task.covers_pixels and not len(instances)  # an empty field of masks has any shape
            if task.is_in(instances) and not may_be_malformed:
                instances = task.with_boxes(instances)
    return instances


def score_floors(model: nn.Module) -> list[tuple[nn.Module, str, float]]:
    """The attributes by which a model drops its low scores, each with its module and its value."""
    return [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if type(value) is float and re.search(r"(score|cls|conf\w*)_thresh", name)
    ]


def require_fitting_head(instances: Instances, classes: int) -> None:
    """Refuses predictions of a class that the data does not have."""
    if len(instances) and (highest := int(instances.pred_classes.max())) >= classes:
        raise InputError(
            f"The model predicts class number {highest}, and the data has {classes} classes, so its head is wrong.\n"
            "raydet sets every NUM_CLASSES key that model.overrides does not. Correct that, or set the key that this "
            "head reads there."
        )


@contextmanager
def without_limits(model: nn.Module, most: int, floor: float) -> Iterator[None]:
    """For the block, the model returns up to `most` boxes of an image, down to `floor`, and no other shapes."""
    changes: list[tuple[nn.Module, str, Any]] = [
        (module, name, min(value, floor)) for module, name, value in score_floors(model)
    ]
    limits = {"max_detections_per_image": most, "test_topk_per_image": most, "test_topk_candidates": 4 * most}
    for module in model.modules():
        settings = vars(module)
        changes += [(module, name, max(limit, settings[name])) for name, limit in limits.items() if name in settings]
        changes += [(module, task.rcnn_switch, False) for task in shape_tasks() if task.rcnn_switch in settings]
    with ExitStack() as stack:
        for module, name, value in changes:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield
