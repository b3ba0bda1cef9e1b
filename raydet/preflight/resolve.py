"""Fills in what a job leaves unset, and checks it against its config and its data. Needs no Ray."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from raydet.data import datasets as loading
from raydet.data import labels, metadata, sampling
from raydet.data.datasets import Datasets, Settled
from raydet.data.metadata import DataMetadata
from raydet.data.mirror import Mirror
from raydet.data.problems import Problem, Problems, raise_fatal
from raydet.engine.dry_run import let_everything_through
from raydet.evaluation.evaluator import LVIS_LIMIT
from raydet.job import jobfile, targets
from raydet.job.metrics import is_score, is_validation_loss
from raydet.job.schema import Job, flatten
from raydet.model import tasks
from raydet.model.configs import open_recipe
from raydet.model.outputs import tasks_in
from raydet.model.recipe import COCO_LIMIT, Recipe
from raydet.model.weights import NOT_FILES
from raydet.preflight.earlier import EarlierRun, settled_by
from raydet.preflight.metric import check_metric, find_mode
from raydet.store.weights import classes_of
from raydet.tracking.loggers import wandb_run
from raydet.utils import paths
from raydet.utils.errors import InputError, some
from raydet.utils.seeds import seeded

_MOST_EVALUATIONS = 1_000_000
_LOST_OBJECTS = ("no_label_file", "only_crowds", "unlisted_class", "empty_box", "unread_shape")
_IDENTITY = (
    *("seed", "model.setup", "data.mapper", "sampling.repeat_threshold", "sampling.balance", "random_size"),
    *("training.batch_size", "training.lr", "training.ema", "training.optimizer", "training.clip_norm"),
    *("model.trainer", "training.scheduler", "data.train_mapper", "augment", "tiling", "data.mirror"),
)


@dataclass(frozen=True)
class Resolved:
    job: Job
    recipe: Recipe
    datasets: Datasets
    weights: np.ndarray  # of the training images
    earlier: EarlierRun | None  # whose classes, split and stored values it has taken over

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
        if not schedule:
            return []
        stretches = schedule.due_steps(self.steps, epoch)
        if (count := sum(map(len, stretches))) > _MOST_EVALUATIONS:
            raise InputError(f"evaluation.schedule comes to {count:,} evaluations. Raise its `every`.")
        return [*chain.from_iterable(stretches), self.steps]

    @property
    def identity(self) -> dict[str, Any]:
        """What a resumed run may not change, because the steps so far would no longer be this job's."""
        settings = self.job.without_secrets()
        identity = {}
        for key in _IDENTITY:
            section, _, name = key.rpartition(".")
            identity[key] = (settings[section] if section else settings).get(name)
        return identity | {
            "model.weights": paths.name(str(self.job.model.weights)),
            "data.pixel_range": self.recipe.data_metadata.pixel_range,
            "the classes": list(self.datasets.classes),
            **self.recipe.settings,
        }

    @property
    def validation_parts(self) -> dict[str, Any]:
        """Scores compare only while these stay the same."""
        return self.datasets.val_fingerprint | {"max_detections": self.recipe.max_detections}


class Resolver:
    """Reads each distinct `data` section once, however many jobs it resolves."""

    def __init__(self, thorough: bool = False, for_training: bool = True) -> None:
        self._thorough, self._for_training = thorough, for_training
        self._tasks: dict[str, tuple[str, ...] | None] = {}
        self._modes: dict[str, str | None] = {}
        self._classes: dict[str, tuple[str, ...]] = {}  # by starting weights
        self.read: dict[str, Datasets] = {}  # another process can be given these, and then reads no file

    def __call__(self, job: Job, earlier: EarlierRun | None = None) -> Resolved:
        """`earlier` is the run that the job goes on with."""
        resolved = self.despite_problems(job, earlier)
        raise_fatal(resolved.datasets.problems)
        return resolved

    def despite_problems(self, job: Job, earlier: EarlierRun | None = None) -> Resolved:
        if earlier:
            job = jobfile.override(job, _where_unset(job, earlier.record.job_values))
        targets.import_project(job)
        recipe = open_recipe(job)
        if recipe.has_foreign_architecture:
            if repr(job.model) not in self._tasks:
                self._tasks[repr(job.model)] = _tasks_of_the_model(recipe)
            recipe.score_as(self._tasks[repr(job.model)] or recipe.tasks)
        if not job.data.train and self._for_training:
            job = _with_the_configs_data(job, recipe)
        datasets = self._load(job, recipe, earlier)
        if not len(datasets.train) and self._for_training:
            raise_fatal(datasets.problems)
        _fit_tasks(recipe, datasets)
        as_given, job = job, jobfile.override(job, unset_values(job, recipe, datasets))
        recipe.mirror = datasets.mirror
        if earlier:
            recipe.stored_values = earlier.record.config_values
        recipe.fit(job, DataMetadata.of(datasets))
        metadata.register(recipe.data_metadata, datasets)
        _check_scoring(job, recipe, datasets)
        recipe.augmenter()
        problems = _crowded_images(recipe, datasets)
        if self._for_training and all(problem.severity != "error" for problem in datasets.problems):
            job = _with_own_sampling(job, as_given, recipe, datasets, earlier)
            problems += _flips(recipe, datasets)
            job = self._with_mode(job, recipe, datasets, earlier)
        if problems:
            datasets = replace(datasets, problems=(*datasets.problems, *problems))
        settings = (job.sampling.repeat_threshold or 0, job.sampling.balance or False, recipe.image_factors)
        weights = sampling.image_weights(datasets.train, *settings) if self._for_training else np.ones(0)
        return Resolved(job, recipe, datasets, weights, earlier)

    def _load(self, job: Job, recipe: Recipe, earlier: EarlierRun | None) -> Datasets:
        data = job.data
        if earlier:
            settled = settled_by(earlier.job, earlier.record, earlier.images)
            if data.pixel_range == "auto" and (stored := earlier.record.facts.get("pixel_range")):
                data = data.model_copy(update={"pixel_range": tuple(stored)})
        else:
            source = job.model.weights or recipe.defaults.weights
            if source not in self._classes:
                self._classes[source] = tuple(classes_of(source)) if _is_stored(source) else ()
            settled = Settled(classes=self._classes[source])
        key = repr((data, recipe.needs, settled))
        if key not in self.read:
            self.read[key] = loading.load(data, recipe.needs, self._thorough, settled, self._for_training)
        return self.read[key]

    def _with_mode(self, job: Job, recipe: Recipe, datasets: Datasets, earlier: EarlierRun | None) -> Job:
        metric = job.evaluation.best.metric
        if not metric or job.evaluation.best.mode:
            return job
        key = repr((metric, job.model, job.hooks, job.validation_loss, job.evaluation.evaluator))
        if key not in self._modes:
            self._modes[key] = find_mode(metric, recipe, datasets)
        mode = self._modes[key]
        if not mode and earlier and earlier.job.evaluation.best.metric == metric:
            mode = earlier.job.evaluation.best.mode
        if not mode:
            raise InputError(
                f"evaluation.best.metric is '{metric}', and raydet cannot tell whether more or less of it is better. "
                "Set evaluation.best.mode to max or min."
            )
        job = jobfile.override(job, {"evaluation.best.mode": mode})
        recipe.fit(job, recipe.data_metadata)
        return job


def _is_stored(weights: str) -> bool:
    """Whether they may be a run's, and not a name or a download."""
    return weights not in ("", "none", "zoo") and not weights.startswith(NOT_FILES)


def _tasks_of_the_model(recipe: Recipe) -> tuple[str, ...] | None:
    """From its output for an image of noise. None where it needs real data or a GPU: the dry run then tells."""
    with suppress(Exception), seeded(0), torch.no_grad():
        model = recipe.build_model(torch.device("cpu")).eval()
        let_everything_through(model)
        return tasks_in(
            model([{"image": torch.randint(256, (3, 256, 256), dtype=torch.uint8), "height": 256, "width": 256}])[0]
        )
    return None


def _fit_tasks(recipe: Recipe, datasets: Datasets) -> None:
    """A project's model may use label maps in any way. detectron2's own need the labels that they are built for."""
    if recipe.has_foreign_architecture:
        if tasks.has_only_label_maps(datasets):
            recipe.score_as(tasks.scorable(recipe.tasks, datasets))
    elif tasks.object_tasks(recipe.tasks) and tasks.has_only_label_maps(datasets):
        raise InputError(
            "The data has label maps and no boxes, and this model trains on boxes. Use a semantic model, or for "
            "Panoptic FPN a set of register_coco_panoptic_separated."
        )
    elif recipe.needs.semantic and any("sem_seg_file_name" not in part.label_map_keys for part in datasets.all_records):
        raise InputError("The data has no `sem_seg_file_name`, which this model trains on. Add it to the records.")
    if recipe.needs.semantic and not datasets.metadata.get("stuff_classes"):
        raise InputError("The dataset's metadata has no `stuff_classes`. Set them in MetadataCatalog.")


def _with_own_sampling(job: Job, as_given: Job, recipe: Recipe, datasets: Datasets, earlier: EarlierRun | None) -> Job:
    """A trainer class's own repeat factors replace the config's threshold. One that the job sets comes on top."""
    own = recipe.own_sampling(datasets.train)
    if not own:
        return job
    recipe.image_factors = own.factors
    if own.has_own_repeats and as_given.sampling.repeat_threshold is None:
        stored = earlier.job.sampling.repeat_threshold if earlier else None
        job = jobfile.override(job, {"sampling.repeat_threshold": stored or 0})
        recipe.fit(job, recipe.data_metadata)
    return job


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
        "wandb.project": wandb_run.default_project(),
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
        metric = job.evaluation.best.metric or tasks.main_score(recipe.tasks, datasets)
        values["evaluation.schedule"] = {"every": defaults.eval_every or steps}
        values["evaluation.best.metric"] = metric
    return _where_unset(job, values)


def _where_unset(job: Job, values: dict[str, Any]) -> dict[str, Any]:
    present = flatten(job.as_dict())
    return {
        key: value for key, value in values.items() if not any(f"{name}.".startswith(f"{key}.") for name in present)
    }


def _crowded_images(recipe: Recipe, datasets: Datasets) -> Problems:
    """Objects beyond a limit that the job has chosen count as missed, however good the model is."""
    problems = Problems()
    for val in datasets.val:
        most = recipe.max_detections or (LVIS_LIMIT if val.lvis else COCO_LIMIT)
        counts = val.records.objects_per_image()
        problems.add(
            "too_many_objects",
            val.name,
            f"{{n}} [image has|images have] more objects than the {most} detections that are scored, which lowers AP. "
            f"Set evaluation.max_detections to {2 * counts.max()} or more",
            [paths.name(val.records.file(index)) for index in np.flatnonzero(counts > most).tolist()],
        )
    return problems


def _flips(recipe: Recipe, datasets: Datasets) -> Problems:
    """Says which flips are off, and which classes the others swap."""
    problems = Problems()
    if datasets.mirror == Mirror():
        return problems
    with recipe.recording_reads():
        flips = recipe.flips()
    for axis, flip in flips:
        if flip.why_not:
            problems.append(Problem("no_flip", "warning", "", 1, f"There is no {axis} flip, as {flip.why_not}."))
        elif recipe.job.data.mirror is None:
            pairs = [f"{datasets.classes[one]} and {datasets.classes[other]}" for one, other in flip.classes]
            message = f"A {axis} flip swaps {{n}} [pair|pairs] of classes. If that is wrong, set data.mirror"
            problems.add("mirrored_classes", "", message, pairs)
    return problems


def _check_scoring(job: Job, recipe: Recipe, datasets: Datasets) -> None:
    best = job.evaluation.best
    if not datasets.val:
        is_scored = bool(best.metric) and (is_score(str(best.metric)) or is_validation_loss(str(best.metric)))
        asked = {
            "validation_loss": job.validation_loss,
            "evaluation": job.evaluation.schedule or is_scored or (best.patience and not best.metric),
        }
        if section := next((name for name, value in asked.items() if value), None):
            raise InputError(f"{section} needs validation data. Add data.val, or `holdout: 0.2` to a training set.")
        return
    require_objects(datasets, recipe, job.data.limit)
    if best.metric == "total_val_loss" and not job.validation_loss:
        raise InputError("evaluation.best.metric is total_val_loss, so add a `validation_loss` section.")
    check_metric(str(best.metric), recipe, datasets)


def require_objects(datasets: Datasets, recipe: Recipe, limit: int | None = None) -> None:
    """Refuses a validation set on which nothing could be scored."""
    declared = {counts["name"]: counts["classes"] for counts in datasets.counts if counts["role"] == "val"}
    is_chosen = recipe.job.data.classes or not datasets.train_fingerprint  # or they are a trained model's
    known = datasets.classes if is_chosen else labels.used_classes(datasets.train) or datasets.classes
    for val in datasets.val if tasks.object_tasks(recipe.tasks) else ():
        own = list(declared.get(val.name, ()))
        if own and not any(label is not None for label in labels.positions_in(known, own)):
            raise InputError(
                f"The validation set '{val.name}' has the classes {some(own, 8)}, and the model has {some(known, 8)}. "
                f"Give the set a `rename`, such as {{{own[0]}: {known[0]}}}, or name another set."
            )
        if not val.records.boxes_per_class().any():
            causes = "".join(f"\n{problem}" for problem in datasets.problems if problem.kind in _LOST_OBJECTS)
            fix = "Remove it, or raise data.limit" if limit else "Check its labels, or remove it"
            raise InputError(f"The validation set '{val.name}' has no objects to score. {fix}.{causes}")
