"""Gives each object its rotated box, from whichever form its format has for one."""

import math
import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.marks import TOOL_FIELDS
from raydet.data.readers import shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.records import Blobs, Records
from raydet.data.writers import outlines
from raydet.tasks import RotatedBoxTask
from raydet.utils.errors import InputError

_KEY = RotatedBoxTask.key
_LEAST_TILT = math.radians(0.01)


def with_rotated_boxes(found: Annotations) -> Annotations:
    """For a model that trains on them.

    Where a set has rotated boxes, its upright ones were drawn with the same tool, and their angle is 0. In any other
    set, an upright box says nothing of the angle.
    """
    records = found.records
    objects = records.objects
    fields = [objects.extra.fields(row) for row in range(len(objects.label))]
    boxes = [drawn_box(records, row) for row in range(len(fields))]
    has_angles = any(box and tilt(box) >= _LEAST_TILT for box in boxes)
    for own, box, upright in zip(fields, boxes, objects.box.tolist(), strict=True):
        box = box or _around_mask(own) or (_turned(upright, 0) if has_angles else None)
        own.pop(_KEY, None)
        if box and np.isfinite(box).all() and min(box[2:4]) > 0:
            own[_KEY] = box
    objects = replace(objects, extra=Blobs.of([pickle.dumps(own) for own in fields]))
    problems = Problems(problem for problem in found.problems if problem.kind != "rotated_box")
    return replace(found, records=replace(records, objects=objects, is_rotated=True), problems=problems)


def drawn_box(records: Records, row: int) -> list[float] | None:
    """An object's rotated box, if it was drawn as one: it has an angle, or four corners."""
    fields = records.objects.extra.fields(row)
    if fields.get(_KEY) is not None:
        return _stated(fields[_KEY], records.file(records.objects.image[row]))
    with suppress(KeyError, TypeError, ValueError):  # a rotation that is a word is some other attribute
        for item in (fields.get(TOOL_FIELDS, {}), fields):
            if len(item.get("bbox", ())) == 4 and "bbox_mode" not in item and outlines.rotation_of(item):
                return _turned(shapes.numbers(*item["bbox"]), outlines.rotation_of(item))
        if len(fields.get("bbox", ())) == 8:
            return _around(np.reshape(shapes.numbers(*fields["bbox"]), (4, 2)))
    polygons = outlines.polygons_of(fields)
    if len(polygons) == 1 and len(np.unique(polygons[0], axis=0)) == 4:  # some repeat the first corner at the end
        return _around(polygons[0])
    return None


def tilt(box: Sequence[float]) -> float:
    """How far a rotated box is from upright, in radians from 0 to 45 degrees."""
    return abs(math.remainder(box[4], math.pi / 2))


def _stated(box: Any, image: str) -> list[float]:
    with suppress(TypeError, ValueError):
        if len(numbers := shapes.numbers(*box)) == 5:
            return numbers
    raise InputError(
        f"An object of {image} has the `obb` {box!r:.60}. Write centre x and y, width, height and radians."
    )


def _turned(box: Sequence[float], degrees: float) -> list[float]:
    left, top, width, height = box
    return [left + width / 2, top + height / 2, abs(width), abs(height), math.radians(degrees)]


def _around_mask(fields: dict[str, Any]) -> list[float] | None:
    points = outlines.one_polygon(fields)
    return None if points is None else _around(points)


def _around(points: np.ndarray) -> list[float]:
    """The smallest rotated box around the points."""
    middle = points.mean(0)  # OpenCV works in 32 bits, which is too coarse far from the origin
    (x, y), (width, height), degrees = cv2.minAreaRect((points - middle).astype(np.float32))
    return [x + float(middle[0]), y + float(middle[1]), width, height, math.radians(degrees)]
