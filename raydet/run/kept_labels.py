"""Notes a run's labels in its folder, so that a later comparison can say what has changed since."""

import time
from contextlib import suppress
from dataclasses import replace

import numpy as np

from raydet.data.datasets import Datasets
from raydet.store.documents import Damaged
from raydet.store.label_record import LabelRecord
from raydet.utils import paths


def write_labels(folder: str, datasets: Datasets, resumes: bool) -> None:
    """A run that goes on with the same labels keeps their time, since that does not make them newer."""
    record = _record_of(datasets)
    with suppress(Damaged):  # it is written anew
        before = LabelRecord.read(folder)
        if before and before.has_same_labels(record):
            record = replace(record, time=before.time)
        elif resumes and not before:  # an earlier release began it
            record = replace(record, time=0)
    record.write(folder)


def _record_of(datasets: Datasets) -> LabelRecord:
    """An image that several sets have is listed once, with the labels of the first."""
    files: dict[str, int] = {}
    images, objects = [], []
    for records in datasets.all_records:
        known = len(files)
        places = np.array([files.setdefault(file, len(files)) for file in records.files()])
        own = records.objects[places[records.objects.image] >= known]
        images.append(places[own.image])
        objects.append(own)
    image = np.concatenate(images)
    order = image.argsort(kind="stable")
    trained = set(datasets.train.files())
    scored = {file for val in datasets.val for file in val.records.files()}
    checksums = dict(zip(datasets.seen.files(), datasets.seen.rows["checksum"].tolist(), strict=True))
    return LabelRecord(
        time=time.time(),
        classes=list(datasets.classes),
        names=[paths.name(file) for file in files],
        checksum=np.array([checksums.get(file, 0) for file in files], np.uint64),
        is_trained=np.array([file in trained for file in files]),
        is_scored=np.array([file in scored for file in files]),
        image=image[order],
        box=np.concatenate([own.box for own in objects])[order].astype(np.float32),
        label=np.concatenate([own.label for own in objects])[order],
        crowd=np.concatenate([own.crowd for own in objects])[order],
    )
