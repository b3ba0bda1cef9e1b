"""The score thresholds with the best F1, at IoU 0.5."""

from collections.abc import Mapping, Sequence

import numpy as np

from raydet.evaluation.scoring import Scored
from raydet.tasks import box_task

DEFAULT_THRESHOLD = 0.5  # for a class that has no validation objects
Thresholds = dict[str, dict[str, float]]  # by class: its `threshold`, and the `f1` there


def outcomes(sets: Sequence[Scored]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Over all the sets: the (score, label) of the right and of the false detections, and each class's objects."""
    hits, false, boxes = [], [], []
    for scored in sets:
        matches = scored.box_matches
        rows = scored.detections.rows[matches.row, 5:]
        hits.append(rows[matches.is_hit[0]])
        false.append(rows[~matches.is_hit[0] & ~matches.is_ignored[0]])
        boxes.append(np.bincount(matches.object_label, minlength=matches.classes))
    return np.concatenate(hits), np.concatenate(false), np.sum(boxes, 0)


def class_thresholds(sets: Sequence[Scored]) -> Thresholds:
    """For each class that has objects in any of the sets."""
    if not sets:
        return {}
    hits, false, boxes = outcomes(sets)
    found = {}
    for label in np.flatnonzero(boxes):
        its_hits, its_false = (rows[rows[:, 1] == label] * (1, 0) for rows in (hits, false))
        threshold, f1 = best_f1(its_hits, its_false, boxes[[label]])
        found[sets[0].scorer.val.records.classes[label]] = {"threshold": threshold, "f1": f1}
    return found


def scores_at(sets: Sequence[Scored], thresholds: Mapping[str, float]) -> dict[str, float]:
    """Precision, recall and F1 in per cent, as means over the classes, each at its own threshold."""
    hits, false, boxes = outcomes(sets)
    least = np.array([thresholds.get(name, DEFAULT_THRESHOLD) for name in sets[0].scorer.val.records.classes])

    def kept(rows: np.ndarray) -> np.ndarray:
        labels = rows[:, 1].astype(int)
        return np.bincount(labels[rows[:, 0] >= least[labels]], minlength=len(boxes))[boxes > 0]

    right, wrong, objects = kept(hits), kept(false), boxes[boxes > 0]
    task = box_task([sets[0].task]).name
    return {
        f"{task}/precision": 100 * float((right / np.maximum(right + wrong, 1)).mean()),
        f"{task}/recall": 100 * float((right / objects).mean()),
        f"{task}/F1": 100 * float((2 * right / (right + wrong + objects)).mean()),
    }


def best_f1(hits: np.ndarray, false: np.ndarray, boxes: np.ndarray) -> tuple[float, float]:
    """The score threshold with the highest mean F1 over classes, from rows of (score, label)."""
    thresholds = np.arange(1, 100) / 100

    def counts(rows: np.ndarray) -> np.ndarray:
        kept = [np.bincount(rows[rows[:, 0] >= least, 1].astype(int), minlength=len(boxes)) for least in thresholds]
        return np.array(kept)[:, boxes > 0]

    right = counts(hits)
    means = (2 * right / (right + counts(false) + boxes[boxes > 0])).sum(1) / max(np.count_nonzero(boxes), 1)
    tied = np.flatnonzero(means == means.max())
    return float(thresholds[tied[len(tied) // 2]]), float(means.max())
