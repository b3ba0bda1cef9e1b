"""Checks `evaluation.best.metric` against what will be scored."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from raydet.data.datasets import Datasets
from raydet.job import targets
from raydet.job.schema import is_loss
from raydet.model.recipe import Recipe
from raydet.utils.errors import InputError, suggest

_SCORES = (
    *("AP", "AP50", "AP75", "APs", "APm", "APl", "APr", "APc", "APf"),
    *("AR", "AR1", "AR10", "AR100", "AR300", "ARs", "ARm", "ARl"),
)


def _own_scores(recipe: Recipe, datasets: Datasets) -> list[str]:
    scores = [*_SCORES, *(f"AP-{name}" for name in datasets.classes)]
    sets = ["", *(f"{val.name}/" for val in datasets.val if len(datasets.val) > 1)]
    return [f"{prefix}{task}/{score}" for prefix in sets for task in recipe.tasks for score in scores]


def check_metric(recipe: Recipe, datasets: Datasets, tried: Iterable[str] | None = None) -> None:
    """Refuses a metric that nothing will put. `tried` are the names that a dry run gave, once there has been one."""
    job = recipe.job
    metric, known = str(job.evaluation.best.metric), [*_own_scores(recipe, datasets), *(tried or ())]
    if not datasets.val or metric in known or recipe.needs.semantic or (is_loss(metric) and not tried):
        return
    has_evaluator = job.evaluation.evaluator or recipe.has_evaluator or recipe.has_test_augmentation
    if (has_evaluator or job.hooks) and not tried:
        return
    if has_evaluator and any(name in re.split(r"[/_-]", metric) for name in datasets.classes):
        return  # a score for one class, which the two images of the dry run may not hold
    if job.hooks:
        # Hooks are not run here, as they may have effects. So only a near miss of a known name is refused.
        known += re.findall(r"[\"']([\w/-]+)[\"']", targets.hooks_text(job))
        if targets.hooks_mention(job, metric) or not get_close_matches(metric, known, cutoff=0.8):
            return
    raise InputError(f"evaluation.best.metric '{metric}' is not scored. {suggest(metric, known)}")
