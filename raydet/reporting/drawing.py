"""Objects on pictures."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import shapely
from PIL import Image, ImageDraw

from raydet.data.records import Records
from raydet.data.transforms.geometry import IGNORED_REGIONS
from raydet.data.transforms.rotated_forms import in_raydets_form
from raydet.evaluation.scoring import Detections
from raydet.reporting.fonts import label_font
from raydet.tasks import shape_tasks
from raydet.tasks.colours import colour, encoded, tint

_CELL = 384

Colour = tuple[int, int, int]
Line = tuple[Sequence[float], Colour, int]  # a box's `outline_of` in one list, its colour, and its line's width


@dataclass(frozen=True)
class Shape:
    box: Sequence[float]  # x, y, width, height
    label: int
    score: float | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # as in a COCO annotation, such as `segmentation`


def predicted(detections: Detections, image: int) -> list[Shape]:
    """The detections in the image at that index."""
    rows = detections.rows
    return [
        Shape(rows[row, 1:5].tolist(), int(rows[row, 6]), float(rows[row, 5]), detections.shapes_at(int(row)))
        for row in np.flatnonzero(rows[:, 0] == image)
    ]


def true(records: Records, image: int) -> list[Shape]:
    """The single objects in the image at that index."""
    objects = records.objects
    return [
        Shape(objects.box[row].tolist(), int(objects.label[row]), None, records.annotation(row))
        for row in records.rows(image)
        if objects.is_single(row)
    ]


def outline_of(box: Sequence[float], fields: Mapping[str, Any]) -> np.ndarray:
    """As rows of x and y: the four of an object's rotated box, or else the top left and bottom right of its `box`."""
    for task in shape_tasks():
        if fields.get(task.key) and (corners := task.outline(fields[task.key])) is not None:
            return corners
    return np.array([box[:2], np.add(box[:2], box[2:])])


def label_map(shapes: Sequence[Shape], size: tuple[int, int], values: Sequence[int]) -> np.ndarray:
    """Each shape's value in the pixels that it covers, and 0 elsewhere. Earlier shapes lie on top."""
    labels = np.zeros(size, np.int32)
    for shape, value in reversed(list(zip(shapes, values, strict=True))):
        for task in shape_tasks():
            if task.covers_pixels and shape.fields.get(task.key):
                labels[task.pixels(shape.fields[task.key], size)] = value
    return labels


def draw(
    picture: Image.Image, shapes: Sequence[Shape], classes: Sequence[str], longest: int | None = None
) -> Image.Image:
    """A copy with the shapes on it. With `longest`, it is scaled first so that the labels stay readable."""
    if any(task.covers_pixels and shape.fields.get(task.key) for task in shape_tasks() for shape in shapes):
        picture = tint(picture, label_map(shapes, picture.size[::-1], [shape.label + 1 for shape in shapes]) - 1)
    scale = longest / max(picture.size) if longest else 1
    picture = picture.resize((max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)))
    unit = max(1, round(max(picture.size) / 500))
    shapes = shapes[::-1]  # the first is drawn last, and lies on top
    corners = [outline_of(shape.box, shape.fields) * scale for shape in shapes]
    lines = [(own.ravel().tolist(), colour(shape.label), unit + 1) for shape, own in zip(shapes, corners, strict=True)]
    outline(picture, lines, unit)
    pen = ImageDraw.Draw(picture)
    for shape in shapes:
        for task in shape_tasks():
            if shape.fields.get(task.key):
                task.draw(pen, shape.fields[task.key], scale, colour(shape.label), unit + 1)
    for shape, own in zip(shapes, corners, strict=True):
        text = " ".join(classes[shape.label].split()) + ("" if shape.score is None else f" {shape.score:.2f}")
        _caption(picture, text, own[own[:, 1].argmin()].tolist(), colour(shape.label), 11 * unit)
    return picture


def outline(picture: Image.Image, lines: Sequence[Line], rim: int = 1) -> None:
    """Draws boxes that show on any background, also one of their own colour.

    Each has a black and then a white `rim` around it, of which one always stands out. They lie outside the box, to
    hide none of a small object, and under all the coloured lines, to hide none of those.
    """
    pen = ImageDraw.Draw(picture)
    last = np.tile(np.subtract(picture.size, 1), 2)
    # A box at the picture's edge moves in, so that its rims have room.
    margin = min(2 * rim, last.min() // 2)

    def stroke(corners: Sequence[float], outwards: int, ink: str | Colour, width: int) -> None:
        is_upright = len(corners) == 4
        if is_upright:
            edges = np.round(corners).clip(margin, last - margin) + outwards * np.array([-1, -1, 1, 1])
            pen.rectangle(edges.tolist(), outline=ink, width=width)
        else:  # a line is drawn about its middle, and a rectangle inwards
            grown = shapely.Polygon(np.reshape(corners, (-1, 2))).buffer(
                max(outwards - width / 2, 0), join_style="mitre"
            )
            pen.line(list(grown.exterior.coords), ink, width + bool(outwards), joint="curve")

    for steps, ink in ((2, "white"), (1, "black")):
        for corners, _, _ in lines:
            stroke(corners, steps * rim, ink, rim)
    for corners, fill, width in lines:
        stroke(corners, 0, fill, width)


def ink_on(fill: Colour) -> str:
    """`black` or `white`, whichever is easier to read on that colour."""
    luminance = np.dot((np.array(fill) / 255) ** 2.2, (0.2126, 0.7152, 0.0722))
    return "black" if luminance > 0.18 else "white"  # there the two contrasts are equal


def _caption(picture: Image.Image, text: str, corner: Sequence[float], fill: Colour, size: int) -> None:
    """Above the box's highest `corner` where there is room, and always within the picture."""
    pen = ImageDraw.Draw(picture)
    text, font = label_font(text, size)
    _, ink_top, ink_right, ink_bottom = pen.textbbox((0, 0), text, font)
    padding = max(size // 5, 2)
    width = ink_right + 2 * padding
    height = ink_bottom - ink_top + 2 * padding
    left = round(max(min(corner[0], picture.width - width), 0))
    top = round(max(corner[1] - height, 0))
    pen.rectangle((left, top, left + width - 1, top + height - 1), fill, outline="black")
    pen.text((left + padding, top + padding - ink_top), text, ink_on(fill), font)


def draw_sample(sample: dict[str, Any], image_format: str, classes: Sequence[str]) -> Image.Image:
    """A mapper's output. Its crowds and ignored regions are greyed out."""
    from detectron2.data.detection_utils import convert_image_to_rgb

    picture = Image.fromarray(convert_image_to_rgb(sample["image"].permute(1, 2, 0), image_format))
    for corners in sample.get(IGNORED_REGIONS, ()):
        ImageDraw.Draw(picture, "RGBA").rectangle(corners.tolist(), fill=(128, 128, 128, 160))
    instances = in_raydets_form(sample).get("instances")
    count = len(instances) if instances is not None and instances.get_fields() else 0
    shapes = [shape for row in range(count) if (shape := _target(instances, row, picture.size[::-1]))]
    # A project's mapper may number classes that the data does not name.
    unnamed = range(len(classes), max((shape.label + 1 for shape in shapes), default=0))
    return draw(picture, shapes, [*classes, *map(str, unnamed)], _CELL)


def _target(objects: Any, row: int, size: tuple[int, int]) -> Shape | None:
    """One of a mapper's objects, which need have no box or no class. None if nothing shows where it is."""
    tasks = [task for task in shape_tasks() if objects.has(task.target)]
    fields = {task.key: task.of_target(objects, row, size) for task in tasks}
    if objects.has("gt_boxes"):
        left, top, right, bottom = getattr(objects.gt_boxes, "tensor", objects.gt_boxes)[row].tolist()
    else:
        rows, columns = np.nonzero(label_map([Shape((), 0, None, fields)], size, [1]))
        if not len(rows):
            return None
        left, top, right, bottom = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    label = int(objects.gt_classes[row]) if objects.has("gt_classes") else 0
    return Shape((left, top, right - left, bottom - top), label, None, fields)


def sheet(pictures: Sequence[Image.Image], columns: int = 4) -> Image.Image:
    width, height = (max(picture.size[side] for picture in pictures) + 4 for side in (0, 1))
    page = Image.new("RGB", (columns * width, math.ceil(len(pictures) / columns) * height), "white")
    for place, picture in enumerate(pictures):
        page.paste(picture, (place % columns * width + 2, place // columns * height + 2))
    return page


def as_jpeg(picture: Image.Image) -> str:
    """In base 64, for a page that holds its own pictures."""
    # Colour at half the resolution, as JPEG has it by default, would wash out thin lines.
    return base64.b64encode(encoded(picture, "JPEG", quality=80, subsampling=0)).decode()
