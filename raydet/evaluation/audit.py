"""Ranks the labels that are likely to be wrong, by the detections of a model that was not trained on them.

A disagreement counts for as much as the model has shown that it can be trusted with that class, on this same data.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from raydet.data.corrections.decisions import Decision, Kind
from raydet.data.labels import as_spelled_in
from raydet.data.records import Records
from raydet.evaluation.calibration import calibrated
from raydet.evaluation.matches import Matches
from raydet.evaluation.overlaps import ComparedBoxes, Overlaps, highest_rows
from raydet.evaluation.scoring import Scored, has_upright_labels
from raydet.tasks import BoxTask
from raydet.utils import paths

KINDS: tuple[Kind, ...] = ("missing", "wrong_class", "bad_box", "spurious")
WEAK_AP = 20  # `benchmarks/audit.py weak` measures how good the findings are on both sides of it
_LEAST_SCORE = 0.05
_ERROR_RATE = 0.01  # the share of the labels that is taken to be wrong in each way
_TIGHT, _ON, _NEAR, _TOUCHING = 0.7, 0.5, 0.3, 0.1  # IoUs
# A model's own false alarms and loose boxes are far commoner than such errors, so only its surest rank high.
_MISSING_POWER, _BAD_BOX_POWER = 3, 2


@dataclass(frozen=True)
class Finding:
    """One doubt. Its score is between 0 and 1, and ranks it; it is no probability."""

    kind: Kind
    score: float
    image: int
    object: int | None  # its row in `Records.objects`, unless it is missing
    detection: int | None  # the row of the detection that is suggested, unless the label is spurious


def find_label_errors(
    records: Records, rows: np.ndarray, matches: Matches, rotated: ComparedBoxes | None = None
) -> list[Finding]:
    """Likeliest first. `rows` are those of `Detections`, and `matches` are those of the boxes, `rotated` or not."""
    evidence = _Evidence(records, rows, matches, rotated)
    by_kind = [evidence.wrong_classes(), evidence.bad_boxes(), evidence.spurious_boxes()]
    scores, suggested = (np.array(side) for side in zip(*by_kind, strict=True))
    findings = []
    for place in np.flatnonzero(scores.max(0, initial=0) >= _LEAST_SCORE).tolist():
        kind = int(scores[:, place].argmax())
        image, row, detection = matches.object_image[place], matches.object_row[place], suggested[kind, place]
        suggestion = int(detection) if detection >= 0 else None
        findings.append(Finding(KINDS[kind + 1], float(scores[kind, place]), int(image), int(row), suggestion))
    explained = [finding.detection for finding in findings if finding.detection is not None]
    missing = evidence.missing_objects(explained)
    for row in np.flatnonzero(missing >= _LEAST_SCORE).tolist():
        findings.append(Finding("missing", float(missing[row]), int(rows[row, 0]), None, row))
    return sorted(findings, key=lambda finding: -finding.score)


def findings_in(scored: Scored) -> list[Finding]:
    """`find_label_errors`, with each image judged by the kind of box that it is labelled with."""
    records, rows = scored.scorer.val.records, scored.detections.rows
    findings = find_label_errors(records, rows, scored.box_matches, scored.rotated)
    if scored.rotated and (is_upright := has_upright_labels(records)).any():  # as in a fold of several sources
        as_upright = find_label_errors(records, rows, scored.matches_of(BoxTask.name))
        findings = [finding for finding in findings if not is_upright[finding.image]]
        findings += [finding for finding in as_upright if is_upright[finding.image]]
    return sorted(findings, key=lambda finding: -finding.score)


def without_rejected(
    findings: Sequence[Finding],
    records: Records,
    rows: np.ndarray,
    rejected: Mapping[str, Sequence[Decision]],
    rotated: ComparedBoxes | None = None,
) -> list[Finding]:
    """Less the doubts that a person has `rejected`, which are listed by their images' addresses."""

    def spelled(name: str | None) -> str | None:
        return as_spelled_in(records.classes, name) or name

    def is_rejected(finding: Finding) -> bool:
        for other in rejected.get(paths.address(records.file(finding.image)), ()):
            other = replace(other, labelled_as=spelled(other.labelled_as), suggested=spelled(other.suggested))
            if other.is_about(_as_decision(finding, records, rows, rotated)):
                return True
        return False

    return [finding for finding in findings if not is_rejected(finding)]


def _as_decision(finding: Finding, records: Records, rows: np.ndarray, rotated: ComparedBoxes | None) -> Decision:
    decision = Decision("reject", finding.kind, records.file(finding.image), (0, 0, 0, 0))
    if finding.detection is not None:
        _, *box, _, label = rows[finding.detection].tolist()
        decision = replace(decision, bbox=box, suggested_bbox=box, suggested=records.classes[int(label)])
        if rotated:
            decision = replace(decision, suggested_obb=rotated.found[finding.detection].tolist())
    if finding.object is not None:
        name = records.classes[records.objects.label[finding.object]]
        decision = replace(decision, bbox=records.objects.box[finding.object].tolist(), labelled_as=name)
    return decision


def ap_by_label(matches: Matches) -> np.ndarray:
    """For each label that is judged, the box AP of its class. Their mean is little moved by a tail of rare classes."""
    return matches.class_ap(np.ones((1, matches.images)))[0, matches.object_label]


class _Surest:
    """For each object, the surest detection among the added pairs: its chance, row and IoU, or 0, -1 and 0."""

    def __init__(self, objects: int, chances: np.ndarray) -> None:
        self._chances = chances  # of all detections
        self.chance, self.detection, self.iou = np.zeros(objects), np.full(objects, -1), np.zeros(objects)

    def add(self, pairs: Overlaps) -> None:
        pairs = pairs[highest_rows(pairs.object, self._chances[pairs.detection])]
        surer = pairs[self._chances[pairs.detection] >= self.chance[pairs.object]]
        self.chance[surer.object] = self._chances[surer.detection]
        self.detection[surer.object], self.iou[surer.object] = surer.detection, surer.iou


class _Evidence:
    """The methods on labels return, for each object that counts, a score and the row of a detection or -1."""

    def __init__(self, records: Records, rows: np.ndarray, matches: Matches, rotated: ComparedBoxes | None) -> None:
        self._records, self._rows, self._matches, self._rotated = records, rows, matches, rotated
        self._predicted, self._labelled = rows[:, 6].astype(int), matches.object_label
        self._is_judged, is_right = np.zeros((2, len(rows)), bool)
        self._is_judged[matches.row], is_right[matches.row] = ~matches.is_ignored[0], matches.is_hit[0]
        self._chance = calibrated(rows[:, 5], self._predicted, is_right, self._is_judged)
        self._objects = np.bincount(self._labelled, minlength=matches.classes)
        self._nearest_iou, self._nearest = np.zeros(len(rows)), np.full(len(rows), -1)
        self._is_part = np.zeros(len(rows), bool)
        self._own, self._other, self._free, self._tight, self._seen = (
            _Surest(len(self._labelled), self._chance) for _ in range(5)
        )
        # In a crowded set, the pairs are too many to keep.
        for pairs in self._overlaps_with(matches.object_row):
            self._add(pairs)

    def _overlaps_with(self, object_rows: np.ndarray) -> Iterator[Overlaps]:
        objects = self._records.objects
        rotated = self._rotated.take(slice(None), object_rows) if self._rotated else None
        return Overlaps.in_pieces(self._rows, objects.image[object_rows], objects.box[object_rows], rotated)

    def _add(self, pairs: Overlaps) -> None:
        nearest = pairs[highest_rows(pairs.detection, pairs.iou)]
        self._nearest_iou[nearest.detection], self._nearest[nearest.detection] = nearest.iou, nearest.object
        is_same = self._predicted[pairs.detection] == self._labelled[pairs.object]
        is_nearest = self._nearest[pairs.detection] == pairs.object
        # A detection that has found another object says nothing about this one.
        is_free = is_nearest | (self._nearest_iou[pairs.detection] < _ON)
        self._is_part[pairs.detection[is_same & (pairs.inside > 0.8)]] = True
        self._own.add(pairs[is_same & (pairs.iou >= _ON)])
        self._other.add(pairs[~is_same & (pairs.iou >= _ON) & is_nearest])
        self._free.add(pairs[is_same & (pairs.iou >= _TOUCHING) & is_free])
        self._tight.add(pairs[is_same & (pairs.iou >= _TIGHT)])
        self._seen.add(pairs[(pairs.iou >= _NEAR) | (is_same & (pairs.iou >= _TOUCHING))])

    def wrong_classes(self) -> tuple[np.ndarray, np.ndarray]:
        """A sure detection of another class lies on it, and the model does not mix up those two as a habit."""
        own, other, detection = self._own.chance, self._other.chance, self._other.detection
        classes = self._matches.classes
        suggested = np.append(self._predicted, 0)[detection]
        _, pair = np.unique(self._labelled * classes + suggested, return_inverse=True)
        is_mixed_up = other > own
        habit = np.bincount(pair, is_mixed_up)[pair] - is_mixed_up
        by_slips = 1 + _ERROR_RATE * self._objects[suggested] / np.sqrt(classes)
        return other * (1 - own) * np.sqrt(by_slips / (by_slips + habit)), detection

    def bad_boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """The surest detection of its class fits it far worse than such detections fit the other labels."""
        chance, detection, iou = self._free.chance, self._free.detection, self._free.iou
        is_sure = (chance >= 0.5) & (iou >= _ON)
        overall = iou[is_sure].mean() if is_sure.any() else 0.8
        totals, counts = (
            np.bincount(self._labelled, values, len(self._objects)) for values in (iou * is_sure, is_sure)
        )
        usual = ((totals + 5 * overall) / (counts + 5))[self._labelled]
        # From 0 at twice the usual misfit, to 1 at an IoU of a half of the usual.
        fine = np.maximum(2 * usual - 1, 0.55)
        # Where another detection fits the label well, the surest one is on an overlapping neighbour.
        chance = chance * (1 - self._tight.chance)
        return (chance * ((fine - iou) / (fine - usual / 2)).clip(0, 1)) ** _BAD_BOX_POWER, detection

    def spurious_boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """The model sees nothing there, and it seldom overlooks an object of that class."""
        seen = self._seen.chance
        order = np.lexsort((seen, self._labelled))
        keys = (self._labelled + seen / 2)[order]
        as_faint = np.empty(len(seen))
        as_faint[order] = np.searchsorted(keys, keys, "right") - np.searchsorted(keys, self._labelled[order])
        overlooked = as_faint / np.maximum(self._objects[self._labelled], 1)
        return (1 - seen) ** 8 * np.minimum(2 * _ERROR_RATE / overlooked, 1) * 0.8, np.full(len(seen), -1)

    def missing_objects(self, explained: list[int]) -> np.ndarray:
        """For each detection: it is sure, no label is there, and the image would have one if it showed the class."""
        rows, objects = self._rows, self._records.objects
        scores = self._chance**_MISSING_POWER * (self._is_judged & (self._nearest_iou < _NEAR))
        scores[explained] = 0
        scores[self._is_part] *= 0.5  # it lies in an object of its class, and may be a part of that
        uncounted = np.delete(np.arange(len(objects.label)), self._matches.object_row)  # crowds and the like
        for covered in self._overlaps_with(uncounted):
            scores[covered.detection[covered.inside >= _ON]] = 0
        # One object is one finding, whichever classes the model offers for it.
        rivals = np.flatnonzero(scores >= _LEAST_SCORE)
        rivals = rivals[np.argsort(rows[rivals, 0], kind="stable")]
        is_beaten = np.zeros(len(rows), bool)
        rotated = ComparedBoxes(self._rotated.found[rivals], self._rotated.found[rivals]) if self._rotated else None
        for twice in Overlaps.in_pieces(rows[rivals], rows[rivals, 0], rows[rivals, 1:5], rotated):
            one, other = rivals[twice.detection], rivals[twice.object]
            is_weaker = (scores[one] < scores[other]) | ((scores[one] == scores[other]) & (one > other))
            is_beaten[one[is_weaker & (twice.iou >= _NEAR)]] = True
        return np.where(is_beaten, 0, scores)
