"""Builds and runs every part of a job once on the driver, so that a mistake is reported before workers start."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from raydet.config.build import build_model
from raydet.config.builder import Builder
from raydet.config.hub_models import TransformersBuilder
from raydet.config.traits import ModelTraits
from raydet.data import metadata
from raydet.data.datasets import Datasets
from raydet.data.records import Records
from raydet.data.transforms.geometry import IGNORED_REGIONS
from raydet.data.transforms.mapper import FastMapper
from raydet.engine.smoke_test import Findings, needs_workers, smoke_test
from raydet.install.uncompiled import HOW_TO_GET_IT
from raydet.job import targets
from raydet.job.schema import Job
from raydet.job.targets import blame
from raydet.loggers import require_accepted
from raydet.model import class_prior, state
from raydet.model.losses.detector import BatchedDetector
from raydet.model.speed import gpu, tuning
from raydet.run.metric import check_metric
from raydet.run.resolve import ResolvedJob
from raydet.store.weights import serialise
from raydet.utils import private
from raydet.utils.errors import InputError, some, suggest
from raydet.weights.starting import load_starting_weights

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class DryRun:
    """What trying a job out gave."""

    traits: ModelTraits
    weights: bytes | None  # the starting ones, if they were asked for


def dry_run(
    resolved: ResolvedJob, say: Callable[[str], None], with_weights: bool = True, skip_if_stock: bool = False
) -> DryRun:
    """Builds every part, takes a step and predicts. `say` hears what the user should know.

    With `skip_if_stock`, a model that has no layers of the user's own is only built.
    """
    job, builder, datasets = resolved.job, resolved.builder, resolved.datasets
    metadata.register(builder.data_metadata, datasets)
    _check_hooks_and_loggers(job)
    with builder.recording_reads():
        model = starting_model(builder, say) if with_weights else build_model(builder, _CPU)
    weights = None
    if with_weights:
        for note in load_starting_weights(model, builder, datasets.classes_by_id).notes:
            say(note)
        weights = bytes(serialise(state.cpu_copy(model.state_dict())))
    builder = builder.with_traits(replace(builder.traits, needs_gpu=bool(gpu.deformable_layers(model))))
    if builder.traits.needs_gpu and not private.detectron2_is_compiled():
        raise InputError(f"{job.model.config} has deformable convolutions. {HOW_TO_GET_IT}")
    if skip_if_stock and not tuning.foreign_layers(model):
        return DryRun(builder.traits, weights)
    if job.evaluation.class_prior:
        class_prior.class_layers(model)
    _explain_precision(builder, model, say)
    with builder.recording_reads():
        found = _dry_run_here(builder, datasets, model)
    _check_compile(job, model)
    _explain_loop(builder, model, say)
    _explain_ignored_regions(builder, datasets.train, model, say)
    for note in [*found.notes, *builder.unhonoured()]:
        say(note)
    if job.evaluation.best.metric and not found.traits.needs_workers:
        check_metric(job.evaluation.best.metric, builder.with_traits(found.traits), datasets, found.scalars)
    return DryRun(found.traits, weights)


def starting_model(builder: Builder, say: Callable[[str], None]) -> nn.Module:
    """Where the config names no weights, its backbone may fetch its own, as it would under the project's script."""
    if builder.job.model.weights != "none" or builder.config.defaults.weights:
        return build_model(builder, _CPU)
    try:
        return build_model(builder, _CPU, may_download=True)
    except InputError as error:
        model = build_model(builder, _CPU)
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
            "training.compile needs the batched losses, which this job does not use. Remove it, or for "
            "detectron2's RetinaNet, FCOS or R-CNN with a backbone of your own set training.batched_losses: true."
        )


def _explain_precision(builder: Builder, model: nn.Module, say: Callable[[str], None]) -> None:
    foreign = tuning.foreign_layers(model)
    if foreign and builder.job.training.precision == "auto" and not isinstance(builder, TransformersBuilder):
        choice = "on: mixed precision, where the hardware has it" if builder.config.script.amp else "off: fp32"
        say(
            f"The model has layers of its own ({some(foreign)}), so its precision follows the config's "
            f"AMP, which is {choice}."
        )


def _explain_loop(builder: Builder, model: nn.Module, say: Callable[[str], None]) -> None:
    """With no trainer class to look into, raydet cannot know what the project's script does differently."""
    job = builder.job
    has_own_layers = bool(tuning.foreign_layers(model)) and bool(job.imports or job.model.setups)
    if job.model.trainer or not (builder.traits.has_foreign_architecture or has_own_layers):
        return
    built = builder.build_optimizer(model)
    optimizer, schedule = type(built).__name__, builder.schedule_name(builder.build_schedule(built))
    precision: str = job.training.precision
    if precision == "auto":
        precision = "mixed precision" if builder.config.script.amp else "fp32"
    say(
        f"Your model is trained by raydet's loop, with {optimizer} at a rate of {job.training.lr:g}, the schedule "
        f"{schedule} and {precision}. Nothing that is written into your script's own loop is run. "
        "To bring that along, use hooks, training.optimizer or training.scheduler."
    )


def _explain_ignored_regions(builder: Builder, train: Records, model: nn.Module, say: Callable[[str], None]) -> None:
    """Only raydet's mapper hands them on, and only its losses leave them out. Omni3D's heads have their own way."""
    count = int(np.count_nonzero(~train.objects.is_single()))
    if not count or train.keeps_ignored:
        return
    if not isinstance(model, BatchedDetector):
        cause = "this model trains with its own losses"
    elif not isinstance(builder.mapper(is_train=True), FastMapper):
        cause = f"the mapper is your own, unless it gives their boxes as `{IGNORED_REGIONS}`"
    else:
        return
    say(f"Training takes crowds and ignored regions ({count:,}) for background, as detectron2 does, since {cause}.")


def _dry_run_here(builder: Builder, datasets: Datasets, model: nn.Module) -> Findings:
    """The traits say if the model needs what only the workers have."""
    tuning.tune(model, _CPU, "fp32", builder.job.training.channels_last)
    try:
        return smoke_test(builder, datasets, model)
    except InputError as error:
        if not needs_workers(error):
            raise
    with blame("the optimizer or its schedule cannot be built"):
        builder.build_schedule(builder.build_optimizer(model))
    builder.mapper(is_train=True)  # so that the keys which it reads are known
    return Findings(replace(builder.traits, needs_workers=True))
