"""One training step, one prediction and one evaluation of a model that is then thrown away."""

import re
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.utils.events import EventStorage
from torch import nn

from raydet.data.augment import Augmenter
from raydet.data.datasets import Datasets
from raydet.data.images import BadImage
from raydet.data.loader import Augmenting, Request, Sample, load_batches
from raydet.data.records import Records
from raydet.evaluation.evaluator import Evaluator
from raydet.job.targets import blame
from raydet.model import outputs, state, tasks
from raydet.model.batched.convert import use_batched_losses
from raydet.model.batched.scalars import put_pending
from raydet.model.recipe import Recipe
from raydet.utils.errors import InputError, is_about_nan, some
from raydet.utils.memory import in_pieces_that_fit
from raydet.utils.seeds import seeded

_IMAGES = 2  # BatchNorm needs more than one
_NEEDS_WORKERS = re.compile(
    r"cuda|\bgpus?\b|\bcpus?\b|nvidia|process group|not implemented|allocate memory", re.IGNORECASE
)


@dataclass
class DryRun:
    """What was learnt. What could not be used is also switched off in the recipe."""

    notes: list[str] = field(default_factory=list)
    scalars: set[str] = field(default_factory=set)  # the names that training and evaluation put
    losses: set[str] = field(default_factory=set)  # those of them that are losses
    optimizer: str = ""  # its class's name
    schedule: str = ""


def dry_run(recipe: Recipe, datasets: Datasets, model: nn.Module) -> DryRun:
    """Changes `model`, and leaves the random generators alone. In a process group, every rank calls this together."""
    found = DryRun()
    # TorchScript would remember what it made of these calls, and round differently in training.
    with seeded(0, state.device_of(model)), EventStorage() as storage, torch.jit.optimized_execution(False):
        let_everything_through(model)
        recipe.patches = use_batched_losses(model, recipe)
        if recipe.patches:
            found.notes.append(f"Your code replaces {some(recipe.patches)}, so the batched losses are not used.")
        # Predicting comes first, as a step on so few images may leave weights that are not finite.
        _predict(recipe, datasets, model)
        if datasets.val:
            _evaluate(recipe, datasets, model, found)
        if len(datasets.train):
            _train(recipe, datasets.train, model, found)
        put_pending(storage)
        found.scalars |= set(storage.histories())
    return found


def needs_workers(error: InputError) -> bool:
    """Whether a dry run failed only for lack of what the workers have, such as a GPU or a process group."""
    cause = error.__cause__
    return isinstance(cause, NotImplementedError) or bool(cause and _NEEDS_WORKERS.search(str(cause)))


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


def _train(recipe: Recipe, records: Records, model: nn.Module, found: DryRun) -> None:
    if recipe.image_factors is not None:
        records = records.take(np.flatnonzero(recipe.image_factors))
    labels = records.objects.label
    with_last_class = int(records.objects.image[labels.argmax()]) if len(labels) else 0
    try:
        backgrounds = np.flatnonzero(~records.has_objects()).tolist()  # not every model can take one
        images = [with_last_class, next(iter(backgrounds), (with_last_class + 1) % len(records))]
        batch = _load(records, recipe.mapper(is_train=True), images, recipe.augmenter())
    except BadImage:  # training says so when it comes to that image, and can be told to skip it
        return
    with blame("the optimizer or its schedule cannot be built"):
        optimizer = recipe.build_optimizer(model)
        found.optimizer, found.schedule = (
            type(optimizer).__name__,
            recipe.schedule_name(recipe.build_schedule(optimizer)),
        )
    what = f"a training step fails on {records.file(with_last_class)}, with {len(records.classes)} classes"
    with blame(what):
        try:
            losses = in_pieces_that_fit(partial(_backward, recipe, model), batch)[0]
        except (FloatingPointError, AssertionError) as error:
            if is_about_nan(error):  # training itself reports that, with the step and the loss
                return
            raise
        optimizer.step()
    found.losses = {*losses, "total_loss"}
    if recipe.job.validation_loss:
        found.losses |= {"total_val_loss", *(f"val_{name}" for name in losses)}
    found.scalars |= {*found.losses, "lr", "images_per_second"}


def _backward(recipe: Recipe, model: nn.Module, batch: list[Sample]) -> list[list[str]]:
    """Returns the names of the losses, once for the batch."""
    losses = model.train()(batch)
    losses = {"loss": losses} if isinstance(losses, torch.Tensor) else losses
    total = sum(losses.values())
    recipe.has_reentrant_checkpoints = _has_reentrant_checkpoints(total)
    total.backward()
    return [list(losses)]


def _has_reentrant_checkpoints(loss: torch.Tensor) -> bool:
    """torch's and fairscale's reentrant gradient checkpoints each leave a node of this name in the graph."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if "Checkpoint" in node.name():
                return True
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return False


def _predict(recipe: Recipe, datasets: Datasets, model: nn.Module) -> None:
    records = datasets.val[0].records if datasets.val else datasets.train
    mapper = recipe.mapper(is_train=False)
    if not datasets.val and (recipe.has_foreign_architecture or recipe.has_own_mapper):
        return  # nothing is scored, so the user's code need not be able to predict
    try:
        batch = _load(records, mapper, [0])
    except BadImage:
        if datasets.val:
            raise
        return
    with blame(f"a prediction fails on {records.file(0)}"), torch.no_grad():
        (output,) = recipe.for_whole_images(model.eval())(batch)
    if "instances" in output and not tasks.has_only_label_maps(datasets):
        outputs.require_fitting_head(outputs.completed(output["instances"]), len(records.classes))
    if recipe.has_foreign_architecture and (seen := outputs.tasks_in(output)):
        seen, metric = tasks.scorable(seen, datasets), str(recipe.job.evaluation.best.metric)
        if any(f"{task}/" in metric for task in set(recipe.tasks) - set(seen)):
            main = tasks.main_score(seen, datasets)
            raise InputError(f"The model is scored as {', '.join(seen)}. Set evaluation.best.metric={main}.")
        recipe.tasks = seen


def _evaluate(recipe: Recipe, datasets: Datasets, model: nn.Module, found: DryRun) -> None:
    if recipe.job.validation_loss and len(datasets.train):
        _load(datasets.val[0].records, recipe.validation_mapper(), [0])
    few = tuple(replace(val, records=_with_objects(val.records)) for val in datasets.val)

    def score(is_final: bool = False) -> None:
        with blame("the evaluation fails"):
            found.scalars |= set(Evaluator(recipe, few)(model, is_final))

    if recipe.job.evaluation.evaluator:
        score()
    elif recipe.has_evaluator:
        try:
            score()
        except InputError as error:
            recipe.has_evaluator = False
            found.notes.append(f"The project's evaluator is not used, and the scores are raydet's own, since {error}")
    if recipe.has_test_augmentation:
        try:
            score(is_final=True)
        except InputError as error:
            recipe.has_test_augmentation = False
            found.notes.append(f"TEST.AUG is not used, since with it {error}")


def _with_objects(records: Records) -> Records:
    """The first few images, preferring those that have objects."""
    return records.take(np.sort(np.argsort(~records.has_objects(), kind="stable")[:_IMAGES]))
