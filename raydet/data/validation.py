"""The sets that a model is scored on, less the images that its weights have seen."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from raydet.data.checks.fingerprint import Fingerprint
from raydet.data.checks.problems import Problems
from raydet.data.needs import Needs
from raydet.data.records import Records
from raydet.data.sets import LabelledSet
from raydet.data.splits.exposure import Exposure, Judge
from raydet.data.splits.partition import OVERLAP, Partition
from raydet.data.splits.seen import TRAINED, UNSCORED, VALIDATED, Seen
from raydet.data.splits.settled import Settled
from raydet.utils.class_ids import ClassId


@dataclass(frozen=True)
class ValSet:
    name: str
    records: Records
    labels_by_id: dict[ClassId, int]  # from the category ids of the user's file
    lvis: bool
    frequencies: dict[int, str]  # LVIS's own r, c or f, by label
    metadata: dict[str, Any]
    exposure: Exposure = field(default_factory=Exposure)

    @property
    def is_panoptic(self) -> bool:
        """Whether it has the segments that PQ is measured against."""
        return "pan_seg_file_name" in self.records.label_map_keys or "panoptic_json" in self.metadata

    def without(self, is_left_out: np.ndarray) -> Self:
        """Less those images, unless no other would be left."""
        if is_left_out.all():
            return self
        records = self.records.take(np.flatnonzero(~is_left_out))
        return replace(self, records=records, exposure=self.exposure.without(is_left_out))


def val_fingerprint(val: Sequence[ValSet], needs: Needs) -> dict[str, str]:
    """Checksums of all that scoring reads."""
    found = [Fingerprint.of(item.records, needs, is_scored=True) for item in val]
    return {
        "boxes": "-".join(part.boxes for part in found),
        "fields": "-".join(part.fields for part in found),
        "pixels": "-".join(hashlib.sha256(part.pixels).hexdigest()[:16] for part in found),
    }


def on_unseen_images(
    sets: Sequence[ValSet], split: Partition, train: Records | None, settled: Settled, needs: Needs, problems: Problems
) -> tuple[tuple[ValSet, ...], Seen]:
    """The sets as they are scored, and all that the weights have seen once they are trained on `train`.

    The test sets are only reported on, since they are scored by a later command.
    """
    relations = split.relations
    is_training = relations.marked([train] if train else [])
    is_refused = any(problem.kind == OVERLAP and problem.severity == "error" for problem in problems)
    is_trained = relations.used(TRAINED) | (is_training & (not is_refused))
    judge = Judge(relations, is_trained, relations.used(VALIDATED))
    whole, chosen = [], []
    for val, item in zip(sets, [*split.fold[:1], *split.val], strict=True):
        is_held_out = bool(item.entry.holdout) or any(item is part for part in split.fold)
        whole.append(replace(val, exposure=judge.exposure(val.records, settled.scores_test, is_held_out)))
        chosen.append(_is_seen(whole[-1].exposure, None if is_held_out else item, split, settled))
    as_stored = [relations.used(UNSCORED)[relations.of_set(val.records)] for val in whole]
    if any((one != other).any() for one, other in zip(chosen, as_stored, strict=True)):
        # A run stays on the images that it has been scored on, so that its scores compare.
        stored_sets = [val.without(is_left_out) for val, is_left_out in zip(whole, as_stored, strict=True)]
        if settled.was_scored_on(val_fingerprint(stored_sets, needs)):
            chosen = as_stored
    scored = tuple(val.without(is_left_out) for val, is_left_out in zip(whole, chosen, strict=True))
    for val, is_left_out, kept in zip(whole, chosen, scored, strict=True):
        judge.report_seen(val.name, val.records, is_left_out, settled.scores_test, True, problems)
        judge.report_shared(kept.name, kept.records, kept.exposure, problems)
    if train is None:
        return scored, settled.seen

    is_validated = relations.marked(val.records for val in scored)
    judge = replace(judge, is_validated=judge.is_validated | is_validated)
    for item in split.test:
        exposure = judge.exposure(item.records, is_test=True)
        is_seen = _is_seen(exposure, item, split, settled, split.val)
        judge.report_seen(item.name, item.records, is_seen, True, not settled.has_begun, problems)
        judge.report_shared(item.name, item.records, exposure, problems)
    is_unscored = relations.marked(val.records for val in whole) & ~is_validated
    uses = TRAINED * is_training + VALIDATED * is_validated + UNSCORED * is_unscored
    return scored, settled.seen.handed_on() + relations.as_seen(uses)


def _is_seen(
    exposure: Exposure, item: LabelledSet | None, split: Partition, settled: Settled, val: Sequence[LabelledSet] = ()
) -> np.ndarray:
    """Which images leave the score. A set that the job names on both sides is meant to be scored as it is."""
    is_seen = exposure.was_trained | exposure.was_validated
    if item and item.is_one_of([*split.named_for_training, *settled.train_sets]):
        return np.zeros_like(is_seen)
    if item and item.is_one_of([*val, *settled.val_sets]):
        return exposure.was_trained
    return is_seen  # type: ignore[no-any-return]
