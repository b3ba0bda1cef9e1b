"""Sorts a model's mistakes into TIDE's kinds (Bolya et al., arXiv 2008.08115), at IoU 0.5."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from raydet.data.records import Objects
from raydet.evaluation.matches import Matches
from raydet.evaluation.overlaps import ComparedBoxes, Overlaps, highest

_ON_AN_OBJECT, _NEAR_AN_OBJECT = 0.5, 0.1  # IoUs


class Kind(IntEnum):
    """What is wrong. A box that has the wrong class and is also loose counts as the wrong class."""

    WRONG_CLASS = 0
    LOOSE_BOX = 1
    DUPLICATE = 2
    FALSE_ALARM = 3
    MISS = 4


@dataclass(frozen=True)
class Mistakes:
    """A row for each."""

    kind: np.ndarray
    detection: np.ndarray  # its row in `Detections.rows`; -1 for a miss
    object: np.ndarray  # the row in `Records.objects` that it is about; -1 for a false alarm


def find_mistakes(
    objects: Objects, rows: np.ndarray, matches: Matches, least_scores: np.ndarray, rotated: ComparedBoxes | None = None
) -> Mistakes:
    """Among the detections that reach their class's least score. `matches` are those of the boxes, `rotated` or not."""
    is_kept = rows[matches.row, 5] >= least_scores[matches.label]
    wrong = matches.row[is_kept & ~matches.is_hit[0] & ~matches.is_ignored[0]]
    rotated = rotated.take(wrong, matches.object_row) if rotated else None
    pairs = Overlaps.of(rows[wrong], matches.object_image, objects.box[matches.object_row], rotated)
    is_same = rows[wrong[pairs.detection], 6] == matches.object_label[pairs.object]

    def nearest(among: Overlaps) -> tuple[np.ndarray, np.ndarray]:
        return highest(among.detection, among.iou, matches.object_row[among.object], len(wrong))

    (same_iou, same), (other_iou, other) = nearest(pairs[is_same]), nearest(pairs[~is_same])
    cases = [
        (other_iou >= _ON_AN_OBJECT) & (other_iou > same_iou),
        same_iou >= _ON_AN_OBJECT,
        same_iou >= _NEAR_AN_OBJECT,
        other_iou >= _NEAR_AN_OBJECT,
    ]
    kind = np.select(cases, [Kind.WRONG_CLASS, Kind.DUPLICATE, Kind.LOOSE_BOX, Kind.WRONG_CLASS], Kind.FALSE_ALARM)
    about = np.select(cases, [other, same, same, other], -1)
    # An object that has a loose box or one of another class on it is that mistake, and no miss besides.
    explained = [matches.found_object[is_kept], about[cases[0] | (kind == Kind.LOOSE_BOX)]]
    missed = np.setdiff1d(matches.object_row, np.concatenate(explained))
    return Mistakes(
        np.concatenate([kind, np.full(len(missed), Kind.MISS)]),
        np.concatenate([wrong, np.full(len(missed), -1)]),
        np.concatenate([about, missed]),
    )


def confusion(objects: Objects, rows: np.ndarray, hits: np.ndarray, mistakes: Mistakes, classes: int) -> np.ndarray:
    """True class by predicted class, with the background last in each. `hits` are the labels of the right detections.

    Only a false alarm is on the background. Duplicates and loose boxes have the right class, and are not in it.
    """
    counted = np.isin(mistakes.kind, [Kind.WRONG_CLASS, Kind.FALSE_ALARM, Kind.MISS])
    true = np.append(objects.label, classes)[mistakes.object[counted]]
    predicted = np.append(rows[:, 6].astype(int), classes)[mistakes.detection[counted]]
    matrix = np.zeros((classes + 1, classes + 1), int)
    np.add.at(matrix, (np.concatenate([hits, true]), np.concatenate([hits, predicted])), 1)
    return matrix
