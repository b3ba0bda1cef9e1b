"""The sets that a model is scored on, less the images that its weights have seen."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from raydet.data.checks.fingerprint import Fingerprint
from raydet.data.checks.problems import Problems
from raydet.data.records import Records
from raydet.data.requirements import DataRequirements
from raydet.data.sets import LabelledSet
from raydet.data.splits.leakage import Leakage, LeakCheck
from raydet.data.splits.left_out import OVERLAP
from raydet.data.splits.partition import Partition
from raydet.data.splits.seen import SCORED, SHARED, TRAINED, UNSCORED, VALIDATED, Seen
from raydet.data.splits.stored_split import StoredSplit
from raydet.utils.class_ids import ClassId


@dataclass(frozen=True)
class ValSet:
    """A set as it is scored, in the model's classes."""

    name: str
    records: Records
    labels_by_id: dict[ClassId, int]  # from the category ids of the user's file
    lvis: bool
    frequencies: dict[int, str]  # LVIS's own r, c or f, by label
    metadata: dict[str, Any]
    leakage: Leakage = field(default_factory=Leakage)
    catalog: str | None = None  # the name that the user has registered it under, or the set that it is held out of
    is_held_out: bool = False

    @property
    def is_panoptic(self) -> bool:
        """Whether it has the segments that PQ is measured against."""
        return "pan_seg_file_name" in self.records.label_map_keys or "panoptic_json" in self.metadata

    def without(self, is_left_out: np.ndarray) -> Self:
        """Less those images, unless no other would be left."""
        if is_left_out.all():
            return self
        records = self.records.take(np.flatnonzero(~is_left_out))
        return replace(self, records=records, leakage=self.leakage.without(is_left_out))


def val_fingerprint(val: Sequence[ValSet], needs: DataRequirements) -> dict[str, str]:
    """Checksums of all that scoring reads."""
    found = [Fingerprint.of(item.records, needs, is_scored=True) for item in val]
    return {
        "boxes": "-".join(part.boxes for part in found),
        "fields": "-".join(part.fields for part in found),
        "pixels": pixels_checksum([part.pixels for part in found]),
    }


def has_changed(val: Sequence[ValSet], needs: DataRequirements, stored: Mapping[str, str]) -> bool:
    """Whether the sets differ from those of a stored `val_fingerprint`, in which an earlier release may lack parts."""
    return any(stored.get(part, now) != now for part, now in val_fingerprint(val, needs).items())


def pixels_checksum(by_set: Sequence[np.ndarray]) -> str:
    """The `pixels` of `val_fingerprint`, from the checksums of each set's images in their order."""
    return "-".join(hashlib.sha256(checksums.tobytes()).hexdigest()[:16] for checksums in by_set)


def on_unseen_images(
    sets: Sequence[ValSet],
    split: Partition,
    train: Records | None,
    settled: StoredSplit,
    needs: DataRequirements,
    problems: Problems,
) -> tuple[tuple[ValSet, ...], Seen]:
    """The sets as they are scored, and all that the weights have seen once they are trained on `train`.

    The test sets are only reported on, since they are scored by a later command.
    """
    relations = split.relations
    is_training = relations.marked([train] if train else [])
    is_trained = relations.used(TRAINED)
    if not any(problem.kind == OVERLAP and problem.severity == "error" for problem in problems):  # that says it all
        is_trained |= is_training
    check = LeakCheck(relations, is_trained, relations.used(SCORED))
    whole, are_left_out = [], []
    for val, item in zip(sets, [*split.fold[:1], *split.val], strict=True):
        is_held_out = bool(item.entry.holdout) or any(item is part for part in split.fold)
        whole.append(replace(val, leakage=check.leakage(val.records, settled.scores_test, is_held_out)))
        are_left_out.append(_is_seen(whole[-1].leakage, None if is_held_out else item, split, settled))
    are_left_out = _as_stored_if_unchanged(whole, are_left_out, split, settled, needs)
    scored = tuple(map(ValSet.without, whole, are_left_out))
    for val, is_left_out, kept in zip(whole, are_left_out, scored, strict=True):
        role = "test" if settled.scores_test else "fold" if split.fold and val is whole[0] else "val"
        check.report_seen(val.name, val.records, is_left_out, role, True, problems)
        check.report_shared(kept.name, kept.records, kept.leakage, problems)
    if train is None:
        return scored, settled.seen

    is_validated = relations.marked(val.records for val in scored)
    _report_test_sets(replace(check, is_validated=check.is_validated | is_validated), split, settled, problems)
    uses = np.zeros(len(is_training), np.uint8)
    # A group is partly known by its folder, so this would be forgotten once the data has moved.
    is_scored = is_validated | relations.marked(item.records for item in split.test)
    uses[is_scored & relations.related_to_training(is_trained)] |= SHARED
    uses[is_training] |= TRAINED
    uses[is_validated] |= VALIDATED | SCORED
    uses[relations.marked(val.records for val in whole) & ~is_validated] |= UNSCORED
    return scored, settled.seen.handed_on() + relations.as_seen(uses)


def _as_stored_if_unchanged(
    sets: Sequence[ValSet],
    are_left_out: list[np.ndarray],
    split: Partition,
    settled: StoredSplit,
    needs: DataRequirements,
) -> list[np.ndarray]:
    """A run stays on the images that it has been scored on, so that its scores compare."""
    stored = [split.relations.used(UNSCORED)[split.relations.of_set(val.records)] for val in sets]
    if not settled.has_begun or all(map(np.array_equal, stored, are_left_out)):
        return are_left_out
    is_unchanged = settled.was_scored_on(val_fingerprint(list(map(ValSet.without, sets, stored)), needs))
    return stored if is_unchanged else are_left_out


def _report_test_sets(check: LeakCheck, split: Partition, settled: StoredSplit, problems: Problems) -> None:
    for item in split.test:
        leakage = check.leakage(item.records, is_test=True)
        is_seen = _is_seen(leakage, item, split, settled, split.val)
        check.report_seen(item.name, item.records, is_seen, "test", not settled.has_begun, problems)
        check.report_shared(item.name, item.records, leakage, problems)


def _is_seen(
    leakage: Leakage, item: LabelledSet | None, split: Partition, settled: StoredSplit, val: Sequence[LabelledSet] = ()
) -> np.ndarray:
    """Which images leave the score. A set that the job names on both sides is meant to be scored as it is."""
    is_seen = leakage.was_trained | leakage.is_in_validation
    if item and item.is_one_of([*split.named_for_training, *settled.train_sets]):
        return np.zeros_like(is_seen)
    if item and item.is_one_of([*val, *settled.val_sets]):
        return leakage.was_trained
    return is_seen  # type: ignore[no-any-return]
