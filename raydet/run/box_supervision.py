"""Finds out whether a project's mapper and model can train on objects that have only a box, by giving them some."""

import copy
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from detectron2.utils.events import EventStorage

from raydet.config.builder import Builder
from raydet.data import metadata
from raydet.data.datasets import Datasets
from raydet.data.loader import Sample
from raydet.data.records import Records
from raydet.data.requirements import DataRequirements
from raydet.data.transforms.mapper import corners_of
from raydet.job.schema import Job
from raydet.tasks import ShapeTask
from raydet.utils.seeds import seeded


@dataclass
class _Attempt:
    """How far one record got."""

    fields: set[str] | None = None  # of the mapper's output and of its objects; None if the mapper fails
    has_losses: bool = False


def costs_images(job: Job, needs: DataRequirements, datasets: Datasets) -> bool:
    """Whether an image is refused, or kept from the training or the validation loss, for an object with only a box."""
    causes = ("image_without", "no") if job.validation_loss else ("image_without",)
    kinds = {task.problem_kind(cause) for cause in causes for task in needs.required_shapes}
    return any(problem.kind in kinds for problem in datasets.problems)


@metadata.lending_names()
def needs_shapes(job: Job, builder: Builder, datasets: Datasets) -> bool:
    """Whether an image that lacks them fails, where one that has them does not. `datasets` has both kinds."""
    metadata.register(builder.data_metadata, datasets)
    records = Records.join(datasets.all_records) if job.validation_loss else datasets.train
    return any(_needs(task, builder, records) for task in builder.needs.project_shapes)


def _needs(task: ShapeTask, builder: Builder, records: Records) -> bool:
    objects = records.objects_per_image()
    lacking = np.bincount(records.objects.image[task.lacking(records)], minlength=len(records))
    if not lacking.any():
        return False
    # detectron2 looks at an image's first object alone, so a mixed image can fail where a bare one does not.
    has_no_shapes = (lacking == objects) & (objects > 0)
    has_some_shapes = (lacking > 0) & (lacking < objects)
    kinds = (has_no_shapes, has_some_shapes)
    tried = [_with_shapes_first(task, records[int(kind.argmax())]) for kind in kinds if kind.any()]
    is_whole = (lacking == 0) & (objects > 0)
    whole = _attempt(builder, records[int(is_whole.argmax())] if is_whole.any() else _filled_in(task, tried[0]))
    if whole.fields is None:
        return False  # nothing can be told here, and the dry run reports whatever fails
    for attempt in (_attempt(builder, record) for record in tried):
        if attempt.fields is None or (whole.has_losses and not attempt.has_losses):
            return True
        # The model runs only on the workers. Their first step would show a lack in every image, but not one in a few.
        if not whole.has_losses and is_whole.any() and attempt.fields != whole.fields:
            return True
    return False


def _with_shapes_first(task: ShapeTask, record: Sample) -> Sample:
    return record | {"annotations": sorted(record["annotations"], key=lambda item: task.key not in item)}


def _filled_in(task: ShapeTask, record: Sample) -> Sample:
    return record | {"annotations": [{task.key: task.of_box(corners_of(own))} | own for own in record["annotations"]]}


def _attempt(builder: Builder, record: Sample) -> _Attempt:
    attempt = _Attempt()
    with suppress(Exception), seeded(0), torch.no_grad(), EventStorage():
        mapper = builder.mapper(is_train=True)
        batch = [mapper(copy.deepcopy(record)) for _ in range(2)]  # BatchNorm needs more than one
        attempt.fields = set()  # which stays so for a mapper that gives pairs, say
        with suppress(Exception):
            attempt.fields |= set(batch[0])
            attempt.fields |= set(batch[0]["instances"].get_fields())
        builder.build_model(torch.device("cpu")).train()(batch)
        attempt.has_losses = True
    return attempt
