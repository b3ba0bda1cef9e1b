"""Fills in what a job leaves unset, and checks it against its config and its data. Needs no Ray."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from raydet.data import datasets as loading
from raydet.data import metadata, sampling
from raydet.data.datasets import Datasets
from raydet.data.metadata import DataMetadata
from raydet.data.problems import Problems, raise_fatal
from raydet.engine.dry_run import let_everything_through
from raydet.job import jobfile, targets
from raydet.job.schema import Job, flatten, is_loss
from raydet.model.configs import open_recipe
from raydet.model.outputs import tasks_in
from raydet.model.recipe import Recipe
from raydet.preflight.metric import check_metric
from raydet.tracking.loggers import wandb_run
from raydet.utils import paths, revisions
from raydet.utils.errors import InputError
from raydet.utils.seeds import seeded

_LOST_OBJECTS = ("no_label_file", "only_crowds", "unlisted_class", "empty_box", "unread_shape")
_IDENTITY = (
    *("seed", "model.setup", "data.mapper", "sampling.repeat_threshold", "sampling.balance", "random_size"),
    *("training.batch_size", "training.lr", "training.ema", "training.optimizer", "training.clip_norm"),
    *("model.trainer", "training.scheduler", "data.train_mapper", "augment", "tiling"),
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
            "data.pixel_range": self.recipe.data_metadata.pixel_range,
            "the classes": list(self.datasets.classes),
            "the training data": f"{len(self.datasets.train)} images, checksum {self.datasets.train_fingerprint}",
            **self.recipe.settings,
        }


class Resolver:
    """Reads each distinct `data` section once, however many jobs it resolves."""

    def __init__(self, thorough: bool = False, revision: int = revisions.CURRENT, for_training: bool = True) -> None:
        self._thorough, self._revision, self._for_training = thorough, revision, for_training
        self._tasks: dict[str, tuple[str, ...] | None] = {}
        self.read: dict[str, Datasets] = {}  # another process can be given these, and then reads no file

    def __call__(self, job: Job) -> Resolved:
        resolved = self.despite_problems(job)
        raise_fatal(resolved.datasets.problems)
        return resolved

    def despite_problems(self, job: Job) -> Resolved:
        targets.import_project(job)
        recipe = open_recipe(job, self._revision)
        if recipe.has_foreign_architecture:
            if repr(job.model) not in self._tasks:
                self._tasks[repr(job.model)] = _tasks_of_the_model(recipe)
            recipe.score_as(self._tasks[repr(job.model)] or recipe.tasks)
        if not job.data.train and self._for_training:
            job = _with_the_configs_data(job, recipe)
        key = repr((job.data, recipe.needs))
        if key not in self.read:
            self.read[key] = loading.load(job.data, recipe.needs, self._thorough)
        datasets = self.read[key]
        if not len(datasets.train) and self._for_training:
            raise_fatal(datasets.problems)
        job = jobfile.override(job, unset_values(job, recipe, datasets))
        if recipe.needs.semantic and not datasets.metadata.get("stuff_classes"):
            raise InputError("The dataset's metadata has no `stuff_classes`. Set them in MetadataCatalog.")
        recipe.fit(job, DataMetadata.of(datasets))
        metadata.register(recipe.data_metadata, datasets)
        _check_scoring(job, recipe, datasets)
        recipe.augmenter()
        datasets = _warn_of_crowded_images(job, datasets)
        settings = (job.sampling.repeat_threshold or 0, job.sampling.balance or False)
        weights = sampling.image_weights(datasets.train, *settings) if self._for_training else np.ones(0)
        return Resolved(job, recipe, datasets, weights)


def _tasks_of_the_model(recipe: Recipe) -> tuple[str, ...] | None:
    """From its output for an image of noise. None where it needs real data or a GPU: the dry run then tells."""
    with suppress(Exception), seeded(0), torch.no_grad():
        model = recipe.build_model(torch.device("cpu")).eval()
        let_everything_through(model)
        return tasks_in(
            model([{"image": torch.randint(256, (3, 256, 256), dtype=torch.uint8), "height": 256, "width": 256}])[0]
        )
    return None


def _with_the_configs_data(job: Job, recipe: Recipe) -> Job:
    if not recipe.defaults.train_sets:
        raise InputError("data.train is missing. Add it, such as `train: [{path: train.json}]`.")
    val = {} if job.data.val else {"data.val": [{"catalog": name} for name in recipe.defaults.val_sets]}
    return jobfile.override(job, {"data.train": [{"catalog": name} for name in recipe.defaults.train_sets], **val})


def unset_values(job: Job, recipe: Recipe, datasets: Datasets | None) -> dict[str, Any]:
    """The config's value for each key that the job leaves unset, as overrides."""
    defaults, training = recipe.defaults, job.training
    batch_size = training.batch_size or defaults.batch_size
    steps = training.steps or defaults.steps
    if training.epochs and datasets and len(datasets.train):
        steps = math.ceil(round(training.epochs * math.ceil(len(datasets.train) / batch_size), 6))
    values: dict[str, Any] = {
        "seed": defaults.seed,
        "wandb.project": wandb_run.default_project() if recipe.revision > revisions.FIRST else job.wandb.project,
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
    if datasets and datasets.val:
        task = recipe.tasks[-1]
        metric = job.evaluation.best.metric or (f"{task}/mIoU" if task == "sem_seg" else f"{task}/AP")
        values["evaluation.schedule"] = {"every": defaults.eval_every or steps}
        values["evaluation.best.metric"] = metric
        values["evaluation.best.mode"] = "min" if is_loss(metric) else "max"
    present = flatten(job.as_dict())
    return {
        key: value for key, value in values.items() if not any(f"{name}.".startswith(f"{key}.") for name in present)
    }


def _warn_of_crowded_images(job: Job, datasets: Datasets) -> Datasets:
    """Objects beyond the limit on detections count as missed, however good the model is."""
    problems = Problems()
    for val in datasets.val:
        most, objects = job.evaluation.max_detections or (300 if val.lvis else 100), val.records.objects
        counts = np.bincount(objects.image[~objects.crowd & (objects.label >= 0)], minlength=1)
        problems.add(
            "too_many_objects",
            val.name,
            f"{{n}} [image has|images have] more objects than the {most} detections that are scored, which lowers AP. "
            f"Set evaluation.max_detections to {2 * counts.max()} or more",
            [paths.name(val.records.file(index)) for index in np.flatnonzero(counts > most).tolist()],
        )
    return replace(datasets, problems=(*datasets.problems, *problems)) if problems else datasets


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
        if recipe.tasks != ("sem_seg",) and not val.records.boxes_per_class().any():
            causes = "".join(f"\n{problem}" for problem in datasets.problems if problem.kind in _LOST_OBJECTS)
            fix = "Remove it, or raise data.limit" if job.data.limit else "Check its labels, or remove it"
            raise InputError(f"The validation set '{val.name}' has no objects to score. {fix}.{causes}")
    metric = str(best.metric)
    if is_loss(metric) and not job.validation_loss:
        raise InputError(f"evaluation.best.metric is {metric}, so add a `validation_loss` section.")
    check_metric(recipe, datasets)
