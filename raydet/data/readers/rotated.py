"""Gives each object its rotated box, from whichever form its format has for one.

A rotated box is its centre's x and y, its width and height, and its angle in radians, clockwise as seen in the image.
"""

import math
import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raydet.data import outlines
from raydet.data.marks import MODEL_LABELLED
from raydet.data.readers import shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.records import Blobs, Records
from raydet.tasks import RotatedBoxTask
from raydet.utils.errors import InputError

_KEY = RotatedBoxTask.key
_LEAST_ANGLE = math.radians(0.01)


def with_rotated_boxes(found: Annotations) -> Annotations:
    """Puts `obb` into each object's fields, for a model that trains on rotated boxes.

    An object with a mask gets the smallest rotated box around it. Where a set has rotated boxes, its upright ones were
    drawn with the same tool, and their angle is 0. In any other set, an upright box says nothing of the angle.
    """
    records = found.records
    objects = records.objects
    fields = [objects.extra.fields(row) for row in range(len(objects.label))]
    drawn = list(map(_drawn_box, fields))
    has_rotated_boxes = bool(found.rotated) or _has_rotated_boxes(fields, drawn)
    # A model may have added its rotated boxes to a set in which people drew only upright ones.
    were_drawn_by_people = any(box for own, box in zip(fields, drawn, strict=True) if not own.get(MODEL_LABELLED))
    for row, (own, upright) in enumerate(zip(fields, objects.box.tolist(), strict=True)):
        box = drawn[row] or outlines.rotated_box_around_mask(own)
        if (stated := own.pop(_KEY, None)) is not None and not outlines.stated_rotated_box({_KEY: stated}):
            raise InputError(
                f"An object of {records.file(objects.image[row])} has the `obb` {stated!r:.60}. "
                "Write centre x and y, width, height and radians."
            )
        if not box and has_rotated_boxes and (were_drawn_by_people or own.get(MODEL_LABELLED)):
            box = shapes.rotated_box(upright, 0)
        if box and shapes.has_area(box):
            own[_KEY] = box
    objects = replace(objects, extra=Blobs.of([pickle.dumps(own) for own in fields]))
    return replace(found, records=replace(records, objects=objects, is_rotated=True))


def drawn_box(records: Records, row: int) -> list[float] | None:
    """An object's rotated box, if it was drawn as one: it has an angle, or four corners."""
    return _drawn_box(records.objects.extra.fields(row))


def angle_off_axis(box: Sequence[float]) -> float:
    """How far a rotated box is from upright, in radians from 0 to 45 degrees."""
    return abs(math.remainder(box[4], math.pi / 2))


def _drawn_box(fields: dict[str, Any]) -> list[float] | None:
    if box := outlines.stated_rotated_box(fields):
        return box
    corners = outlines.four_corners(fields)
    return None if corners is None else shapes.rotated_box_around(corners)


def _has_rotated_boxes(objects: Sequence[dict[str, Any]], drawn: Sequence[list[float] | None]) -> bool:
    """Whether an object states an angle, or the set's outlines all have four corners and are not all upright.

    Among other outlines, one of four corners is only a simple mask.
    """
    if any(map(outlines.stated_rotated_box, objects)):
        return True
    boxes = [box for fields, box in zip(objects, drawn, strict=True) if fields.get("segmentation")]
    return all(boxes) and any(box and angle_off_axis(box) >= _LEAST_ANGLE for box in boxes)
