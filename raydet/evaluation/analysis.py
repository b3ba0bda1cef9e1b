"""analysis.json: what the report says about the best checkpoint's boxes. It outlives the data it was made from."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from raydet.data.images import picture_of
from raydet.evaluation import drawing
from raydet.evaluation.scoring import Scored
from raydet.store import documents
from raydet.store.result import ANALYSIS_VERSION
from raydet.utils import paths

_CLASSES_SHOWN = 20
_WORST_IMAGES = 6


def write_analysis(folder: str, sets: Sequence[Scored], step: int) -> None:
    if sets:
        content = {"step": step, "sets": [analyse(scored) for scored in sets]}
        documents.write(paths.join(folder, "analysis.json"), ANALYSIS_VERSION, content)


def analyse(scored: Scored) -> dict[str, Any]:
    """All at IoU 0.5. The confusion matrix and the worst images are taken at the threshold of best F1."""
    records, rows = scored.scorer.val.records, scored.detections.rows
    matching = scored.scorer.match(scored.detections, "bbox")
    assert matching.eval is not None
    precision = matching.eval["precision"][..., 0, -1]  # by IoU, recall and class
    present = np.flatnonzero(precision[0, 0] >= 0)

    # Ids are rows, counted from 1. What COCO's rules ignore, such as a detection on a crowd, has no status.
    status = matching.image_diagnostics(0.5, 1.0)
    outcomes = np.array([status["dt_status"].get(row + 1, "") for row in range(len(rows))], str)
    hits, false = rows[outcomes == "tp"], rows[outcomes == "fp"]
    objects = records.objects[np.array(sorted(status["gt_status"]), int) - 1]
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
