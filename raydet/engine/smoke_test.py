"""One training step, one prediction and one evaluation of a model that is then thrown away."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from detectron2.utils.events import EventStorage
from torch import nn

from raydet.config.builder import Builder
from raydet.config.traits import ModelTraits
from raydet.data.datasets import Datasets
from raydet.data.images.reading import BadImage
from raydet.data.records import Records
from raydet.engine.assembly import build_evaluator
from raydet.engine.smoke_step import IMAGES, build_optimizer, load_batch, try_a_step
from raydet.job.schema import Job
from raydet.job.targets import blame
from raydet.model import outputs, state
from raydet.model.losses.convert import use_batched_losses
from raydet.model.losses.scalars import put_pending
from raydet.model.speed import tuning
from raydet.tasks import choosing
from raydet.utils.errors import InputError, needs_workers, some
from raydet.utils.seeds import seeded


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
        if len(datasets.train) and (step := try_a_step(job, builder, datasets, model, image_factors)):
            traits = replace(found.traits, has_reentrant_checkpoints=step.has_reentrant_checkpoints)
            scalars = found.scalars | step.scalars | step.losses | {"lr", "images_per_second"}
            found = replace(found, traits=traits, scalars=scalars, losses=step.losses)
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
        if not needs_workers(error):
            raise
    build_optimizer(builder, model)
    if not builder.own.loader:
        builder.mapper(is_train=True)  # so that the keys which it reads are known
    return Findings(replace(traits, needs_workers=True))


def let_everything_through(model: nn.Module) -> None:
    """Lowers the score thresholds, under which an untrained model would predict nothing to look at."""
    for module, name, _ in outputs.score_floors(model):
        setattr(module, name, 0.0)


def _predict(
    builder: Builder, traits: ModelTraits, datasets: Datasets, model: nn.Module, metric: str
) -> tuple[str, ...]:
    """Returns the tasks that the model is scored as."""
    records = datasets.val[0].records if datasets.val else datasets.train
    mapper = builder.mapper(is_train=False)
    if not datasets.val and (traits.has_foreign_architecture or builder.needs.own_mapper):
        return traits.tasks  # nothing is scored, so the user's code need not be able to predict
    try:
        batch = load_batch(records, mapper, [0])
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
        load_batch(builder.for_validation_loss(datasets.val), builder.validation_mapper(), [0])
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
    return records.take(np.sort(np.argsort(~records.has_objects(), kind="stable")[:IMAGES]))
