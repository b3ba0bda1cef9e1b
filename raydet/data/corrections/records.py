"""Takes an image's labels out of a set's records, and puts the edited ones back."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raydet.data.checks.cleaning import clean_boxes, mend_boxes
from raydet.data.checks.problems import Problems
from raydet.data.corrections.edits import Label
from raydet.data.images.hashes import index_images
from raydet.data.labels import spelling
from raydet.data.marks import TOOL_FIELDS
from raydet.data.outlines import stated_rotated_box, without_rotation
from raydet.data.readers.coco import normal_id
from raydet.data.readers.rotated import drawn_box
from raydet.data.readers.shapes import upright_box
from raydet.data.records import LVIS_LISTS, Blobs, Objects, Records
from raydet.data.sets import LabelledSet
from raydet.tasks import KeypointTask, RotatedBoxTask, shape_tasks

_OF_THE_KEYPOINTS = (KeypointTask.key, "num_keypoints")
_NEGATIVE, _NOT_EXHAUSTIVE = LVIS_LISTS


def labels_of(records: Records, images: Sequence[int]) -> dict[int, list[Label]]:
    """For each of the `images`, which must rise: its single objects, with their boxes cleaned as an audit saw them."""
    objects = records.objects
    # Cleaning drops some objects. Each one's `area` carries its row through it.
    numbered = replace(objects, area=np.arange(len(objects.label)), label=np.full(len(objects.label), -1))
    part = replace(records, objects=numbered).take(np.array(images, int))
    sizes = part.images.size.copy()
    unknown = np.flatnonzero(~sizes.all(1)).tolist()
    sizes[unknown] = index_images([part.file(image) for image in unknown])["size"]
    part = replace(part, images=replace(part.images, size=sizes))
    cleaned = clean_boxes(mend_boxes(part, "", Problems()), "", Problems()).objects
    labels: dict[int, list[Label]] = {image: [] for image in images}
    for row, box in zip(cleaned.area.tolist(), cleaned.box.tolist(), strict=True):
        if objects.is_single(row):
            name = spelling(records.classes[objects.label[row]])
            labels[int(objects.image[row])].append(Label(name, tuple(box), row, rotated_box=drawn_box(records, row)))
    return labels


def with_labels(item: LabelledSet, edited: Mapping[int, Sequence[Label]]) -> LabelledSet:
    """The set with these labels in those images. A class that it does not declare comes after its own."""
    records = item.records
    with_angles = [label for labels in edited.values() for label in labels if label.rotated_box]
    if with_angles and not any(drawn_box(records, row) for row in range(len(records.objects.label))):
        for label in with_angles:  # or it would be the one object by which an upright set has a rotated score
            label.rotated_box = None
    classes = list(records.classes)
    numbers = {spelling(name): number for number, name in enumerate(classes)}
    for label in (label for labels in edited.values() for label in labels):
        if label.name not in numbers and not label.is_removed:
            numbers[label.name] = len(classes)
            classes.append(label.name)

    objects = records.objects
    objects = replace(objects, box=objects.box.copy(), label=objects.label.copy(), area=objects.area.copy())
    is_kept = np.ones(len(objects.label), bool)
    fields: dict[int, dict[str, Any]] = {}
    added = []
    for image, labels in edited.items():
        for label in labels:
            if label.row is None:
                added.append((image, label, numbers[label.name]))
            elif label.is_removed:
                is_kept[label.row] = False
            elif label.is_moved or label.name != spelling(records.classes[objects.label[label.row]]):
                fields[label.row] = _edit(item, objects, label.row, label, numbers[label.name])
    objects = replace(objects, extra=_with_fields(objects.extra, fields))[is_kept]
    if added:
        objects = Objects.join([objects, _new_objects(added)])
        objects = objects[np.argsort(objects.image, kind="stable")]
    corrected = replace(records, classes=tuple(classes), objects=objects)
    return replace(item, records=_with_lvis_lists(item, corrected, list(edited)))


def _edit(item: LabelledSet, objects: Objects, row: int, label: Label, number: int) -> dict[str, Any]:
    """Changes one row of `objects` in place, and returns its fields, less the shapes that no longer fit it."""
    unfit: list[str] = []
    before = int(objects.label[row])
    if spelling(item.records.classes[before]) != label.name:
        objects.label[row] = number
        skeletons = dict(enumerate(item.annotations.keypoint_names))
        if not skeletons.get(before) or skeletons[before] != skeletons.get(number):
            unfit += _OF_THE_KEYPOINTS
    if label.is_moved:
        objects.box[row] = _upright_box(label)
        objects.area[row] = np.nan
        unfit += [*(task.key for task in shape_tasks()), *_OF_THE_KEYPOINTS, "area"]
    fields = objects.extra.fields(row)
    kept = {key: value for key, value in fields.items() if key not in unfit}
    if label.is_moved and (label.rotated_box or stated_rotated_box(fields)):
        return _without_drawn_box(kept) | _rotated_field(label)
    return kept


def _without_drawn_box(fields: dict[str, Any]) -> dict[str, Any]:
    """Less the box and the angle that its file has, in whichever form."""
    fields = without_rotation(fields | fields.get(TOOL_FIELDS, {}))
    return {key: value for key, value in fields.items() if key not in (TOOL_FIELDS, "bbox", "bbox_mode")}


def _rotated_field(label: Label) -> dict[str, Any]:
    return {RotatedBoxTask.key: list(label.rotated_box)} if label.rotated_box else {}


def _upright_box(label: Label) -> Sequence[float]:
    return upright_box(label.rotated_box) if label.rotated_box else label.box


def _new_objects(added: Sequence[tuple[int, Label, int]]) -> Objects:
    images, labels, numbers = zip(*added, strict=True)
    return Objects(
        image=np.array(images, np.int64),
        box=np.array(list(map(_upright_box, labels)), np.float64),
        label=np.array(numbers, np.int32),
        crowd=np.zeros(len(added), bool),
        difficult=np.zeros(len(added), bool),
        area=np.full(len(added), np.nan),
        extra=Blobs.of([pickle.dumps(_rotated_field(label)) for label in labels]),
    )


def _with_fields(blobs: Blobs, fields: Mapping[int, dict[str, Any]]) -> Blobs:
    if not fields:
        return blobs
    order = np.arange(len(blobs.spans))
    order[list(fields)] = len(order) + np.arange(len(fields))
    return Blobs.join([blobs, Blobs.of([pickle.dumps(own) for own in fields.values()])])[order]


def _with_lvis_lists(item: LabelledSet, corrected: Records, images: Sequence[int]) -> Records:
    """In LVIS a box says that its class is labelled in the whole image. A correction says no such thing."""
    ids = item.annotations.class_ids

    def ids_in(records: Records, image: int) -> set[Any]:
        labels = records.objects.label[records.rows(image)].tolist()
        return {ids[label] for label in labels if 0 <= label < len(ids)}

    changed = {}
    for image in images:
        fields = corrected.images.extra.fields(image)
        if _NEGATIVE not in fields:
            continue
        before, after = ids_in(item.records, image), ids_in(corrected, image)
        negative, partial = ({*map(normal_id, fields.get(key, ()))} for key in (_NEGATIVE, _NOT_EXHAUSTIVE))
        if before != after:
            labelled = (negative | before) - partial
            lists = {_NEGATIVE: labelled - after, _NOT_EXHAUSTIVE: after - labelled}
            changed[image] = fields | {key: sorted(listed, key=str) for key, listed in lists.items()}
    return replace(corrected, images=replace(corrected.images, extra=_with_fields(corrected.images.extra, changed)))
