"""The training step of a smoke test: raydet's, the job's or the project's own."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from raydet.config.builder import Builder
from raydet.data.datasets import Datasets
from raydet.data.images.reading import BadImage
from raydet.data.loader import Augmenting, Request, Sample, load_batches
from raydet.data.records import Records
from raydet.data.transforms.augment import Augmenter
from raydet.engine.assembly import loader_of
from raydet.engine.project.batches import trimmed
from raydet.engine.project.instance import Place, ProjectInstance
from raydet.engine.project.loader import DataGuard, OwnLoader
from raydet.engine.project.loop import ProjectLoop
from raydet.engine.step import Step, backward_pass, build_step, model_losses, require_a_sound_step
from raydet.job.metrics import is_named_as_a_loss
from raydet.job.schema import Job
from raydet.job.targets import blame
from raydet.model import state
from raydet.model.losses.convert import use_batched_losses
from raydet.utils.errors import InputError, is_about_nan
from raydet.utils.memory import in_batches_that_fit

IMAGES = 2  # BatchNorm needs more than one


@dataclass(frozen=True)
class TriedStep:
    """What one step showed."""

    losses: frozenset[str]  # by name, with the totals and the validation losses
    scalars: frozenset[str] = frozenset()  # what a project's step has logged
    has_reentrant_checkpoints: bool = False


def try_a_step(
    job: Job, builder: Builder, datasets: Datasets, model: nn.Module, image_factors: np.ndarray | None
) -> TriedStep | None:
    """None after a bad image or a NaN. Training itself reports those, with the image or the step."""
    own = builder.own
    is_plain = not (job.training.step or own.step or own.loader)
    take_step = partial(_project_step if own.step else _raydet_step, job, builder, datasets, model, image_factors)
    try:
        validated = _validation_losses(builder, datasets, model) if job.validation_loss and not is_plain else None
        try:
            step = take_step(IMAGES)
        except InputError:
            if not (own.step or own.loader):
                raise
            step = take_step(None)  # the project's code may count on a whole batch
    except InputError as error:
        if isinstance(error, BadImage) or (error.__cause__ and is_about_nan(error.__cause__)):
            return None
        raise
    losses = {*step.losses, "total_loss"}
    if job.validation_loss:
        losses |= {"total_val_loss", *(f"val_{name}" for name in validated or step.losses)}
    return replace(step, losses=frozenset(losses))


def load_batch(records: Records, mapper: Any, images: list[int], augmenter: Augmenter | None = None) -> list[Sample]:
    """One batch. Every entry of `augment` is applied, whatever its chance."""
    entries, others = augmenter.everything() if augmenter else ((), 0)
    request = Request(images, images, augmenting=[Augmenting(entries, images[:1] * others)] * len(images))
    with blame(f"the mapper fails on {records.file(images[0])}"):
        return next(load_batches(records, mapper, [request], augmenter=augmenter))


def build_optimizer(builder: Builder, model: nn.Module) -> torch.optim.Optimizer:
    """With its schedule."""
    with blame("the optimizer or its schedule cannot be built"):
        optimizer = builder.build_optimizer(model)
        builder.build_schedule(optimizer)
    return optimizer


def _validation_losses(builder: Builder, datasets: Datasets, model: nn.Module) -> list[str]:
    """They are the model's own, whatever the step."""
    what = "validation_loss needs a model that takes a list of samples and returns its losses. Remove it, as it fails"
    batch = load_batch(builder.for_validation_loss(datasets.val), builder.validation_mapper(), [0] * IMAGES)
    with blame(what), torch.no_grad():
        losses = model_losses(model.train(), batch)
        if not isinstance(losses, Mapping):
            raise TypeError(f"the model returns a {type(losses).__name__}")
    return list(losses)


def _project_step(
    job: Job,
    builder: Builder,
    datasets: Datasets,
    model: nn.Module,
    image_factors: np.ndarray | None,
    most_images: int | None,
) -> TriedStep:
    loader = loader_of(job, builder, datasets, image_factors)
    guard = DataGuard(datasets)
    with tempfile.TemporaryDirectory() as folder:
        place = Place(state.device_of(model), folder, most_images=most_images)
        instance = ProjectInstance(job, builder, place, model.state_dict())
        use_batched_losses(instance.model, job.training.batched_losses)
        loop = ProjectLoop(instance, loader, guard, training_step=Step(), seed=job.seed)
        with blame(f"the step of {instance.project.trainer_class.__name__} fails"):
            scalars = loop.try_a_step(job.training.steps or 1)
    if builder.own.loader:
        guard.require_the_jobs_data(loop.first_inputs)
    return TriedStep(frozenset(filter(is_named_as_a_loss, scalars)), frozenset(scalars))


def _raydet_step(
    job: Job,
    builder: Builder,
    datasets: Datasets,
    model: nn.Module,
    image_factors: np.ndarray | None,
    most_images: int | None,
) -> TriedStep:
    if builder.own.loader:
        batch, place = _own_batch(job, builder, datasets, most_images), f"a batch of {builder.own_loader_name}"
    else:
        drawn = datasets.train if image_factors is None else datasets.train.take(np.flatnonzero(image_factors))
        images = _telling_images(drawn)
        batch = load_batch(drawn, builder.mapper(is_train=True), images, builder.augmenter())
        place = drawn.file(images[0])
    optimizer = build_optimizer(builder, model)
    step = build_step(job.training.step, builder.cfg, model.train(), job.seed)
    with blame(f"a training step fails on {place}, with {len(datasets.train.classes)} classes"):
        backward = partial(_backward, step, model)
        tried, *_ = backward(batch) if builder.own.loader else in_batches_that_fit(backward, batch)
        optimizer.step()
    return tried


def _own_batch(job: Job, builder: Builder, datasets: Datasets, most_images: int | None) -> Any:
    loader = OwnLoader(job, builder, datasets)
    with blame(f"{builder.own_loader_name} gives no batch"):
        batch = next(loader.batches([1]))
    loader.guard.require_the_jobs_data(batch)
    return trimmed(batch, most_images) if most_images else batch


def _telling_images(records: Records) -> list[int]:
    """One with the last class, and one with no object if there is any, since not every model can take that."""
    labels = records.objects.label
    with_last_class = int(records.objects.image[labels.argmax()]) if len(labels) else 0
    backgrounds = np.flatnonzero(~records.has_objects()).tolist()
    return [with_last_class, next(iter(backgrounds), (with_last_class + 1) % len(records))]


def _backward(step: Step, model: nn.Module, batch: list[Sample]) -> list[TriedStep]:
    """Returns one entry for the whole batch."""
    are_reentrant = []

    def backward(loss: torch.Tensor) -> None:
        are_reentrant.append(_has_reentrant_checkpoints(loss))
        backward_pass(loss)

    losses = step.forward_backward(model, batch, backward)
    if type(step) is not Step:
        require_a_sound_step(losses, model, len(are_reentrant))
    return [TriedStep(frozenset(losses), has_reentrant_checkpoints=any(are_reentrant))]


def _has_reentrant_checkpoints(loss: torch.Tensor) -> bool:
    """torch's and fairscale's reentrant gradient checkpoints each leave a node of this name in the graph."""
    pending = [loss.grad_fn]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if "Checkpoint" in node.name():
                return True
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return False
