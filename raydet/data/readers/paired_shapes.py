"""Finds the rectangles and outlines of one image that are the same object, where a format does not group them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, takewhile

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
    is_imported: bool = False  # the importer gives every object a rectangle, and lists its outlines right after it


Pairs = Iterator[tuple[Shape, list[Shape]]]  # a rectangle, and the outlines that may be its object's


def as_objects(drawn: Sequence[Shape], is_in_order: bool = True) -> list[list[Shape]]:
    """Each object's shapes: a rectangle, an outline, or a rectangle and then the outlines that it is the box of."""
    free = list(drawn)
    outlines_of: dict[Shape, list[Shape]] = {}
    for find_pairs in (_by_import_order, _by_iou, _by_containment) if is_in_order else (_by_iou, _by_containment):
        for rectangle, outlines in list(find_pairs(free)):
            if all(shape in free for shape in (rectangle, *outlines)):
                outlines_of[rectangle] = outlines
                free = [shape for shape in free if shape is not rectangle and shape not in outlines]
    imported = [shape for shape in drawn if shape.outline is None and shape.is_imported and not is_in_order]
    for outline in list(free):  # a further part of an imported object goes to the smallest rectangle around it
        if holders := [rectangle for rectangle in imported if _holds(rectangle, outline)]:
            outlines_of.setdefault(min(holders, key=lambda shape: shape.box[2] * shape.box[3]), []).append(outline)
            free.remove(outline)
    return [[shape, *outlines_of.get(shape, ())] for shape in drawn if shape in outlines_of or shape in free]


def share_that_lead_an_outline(images: Sequence[Sequence[Shape]]) -> float:
    """Of all the rectangles, those right after which comes an outline inside them. The importer's nearly all do."""
    rectangles = sum(shape.outline is None for drawn in images for shape in drawn)
    leading = sum(one.outline is None and _holds(one, other) for drawn in images for one, other in pairwise(drawn))
    return leading / max(rectangles, 1)


def _by_import_order(drawn: Sequence[Shape]) -> Pairs:
    """An imported rectangle, and the outlines inside it that come right after it."""
    for place, shape in enumerate(drawn):
        if shape.outline is not None or not shape.is_imported:
            continue
        if outlines := list(takewhile(partial(_holds, shape), drawn[place + 1 :])):
            yield shape, outlines


def _by_iou(drawn: Sequence[Shape]) -> Pairs:
    """A rectangle and one outline that has nearly its box, the best fits first."""
    rectangles = [shape for shape in drawn if shape.outline is None]
    outlines = [shape for shape in drawn if shape.outline is not None]
    pairs = [(one, other) for one in rectangles for other in outlines if one.name == other.name]
    fits = [(shapes.iou(one.box, other.box), one, other) for one, other in pairs]
    for iou, rectangle, outline in sorted(fits, key=lambda fit: -fit[0]):
        if iou >= _SAME_BOX_IOU:
            yield rectangle, [outline]


def _by_containment(drawn: Sequence[Shape]) -> Pairs:
    """A rectangle and the outlines inside it, if together they have nearly its box."""
    outlines = [shape for shape in drawn if shape.outline is not None]
    for rectangle in (shape for shape in drawn if shape.outline is None):
        if inside := [outline for outline in outlines if _holds(rectangle, outline)]:
            around = shapes.box_around(np.concatenate([shapes.corners(outline.box) for outline in inside]))
            if shapes.iou(rectangle.box, around) >= _SAME_BOX_IOU:
                yield rectangle, inside


def is_inside(inner: Sequence[float], outer: Sequence[float]) -> bool:
    """Whether an outline's box is within a rectangle, but for the little that drawing or a model leaves over."""
    (left, top, width, height), (x, y, across, down) = outer, inner
    return max(left - x, top - y, x + across - left - width, y + down - top - height) <= _SLACK


def _holds(rectangle: Shape, outline: Shape) -> bool:
    return outline.outline is not None and rectangle.name == outline.name and is_inside(outline.box, rectangle.box)
