"""Boxes, masks and keypoints on pictures."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as rle

from raydet.data.images.colours import colour, tint
from raydet.data.records import Records
from raydet.data.transforms.geometry import IGNORED_REGIONS, has_mask
from raydet.evaluation.scoring import Detections
from raydet.evaluation.truth import as_rle
from raydet.reporting.fonts import label_font

_CELL = 384


@dataclass(frozen=True)
class Shape:
    box: Sequence[float]  # x, y, width, height
    label: int
    score: float | None = None
    mask: Any = None  # RLE or polygons
    keypoints: Sequence[float] = ()


def predicted(detections: Detections, image: int, threshold: float = 0) -> list[Shape]:
    rows = detections.rows
    return [
        Shape(
            rows[row, 1:5].tolist(),
            int(rows[row, 6]),
            float(rows[row, 5]),
            detections.masks[row] if detections.masks else None,
            detections.keypoints[row] if detections.keypoints else (),
        )
        for row in np.flatnonzero((rows[:, 0] == image) & (rows[:, 5] >= threshold))
    ]


def true(records: Records, image: int, with_masks: bool) -> list[Shape]:
    objects = records.objects
    return [
        Shape(
            objects.box[row].tolist(),
            int(objects.label[row]),
            mask=records.annotation(row).get("segmentation") if with_masks else None,
        )
        for row in records.rows(image)
        if objects.is_single(row)
    ]


def label_map(shapes: Sequence[Shape], size: tuple[int, int], values: Sequence[int]) -> np.ndarray:
    """Each shape's value where its mask is, and 0 elsewhere. Earlier shapes lie on top."""
    labels = np.zeros(size, np.int32)
    for shape, value in reversed(list(zip(shapes, values, strict=True))):
        if shape.mask:
            labels[rle.decode(as_rle(shape.mask, *size)) > 0] = value
    return labels


def draw(
    picture: Image.Image, shapes: Sequence[Shape], classes: Sequence[str], longest: int | None = None
) -> Image.Image:
    """A copy with the shapes on it. With `longest`, it is scaled first so that the labels stay readable."""
    if any(shape.mask for shape in shapes):
        picture = tint(picture, label_map(shapes, picture.size[::-1], [shape.label + 1 for shape in shapes]) - 1)
    scale = longest / max(picture.size) if longest else 1
    picture = picture.resize((max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)))
    pen, unit = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 500))
    for shape in reversed(shapes):
        left, top, width, height = (value * scale for value in shape.box)
        pen.rectangle((left, top, left + width, top + height), outline=colour(shape.label), width=unit + 1)
        for x, y, _ in (point for point in np.reshape(shape.keypoints, (-1, 3)) if point[2] > 0):
            pen.circle((x * scale, y * scale), unit + 1, colour(shape.label))
        name, font = label_font(" ".join(classes[shape.label].split()), 10 * unit)
        text = name + ("" if shape.score is None else f" {shape.score:.2f}")
        pen.rectangle(pen.textbbox((left + 1, top), text, font), colour(shape.label))
        pen.text((left + 1, top), text, "black", font)
    return picture


def draw_sample(sample: dict[str, Any], image_format: str, classes: Sequence[str]) -> Image.Image:
    """A mapper's output. Its crowds and ignored regions are greyed out."""
    from detectron2.data.detection_utils import convert_image_to_rgb

    picture = Image.fromarray(convert_image_to_rgb(sample["image"].permute(1, 2, 0), image_format))
    for corners in sample.get(IGNORED_REGIONS, ()):
        ImageDraw.Draw(picture, "RGBA").rectangle(corners.tolist(), fill=(128, 128, 128, 160))
    shapes = []
    if (instances := sample.get("instances")) is not None:
        for row, (left, top, right, bottom) in enumerate(instances.gt_boxes.tensor.tolist()):
            mask = _mask_of(instances.gt_masks, row) if instances.has("gt_masks") and has_mask(instances)[row] else None
            points = instances.gt_keypoints.tensor[row].ravel().tolist() if instances.has("gt_keypoints") else ()
            shapes.append(
                Shape((left, top, right - left, bottom - top), int(instances.gt_classes[row]), None, mask, points)
            )
    return draw(picture, shapes, classes, _CELL)


def _mask_of(masks: Any, row: int) -> Any:
    if hasattr(masks, "polygons"):
        return [polygon.tolist() for polygon in masks.polygons[row]]
    return rle.encode(np.asfortranarray(getattr(masks, "tensor", masks)[row].numpy(), np.uint8))


def sheet(pictures: Sequence[Image.Image], columns: int = 4) -> Image.Image:
    width, height = (max(picture.size[side] for picture in pictures) + 4 for side in (0, 1))
    page = Image.new("RGB", (columns * width, math.ceil(len(pictures) / columns) * height), "white")
    for place, picture in enumerate(pictures):
        page.paste(picture, (place % columns * width + 2, place // columns * height + 2))
    return page


def as_jpeg(picture: Image.Image) -> str:
    """In base 64, for a page that holds its own pictures."""
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=82)
    return base64.b64encode(buffer.getvalue()).decode()
