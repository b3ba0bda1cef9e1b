"""The keys beside the scores that say what the weights know of the scored images."""

from collections.abc import Sequence

from raydet.data.validation import ValSet
from raydet.evaluation.scoring import Scored
from raydet.job.metrics import (
    FROM_SHARED_GROUPS,
    ON_TRAINING_IMAGES,
    ON_VALIDATION_IMAGES,
    SEEN_IMAGES_LEFT_OUT,
    UNSHARED_AP,
)


def marks_by_set(sets: Sequence[ValSet], scored: Sequence[Scored]) -> dict[str, dict[str, float]]:
    """By set: what the weights know of its images. A mark that is 0 for every set is left out."""
    marks = {
        val.name: {
            ON_TRAINING_IMAGES: 100 * float(val.leakage.was_trained.sum()) / len(val.records),
            ON_VALIDATION_IMAGES: 100 * float(val.leakage.was_validated.sum()) / len(val.records),
            FROM_SHARED_GROUPS: 100 * float(val.leakage.is_shared.sum()) / len(val.records),
            SEEN_IMAGES_LEFT_OUT: val.leakage.left_out,
        }
        for val in sets
    }
    present = {name for own in marks.values() for name, value in own.items() if value}
    marks = {key: {name: value for name, value in own.items() if name in present} for key, own in marks.items()}
    if FROM_SHARED_GROUPS not in present:
        return marks
    for item in scored:
        val = item.scorer.val
        if (ap := item.ap_on(~val.leakage.is_shared)) is not None:
            marks[val.name][f"{item.task}/{UNSHARED_AP}"] = ap
    return marks
