"""What has been decided about a job's data before it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from raydet.data.sets import LabelledSet
from raydet.data.splits import dealing, names
from raydet.data.splits.seen import Seen
from raydet.job.schema import Dataset


@dataclass(frozen=True)
class StoredSplit:
    """By an earlier start of the run, or by the run that its weights come from."""

    classes: tuple[str, ...] = ()  # they keep their numbers
    seen: Seen = field(default_factory=Seen)
    folds: Mapping[str, Sequence[Sequence[str]]] = field(default_factory=dict)  # the images, by training set and fold
    scores_test: bool = False  # whether the sets under `val` are the job's test sets
    has_begun: bool = False  # the rest is only for a run that has
    held_out: Mapping[str, Sequence[str] | None] = field(default_factory=dict)  # None is by the names' hashes alone
    left_out: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    validation: Mapping[str, object] = field(default_factory=dict)  # checksums of what it has been scored on
    train_sets: tuple[Dataset, ...] = ()  # as its job names them
    val_sets: tuple[Dataset, ...] = ()
    has_unlabelled: bool = False
    keypoint_count: int = 0  # of its longest skeleton, where its classes have several

    def was_scored_on(self, fingerprint: Mapping[str, str]) -> bool:
        """A checksum that an earlier format did not store cannot be compared."""
        return all(self.validation.get(part, value) == value for part, value in fingerprint.items())

    def holds_out(self, item: LabelledSet) -> np.ndarray:
        """For each image of a training set."""
        files, listed = item.records.files(), self.held_out.get(item.name, ())
        if listed is not None or not item.entry.holdout:
            return names.are_listed(files, listed or ())
        order = np.argsort([names.name_hash(file) for file in files], kind="stable")
        count = dealing.share_of(len(files), item.entry.holdout)
        return np.isin(np.arange(len(files)), order[:count])
