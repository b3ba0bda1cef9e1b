"""Checks a metric's name against what will be logged, and tells whether more or less of it is better."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

import torch

from raydet.config.build import ready_model
from raydet.config.builder import Builder
from raydet.data.datasets import Datasets
from raydet.engine.smoke_test import Findings, needs_workers, smoke_test
from raydet.job.metrics import Mode, is_score, known_mode
from raydet.utils.errors import InputError, suggest

_SCORES = (
    *("AP", "AP50", "AP75", "APs", "APm", "APl", "APr", "APc", "APf"),
    *("AR", "AR1", "AR10", "AR100", "AR300", "AR@300", "ARs", "ARm", "ARl", "ARr", "ARc", "ARf"),
)


def _own_scores(builder: Builder, datasets: Datasets) -> list[str]:
    scores = [*_SCORES, *(f"AP-{name}" for name in datasets.classes)]
    sources = {source for val in datasets.val if len(val.records.sources) > 1 for source in val.records.sources}
    scores += [f"{kind}source-{source}" for kind in ("AP", "AR") for source in sorted(sources)]
    sets = ["", *(f"{val.name}/" for val in datasets.val if len(datasets.val) > 1)] if datasets.val else []
    return [f"{prefix}{task}/{score}" for prefix in sets for task in builder.tasks for score in scores]


def check_metric(
    metric: str,
    builder: Builder,
    datasets: Datasets,
    tried: Iterable[str] | None = None,
    key: str = "evaluation.best.metric",
) -> None:
    """Refuses a metric that nothing will put. `tried` are the names that a dry run gave, once there has been one."""
    job, known = builder.job, [*_own_scores(builder, datasets), *(tried or ())]
    has_evaluator = job.evaluation.evaluator or builder.traits.has_evaluator or builder.traits.has_test_augmentation
    if metric in known or builder.needs.label_maps:
        return
    if not tried and (has_evaluator or job.hooks or not is_score(metric)):
        return
    if has_evaluator and any(name in re.split(r"[/_-]", metric) for name in datasets.classes):
        return  # a score for one class, which the two images of the dry run may not hold
    if job.hooks and not get_close_matches(metric, known, cutoff=0.8):
        return  # hooks are not run here, as they may have effects, so only a near miss of a known name is refused
    if not job.validation_loss and metric.replace("val_", "", 1) in known:
        raise InputError(f"{key} is {metric}, so add a `validation_loss` section.")
    raise InputError(f"{key} '{metric}' is not scored. {suggest(metric, known)}")


def find_mode(metric: str, builder: Builder, datasets: Datasets, key: str = "evaluation.best.metric") -> Mode | None:
    """None for a key that is logged, but is neither a loss nor a usual score. A step tells the model's losses."""
    if mode := known_mode(metric):
        return mode
    found = _trial_step(builder, datasets)
    if not found.losses:  # the model runs only on the workers, so its name must do
        return "min" if "loss" in re.split(r"[/_-]", metric.lower()) else None
    check_metric(metric, builder, datasets, found.scalars, key)
    return "min" if metric in found.losses else None


def _trial_step(builder: Builder, datasets: Datasets) -> Findings:
    try:
        return smoke_test(builder, datasets, ready_model(builder, None, torch.device("cpu"), "fp32"))
    except InputError as error:
        if not needs_workers(error):
            raise
        return Findings(builder.traits)
