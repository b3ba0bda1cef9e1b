"""analysis.json: what the report says about the best checkpoint. It outlives the data it was made from."""

import base64
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raydet.data.images import picture_of
from raydet.data.records import Objects
from raydet.evaluation import drawing
from raydet.evaluation.scoring import Scored
from raydet.evaluation.segmentation import ScoredMaps
from raydet.store import documents
from raydet.store.result import ANALYSIS_VERSION
from raydet.utils import paths

_CLASSES_SHOWN = 20
_WORST_IMAGES = 6


def write_analysis(
    folder: str, sets: Sequence[Scored], maps: Sequence[ScoredMaps], step: int, thresholds: Callable[[], Any]
) -> None:
    """`sets` are the scored boxes, and `maps` the scored label maps."""
    if sets or maps:
        content = {"step": step, "thresholds": thresholds(), "sets": [analyse(scored) for scored in sets]}
        content["label_maps"] = [_analyse_maps(scored) for scored in maps]
        documents.write(paths.join(folder, "analysis.json"), ANALYSIS_VERSION, content)


def _analyse_maps(scored: ScoredMaps) -> dict[str, Any]:
    by_class: dict[str, dict[str, Any]] = {}
    for key, value in scored.scores.items():
        score, _, name = key.partition("/")[2].partition("-")
        if name:
            by_class.setdefault(name, {})[score] = value
    for label, name in enumerate(scored.classes):
        if name in by_class:
            by_class[name]["colour"] = drawing.colour(label)
    worst = []
    for example in scored.worst:
        picture = picture_of(scored.val.records, example.index)
        entry = {"file": paths.name(scored.val.records.file(example.index)), "wrong": 100 * example.wrong}
        for side, maps in (("truth", example.truth), ("prediction", example.predicted)):
            entry[side] = _jpeg(drawing.draw(maps.drawn_on(picture), [], [], 420))
        worst.append(entry)
    return {"name": scored.val.name, "classes": by_class, "worst": worst}


def analyse(scored: Scored) -> dict[str, Any]:
    """All at IoU 0.5. The confusion matrix and the worst images are taken at the threshold of best F1."""
    records = scored.scorer.val.records
    matching = scored.scorer.match(scored.detections, "bbox")
    assert matching.eval is not None
    precision = matching.eval["precision"][..., 0, -1]  # by IoU, recall and class
    present = np.flatnonzero(precision[0, 0] >= 0)

    hits, false, objects = _outcomes(scored, matching)
    boxes = np.bincount(objects.label, minlength=len(records.classes))
    threshold, f1 = best_f1(hits[:, 5:], false[:, 5:], boxes)

    def by_image(detections: np.ndarray) -> np.ndarray:
        return np.bincount(detections[detections[:, 5] >= threshold, 0].astype(int), minlength=len(records))

    missed = np.bincount(objects.image, minlength=len(records)) - by_image(hits)
    shown = np.sort(present[np.argsort(-boxes[present], kind="stable")[:_CLASSES_SHOWN]])
    confusion = np.asarray(matching.confusion_matrix(0.5, min_score=threshold)["matrix"])
    cells = [*shown, len(records.classes)]
    return {
        "name": scored.scorer.val.name,
        "threshold": threshold,
        "f1": f1,
        "ap": {records.classes[label]: 100 * float(precision[..., label].mean()) for label in present},
        "classes": [records.classes[label] for label in shown],
        "precision": precision[0][:, shown].T.round(4).tolist(),  # at recalls 0, 0.01, ... 1
        "confusion": confusion[np.ix_(cells, cells)].tolist(),  # truth by prediction; the last of each is background
        "worst": _worst(scored, threshold, missed, by_image(false)),
    }


def _outcomes(scored: Scored, matching: Any) -> tuple[np.ndarray, np.ndarray, Objects]:
    """The rows of the right and of the false detections, and the objects that count."""
    # Ids are rows, counted from 1. What COCO's rules ignore, such as a detection on a crowd, has no status.
    status, rows = matching.image_diagnostics(0.5, 1.0), scored.detections.rows
    outcomes = np.array([status["dt_status"].get(row + 1, "") for row in range(len(rows))], str)
    objects = scored.scorer.val.records.objects[np.array(sorted(status["gt_status"]), int) - 1]
    return rows[outcomes == "tp"], rows[outcomes == "fp"], objects


def class_thresholds(sets: Sequence[Scored]) -> dict[str, dict[str, float]]:
    """For each class that has validation objects: the score `threshold` with its best `f1`, over all the sets."""
    if not sets:
        return {}
    outcomes = [_outcomes(scored, scored.scorer.match(scored.detections, "bbox")) for scored in sets]
    hits, false = (np.concatenate([own[side][:, 5:] for own in outcomes]) for side in (0, 1))  # type: ignore[index]
    classes = sets[0].scorer.val.records.classes
    boxes = np.bincount(np.concatenate([objects.label for *_, objects in outcomes]), minlength=len(classes))
    found = {}
    for label in np.flatnonzero(boxes):
        own_hits, own_false = (rows[rows[:, 1] == label] * (1, 0) for rows in (hits, false))
        threshold, f1 = best_f1(own_hits, own_false, boxes[[label]])
        found[classes[label]] = {"threshold": threshold, "f1": f1}
    return found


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


def _worst(scored: Scored, threshold: float, missed: np.ndarray, false: np.ndarray) -> list[dict[str, Any]]:
    records, errors = scored.scorer.val.records, missed + false
    entries = []
    for image in np.argsort(-errors, kind="stable")[: min(_WORST_IMAGES, int(np.count_nonzero(errors)))].tolist():
        picture = picture_of(records, image)
        truth = drawing.true(records, image, with_masks=bool(scored.detections.masks))
        sides = {"truth": truth, "prediction": drawing.predicted(scored.detections, image, threshold)}
        entry = {"file": paths.name(records.file(image)), "missed": int(missed[image]), "false": int(false[image])}
        drawn = {side: _jpeg(drawing.draw(picture, shapes, records.classes, 420)) for side, shapes in sides.items()}
        entries.append(entry | drawn)
    return entries


def _jpeg(picture: Any) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=82)
    return base64.b64encode(buffer.getvalue()).decode()
