"""The model to score, predict with or export: a run's trained weights, or a job's starting weights."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from detectron2.data import MetadataCatalog
from torch import nn

from raydet.config import zoo
from raydet.config.builder import Builder
from raydet.config.opening import builder_for, open_config
from raydet.config.traits import ModelTraits
from raydet.data import metadata
from raydet.data.datasets import Datasets
from raydet.data.labels import positions_in
from raydet.data.metadata import DataMetadata
from raydet.engine.assembly import scoring_rules
from raydet.engine.smoke_test import smoke_test
from raydet.evaluation.rules import ScoringRules
from raydet.inference.saved_run import SavedRun, with_test_as_val
from raydet.job import jobfile, targets
from raydet.job.schema import Job
from raydet.model import class_prior, state
from raydet.model.speed import tuning
from raydet.model.speed.gpu import default_device
from raydet.run.earlier import begun_recipe
from raydet.run.inherited import check_classes
from raydet.run.recipe import with_recipe
from raydet.run.resolve import Resolver, unset_values
from raydet.store.weights import deserialise, serialise
from raydet.utils import paths
from raydet.utils.errors import InputError, some
from raydet.weights.starting import Loaded, load_starting_weights

Source = str | os.PathLike[str] | Job


@dataclass(frozen=True)
class OpenedModel:
    """A model's job and serialised weights, and its data where that was read."""

    job: Job
    builder: Builder
    traits: ModelTraits
    weights: bytes
    datasets: Datasets | None = None
    run: SavedRun | None = None  # unless it is a job's starting weights
    about: dict[str, Any] = field(default_factory=dict)  # what the run wrote beside the weights
    notes: tuple[str, ...] = ()  # warnings about how it is scored

    @property
    def run_folder(self) -> str | None:
        """The folder of its run, or the one that its job would train into. None for a weights file on its own."""
        if not self.run:
            return self.job.folder
        if not self.run.weights_file:
            return self.run.place
        beside = paths.parent(self.run.weights_file)
        return beside if paths.is_file(paths.join(beside, "run.json")) else None

    @property
    def scoring_rules(self) -> ScoringRules:
        """What its detections are scored by."""
        return scoring_rules(self.job, self.builder, self.traits)

    def with_job(self, job: Job) -> Self:
        """The same weights, run with other settings."""
        return replace(self, job=job, builder=self.builder.refitted(job))

    def for_prediction(self, device: torch.device, is_tuned: bool = True) -> nn.Module:
        """The model in fp32, with the class prior in its biases. An export's runtime has its own ways to be fast."""
        model = self.builder.build_model(device)
        state.load_weights(model, deserialise(self.weights))
        if is_tuned:
            tuning.tune(model, device, "fp32", self.job.training.channels_last)
        strength = self.job.evaluation.class_prior
        if strength != "auto":  # which was never fitted
            class_prior.correct(model, self.builder.data_metadata.images_per_class, strength)
        return model.eval()


def is_job(source: Source) -> bool:
    """Whether it is a job or a job file, and not a run or its weights."""
    if isinstance(source, Job):
        return True
    return paths.suffix(os.fspath(source)) in (".yaml", ".yml") and not paths.is_folder(os.fspath(source))


@metadata.lending_names()
def open_model(
    source: Source,
    which: str | None,
    say: Callable[[str], None],
    overrides: jobfile.Overrides = (),
    for_scoring: bool = False,
    on_test: bool = False,
) -> OpenedModel:
    """`which` chooses between a run's `best` and `final` weights. `say` hears what the user should know."""
    if isinstance(source, Job) or is_job(source):
        if which:
            raise InputError(f"A job has no {which} weights, only its starting ones. Name the run's folder instead.")
        job = jobfile.override(source, overrides) if isinstance(source, Job) else jobfile.load_job(source, overrides)
        job = jobfile.make_absolute(job)
        opened = _from_job(with_test_as_val(job, "The job") if on_test else job, for_scoring, on_test, say)
    else:
        run = SavedRun.open(source)
        job, builder, datasets = run.for_scoring(overrides, on_test) if for_scoring else (run.job, run.builder(), None)
        weights, about = run.read_weights(which)
        opened = OpenedModel(job, builder, builder.config.traits, bytes(serialise(weights)), datasets, run, about)
    opened = _with_fitted_prior(opened, on_test)
    builder, datasets = opened.builder, opened.datasets
    if for_scoring and datasets and (opened.traits.has_evaluator or opened.traits.has_test_augmentation):
        metadata.register(builder.data_metadata, datasets)
        without_training = replace(datasets, train=datasets.train.take(datasets.train.objects.image[:0]))
        model = builder.ready_model(opened.weights, default_device())
        found = smoke_test(opened.job, builder, opened.traits, without_training, model)
        return replace(opened, traits=found.traits, notes=tuple(found.notes))
    return opened


def _with_fitted_prior(opened: OpenedModel, on_test: bool) -> OpenedModel:
    """`class_prior: auto` becomes the strength that was fitted for these weights. A test set never fits it."""
    job = opened.job
    fitted = opened.about.get("class_prior")
    if job.evaluation.class_prior != "auto":
        return opened
    was_fitted = opened.run is not None and opened.run.job.evaluation.class_prior == "auto" and fitted is not None
    if not was_fitted and opened.datasets and not on_test:
        return opened
    evaluation = job.evaluation.model_copy(update={"class_prior": fitted or 0})
    return opened.with_job(job.model_copy(update={"evaluation": evaluation}))


def _from_job(job: Job, for_scoring: bool, on_test: bool, say: Callable[[str], None]) -> OpenedModel:
    job = with_recipe(job, begun_recipe(job.folder))
    targets.import_project(job)
    if for_scoring and not job.data.val and not any(dataset.holdout for dataset in job.data.train):
        own_sets = () if job.data.train else open_config(job).defaults.val_sets
        if not own_sets:
            raise InputError("The job has no validation data. Name some: 'data.val=[{path: val.json}]'")
        job = jobfile.override(job, {"data.val": [{"catalog": name} for name in own_sets]})
    opened, loaded = _with_data(job, for_scoring, on_test) if job.data.train or job.data.val else _without_data(job)
    if loaded.head_size is None and not loaded.is_whole:
        say("The starting weights hold no trained head, so the detections mean nothing. Set model.weights.")
    for note in loaded.notes:
        say(note)
    return opened


@metadata.lending_names()
def _load(job: Job, builder: Builder, datasets: Datasets | None) -> tuple[OpenedModel, Loaded]:
    metadata.register(builder.data_metadata, datasets)
    model = builder.build_model(torch.device("cpu"))
    loaded = load_starting_weights(model, job, builder, datasets.classes_by_id if datasets else ())
    weights = bytes(serialise(state.cpu_copy(model.state_dict())))
    return OpenedModel(job, builder, builder.config.traits, weights, datasets), loaded


def _with_data(job: Job, for_scoring: bool, on_test: bool) -> tuple[OpenedModel, Loaded]:
    resolved = Resolver(for_training=False, scored="test" if on_test else "val" if for_scoring else None)(job)
    opened, loaded = _load(resolved.job, resolved.builder, resolved.datasets)
    if for_scoring:
        check_classes(resolved.job, loaded, resolved.datasets, resolved.builder.needs)
    classes, head = resolved.datasets.classes, loaded.head_classes or []
    if (
        for_scoring
        and head
        and not job.data.classes
        and not any(label is not None for label in positions_in(head, classes))
    ):
        raise InputError(
            f"The data has the classes {some(classes, 8)}, and the weights have {some(head, 8)}.\n"
            f"Give each set a `rename`, such as {{{classes[0]}: {head[0]}}}, or set model.rename, or train first."
        )
    if not job.data.classes and set(classes) < set(head):
        # A softmax over fewer classes would give other scores than the model gave when it was trained.
        return _with_data(jobfile.override(job, {"data.classes": head}), for_scoring, on_test)
    return opened, loaded


def _without_data(job: Job) -> tuple[OpenedModel, Loaded]:
    """The model keeps its pretrained classes. A first load finds out what they are."""
    job = Resolver().with_starting_recipe(job)

    def load(classes: list[str]) -> tuple[OpenedModel, Loaded]:
        config = open_config(job)
        config_set = next(iter(config.defaults.train_sets), "")
        known = MetadataCatalog.get(config_set).as_dict() if config_set else {}
        by_label = {label: class_id for class_id, label in known.get("thing_dataset_id_to_contiguous_id", {}).items()}
        ids = [
            by_label.get(label, label) if zoo.classes_of_set(config_set) == classes else label
            for label in range(len(classes))
        ]
        described = {key: known[key] for key in metadata.STORED_METADATA if key in known}
        pixel_range = None if job.data.pixel_range == "auto" else list(job.data.pixel_range)
        data_metadata = DataMetadata(classes, ids, [0] * len(classes), False, [], described, pixel_range)
        complete = jobfile.override(job, unset_values(job, config, None))
        builder = builder_for(config, complete, data_metadata)
        return _load(complete, builder, None)

    _, first = load(["unknown"])
    return load(list(job.data.classes or first.head_classes or map(str, range(first.head_size or 1))))
