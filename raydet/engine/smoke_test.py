"""One training step, one prediction and one evaluation of a model that is then thrown away."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.utils.events import EventStorage
from torch import nn

from raydet.config.builder import Builder
from raydet.config.traits import ModelTraits
from raydet.data.datasets import Datasets
from raydet.data.images.reading import BadImage
from raydet.data.loader import Augmenting, Request, Sample, load_batches
from raydet.data.records import Records
from raydet.data.transforms.augment import Augmenter
from raydet.engine.assembly import build_evaluator
from raydet.engine.step import Step, backward_pass, build_step, model_losses, require_a_sound_step
from raydet.job.schema import Job
from raydet.job.targets import blame
from raydet.model import outputs, state
from raydet.model.losses.convert import use_batched_losses
from raydet.model.losses.scalars import put_pending
from raydet.model.speed import tuning
from raydet.tasks import choosing
from raydet.utils.errors import InputError, is_about_nan, some
from raydet.utils.memory import in_batches_that_fit
from raydet.utils.seeds import seeded

_IMAGES = 2  # BatchNorm needs more than one
_NEEDS_WORKERS = re.compile(
    r"cuda|\bgpus?\b|\bcpus?\b|nvidia|process group|not implemented|allocate memory", re.IGNORECASE
)


@dataclass(frozen=True)
class Findings:
    """What was learnt."""

    traits: ModelTraits  # what could not be used is switched off in them
    notes: tuple[str, ...] = ()
    scalars: frozenset[str] = frozenset()  # the names that training and evaluation put
    losses: frozenset[str] = frozenset()  # those of them that are losses


def smoke_test(
    job: Job,
    builder: Builder,
    traits: ModelTraits,
    datasets: Datasets,
    model: nn.Module,
    image_factors: np.ndarray | None = None,
) -> Findings:
    """Changes `model`, and leaves the random generators alone. In a process group, every rank calls this together.

    An image whose entry in `image_factors` is 0 is not trained on.
    """
    # TorchScript would remember what it made of these calls, and round differently in training.
    with seeded(0, state.device_of(model)), EventStorage() as storage, torch.jit.optimized_execution(False):
        let_everything_through(model)
        patches = tuple(use_batched_losses(model, job.training.batched_losses))
        # Predicting comes first, as a step on so few images may leave weights that are not finite.
        scored_as = _predict(builder, traits, datasets, model, str(job.evaluation.best.metric))
        found = Findings(replace(traits, patches=patches, tasks=scored_as))
        if patches:
            found = replace(found, notes=(f"Your code replaces {some(patches)}, so the batched losses are not used.",))
        if datasets.val:
            found = _evaluate(job, builder, datasets, model, found)
        if len(datasets.train):
            drawn = datasets.train if image_factors is None else datasets.train.take(np.flatnonzero(image_factors))
            found = _train(job, builder, drawn, model, found)
        put_pending(storage)
        return replace(found, scalars=found.scalars | set(storage.histories()))


def smoke_test_on_the_driver(
    job: Job,
    builder: Builder,
    traits: ModelTraits,
    datasets: Datasets,
    model: nn.Module,
    image_factors: np.ndarray | None = None,
) -> Findings:
    """As `smoke_test`, on the CPU. The traits say if the model needs what only the workers have, such as a GPU."""
    tuning.tune(model, torch.device("cpu"), "fp32", job.training.channels_last)
    try:
        return smoke_test(job, builder, traits, datasets, model, image_factors)
    except InputError as error:
        cause = error.__cause__
        if not (isinstance(cause, NotImplementedError) or (cause and _NEEDS_WORKERS.search(str(cause)))):
            raise
    _optimizer(builder, model)
    builder.mapper(is_train=True)  # so that the keys which it reads are known
    return Findings(replace(traits, needs_workers=True))


def _optimizer(builder: Builder, model: nn.Module) -> torch.optim.Optimizer:
    with blame("the optimizer or its schedule cannot be built"):
        optimizer = builder.build_optimizer(model)
        builder.build_schedule(optimizer)
    return optimizer


def let_everything_through(model: nn.Module) -> None:
    """Lowers the score thresholds, under which an untrained model would predict nothing to look at."""
    for module, name, _ in outputs.score_floors(model):
        setattr(module, name, 0.0)


def _load(records: Records, mapper: Any, images: list[int], augmenter: Augmenter | None = None) -> list[Sample]:
    """Every entry of `augment` is applied, whatever its chance."""
    entries, others = augmenter.everything() if augmenter else ((), 0)
    request = Request(images, images, augmenting=[Augmenting(entries, images[:1] * others)] * len(images))
    with blame(f"the mapper fails on {records.file(images[0])}"):
        return next(load_batches(records, mapper, [request], augmenter=augmenter))


def _train(job: Job, builder: Builder, records: Records, model: nn.Module, found: Findings) -> Findings:
    labels = records.objects.label
    with_last_class = int(records.objects.image[labels.argmax()]) if len(labels) else 0
    try:
        backgrounds = np.flatnonzero(~records.has_objects()).tolist()  # not every model can take one
        images = [with_last_class, next(iter(backgrounds), (with_last_class + 1) % len(records))]
        batch = _load(records, builder.mapper(is_train=True), images, builder.augmenter())
    except BadImage:  # training says so when it comes to that image, and can be told to skip it
        return found
    optimizer = _optimizer(builder, model)
    step = build_step(job.training.step, builder.cfg, model.train(), job.seed)
    what = f"a training step fails on {records.file(with_last_class)}, with {len(records.classes)} classes"
    with blame(what):
        try:
            losses, is_reentrant = in_batches_that_fit(partial(_backward, step, model), batch)[0]
        except (FloatingPointError, AssertionError) as error:
            if is_about_nan(error):  # training itself reports that, with the step and the loss
                return found
            raise
        names = {*losses, "total_loss"}
        if job.validation_loss:  # which is the model's own, whatever the step
            with torch.no_grad():
                validated = model_losses(model, batch) if job.training.step else losses
            names |= {"total_val_loss", *(f"val_{name}" for name in validated)}
        optimizer.step()
    traits = replace(found.traits, has_reentrant_checkpoints=is_reentrant)
    scalars = found.scalars | names | {"lr", "images_per_second"}
    return replace(found, traits=traits, scalars=scalars, losses=frozenset(names))


def _backward(step: Step, model: nn.Module, batch: list[Sample]) -> list[tuple[list[str], bool]]:
    """Returns, once for the batch, the names of the losses and whether the model has reentrant checkpoints."""
    are_reentrant = []

    def backward(loss: torch.Tensor) -> None:
        are_reentrant.append(_has_reentrant_checkpoints(loss))
        backward_pass(loss)

    losses = step.forward_backward(model, batch, backward)
    if type(step) is not Step:
        require_a_sound_step(losses, model, len(are_reentrant))
    return [(list(losses), any(are_reentrant))]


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


def _predict(
    builder: Builder, traits: ModelTraits, datasets: Datasets, model: nn.Module, metric: str
) -> tuple[str, ...]:
    """Returns the tasks that the model is scored as."""
    records = datasets.val[0].records if datasets.val else datasets.train
    mapper = builder.mapper(is_train=False)
    if not datasets.val and (traits.has_foreign_architecture or builder.needs.own_mapper):
        return traits.tasks  # nothing is scored, so the user's code need not be able to predict
    try:
        batch = _load(records, mapper, [0])
    except BadImage:
        if datasets.val:
            raise
        return traits.tasks
    with blame(f"a prediction fails on {records.file(0)}"), torch.no_grad():
        (output,) = builder.for_whole_images(model.eval())(batch)
    if "instances" in output and not datasets.has_only_label_maps:
        outputs.require_fitting_head(outputs.completed(output["instances"]), len(records.classes))
    if traits.has_foreign_architecture and (seen := choosing.tasks_in(output)):
        seen = choosing.scorable(seen, datasets)
        if any(f"{task}/" in metric for task in set(traits.tasks) - set(seen)):
            main = choosing.main_score(seen, datasets)
            raise InputError(f"The model is scored as {', '.join(seen)}. Set evaluation.best.metric={main}.")
        return seen
    return traits.tasks


def _evaluate(job: Job, builder: Builder, datasets: Datasets, model: nn.Module, found: Findings) -> Findings:
    if job.validation_loss and len(datasets.train):
        _load(builder.for_validation_loss(datasets.val), builder.validation_mapper(), [0])
    few = tuple(replace(val, records=_with_objects(val.records)) for val in datasets.val)

    def scored(so_far: Findings, is_final: bool = False) -> Findings:
        with blame("the evaluation fails"):
            scores = build_evaluator(job, builder, so_far.traits, few)(model, is_final).scores
        return replace(so_far, scalars=so_far.scalars | set(scores))

    if job.evaluation.evaluator:
        found = scored(found)
    elif found.traits.has_evaluator:
        try:
            found = scored(found)
        except InputError as error:
            note = f"The project's evaluator is not used, and the scores are raydet's own, since {error}"
            found = replace(found, traits=replace(found.traits, has_evaluator=False), notes=(*found.notes, note))
    if found.traits.has_test_augmentation:
        try:
            found = scored(found, is_final=True)
        except InputError as error:
            note = f"TEST.AUG is not used, since with it {error}"
            found = replace(
                found, traits=replace(found.traits, has_test_augmentation=False), notes=(*found.notes, note)
            )
    return found


def _with_objects(records: Records) -> Records:
    """The first few images, preferring those that have objects."""
    return records.take(np.sort(np.argsort(~records.has_objects(), kind="stable")[:_IMAGES]))
