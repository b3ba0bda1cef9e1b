"""Finds the rectangles and outlines of one image that are the same object, where a format does not group them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydet.data.readers import shapes
from raydet.data.readers.masks import Rle

_SAME_BOX_IOU = 0.7
_SLACK = 2  # pixels by which an outline may pass its own rectangle


@dataclass(frozen=True, eq=False)
class Shape:
    """One region of one class."""

    name: str
    box: Sequence[float]
    outline: np.ndarray | Rle | None = None  # None for an upright rectangle
    leads_its_outlines: bool = False  # a rectangle from an importer that lists an object's outlines right after it


def as_objects(drawn: Sequence[Shape]) -> list[list[Shape]]:
    """Each object's shapes: a rectangle, an outline, or a rectangle and then the outlines that it is the box of."""
    rectangles = [shape for shape in drawn if shape.outline is None]
    outlines = [shape for shape in drawn if shape.outline is not None]
    parts: dict[Shape, list[Shape]] = {rectangle: [] for rectangle in rectangles}
    taken: set[Shape] = set()

    def join(rectangle: Shape, own: list[Shape]) -> None:
        parts[rectangle] += own
        taken.update(own)

    leader = None
    for shape in drawn:
        if shape.outline is None:
            leader = shape if shape.leads_its_outlines else None
        elif leader and _holds(leader, shape):
            join(leader, [shape])
        else:
            leader = None

    free = [(one, other) for one in rectangles if not parts[one] for other in outlines if other not in taken]
    fits = [(_iou(one.box, other.box), one, other) for one, other in free if one.name == other.name]
    for iou, rectangle, outline in sorted(fits, key=lambda fit: -fit[0]):
        if iou >= _SAME_BOX_IOU and not parts[rectangle] and outline not in taken:
            join(rectangle, [outline])

    for rectangle in sorted((own for own in rectangles if not parts[own]), key=lambda own: own.box[2] * own.box[3]):
        if inside := [outline for outline in outlines if outline not in taken and _holds(rectangle, outline)]:
            around = shapes.box_around(np.concatenate([shapes.corners(outline.box) for outline in inside]))
            if _iou(rectangle.box, around) >= _SAME_BOX_IOU:
                join(rectangle, inside)
    return [[shape, *parts.get(shape, ())] for shape in drawn if shape not in taken]


def _holds(rectangle: Shape, outline: Shape) -> bool:
    (left, top, width, height), (x, y, across, down) = rectangle.box, outline.box
    overhang = max(left - x, top - y, x + across - left - width, y + down - top - height)
    return rectangle.name == outline.name and overhang <= _SLACK


def _iou(one: Sequence[float], other: Sequence[float]) -> float:
    across, down = (
        max(min(one[axis] + one[axis + 2], other[axis] + other[axis + 2]) - max(one[axis], other[axis]), 0)
        for axis in (0, 1)
    )
    return across * down / max(one[2] * one[3] + other[2] * other[3] - across * down, 1e-9)
