"""Builds and runs every part of a job once on the driver, so that a mistake is reported before workers start."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from raydet.data import metadata
from raydet.engine.dry_run import DryRun, dry_run, needs_workers
from raydet.job import targets
from raydet.job.schema import Job
from raydet.job.targets import blame
from raydet.model import gpu, state, tuning
from raydet.model.batched.detector import BatchedDetector
from raydet.model.build import build_model
from raydet.model.hub_models import TransformersRecipe
from raydet.model.recipe import Recipe
from raydet.model.weights import load_starting_weights
from raydet.preflight.metric import check_metric
from raydet.preflight.resolve import Resolved
from raydet.store.weights import serialise
from raydet.tracking.loggers import build_logger
from raydet.utils.errors import InputError, some, suggest

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class TryOut:
    """What trying a job out gave."""

    weights: bytes | None
    needs_gpu: bool
    needs_dry_run: bool = False  # on the workers, as the driver could not run the model

    def require_device(self, job: Job) -> None:
        if self.needs_gpu and not job.scaling.gpus_per_worker:
            raise InputError(f"{job.model.config} has deformable convolutions, which detectron2 trains on GPUs only.")


def try_out(
    resolved: Resolved, say: Callable[[str], None], with_weights: bool = True, skip_if_stock: bool = False
) -> TryOut:
    """Builds every part, takes a step and predicts. `say` hears what the user should know.

    With `skip_if_stock`, a model that has no layers of the user's own is only built.
    """
    job, recipe, datasets = resolved.job, resolved.recipe, resolved.datasets
    metadata.register(recipe.data_metadata, datasets)
    _check_hooks_and_loggers(job)
    with recipe.recording_reads():
        model = starting_model(recipe, say) if with_weights else build_model(recipe, _CPU)
    if with_weights:
        for note in load_starting_weights(model, recipe, datasets.classes_by_id).notes:
            say(note)
    weights = bytes(serialise(state.cpu_copy(model.state_dict()))) if with_weights else None
    needs_gpu = bool(gpu.deformable_layers(model))
    if skip_if_stock and not tuning.foreign_layers(model):
        return TryOut(weights, needs_gpu)
    _explain_precision(recipe, model, say)
    with recipe.recording_reads():
        found = _dry_run_here(resolved, model)
    _check_compile(job, model)
    _explain_loop(recipe, model, found, say)
    for note in [*(found.notes if found else ()), *recipe.unhonoured()]:
        say(note)
    if found and job.evaluation.best.metric:
        check_metric(job.evaluation.best.metric, recipe, datasets, found.scalars)
    return TryOut(weights, needs_gpu, needs_dry_run=found is None)


def starting_model(recipe: Recipe, say: Callable[[str], None]) -> nn.Module:
    """Where the config names no weights, its backbone may fetch its own, as it would under the project's script."""
    if recipe.job.model.weights != "none" or recipe.defaults.weights:
        return build_model(recipe, _CPU)
    try:
        return build_model(recipe, _CPU, may_download=True)
    except InputError as error:
        model = build_model(recipe, _CPU)
        say(f"The backbone could not fetch its own pretrained weights, so it starts from random ones: {error}")
        return model


def _check_hooks_and_loggers(job: Job) -> None:
    for target in job.hooks:
        signature = inspect.signature(targets.find(target))
        with blame(f"hooks: '{target.target}' does not take these arguments"):
            signature.bind(**({"cfg": None} if "cfg" in signature.parameters else {}) | target.arguments)
    for target in job.loggers:
        build_logger(target)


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


def _explain_precision(recipe: Recipe, model: nn.Module, say: Callable[[str], None]) -> None:
    foreign = tuning.foreign_layers(model)
    if foreign and recipe.job.training.precision == "auto" and not isinstance(recipe, TransformersRecipe):
        choice = "on: mixed precision, where the hardware has it" if recipe.amp else "off: fp32"
        say(
            f"The model has layers of its own ({some(foreign)}), so its precision follows the config's "
            f"AMP, which is {choice}."
        )


def _explain_loop(recipe: Recipe, model: nn.Module, found: DryRun | None, say: Callable[[str], None]) -> None:
    """With no trainer class to look into, raydet cannot know what the project's script does differently."""
    job = recipe.job
    has_own_layers = bool(tuning.foreign_layers(model)) and bool(job.imports or job.model.setups)
    if job.model.trainer or not (recipe.has_foreign_architecture or has_own_layers):
        return
    if found and found.optimizer:
        optimizer, schedule = found.optimizer, found.schedule
    else:
        built = recipe.build_optimizer(model)
        optimizer, schedule = type(built).__name__, recipe.schedule_name(recipe.build_schedule(built))
    precision: str = job.training.precision
    if precision == "auto":
        precision = "mixed precision" if recipe.amp else "fp32"
    say(
        f"Your model is trained by raydet's loop, with {optimizer} at a rate of {job.training.lr:g}, the schedule "
        f"{schedule} and {precision}. Nothing that is written into your script's own loop is run. "
        "To bring that along, use hooks, training.optimizer or training.scheduler."
    )


def _dry_run_here(resolved: Resolved, model: nn.Module) -> DryRun | None:
    """None where the model needs what only the workers have."""
    recipe = resolved.recipe
    tuning.tune(model, _CPU, "fp32", recipe.job.training.channels_last)
    try:
        return dry_run(recipe, resolved.datasets, model)
    except InputError as error:
        if not needs_workers(error):
            raise
    with blame("the optimizer or its schedule cannot be built"):
        recipe.build_schedule(recipe.build_optimizer(model))
    recipe.mapper(is_train=True)  # so that the keys which it reads are known
    return None
