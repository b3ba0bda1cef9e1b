"""AP and recall for the parts of the data: by object size, by class frequency, by source and by set."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from raydet.job.metrics import ON_TRAINING_IMAGES

LUCK_OF_TRAINING = "The interval is over the images, and leaves out the luck of training."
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
    tasks = [task for task in ("bbox", "segm", "keypoints") if f"{task}/AP" in scores] or ["bbox"]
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


def training_image_cautions(metrics: dict[str, Any]) -> list[str]:
    """A sentence for each validation set whose images were trained on."""
    suffix = f"/{ON_TRAINING_IMAGES}"
    shares = {f"'{name.removesuffix(suffix)}'": share for name, share in metrics.items() if name.endswith(suffix)}
    return [
        f"These scores are on training images: {share:.3g}% of {name} was trained on, so new photos will score lower."
        for name, share in (shares or {"the validation set": metrics.get(ON_TRAINING_IMAGES)}).items()
        if share
    ]
