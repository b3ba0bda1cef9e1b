"""AP and recall for the parts of the data: by object size, by class frequency, by source and by set."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from raydet.job.metrics import (
    FROM_SHARED_GROUPS,
    ON_TRAINING_IMAGES,
    ON_VALIDATION_IMAGES,
    SEEN_IMAGES_LEFT_OUT,
    UNSHARED_AP,
)
from raydet.tasks import BoxTask, object_tasks
from raydet.utils.errors import counted

INTERVAL_NOTE = "The interval covers the choice of images, not seed variance."
_BY_SUFFIX = {
    "s": "small objects",
    "m": "medium objects",
    "l": "large objects",
    "r": "rare classes",
    "c": "common classes",
    "f": "frequent classes",
}


class Part(NamedTuple):
    """The recall is COCO's: the mean over classes and IoU thresholds."""

    title: str
    ap: float
    recall: float | None


def task_of(scores: Mapping[str, Any]) -> str:
    """The one that has the interval, or else the model's own."""
    tasks = [task.name for task in object_tasks() if task.metric in scores] or [BoxTask.name]
    return next((task for task in tasks if f"{task}/AP/low" in scores), tasks[-1])


def breakdown(scores: Mapping[str, Any]) -> list[Part]:
    """Those that the scores have."""
    task = task_of(scores)
    named = [(title, f"{task}/AP{suffix}", f"{task}/AR{suffix}") for suffix, title in _BY_SUFFIX.items()]
    for key in scores:
        if (source := key.removeprefix(f"{task}/APsource-")) != key:
            named.append((f"source {source}", key, f"{task}/ARsource-{source}"))
        elif (name := key.removesuffix(f"/{task}/AP")) != key:
            recalls = (f"{name}/{task}/{recall}" for recall in ("AR100", "AR@300", "AR300", "AR"))
            named.append((f"set {name}", key, next((recall for recall in recalls if recall in scores), "")))
    return [Part(title, scores[ap], scores.get(recall)) for title, ap, recall in named if scores.get(ap) is not None]


def with_interval(name: str, value: float, low: float, high: float) -> str:
    """Such as `bbox/AP 24.50 (95% interval 22.9 to 26.0)`."""
    return f"{name} {value:.2f} (95% interval {low:.1f} to {high:.1f})"


def cautions(metrics: Mapping[str, Any]) -> list[str]:
    """A sentence for each way in which the weights know the images that they were scored on."""
    found = [
        f"These scores are on training images: {share:.3g}% of {name} was trained on, so new photos will score lower."
        for name, _, share in _by_set(metrics, ON_TRAINING_IMAGES)
    ]
    for name, _, share in _by_set(metrics, ON_VALIDATION_IMAGES):
        found.append(f"These scores are on validation images: {share:.3g}% of {name} was used to choose weights.")
    for name, _, count in _by_set(metrics, SEEN_IMAGES_LEFT_OUT):
        found.append(f"The scores leave out {counted(round(count), 'image')} of {name} that the weights had seen.")
    for name, prefix, share in _by_set(metrics, FROM_SHARED_GROUPS):
        task = task_of(metrics)
        ap = metrics.get(f"{prefix}{task}/{UNSHARED_AP}")
        without = "New ones may score lower." if ap is None else f"Without those images, {task}/AP is {ap:.2f}."
        found.append(f"{share:.3g}% of {name} is from videos, scenes or groups that were trained on. {without}")
    return found


def _by_set(metrics: Mapping[str, Any], mark: str) -> list[tuple[str, str, float]]:
    """For each set that has the mark: how to name the set, how its keys start, and the value."""
    prefixes = [key.removesuffix(mark) for key in metrics if key.endswith(f"/{mark}")] or [""]
    names = [f"'{prefix[:-1]}'" if prefix else "the scored set" for prefix in prefixes]
    values = [metrics.get(prefix + mark) or 0 for prefix in prefixes]
    return [entry for entry in zip(names, prefixes, values, strict=True) if entry[2]]
