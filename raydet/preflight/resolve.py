"""Fills in what a job leaves unset, and checks it against its config and its data. Needs no Ray."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydet.data import datasets as loading
from raydet.data import metadata, sampling
from raydet.data.datasets import Datasets
from raydet.data.metadata import DataMetadata
from raydet.data.problems import raise_fatal
from raydet.job import jobfile, targets
from raydet.job.schema import Job, flatten, is_loss
from raydet.model.configs import open_recipe
from raydet.model.recipe import Recipe
from raydet.utils import paths
from raydet.utils.errors import InputError, suggest

_BOX_SCORES = (
    "AP",
    "AP50",
    "AP75",
    "APs",
    "APm",
    "APl",
    "APr",
    "APc",
    "APf",
    "AR1",
    "AR10",
    "AR100",
    "ARs",
    "ARm",
    "ARl",
)
_IDENTITY = (
    *("seed", "model.setup", "data.mapper", "sampling.repeat_threshold", "sampling.balance", "random_size"),
    *("training.batch_size", "training.lr", "training.ema", "training.optimizer", "training.clip_norm"),
)


@dataclass(frozen=True)
class Resolved:
    job: Job
    recipe: Recipe
    datasets: Datasets
    weights: np.ndarray  # of the training images

    @property
    def steps(self) -> int:
        assert self.job.training.steps
        return self.job.training.steps

    def on(self, placed: Job) -> "Resolved":
        """With the workers of `placed`."""
        job = self.job.model_copy(update={"scaling": placed.scaling})
        self.recipe.fit(job, self.recipe.data_metadata)
        return replace(self, job=job)

    @property
    def eval_steps(self) -> list[int]:
        schedule, epoch = self.job.evaluation.schedule, self.job.epoch_steps(len(self.datasets.train))
        return [step for step in range(1, self.steps + 1) if schedule and schedule.is_due(step, self.steps, epoch)]

    @property
    def identity(self) -> dict[str, Any]:
        """What a resumed run may not change, because the steps so far would no longer be this job's."""
        settings = self.job.as_dict()
        identity = {}
        for key in _IDENTITY:
            section, _, name = key.rpartition(".")
            identity[key] = (settings[section] if section else settings).get(name)
        return identity | {
            "model.weights": paths.name(str(self.job.model.weights)),
            "the classes": list(self.datasets.classes),
            "the training data": f"{len(self.datasets.train)} images, checksum {self.datasets.train_fingerprint}",
            **self.recipe.settings,
        }


class Resolver:
    """Reads each distinct `data` section once, however many jobs it resolves."""

    def __init__(self, thorough: bool = False) -> None:
        self._thorough = thorough
        self._read: dict[str, Datasets] = {}

    def __call__(self, job: Job) -> Resolved:
        resolved = self.despite_problems(job)
        raise_fatal(resolved.datasets.problems)
        return resolved

    def despite_problems(self, job: Job) -> Resolved:
        targets.import_project(job)
        recipe = open_recipe(job)
        if not job.data.train:
            job = _with_the_configs_data(job, recipe)
        key = repr((job.data, recipe.needs))
        if key not in self._read:
            self._read[key] = loading.load(job.data, recipe.needs, self._thorough)
        datasets = self._read[key]
        if not len(datasets.train):
            raise_fatal(datasets.problems)
        job = jobfile.override(job, _unset_values(job, recipe, datasets))
        if recipe.needs.semantic and not datasets.metadata.get("stuff_classes"):
            raise InputError("The dataset's metadata has no `stuff_classes`. Set them in MetadataCatalog.")
        recipe.fit(job, DataMetadata.of(datasets))
        metadata.register(recipe.data_metadata, datasets)
        _check_scoring(job, recipe, datasets)
        weights = sampling.image_weights(
            datasets.train, job.sampling.repeat_threshold or 0, job.sampling.balance or False
        )
        return Resolved(job, recipe, datasets, weights)


def _with_the_configs_data(job: Job, recipe: Recipe) -> Job:
    if not recipe.defaults.train_sets:
        raise InputError("data.train is missing. Add it, such as `train: [{path: train.json}]`.")
    val = {} if job.data.val else {"data.val": [{"catalog": name} for name in recipe.defaults.val_sets]}
    return jobfile.override(job, {"data.train": [{"catalog": name} for name in recipe.defaults.train_sets], **val})


def _unset_values(job: Job, recipe: Recipe, datasets: Datasets) -> dict[str, Any]:
    defaults, training = recipe.defaults, job.training
    batch_size = training.batch_size or defaults.batch_size
    steps = training.steps or defaults.steps
    if training.epochs:
        steps = math.ceil(round(training.epochs * math.ceil(len(datasets.train) / batch_size), 6))
    values: dict[str, Any] = {
        "model.weights": defaults.weights or "none",
        "training.steps": steps,
        "training.batch_size": batch_size,
        "training.lr": defaults.lr,
        "training.optimizer": defaults.optimizer,
        "training.clip_norm": defaults.clip_norm,
        "sampling.repeat_threshold": defaults.repeat_threshold,
        "sampling.balance": defaults.balance,
        "checkpoint.every": defaults.checkpoint_every or None,
    }
    if datasets.val:
        task = recipe.tasks[-1]
        metric = job.evaluation.best.metric or (f"{task}/mIoU" if task == "sem_seg" else f"{task}/AP")
        values["evaluation.schedule"] = {"every": defaults.eval_every or steps}
        values["evaluation.best.metric"] = metric
        values["evaluation.best.mode"] = "min" if is_loss(metric) else "max"
    present = flatten(job.as_dict())
    return {
        key: value for key, value in values.items() if not any(f"{name}.".startswith(f"{key}.") for name in present)
    }


def _check_scoring(job: Job, recipe: Recipe, datasets: Datasets) -> None:
    best = job.evaluation.best
    if not datasets.val:
        asked = {
            "validation_loss": job.validation_loss,
            "evaluation": job.evaluation.schedule or best.metric or best.patience,
        }
        if section := next((name for name, value in asked.items() if value), None):
            raise InputError(f"{section} needs validation data. Add data.val, or `holdout: 0.2` to a training set.")
        return
    for val in datasets.val:
        if "bbox" in recipe.tasks and not val.records.boxes_per_class().any():
            raise InputError(
                f"The validation set '{val.name}' has no objects to score. Remove it, or raise data.limit."
            )
    metric = str(best.metric)
    if is_loss(metric):
        if not job.validation_loss:
            raise InputError(f"evaluation.best.metric is {metric}, so add a `validation_loss` section.")
    elif not job.evaluation.evaluator and not job.hooks and not recipe.needs.semantic:
        scores = [*_BOX_SCORES, "AR", "AR300", *(f"AP-{name}" for name in datasets.classes)]
        sets = ["", *(f"{val.name}/" for val in datasets.val if len(datasets.val) > 1)]
        known = [f"{prefix}{task}/{score}" for prefix in sets for task in recipe.tasks for score in scores]
        if metric not in known:
            raise InputError(f"evaluation.best.metric '{metric}' is not scored. {suggest(metric, known)}")
