"""Checks a metric's name against what will be logged, and tells whether more or less of it is better."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

import torch

from raydet.config.builder import Builder
from raydet.config.traits import ModelTraits
from raydet.data.datasets import Datasets
from raydet.engine.smoke_test import smoke_test_on_the_driver
from raydet.job.metrics import Mode, is_score, known_mode
from raydet.job.schema import Job
from raydet.tasks import choosing, label_map_tasks
from raydet.utils.errors import InputError, some, suggest

_SCORES = (
    *("AP", "AP50", "AP75", "APs", "APm", "APl", "APr", "APc", "APf"),
    *("AR", "AR1", "AR10", "AR100", "AR300", "AR@300", "ARs", "ARm", "ARl", "ARr", "ARc", "ARf"),
)


def _own_scores(tasks: Iterable[str], datasets: Datasets) -> list[str]:
    scores = [*_SCORES, *(f"AP-{name}" for name in datasets.classes)]
    sources = {source for val in datasets.val if len(val.records.sources) > 1 for source in val.records.sources}
    scores += [f"{kind}source-{source}" for kind in ("AP", "AR") for source in sorted(sources)]
    sets = ["", *(f"{val.name}/" for val in datasets.val if len(datasets.val) > 1)] if datasets.val else []
    return [f"{prefix}{task}/{score}" for prefix in sets for task in tasks for score in scores]


def check_metric(
    metric: str,
    job: Job,
    traits: ModelTraits,
    datasets: Datasets,
    tried: Iterable[str] | None = None,
    key: str = "evaluation.best.metric",
) -> None:
    """Refuses a metric that nothing will put. `tried` are the names that a dry run gave, once there has been one."""
    if lacking := set(choosing.without_labels(traits.tasks, datasets)) & set(metric.split("/")):
        main = choosing.main_score(traits.tasks, datasets)
        if lacking & set(main.split("/")):  # no metric would do, which the data's own problems say
            return
        raise InputError(f"{key} is {metric}, and no validation object has a label for {some(lacking)}. Use {main}.")
    has_hooks = job.hooks or job.model.trainer
    known = [*_own_scores(traits.tasks, datasets), *(tried or ())]
    has_evaluator = job.evaluation.evaluator or traits.has_evaluator or traits.has_test_augmentation
    if metric in known or label_map_tasks(traits.tasks):
        return
    if not tried and (has_evaluator or has_hooks or not is_score(metric)):
        return
    if has_evaluator and any(name in re.split(r"[/_-]", metric) for name in datasets.classes):
        return  # a score for one class, which the two images of the dry run may not hold
    if has_hooks and not get_close_matches(metric, known, cutoff=0.8):
        return  # hooks are not run here, as they may have effects, so only a near miss of a known name is refused
    if not job.validation_loss and metric.replace("val_", "", 1) in known:
        raise InputError(f"{key} is {metric}, so add a `validation_loss` section.")
    raise InputError(f"{key} '{metric}' is not scored. {suggest(metric, known)}")


def find_mode(
    metric: str, job: Job, builder: Builder, datasets: Datasets, key: str = "evaluation.best.metric"
) -> Mode | None:
    """None for a key that is logged, but is neither a loss nor a usual score. A step tells the model's losses."""
    if mode := known_mode(metric):
        return mode
    traits = builder.config.traits
    found = smoke_test_on_the_driver(job, builder, traits, datasets, builder.build_model(torch.device("cpu")))
    if not found.losses:  # the model runs only on the workers, so its name must do
        return "min" if "loss" in re.split(r"[/_-]", metric.lower()) else None
    check_metric(metric, job, traits, datasets, found.scalars, key)
    return "min" if metric in found.losses else None
