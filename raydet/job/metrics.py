"""What the name of a logged key says about it."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from raydet.tasks import TASKS, BoxTask, label_map_tasks, object_tasks, shape_tasks

Mode = Literal["max", "min"]
# What the weights know of the scored images. Each is logged only where it is not 0, and the shares are in per cent.
ON_TRAINING_IMAGES = "on_training_images"  # the share that was trained on
ON_VALIDATION_IMAGES = "on_validation_images"  # the share of a test set that the weights were chosen on
FROM_SHARED_GROUPS = "from_shared_groups"  # the share whose video, scene or group was trained on
SEEN_IMAGES_LEFT_OUT = "seen_images_left_out"  # how many images are not scored
UNSHARED_AP = "AP_unshared"  # after the task: its AP without the images from shared groups

_TOTAL_LOSSES = ("total_loss", "total_val_loss")


def is_score(name: str) -> bool:
    """Whether it is one of an evaluation's usual scores, such as `field/bbox/AP50`."""
    return bool(re.search(rf"(^|/)({'|'.join(TASKS)})(_TTA)?/(A[PR]|m?IoU|fwIoU|[mp]?ACC|[PSR]Q)", name))


def is_named_as_a_loss(name: str) -> bool:
    """All that tells the losses among the scalars that a project's step logs."""
    return "loss" in name.lower()


def is_validation_loss(name: str) -> bool:
    """Whether it is named as the validation loss hook names its keys."""
    return name == "total_val_loss" or (name.startswith("val_") and "/" not in name)


def known_mode(name: str) -> Mode | None:
    """Whether more or less is better, for the keys that every model logs. The model itself names its other losses."""
    if is_score(name):
        return "max"
    return "min" if name in _TOTAL_LOSSES else None


def is_put_by_raydet(name: str) -> bool:
    """Whether it is exactly the name of a total loss, of a validation loss or of one of raydet's own scores."""
    scores = [rf"{task.name}/A[PR](@?\d+|[smlrcf]|(source)?-.+)?" for task in object_tasks()]
    scores += [task.metric for task in label_map_tasks()]
    is_our_score = bool(re.fullmatch(rf"(.+/)?({'|'.join(scores)})", name))
    return name in _TOTAL_LOSSES or name.startswith("val_loss") or is_our_score


def parts_of(scores: Mapping[str, Any], metric: str) -> dict[str, float]:
    """The APs for rare, common and frequent classes and for each source and set, of the metric's task."""
    task = next((task.name for task in shape_tasks() if task.name in metric.split("/")), BoxTask.name)
    part = re.compile(rf"{task}/AP([rcf]|source-.*)|.+/{task}/AP", re.DOTALL)
    return {name: value for name, value in scores.items() if part.fullmatch(name) and value is not None}
