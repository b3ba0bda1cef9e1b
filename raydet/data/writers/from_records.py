"""Turns what a reader made of the user's files back into labels to write, with all of their own fields."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from raydet.data import outlines
from raydet.data.marks import DIFFICULT, MODEL_LABELLED, TOOL_FIELDS
from raydet.data.readers import shapes
from raydet.data.records import IGNORED, Records
from raydet.data.writers.labelled import Json, LabelledImage
from raydet.tasks import RotatedBoxTask, shape_tasks
from raydet.utils import jsonio
from raydet.utils.class_ids import ClassId

_REPLACED_IN_OBJECTS = ("id", "image_id", "bbox_mode", TOOL_FIELDS)
_REPLACED_IN_IMAGES = ("id", "image_id", "annotations", "height", "width")
_ROUNDING = 0.05  # pixels by which a file's four corners may miss those of a rectangle, and still be one


def labelled_image(records: Records, index: int, ids: Sequence[ClassId]) -> LabelledImage:
    """One image. `ids` has the category id of each of `records.classes`; a region to ignore gets -1."""
    height, width = records.images.size[index].tolist()
    fields = {key: value for key, value in records.images.extra.fields(index).items() if key not in _REPLACED_IN_IMAGES}
    objects = [_object(records, row, ids) for row in records.rows(index)]
    is_from_people = not fields.get(MODEL_LABELLED)
    return LabelledImage(records.file(index), height, width, objects, jsonio.plain(fields), is_from_people)


def _object(records: Records, row: int, ids: Sequence[ClassId]) -> Json:
    objects = records.objects
    stated = objects.extra.fields(row)
    is_from_code = "bbox_mode" in stated  # a catalog's or a reader's, which may hold anything
    item = {key: value for key, value in stated.items() if key not in _REPLACED_IN_OBJECTS}
    for task in shape_tasks():
        if item.get(task.key) is not None:
            with suppress(KeyError, TypeError, ValueError):  # a malformed shape stays as it is
                item[task.key] = task.as_stored(item[task.key], is_from_catalog=is_from_code)
    if is_from_code:
        item = jsonio.plain(item)
    item |= stated.get(TOOL_FIELDS, {})
    if "bbox" in stated.get(TOOL_FIELDS, {}):
        item.pop("segmentation", None)  # a reader makes one of a rotated box's corners
    if objects.difficult[row]:
        item |= {"difficult": 1, DIFFICULT: True}
    label = int(objects.label[row])
    item["category_id"] = ids[label] if label >= 0 else IGNORED
    item["iscrowd"] = int(objects.crowd[row])
    if np.shape(item.get("bbox", ())) == (8,) and not item.get("segmentation"):
        item["segmentation"] = [list(item["bbox"])]
    box, rotated = objects.box[row].tolist(), outlines.stated_rotated_box(stated)
    if rotated:
        _set_rotated_box(item, rotated, box)
    else:
        item["bbox"] = box
    item.setdefault("area", item["bbox"][2] * item["bbox"][3])
    return item


def _set_rotated_box(item: Json, rotated: list[float], upright: list[float]) -> None:
    """As labelling tools show one: the box before it is turned, and the degrees.

    `obb` is left out wherever the rest tells it, since it would overrule what a person then changes in the tool.
    """
    item.pop(RotatedBoxTask.key, None)
    around_mask = outlines.rotated_box_around_mask(item)
    corners = shapes.rotated_corners(rotated)
    if around_mask and not _are_the_same_corners(outlines.four_corners(item), corners):
        item["bbox"] = upright  # a box that goes with a mask is upright
        if not _are_the_same_corners(shapes.rotated_corners(around_mask), corners):
            item[RotatedBoxTask.key] = rotated
        return
    item.pop("segmentation", None)
    box, degrees = shapes.unturned(rotated)
    item["bbox"] = box
    item.pop("rotation", None)
    if isinstance(item.get("attributes"), dict) or (degrees and item.get("attributes") is None):
        attributes = outlines.without_rotation(item).get("attributes") or {}
        item["attributes"] = attributes | ({"rotation": degrees} if degrees else {})
    elif degrees:
        item["rotation"] = degrees


def _are_the_same_corners(points: np.ndarray | None, corners: np.ndarray) -> bool:
    """In any order."""
    if points is None:
        return False
    distances = np.linalg.norm(points[:, None] - corners, axis=2)
    return bool(max(distances.min(0).max(), distances.min(1).max()) < _ROUNDING)
