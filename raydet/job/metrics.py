"""What the name of a logged key says about it."""

import re
from collections.abc import Mapping
from typing import Any, Literal

Mode = Literal["max", "min"]
# The share of a validation set's images, in per cent, that were trained on. It is logged only where there are some.
ON_TRAINING_IMAGES = "on_training_images"

_TOTAL_LOSSES = ("total_loss", "total_val_loss")
_SCORE = re.compile(
    r"(^|/)(bbox|segm|keypoints|sem_seg|panoptic_seg)(_TTA)?/(A[PR]|m?IoU|fwIoU|[mp]?ACC|[PSR]Q)",
)
_OUR_SCORE = re.compile(
    r"(.+/)?((bbox|segm|keypoints)/A[PR](@?\d+|[smlrcf]|(source)?-.+)?|sem_seg/mIoU|panoptic_seg/PQ)"
)


def is_score(name: str) -> bool:
    """Whether it is one of an evaluation's usual scores, such as `field/bbox/AP50`."""
    return bool(_SCORE.search(name))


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
    return name in _TOTAL_LOSSES or name.startswith("val_loss") or bool(_OUR_SCORE.fullmatch(name))


def parts_of(scores: Mapping[str, Any], metric: str) -> dict[str, float]:
    """The APs for rare, common and frequent classes and for each source and set, of the metric's task."""
    task = next((task for task in ("segm", "keypoints") if task in metric.split("/")), "bbox")
    part = re.compile(rf"{task}/AP([rcf]|source-.*)|.+/{task}/AP", re.DOTALL)
    return {name: value for name, value in scores.items() if part.fullmatch(name) and value is not None}
