"""Fills in what a job leaves unset, and checks it against its config and its data. Needs no Ray."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
import torch

from raydet.config.base import Config
from raydet.config.builder import Builder
from raydet.config.opening import builder_for, open_config
from raydet.config.presets import weights_of
from raydet.config.traits import ModelTraits
from raydet.data import datasets as loading
from raydet.data import labels, metadata
from raydet.data.checks.label_maps import NoLabelMaps
from raydet.data.checks.problems import Problem, Problems, raise_fatal
from raydet.data.datasets import Datasets
from raydet.data.metadata import DataMetadata
from raydet.data.sampling import image_weights
from raydet.data.sampling.user_sampler import UserSampler
from raydet.data.splits.leakage import SEEN
from raydet.data.splits.seen import Seen
from raydet.data.splits.stored_split import StoredSplit
from raydet.data.transforms.mirror import Mirror
from raydet.engine.assembly import scoring_rules
from raydet.engine.project.survey import survey
from raydet.engine.smoke_test import let_everything_through
from raydet.evaluation.label_maps import with_segments
from raydet.evaluation.rules import ScoringRules
from raydet.job import jobfile, targets
from raydet.job.metrics import is_score, is_validation_loss
from raydet.job.schema import Job, flatten
from raydet.loggers import wandb_run
from raydet.run import box_supervision, own_code
from raydet.run.ancestry import seen_by
from raydet.run.architecture import TrainedModel, with_architecture_of
from raydet.run.describe import describe_model, with_data
from raydet.run.earlier import EarlierRun, settled_by
from raydet.run.inherited import classes_in, inherited_classes
from raydet.run.metric import check_metric, find_mode
from raydet.run.recipe import by_the_recipe, with_recipe
from raydet.store.folds import read_folds
from raydet.store.run import ResolvedRun
from raydet.store.weights import StoredClasses
from raydet.tasks import choosing, object_tasks
from raydet.utils import paths
from raydet.utils.errors import InputError, some
from raydet.utils.seeds import seeded
from raydet.weights.starting import fetched

_MOST_EVALUATIONS = 1_000_000
_LOST_OBJECTS = ("no_label_file", "only_crowds", "unlisted_class", "empty_box", "unread_shape", SEEN)


@dataclass(frozen=True)
class ResolvedJob:
    """A job with nothing left unset, its data, and the builder of its model."""

    job: Job
    builder: Builder
    traits: ModelTraits
    datasets: Datasets
    image_weights: np.ndarray  # how often each training image is drawn, unless the job names a sampler
    image_factors: np.ndarray | None  # the part of that which is the project's own loader's
    job_values: dict[str, Any]  # those that an earlier start of the run has stored
    has_begun: bool = False  # whether such a start has settled its classes and its split

    def with_job(self, job: Job) -> Self:
        """For a job that differs in nothing that decides its data."""
        return replace(self, job=job, builder=self.builder.refitted(job))

    @property
    def scoring_rules(self) -> ScoringRules:
        """What its detections are scored by."""
        return scoring_rules(self.job, self.builder, self.traits)

    @cached_property
    def run(self) -> ResolvedRun:
        """All that can change the result, as plain data."""
        model = replace(describe_model(self.job, self.builder, self.traits.tasks), job_values=self.job_values)
        return with_data(model, self.builder, self.datasets, self.image_weights, self.eval_steps)

    @property
    def steps(self) -> int:
        assert self.job.training.steps
        return self.job.training.steps

    @cached_property
    def sampling_summary(self) -> dict[str, Any]:
        """The classes' and sources' shares before and after sampling. Making it checks a sampler of the user's."""
        drawn = self.image_weights
        if self.job.sampling.sampler:
            drawn = UserSampler(self.job, self.datasets.train, self.image_weights).survey()
        return image_weights.summarise(with_segments(self.datasets.train, self.builder.data_metadata), drawn)

    @property
    def eval_steps(self) -> list[int]:
        schedule = self.job.evaluation.schedule
        epoch = self.job.epoch_steps(len(self.datasets.train))
        if not schedule:
            return []
        stretches = schedule.due_steps(self.steps, epoch)
        if (count := sum(map(len, stretches))) > _MOST_EVALUATIONS:
            raise InputError(f"evaluation.schedule comes to {count:,} evaluations. Raise its `every`.")
        return [*chain.from_iterable(stretches), self.steps]


class Resolver:
    """Reads each distinct `data` section once, however many jobs it resolves."""

    def __init__(self, thorough: bool = False, for_training: bool = True, scored: str | None = "val") -> None:
        """`scored` says what the jobs' validation sets stand for: `val`, `test`, or None if they are not scored."""
        self._thorough = thorough
        self._for_training = for_training
        self._scored = scored
        self._tasks: dict[str, tuple[str, ...] | None] = {}
        self._needs_shapes: dict[str, bool] = {}
        self._modes: dict[str, str | None] = {}
        self._classes: dict[str, StoredClasses] = {}  # by starting weights
        self._trained: dict[str, TrainedModel | None] = {}  # by those
        self._seen: dict[str, Seen] = {}  # by those, or by a run's folder
        self.read: dict[str, Datasets] = {}  # another process can be given these, and then reads no file

    def __call__(self, job: Job, earlier: EarlierRun | None = None) -> ResolvedJob:
        """`earlier` is the run that the job goes on with."""
        resolved = self.despite_problems(job, earlier)
        raise_fatal(resolved.datasets.problems)
        return resolved

    @metadata.lending_names()
    def despite_problems(self, job: Job, earlier: EarlierRun | None = None) -> ResolvedJob:
        job_values = earlier.resolved.job_values if earlier else {}
        if job_values:
            job = jobfile.override(job, _where_unset(job, job_values))
        job = with_recipe(job, earlier.recipe) if earlier else self.with_starting_recipe(job)
        targets.import_project(job)
        config = self._open(job)
        if not job.data.train and self._for_training:
            job = _with_the_configs_data(job, config)
        config, datasets = self._with_its_data(job, config, earlier)
        if not len(datasets.train) and self._for_training:
            raise_fatal(datasets.problems)
        config = _with_scorable_tasks(config, datasets)
        complete = jobfile.override(job, unset_values(job, config, datasets))
        complete = _without_held_out_sources(complete, datasets)
        stored_values = earlier.resolved.config_values if earlier else None
        builder = builder_for(config, complete, DataMetadata.of(datasets), stored_values, datasets.mirror)
        metadata.register(builder.data_metadata, datasets)
        _check_scoring(complete, config.traits, datasets)
        builder.augmenter()
        problems = _crowded_images(datasets, builder.detection_limit)
        factors = None
        if self._for_training and all(problem.severity != "error" for problem in datasets.problems):
            complete, builder, factors = _with_own_code(job, complete, builder, datasets, earlier)
            if not builder.own.loader:
                problems += _flips(builder, datasets, is_chosen=job.data.mirror is not None)
            complete = self._with_mode(complete, builder, datasets, earlier)
        if problems:
            datasets = replace(datasets, problems=(*datasets.problems, *problems))
        weights = np.ones(0)
        if self._for_training:
            weights = image_weights.image_weights(datasets.train, complete.sampling, factors)
        return ResolvedJob(complete, builder, config.traits, datasets, weights, factors, job_values, bool(earlier))

    def with_starting_recipe(self, job: Job) -> Job:
        """The job with its own recipe or today's, and in it the architecture that its starting weights have."""
        job = with_recipe(job)
        if not job.recipe or not job.recipe.backbone:
            return job
        source = weights_of(job, {}) or ""
        if source not in self._trained:
            self._trained[source] = TrainedModel.of(source if self._thorough else fetched(source))
        return with_architecture_of(self._trained[source], job)

    def _open(self, job: Job) -> Config:
        """A project's model is asked what it returns, since that decides what it needs of the data."""
        config = open_config(job)
        if not config.traits.has_foreign_architecture:
            return config
        if repr(job.model) not in self._tasks:
            self._tasks[repr(job.model)] = _tasks_of_the_model(config)
        return config.scored_as(self._tasks[repr(job.model)] or config.traits.tasks)

    def _with_its_data(self, job: Job, config: Config, earlier: EarlierRun | None) -> tuple[Config, Datasets]:
        """Where the data lacks labels that the config suggests, a project's code is asked for no more than it uses."""
        try:
            datasets = self._load(job, config, earlier)
        except NoLabelMaps:
            objects = [task.name for task in object_tasks(config.traits.tasks)]
            if not (objects and config.traits.has_foreign_architecture):
                raise
            config = config.scored_as(objects)
            datasets = self._load(job, config, earlier)
        # A config may switch on masks that neither the model predicts nor the data has.
        unseen = [task for task in config.needs.project_shapes if task.name not in config.traits.tasks]
        if unused := {task.name for task in unseen if task.is_absent_from(datasets.all_records)}:
            config = config.needing(tasks=tuple(name for name in config.needs.tasks if name not in unused))
            datasets = self._load(job, config, earlier)
        if self._for_training and box_supervision.costs_images(job, config.needs, datasets):
            return self._with_boxes_alone(job, config, earlier) or (config, datasets)
        return config, datasets

    def _with_boxes_alone(self, job: Job, config: Config, earlier: EarlierRun | None) -> tuple[Config, Datasets] | None:
        """With the images whose objects lack a mask, if the project's code can train on those."""
        lenient = config.needing(learns_from_boxes=True)
        whole = self._load(job, lenient, earlier)
        key = repr((job.model, job.data, bool(job.validation_loss)))
        if key not in self._needs_shapes:
            complete = jobfile.override(job, unset_values(job, lenient, whole))
            builder = builder_for(lenient, complete, DataMetadata.of(whole), mirror=whole.mirror)
            self._needs_shapes[key] = box_supervision.needs_shapes(job, builder, whole)
        return None if self._needs_shapes[key] else (lenient, whole)

    def _load(self, job: Job, config: Config, earlier: EarlierRun | None) -> Datasets:
        data = job.data
        if earlier:
            settled = settled_by(earlier.job, earlier.resolved, earlier.images, self._seen_by(earlier.folder, config))
            if data.pixel_range == "auto" and (stored := earlier.resolved.facts.get("pixel_range")):
                data = data.model_copy(update={"pixel_range": tuple(stored)})
        else:
            source = job.model.weights or config.defaults.weights
            if not self._thorough:  # `raydet check` downloads nothing
                source = fetched(source)
            if source not in self._classes:
                self._classes[source] = classes_in(source)
            folds = read_folds(data.folds_file) if data.fold and data.folds_file else {}
            seen = self._seen_by(source, config).handed_on() if self._scored else Seen()
            settled = StoredSplit(inherited_classes(self._classes[source], job), seen, folds, self._scored == "test")
        key = repr((data, config.needs, settled))
        if key not in self.read:
            self.read[key] = loading.load(data, config.needs, self._thorough, settled, self._for_training)
        return self.read[key]

    def _seen_by(self, source: str, config: Config) -> Seen:
        if source not in self._seen:
            self._seen[source] = seen_by(source, config.needs)
        return self._seen[source]

    def _with_mode(self, job: Job, builder: Builder, datasets: Datasets, earlier: EarlierRun | None) -> Job:
        metric = job.evaluation.best.metric
        if not metric or job.evaluation.best.mode:
            return job
        key = repr((metric, job.model, job.hooks, job.validation_loss, job.evaluation.evaluator))
        if key not in self._modes:
            self._modes[key] = find_mode(metric, job, builder, datasets)
        mode = self._modes[key]
        if not mode and earlier and earlier.job.evaluation.best.metric == metric:
            mode = earlier.job.evaluation.best.mode
        if not mode:
            raise InputError(
                f"evaluation.best.metric is '{metric}', and raydet cannot tell whether more or less of it is better. "
                "Set evaluation.best.mode to max or min."
            )
        return jobfile.override(job, {"evaluation.best.mode": mode})


def _with_own_code(
    written: Job, job: Job, builder: Builder, datasets: Datasets, earlier: EarlierRun | None
) -> tuple[Job, Builder, np.ndarray | None]:
    """The job and its builder once the project has been looked at, and how often its loader draws each image."""
    with builder.recording_reads():
        own, sampling = survey(job, builder, datasets)
    builder = builder.running(own)
    values = own_code.unused_defaults(written, own)
    own_code.require_fitting_keys(jobfile.override(job, values), builder, datasets)
    if own.step:
        values |= own_code.as_its_script_runs(job)
    if own.best and datasets.val and not written.evaluation.best.metric:
        values["evaluation.best.metric"], values["evaluation.best.mode"] = own.best
    # A trainer class's own repeat factors replace the config's threshold. The job's comes on top.
    if sampling.has_own_repeats and written.sampling.repeat_threshold is None:
        values["sampling.repeat_threshold"] = (earlier and earlier.job.sampling.repeat_threshold) or 0
    if values:
        job = jobfile.override(job, values)
        builder = builder.refitted(job)
    return job, builder, sampling.factors


def _tasks_of_the_model(config: Config) -> tuple[str, ...] | None:
    """From its output for an image of noise. None where it needs real data or a GPU: the dry run then tells."""
    with suppress(Exception), seeded(0), torch.no_grad():
        model = config.model_from(config.cfg, torch.device("cpu")).eval()
        let_everything_through(model)
        return choosing.tasks_in(
            model([{"image": torch.randint(256, (3, 256, 256), dtype=torch.uint8), "height": 256, "width": 256}])[0]
        )
    return None


def _with_scorable_tasks(config: Config, datasets: Datasets) -> Config:
    """A project's model may use label maps in any way. detectron2's own need the labels that they are built for."""
    is_foreign = config.traits.has_foreign_architecture
    own_task = config.traits.tasks[-1:]
    learns_unlabelled_shapes = config.needs.project_shapes and choosing.without_labels(own_task, datasets)
    if is_foreign or learns_unlabelled_shapes:
        config = config.scored_as(choosing.scorable(config.traits.tasks, datasets))
    choosing.require_labels(config.traits.tasks, datasets, is_foreign)
    return config


def _without_held_out_sources(job: Job, datasets: Datasets) -> Job:
    """A fold may hold all the images of a source that has a share."""
    if not job.data.fold or not isinstance(shares := job.sampling.balance, dict):
        return job
    held = {source for val in datasets.val for source in val.records.sources} - set(datasets.train.sources)
    balance = {source: share for source, share in shares.items() if source not in held}
    return job.model_copy(update={"sampling": job.sampling.model_copy(update={"balance": balance})})


def _with_the_configs_data(job: Job, config: Config) -> Job:
    if not config.defaults.train_sets:
        raise InputError("data.train is missing. Add it, such as `train: [{path: train.json}]`.")
    val = {} if job.data.val else {"data.val": [{"catalog": name} for name in config.defaults.val_sets]}
    return jobfile.override(job, {"data.train": [{"catalog": name} for name in config.defaults.train_sets], **val})


def unset_values(job: Job, config: Config, datasets: Datasets | None) -> dict[str, Any]:
    """As overrides: the default of each key that the job leaves unset, and the recipe that keeps them."""
    values, recipe = by_the_recipe(job, todays_defaults(job, config, datasets))
    if config.defaults.is_schedule_chosen:
        values.pop("training.scheduler", None)
    return _where_unset(job, values) | {"recipe": recipe}


def todays_defaults(job: Job, config: Config, datasets: Datasets | None) -> dict[str, Any]:
    """By key, also for the keys that the job sets. Every default that raydet chooses for a job belongs here."""
    defaults = config.defaults
    training = job.training
    batch_size = training.batch_size or defaults.batch_size
    steps = training.steps or defaults.steps
    if training.epochs and datasets and len(datasets.train):
        steps = math.ceil(round(training.epochs * math.ceil(len(datasets.train) / batch_size), 6))
    values: dict[str, Any] = {
        "seed": defaults.seed,
        "wandb.project": wandb_run.default_project(),
        "model.weights": defaults.weights or "none",
        "training.steps": steps,
        "training.batch_size": defaults.batch_size,
        "training.lr": defaults.lr,
        "training.optimizer": defaults.optimizer,
        "training.scheduler": defaults.scheduler,
        "training.clip_norm": defaults.clip_norm,
        "sampling.repeat_threshold": defaults.repeat_threshold,
        "sampling.balance": defaults.balance,
        "checkpoint.every": defaults.checkpoint_every or None,
    }
    if datasets and datasets.val:
        metric = job.evaluation.best.metric or choosing.main_score(config.traits.tasks, datasets)
        values["evaluation.schedule"] = {"every": defaults.eval_every or steps}
        values["evaluation.best.metric"] = metric
    return values


def _where_unset(job: Job, values: dict[str, Any]) -> dict[str, Any]:
    present = flatten(job.as_dict())
    return {
        key: value for key, value in values.items() if not any(f"{name}.".startswith(f"{key}.") for name in present)
    }


def _crowded_images(datasets: Datasets, most: int) -> Problems:
    """Objects beyond a limit that the job has chosen count as missed, however good the model is."""
    problems = Problems()
    for val in datasets.val:
        counts = val.records.objects_per_image()
        problems.add(
            "too_many_objects",
            val.name,
            f"{{n}} [image has|images have] more objects than the {most} detections that are scored, which lowers AP. "
            f"Set evaluation.max_detections to {metadata.detections_needed(counts.max())} or more",
            [paths.name(val.records.file(index)) for index in np.flatnonzero(counts > most).tolist()],
        )
    return problems


def _flips(builder: Builder, datasets: Datasets, is_chosen: bool) -> Problems:
    """Says which flips are off, and which classes the others swap, unless that `is_chosen` in `data.mirror`."""
    problems = Problems()
    if datasets.mirror == Mirror():
        return problems
    with builder.recording_reads():
        flips = builder.flips()
    for axis, flip in flips:
        if flip.why_not:
            problems.append(Problem("no_flip", "warning", "", 1, f"There is no {axis} flip, as {flip.why_not}."))
        elif not is_chosen:
            pairs = [f"{datasets.classes[one]} and {datasets.classes[other]}" for one, other in flip.classes]
            message = f"A {axis} flip swaps {{n}} [pair|pairs] of classes. If that is wrong, set data.mirror"
            problems.add("mirrored_classes", "", message, pairs)
    return problems


def _check_scoring(job: Job, traits: ModelTraits, datasets: Datasets) -> None:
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
    require_objects(datasets, traits.tasks, bool(job.data.classes), job.data.limit)
    if best.metric == "total_val_loss" and not job.validation_loss:
        raise InputError("evaluation.best.metric is total_val_loss, so add a `validation_loss` section.")
    check_metric(str(best.metric), job, traits, datasets)


def require_objects(datasets: Datasets, scored: Sequence[str], are_chosen: bool, limit: int | None = None) -> None:
    """Refuses a validation set on which none of the `scored` tasks could be. `are_chosen` is said of the classes."""
    declared = {counts["name"]: counts["classes"] for counts in datasets.counts if counts["role"] == "val"}
    is_chosen = are_chosen or not datasets.train_fingerprint  # or they are a trained model's
    known = datasets.classes if is_chosen else labels.used_classes(datasets.train) or datasets.classes
    for val in datasets.val if object_tasks(scored) else ():
        present = list(declared.get(val.name, ()))
        if present and not any(label is not None for label in labels.positions_in(known, present)):
            raise InputError(
                f"The validation set '{val.name}' has the classes {some(present, 8)}, "
                f"and the model has {some(known, 8)}.\nGive the set a `rename`, such as {{{present[0]}: {known[0]}}}, "
                "or name another set."
            )
        if not val.records.boxes_per_class().any():
            causes = "".join(f"\n{problem}" for problem in datasets.problems if problem.kind in _LOST_OBJECTS)
            fix = "Remove it, or raise data.limit" if limit else "Check its labels, or remove it"
            raise InputError(f"The validation set '{val.name}' has no objects to score. {fix}.{causes}")
