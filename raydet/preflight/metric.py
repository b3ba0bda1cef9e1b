"""Checks a metric's name against what will be logged, and tells whether more or less of it is better."""

import copy
import re
from collections.abc import Iterable
from difflib import get_close_matches

import torch

from raydet.data.datasets import Datasets
from raydet.engine.dry_run import DryRun, dry_run, needs_workers
from raydet.job import targets
from raydet.job.metrics import Mode, is_score, known_mode
from raydet.model.build import ready_model
from raydet.model.recipe import Recipe
from raydet.utils.errors import InputError, suggest

_SCORES = (
    *("AP", "AP50", "AP75", "APs", "APm", "APl", "APr", "APc", "APf"),
    *("AR", "AR1", "AR10", "AR100", "AR300", "AR@300", "ARs", "ARm", "ARl"),
)


def _own_scores(recipe: Recipe, datasets: Datasets) -> list[str]:
    scores = [*_SCORES, *(f"AP-{name}" for name in datasets.classes)]
    sets = ["", *(f"{val.name}/" for val in datasets.val if len(datasets.val) > 1)] if datasets.val else []
    return [f"{prefix}{task}/{score}" for prefix in sets for task in recipe.tasks for score in scores]


def check_metric(
    metric: str,
    recipe: Recipe,
    datasets: Datasets,
    tried: Iterable[str] | None = None,
    key: str = "evaluation.best.metric",
) -> None:
    """Refuses a metric that nothing will put. `tried` are the names that a dry run gave, once there has been one."""
    job, known = recipe.job, [*_own_scores(recipe, datasets), *(tried or ())]
    has_evaluator = job.evaluation.evaluator or recipe.has_evaluator or recipe.has_test_augmentation
    if metric in known or recipe.needs.semantic:
        return
    if not tried and (has_evaluator or job.hooks or not is_score(metric)):
        return
    if has_evaluator and any(name in re.split(r"[/_-]", metric) for name in datasets.classes):
        return  # a score for one class, which the two images of the dry run may not hold
    if job.hooks:
        # Hooks are not run here, as they may have effects. So only a near miss of a known name is refused.
        known += re.findall(r"[\"']([\w/-]+)[\"']", targets.hooks_text(job))
        if targets.hooks_mention(job, metric) or not get_close_matches(metric, known, cutoff=0.8):
            return
    if not job.validation_loss and metric.replace("val_", "", 1) in known:
        raise InputError(f"{key} is {metric}, so add a `validation_loss` section.")
    raise InputError(f"{key} '{metric}' is not scored. {suggest(metric, known)}")


def find_mode(metric: str, recipe: Recipe, datasets: Datasets, key: str = "evaluation.best.metric") -> Mode | None:
    """None for a key that is logged, but is neither a loss nor a usual score. A step tells the model's losses."""
    if mode := known_mode(metric):
        return mode
    found = _trial_step(recipe, datasets)
    if not found.losses:  # the model runs only on the workers, so its name must do
        return "min" if "loss" in re.split(r"[/_-]", metric.lower()) else None
    check_metric(metric, recipe, datasets, found.scalars, key)
    return "min" if metric in found.losses else None


def _trial_step(recipe: Recipe, datasets: Datasets) -> DryRun:
    recipe = copy.deepcopy(recipe)  # a dry run switches off what fails, and the try-out must still say so
    try:
        return dry_run(recipe, datasets, ready_model(recipe, None, torch.device("cpu"), "fp32"))
    except InputError as error:
        if not needs_workers(error):
            raise
        return DryRun()
