"""analysis.json: what the report says about the best checkpoint's boxes. It outlives the data it was made from."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from raydet import paths
from raydet.data.images import read_image
from raydet.data.scoring import Detections, Scored
from raydet.store import documents
from raydet.store.result import ANALYSIS_VERSION
from raydet.tracking import drawing

_CLASSES_SHOWN = 20
_WORST_IMAGES = 6


def write_analysis(folder: str, sets: Sequence[Scored], step: int) -> None:
    if sets:
        content = {"step": step, "sets": [analyse(scored) for scored in sets]}
        documents.write(paths.join(folder, "analysis.json"), ANALYSIS_VERSION, content)


def analyse(scored: Scored) -> dict[str, Any]:
    """All at IoU 0.5. The confusion matrix and the worst images are taken at the threshold of best F1."""
    records = scored.scorer.val.records
    matching = scored.scorer.match(scored.detections, "bbox")
    assert matching.eval is not None
    precision, scores = (matching.eval[key][0, :, :, 0, -1] for key in ("precision", "scores"))
    present = np.flatnonzero(precision[0] >= 0)
    threshold, f1 = best_f1(precision[:, present], scores[:, present])
    boxes = records.boxes_per_class()
    shown = np.sort(present[np.argsort(-boxes[present], kind="stable")[:_CLASSES_SHOWN]])
    confusion = np.asarray(matching.confusion_matrix(0.5, min_score=threshold)["matrix"])
    cells = [*shown, len(records.classes)]
    return {
        "name": scored.scorer.val.name,
        "threshold": threshold,
        "f1": f1,
        "ap": {
            records.classes[label]: 100 * float(matching.eval["precision"][:, :, label, 0, -1].mean())
            for label in present
        },
        "classes": [records.classes[label] for label in shown],
        "precision": precision[:, shown].T.round(4).tolist(),  # at recalls 0, 0.01, ... 1
        "confusion": confusion[np.ix_(cells, cells)].tolist(),  # truth by prediction; the last of each is background
        "worst": _worst(scored, threshold),
    }


def best_f1(precision: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """The score threshold with the highest mean F1 over classes, from COCO's curves of shape (recalls, classes)."""
    recall = np.linspace(0, 1, len(precision))[:, None]
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    thresholds = np.arange(5, 100) / 100
    # Scores fall as recall rises, so a threshold reaches the last point whose score is at least as high.
    reached = (scores[None] >= thresholds[:, None, None]).sum(1)
    means = np.take_along_axis(f1, np.maximum(reached - 1, 0), 0).mean(1) if f1.size else np.zeros(1)
    return float(thresholds[means.argmax()]), float(means.max())


def count_errors(truth: Sequence[drawing.Shape], found: Sequence[drawing.Shape]) -> tuple[int, int]:
    """Objects that were missed, and detections that are false."""
    from pycocotools.mask import iou

    free = set(range(len(truth)))
    for shape in sorted(found, key=lambda shape: -(shape.score or 0)):
        if rivals := [index for index in free if truth[index].label == shape.label]:
            overlaps = iou([list(shape.box)], [list(truth[index].box) for index in rivals], [0] * len(rivals))[0]  # type: ignore[arg-type]
            if overlaps.max() >= 0.5:
                free.remove(rivals[overlaps.argmax()])
    return len(free), len(found) - len(truth) + len(free)


def _worst(scored: Scored, threshold: float) -> list[dict[str, Any]]:
    records, rows = scored.scorer.val.records, scored.detections.rows
    confident = rows[rows[:, 5] >= threshold]
    by_image = np.split(confident, np.searchsorted(confident[:, 0], np.arange(1, len(records))))
    errors = [
        count_errors(drawing.true(records, image, False), drawing.predicted(Detections(own), image))
        for image, own in enumerate(by_image)
    ]
    worst = sorted(
        (image for image in range(len(records)) if sum(errors[image])), key=lambda image: -sum(errors[image])
    )
    entries = []
    for image in worst[:_WORST_IMAGES]:
        picture = read_image(records.file(image))
        truth = drawing.true(records, image, with_masks=bool(scored.detections.masks))
        sides = {"truth": truth, "prediction": drawing.predicted(scored.detections, image, threshold)}
        entry = {"file": paths.name(records.file(image)), "missed": errors[image][0], "false": errors[image][1]}
        entries.append(
            entry | {side: _jpeg(drawing.draw(picture, shapes, records.classes, 420)) for side, shapes in sides.items()}
        )
    return entries


def _jpeg(picture: Any) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=82)
    return base64.b64encode(buffer.getvalue()).decode()
