"""Prepares a run's model for sets that another run's job has read, so that its own data need not be there."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raydet.data.datasets import Datasets
from raydet.data.images.deep_images import PixelScaling
from raydet.data.metadata import DataMetadata
from raydet.data.records import IGNORED
from raydet.data.validation import ValSet
from raydet.inference.saved_run import placed_for_scoring
from raydet.inference.sources import OpenedModel
from raydet.tasks import BoxTask


def on_other_sets(opened: OpenedModel, datasets: Datasets, labels: np.ndarray) -> OpenedModel:
    """The model as it predicts, on `datasets.val`. `labels` has each of its classes' place among theirs, or -1.

    Only its detections are wanted, with whatever shapes they have. So nothing but its boxes is scored on the way.
    """
    known = opened.builder.data_metadata
    sets = tuple(_in_classes(val, known, labels.tolist()) for val in datasets.val)
    train = sets[0].records.take(np.arange(0))
    datasets = replace(datasets, train=train, train_sets=(), val=sets, class_ids=tuple(known.class_ids))
    found = DataMetadata.of(datasets)
    most_objects = max(found.most_objects, known.most_objects)
    builder = opened.builder.refitted(
        data_metadata=replace(known, val_names=found.val_names, most_objects=most_objects)
    )
    traits = replace(opened.traits, tasks=(BoxTask.name,), has_evaluator=False, has_test_augmentation=False)
    evaluation = opened.job.evaluation.model_copy(update={"evaluator": None})
    placed = placed_for_scoring(opened.job)
    job = opened.job.model_copy(update={"evaluation": evaluation, "scaling": placed.scaling})
    return replace(opened, builder=builder, traits=traits, datasets=datasets).with_job(job)


def _in_classes(val: ValSet, known: DataMetadata, labels: Sequence[int]) -> ValSet:
    """Objects of a class that the model lacks become regions to ignore. No class counts as unlabelled."""
    records = val.records
    own_labels = np.full(len(records.classes) + 1, IGNORED, np.int32)  # the last is for IGNORED
    for own, label in enumerate(labels):
        if label >= 0:
            own_labels[label] = own
    keypoints = [records.keypoints_per_class[label] if label >= 0 else 0 for label in labels if records.keypoint_count]
    records = replace(
        records,
        classes=tuple(known.classes),
        images=replace(records.images, unlabelled=records.images.unlabelled[:, :0]),
        objects=replace(records.objects, label=own_labels[records.objects.label]),
        scaling=PixelScaling((known.pixel_range[0], known.pixel_range[1])) if known.pixel_range else records.scaling,
        keypoints_per_class=tuple(keypoints),
    )
    metadata = val.metadata | known.catalog_metadata
    return replace(val, records=records, labels_by_id={}, lvis=False, frequencies={}, metadata=metadata)
