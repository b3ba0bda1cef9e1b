"""Builds and runs every part of a job once on the driver, so that a mistake is reported before workers start."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from raydet.config.builder import Builder
from raydet.config.hub_models import TransformersBuilder
from raydet.config.traits import ModelTraits
from raydet.data import metadata
from raydet.data.records import Records
from raydet.data.transforms.geometry import IGNORED_REGIONS
from raydet.data.transforms.mapper import FastMapper
from raydet.engine.smoke_step import build_optimizer
from raydet.engine.smoke_test import smoke_test_on_the_driver
from raydet.install.uncompiled import HOW_TO_GET_IT
from raydet.job import targets
from raydet.job.schema import Job
from raydet.job.targets import blame
from raydet.loggers import require_accepted
from raydet.model import class_prior, state
from raydet.model.losses.detector import BatchedDetector
from raydet.model.speed import gpu, tuning
from raydet.run.inherited import check_classes
from raydet.run.metric import check_metric
from raydet.run.own_code import what_is_run
from raydet.run.resolve import ResolvedJob
from raydet.store.weights import serialise
from raydet.utils import private
from raydet.utils.errors import InputError, some, suggest
from raydet.utils.secrets import redact
from raydet.weights.starting import load_starting_weights

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class DryRun:
    """What a dry run gave."""

    traits: ModelTraits
    weights: bytes | None  # the starting ones, if they were asked for
    notes: tuple[str, ...]  # what the user should know


@metadata.lending_names()
def dry_run(resolved: ResolvedJob, with_weights: bool = True, was_tried: bool = False) -> DryRun:
    """Builds every part, takes a step and predicts.

    Args:
        resolved: The job and its data.
        with_weights: Whether to load the starting weights, which a resumed run does not need.
        was_tried: Whether a sweep has tried these settings. A model with no parts of the user's is then only built.
    """
    notes = what_is_run(resolved.job, resolved.builder.own)
    try:
        return _dry_run(resolved, with_weights, was_tried, notes)
    except InputError as error:
        known = [*notes, *resolved.builder.config.project.unhonoured()]
        if known:
            error.args = (redact("\n  ".join([f"{error}\nWhat may explain it:", *known])),)
        raise


def _dry_run(resolved: ResolvedJob, with_weights: bool, was_tried: bool, notes: list[str]) -> DryRun:
    """It adds to `notes` as it goes, the worst first: what changes the method, the weights, and then the scores."""
    job = resolved.job
    builder = resolved.builder
    datasets = resolved.datasets
    metadata.register(builder.data_metadata, datasets)
    _check_hooks_and_loggers(job)
    _ = resolved.sampling_summary  # which checks a sampler of the user's
    with builder.recording_reads():
        model = starting_model(job, builder, notes.append) if with_weights else builder.build_model(_CPU)
    weights = None
    if with_weights:
        loaded = load_starting_weights(model, job, builder, datasets.classes_by_id)
        if not resolved.has_begun:
            check_classes(job, loaded, datasets, builder.needs)
        notes += loaded.notes
        weights = bytes(serialise(state.cpu_copy(model.state_dict())))
    traits = replace(resolved.traits, needs_gpu=bool(gpu.deformable_layers(model)))
    if traits.needs_gpu and not private.detectron2_is_compiled():
        raise InputError(f"{job.model.config} has deformable convolutions. {HOW_TO_GET_IT}")
    if gpu.has_rotated_layers(model) and not private.detectron2_is_compiled():
        raise InputError(f"{job.model.config} has RRPN or RROIHeads, unlike raydet/rotated_r18. {HOW_TO_GET_IT}")
    has_own_parts = traits.has_evaluator or builder.own.names or tuning.foreign_layers(model)
    if was_tried and not (has_own_parts or traits.has_test_augmentation):
        return DryRun(traits, weights, tuple(notes))
    if job.evaluation.class_prior:
        class_prior.class_layers(model)
    _explain_loop(job, builder, model, notes.append)
    with builder.recording_reads():
        found = smoke_test_on_the_driver(job, builder, traits, datasets, model, resolved.image_factors)
    _check_compile(job, model)
    notes += builder.unhonoured(builder.own.source)
    _explain_ignored_regions(builder, datasets.train, model, notes.append)
    notes += [*found.notes, *builder.config.project.unhonoured()]
    _explain_precision(job, builder, model, notes.append)
    if job.evaluation.best.metric and not found.traits.needs_workers:
        check_metric(job.evaluation.best.metric, job, found.traits, datasets, found.scalars)
    return DryRun(found.traits, weights, tuple(notes))


def starting_model(job: Job, builder: Builder, say: Callable[[str], None]) -> nn.Module:
    """Where the config names no weights, its backbone may fetch its own, as it would under the project's script."""
    if job.model.weights != "none" or builder.config.defaults.weights:
        return builder.build_model(_CPU)
    try:
        return builder.build_model(_CPU, may_download=True)
    except InputError as error:
        model = builder.build_model(_CPU)
        say(f"The backbone could not fetch its own pretrained weights, so it starts from random ones: {error}")
        return model


def _check_hooks_and_loggers(job: Job) -> None:
    for target in job.hooks:
        signature = inspect.signature(targets.find(target))
        with blame(f"hooks: '{target.target}' does not take these arguments"):
            signature.bind(**({"cfg": None} if "cfg" in signature.parameters else {}) | target.arguments)
    require_accepted(job)


def _check_compile(job: Job, model: nn.Module) -> None:
    if not (backend := job.training.compile):
        return
    if backend is not True and backend not in (known := torch.compiler.list_backends(())):
        raise InputError(f"training.compile: torch has no backend '{backend}'. {suggest(backend, known)}")
    if not isinstance(model, BatchedDetector):
        raise InputError(
            "training.compile needs the batched losses, which this job does not use.\nRemove it, or for "
            "detectron2's RetinaNet, FCOS or R-CNN with a backbone of your own set training.batched_losses: true."
        )


def _explain_precision(job: Job, builder: Builder, model: nn.Module, say: Callable[[str], None]) -> None:
    foreign = tuning.foreign_layers(model)
    is_said = builder.own.step or isinstance(builder, TransformersBuilder)
    if foreign and job.training.precision == "auto" and not is_said:
        choice = "on: mixed precision, where the hardware has it" if builder.config.script.amp else "off: fp32"
        say(
            f"The model has layers of its own ({some(foreign)}), so its precision follows the config's "
            f"AMP, which is {choice}."
        )


def _explain_loop(job: Job, builder: Builder, model: nn.Module, say: Callable[[str], None]) -> None:
    """With no trainer class to look into, raydet cannot know what the project's script does differently."""
    has_own_layers = bool(tuning.foreign_layers(model)) and bool(job.imports or job.model.setups)
    if job.model.trainer or not (builder.config.traits.has_foreign_architecture or has_own_layers):
        return
    built = build_optimizer(builder, model)
    optimizer = type(built).__name__
    schedule = builder.schedule_name(builder.build_schedule(built))
    precision: str = job.training.precision
    if precision == "auto":
        precision = "mixed precision" if builder.config.script.amp else "fp32"
    say(
        f"Your model is trained by raydet's loop, with {optimizer} at lr {job.training.lr:g}, the schedule "
        f"{schedule} and {precision}.\nNothing that is written into your script's own loop is run.\n"
        "To bring that along, use hooks, training.optimizer or training.scheduler."
    )


def _explain_ignored_regions(builder: Builder, train: Records, model: nn.Module, say: Callable[[str], None]) -> None:
    """Only raydet's mapper hands them on, and only its losses leave them out. Omni3D's heads have their own way."""
    count = int(np.count_nonzero(~train.objects.is_single()))
    if not count or train.keeps_ignored:
        return
    if not isinstance(model, BatchedDetector):
        cause = "this model trains with its own losses"
    elif builder.own.loader or not isinstance(builder.mapper(is_train=True), FastMapper):
        cause = f"the mapper is your own, unless it gives their boxes as `{IGNORED_REGIONS}`"
    else:
        return
    say(f"Training takes crowds and ignored regions ({count:,}) for background, as detectron2 does, since {cause}.")
