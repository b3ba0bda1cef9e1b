"""An evaluation as wandb's interactive images and tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from raydet.data.images.reading import picture_of
from raydet.evaluation.scoring import Scored
from raydet.reporting import drawing
from raydet.tasks import MaskTask, RotatedBoxTask
from raydet.utils import paths

_LONGEST_SIDE = 800
_MASK_THRESHOLD = 0.5  # wandb's slider filters boxes alone


def evaluation_media(sets: Sequence[Scored], scores: Mapping[str, float], images: int) -> dict[str, Any]:
    import wandb

    media: dict[str, Any] = {}
    metrics = [task.metric for task in sets[0].scorer.tasks]
    rows = []
    for scored in sets:
        val = scored.scorer.val
        prefix = f"{val.name}/" if len(sets) > 1 else ""
        chosen = np.linspace(0, len(val.records) - 1, min(images, len(val.records))).round().astype(int).tolist()
        if chosen:
            media[f"{prefix}predictions"] = [_overlaid(scored, image) for image in chosen]
        for name, boxes in zip(val.records.classes, val.records.boxes_per_class().tolist(), strict=True):
            if boxes:
                rows.append([val.name, name, boxes, *(scores.get(f"{prefix}{metric}-{name}") for metric in metrics)])
    return media | {"per_class": wandb.Table(["set", "class", "boxes", *metrics], rows)}


def _overlaid(scored: Scored, image: int) -> Any:
    import wandb

    records = scored.scorer.val.records
    # wandb's boxes are upright, so rotated ones are shown as masks too.
    has_masks = bool(scored.rotated) or any(task.covers_pixels for task in scored.scorer.tasks)
    picture = picture_of(records, image)
    size = picture.height, picture.width
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    layers = {
        "predictions": drawing.predicted(scored.detections, image),
        "ground_truth": drawing.true(records, image),
    }
    boxes = {layer: _boxes(shapes, records.classes, size) for layer, shapes in layers.items()}
    if scored.rotated:
        layers = {layer: list(map(_as_mask, shapes)) for layer, shapes in layers.items()}
    masks = {layer: _mask(shapes, records.classes, size, picture.size) for layer, shapes in layers.items() if has_masks}
    return wandb.Image(picture, caption=paths.name(records.file(image)), boxes=boxes, masks=masks or None)


def _as_mask(shape: drawing.Shape) -> drawing.Shape:
    """With its rotated box, if it has one, as its mask."""
    corners = drawing.outline_of(shape.box, shape.fields)
    return replace(
        shape, fields={MaskTask.key: [corners.ravel().tolist()]} if shape.fields.get(RotatedBoxTask.key) else {}
    )


def _boxes(shapes: Sequence[drawing.Shape], classes: Sequence[str], size: tuple[int, int]) -> dict[str, Any]:
    entries = []
    for shape in shapes:
        left, top, width, height = (np.array(shape.box) / (size[::-1] * 2)).tolist()
        position = {"minX": left, "minY": top, "maxX": left + width, "maxY": top + height}
        scores = {} if shape.score is None else {"scores": {"score": shape.score}}
        entries.append(
            {"position": position, "class_id": shape.label + 1, "box_caption": classes[shape.label], **scores}
        )
    return {"box_data": entries, "class_labels": dict(enumerate(classes, 1))}


def _mask(
    shapes: Sequence[drawing.Shape], classes: Sequence[str], size: tuple[int, int], shown: tuple[int, int]
) -> dict[str, Any]:
    """wandb's masks hold ids up to 255, so with more classes those of this image are numbered afresh."""
    shapes = [shape for shape in shapes if shape.score is None or shape.score >= _MASK_THRESHOLD]
    labels = range(len(classes)) if len(classes) <= 255 else sorted({shape.label for shape in shapes})[:255]
    ids = {label: number for number, label in enumerate(labels, 1)}
    painted = drawing.label_map(shapes, size, [ids.get(shape.label, 0) for shape in shapes]).astype(np.uint8)
    return {
        "mask_data": np.asarray(Image.fromarray(painted).resize(shown, Image.Resampling.NEAREST)),
        "class_labels": {0: "background"} | {number: classes[label] for label, number in ids.items()},
    }
