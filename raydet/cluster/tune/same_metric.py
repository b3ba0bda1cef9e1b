"""Refuses a sweep whose trials would be ranked on different images or labels, or by different formulas."""

import re
from typing import Any

import numpy as np

from raydet.evaluation.kept import truth_checksum
from raydet.evaluation.scoring import frequency_groups
from raydet.job.metrics import is_score, is_validation_loss
from raydet.job.roles import changes_trial
from raydet.run.resolve import ResolvedJob

# The keys of a run that can make its loss another function of the weights and the images. A backbone's cannot.
_DEFINES_A_LOSS = re.compile(
    r"training\.(class_loss|step)|tiling|data\.(train_)?mapper|the classes|INPUT\.\w+_SIZE_TEST"
    r"|MODEL\.(?!BACKBONE|RESNETS|FPN|PIXEL_|.*_TEST$).*|model\.(?!backbone|pixel_|weights|config|overrides).*"
)
_DRAWS_THE_BATCHES = re.compile(r"augment|random_size|sampling\..*|the training data|INPUT\..*|dataloader\..*")


def what_differs(one: ResolvedJob, other: ResolvedJob, metric: str) -> str | None:
    """Why the two jobs' values of `metric` do not compare, with the fix. None if they do."""
    if one.datasets.val_fingerprint != other.datasets.val_fingerprint and _truth(one) != _truth(other):
        return (
            "would be scored on different validation images or labels. Give all trials one `data.val`, and sweep only "
            "what they train on, such as `data.train`"
        )
    if one.run.validation_parts["max_detections"] != other.run.validation_parts["max_detections"]:
        return "would be scored with different limits on their detections. Set one evaluation.max_detections for all"
    ours, theirs = _formula(one, metric), _formula(other, metric)
    if keys := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
        fix = "Keep that the same for all" + ("" if is_score(metric) else ", or rank by a score such as bbox/AP")
        return f"differ in {keys[0]}, which changes what {metric} measures. {fix}"
    return None


def _truth(resolved: ResolvedJob) -> list[str]:
    """Another training set may number the same labels differently, which changes no score."""
    parts = resolved.datasets.val_fingerprint
    return [parts["fields"], parts["pixels"], *(truth_checksum(val.records) for val in resolved.datasets.val)]


def _formula(resolved: ResolvedJob, metric: str) -> dict[str, Any]:
    """What the metric depends on, beside the weights and the validation data."""
    job = resolved.job
    formula: dict[str, Any] = {"evaluation.evaluator": job.evaluation.evaluator}
    if is_score(metric) and re.search("/A[PR][rcf]$", metric):
        counts = resolved.builder.data_metadata.images_per_class
        groups = frequency_groups(np.array(counts), job.evaluation.frequency_bounds)
        formula["which classes are rare, common and frequent"] = dict(
            zip(resolved.datasets.classes, groups, strict=True)
        )
    if "loss" not in metric or is_score(metric):
        return formula
    values = resolved.run.values(changes_trial)
    formula = {key: value for key, value in values.items() if _DEFINES_A_LOSS.fullmatch(key)}
    if is_validation_loss(metric) and job.validation_loss:
        measured_on = job.validation_loss.model_dump(include={"max_images", "augmentations"})
        return formula | {f"validation_loss.{key}": value for key, value in measured_on.items()}
    return formula | {key: value for key, value in values.items() if _DRAWS_THE_BATCHES.fullmatch(key)}
