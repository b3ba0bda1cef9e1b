"""Turns what a reader made of the user's files back into labels to write, with all of their own fields."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from raydet.data.marks import DIFFICULT, MODEL_LABELLED, TOOL_FIELDS
from raydet.data.records import IGNORED, Records
from raydet.data.writers.labelled import Json, LabelledImage
from raydet.data.writers.outlines import rotation_of, upright_box
from raydet.tasks import shape_tasks
from raydet.utils import jsonio
from raydet.utils.class_ids import ClassId

_REPLACED_IN_OBJECTS = ("id", "image_id", "bbox_mode", TOOL_FIELDS)
_REPLACED_IN_IMAGES = ("id", "image_id", "annotations", "height", "width")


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
        del item["segmentation"]  # the reader made it of a rotated box's corners
    if objects.difficult[row]:
        item |= {"difficult": 1, DIFFICULT: True}
    label = int(objects.label[row])
    item["category_id"] = ids[label] if label >= 0 else IGNORED
    item["iscrowd"] = int(objects.crowd[row])
    _set_box(item, objects.box[row].tolist())
    item.setdefault("area", item["bbox"][2] * item["bbox"][3])
    return item


def _set_box(item: Json, box: list[float]) -> None:
    """Records hold the upright box around a rotated one. The rotated one is written, unless the box has changed."""
    stated = item.get("bbox")
    count = 0 if stated is None else len(stated)
    if count == 8 and not item.get("segmentation"):
        item["segmentation"] = [list(item["bbox"])]
    if count == 4 and rotation_of(item) and np.allclose(upright_box(item), box, atol=1e-4):
        return
    if rotation_of(item):
        holder = item["attributes"] if isinstance(item.get("attributes"), dict) else item
        del holder["rotation"]
    item["bbox"] = box
