"""Turns a job, its config and its data into the plain data of a `ResolvedRun`."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from raydet.config.builder import Builder
from raydet.data import metadata
from raydet.data.datasets import Datasets
from raydet.job import keys
from raydet.job.schema import Job
from raydet.store.run import CLASSES, OWN_CODE, ResolvedRun
from raydet.tasks.base import COCO_LIMIT
from raydet.utils import paths


def describe_model(job: Job, builder: Builder, tasks: Sequence[str]) -> ResolvedRun:
    """The parts that need no data, which are all that decide a prediction beside the weights."""
    meanings = {
        "model.weights": paths.name(str(job.model.weights)),
        "data.pixel_range": builder.data_metadata.pixel_range,
        CLASSES: builder.data_metadata.classes,
    }
    return ResolvedRun(
        identity=keys.fixed_settings(job) | meanings | builder.config.settings,
        settings=keys.free_settings(job),
        facts=asdict(builder.data_metadata),
        config=builder.config_file,
        tasks=list(tasks),
        config_values=dict(builder.stored_values),
    )


def with_data(
    run: ResolvedRun, builder: Builder, datasets: Datasets, image_weights: np.ndarray, eval_steps: list[int]
) -> ResolvedRun:
    """`run`, with checksums of its data, of how often each image is drawn, and of the steps that are scored."""
    fingerprint = datasets.train_fingerprint
    assert fingerprint
    return replace(
        run,
        identity=run.identity | ({OWN_CODE: builder.own.names} if builder.own.names else {}),
        training={"images": len(datasets.train), "boxes": fingerprint.boxes, "fields": fingerprint.fields},
        validation_parts=datasets.val_fingerprint | {"max_detections": _scored_detections(builder)},
        effects={"image weights": _checksum(image_weights), "evaluation steps": _checksum(np.array(eval_steps))},
    )


def _scored_detections(builder: Builder) -> int | None:
    needed = metadata.detections_needed(builder.data_metadata.most_objects)
    lower_limits = [task.max_detections for task in builder.needs.shapes if task.max_detections < COCO_LIMIT]
    if not builder.max_detections and needed > min(lower_limits, default=needed):
        return needed  # the scorer's, as the model's own is high enough
    return builder.max_detections


def _checksum(values: np.ndarray) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()[:16]
