"""The images that need no pre-labels: those that are labelled, scored, or in an earlier batch."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.datasets import read_sets
from raydet.data.images.hashes import index_images
from raydet.data.readers.discover import discover
from raydet.data.requirements import DataRequirements
from raydet.data.sets import LabelledSet, read_set
from raydet.data.splits.seen import Seen
from raydet.inference.sources import OpenedModel
from raydet.run.ancestry import seen_by, with_local_data
from raydet.store.batch_record import BatchRecord
from raydet.utils import paths
from raydet.utils.errors import InputError, some


@dataclass(frozen=True)
class KnownImages:
    """The sets are as their files are now, which may be more than the run had."""

    train: list[LabelledSet]
    sets: list[LabelledSet]  # those for training too
    seen: Seen  # by the weights, and in earlier batches

    @classmethod
    def of(cls, opened: OpenedModel, skip: Sequence[str], warn: Callable[[str], None]) -> Self:
        """`skip` names earlier batches and other datasets."""
        needs = opened.builder.needs
        job = with_local_data(opened.job) if opened.run and opened.run.weights_file else opened.job
        by_role: dict[str, list[LabelledSet]] = {"train": [], "val": [], "test": []}
        for role in by_role:
            try:
                by_role[role] = read_sets(job.data, role, needs, Problems())
            except InputError as error:
                warn(f"The run's data.{role} cannot be read: {error}\nIf it has moved, name its new place with --skip.")
        train = list(map(_with_a_label_file, by_role["train"]))
        sets = [*train, *by_role["val"], *by_role["test"]]
        seen = seen_by(opened.run.place if opened.run else job.model.weights or "", needs)
        for place in (paths.join(os.getcwd(), place) for place in skip):
            if record := BatchRecord.read(place) or BatchRecord.read(paths.parent(place)):
                seen += Seen.of_document(record.images)
            else:
                sets += _datasets_at(place, needs)
        return cls(train, sets, seen)


def _with_a_label_file(item: LabelledSet) -> LabelledSet:
    """New images may have been put among a YOLO or VOC set's own."""
    bare = set(item.annotations.without_label_file)
    return item.take(np.array([file not in bare for file in item.records.files()]))


def _datasets_at(place: str, needs: DataRequirements) -> list[LabelledSet]:
    """All that `raydet init` would find there."""
    data = discover(place).data
    sets = [
        _with_a_label_file(read_set(entry, "skip", "train", needs)) for entry in (*data.train, *data.val, *data.test)
    ]
    for item in sets:
        files = item.records.files()
        if not index_images(files)["checksum"].any():
            raise InputError(f"--skip: the images of {item.origin} are not there ({some(files)}), so none is known.")
    return sets
