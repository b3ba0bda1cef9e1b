"""Turns a dataset's `unlabelled` key into the classes that each of its images may show without a box."""

from dataclasses import replace

import numpy as np

from raydet.data.labels import positions_in
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.coco import normal_id
from raydet.data.records import Records
from raydet.job.schema import Unlabelled
from raydet.utils.errors import InputError, suggest


def mark_unlabelled(
    records: Records, wanted: Unlabelled, labels: list[int | None], annotations: Annotations, name: str
) -> Records:
    """`records` are in the job's label space, and `labels` say where the classes of `annotations` are in it."""
    classes, boxes = records.classes, annotations.records.boxes_per_class()
    labelled = {label for label, count in zip(labels, boxes, strict=True) if count}
    marks = np.zeros((len(records) if wanted == "lvis" else 1, len(classes)), bool)
    if wanted == "others":
        marks[0] = [label not in labelled for label in range(len(classes))]
    elif wanted == "lvis":
        _mark_by_lvis_lists(marks, records, dict(zip(annotations.class_ids, labels, strict=False)), name)
    else:
        for own, label in zip(wanted, positions_in(classes, wanted), strict=True):
            if label is None:
                raise InputError(
                    f"{name}: `unlabelled` names '{own}', which is no class of the job. {suggest(own, classes)}"
                )
            if label in labelled:
                raise InputError(
                    f"{name}: `unlabelled` names '{own}', and this set has boxes of it. Remove it from the list."
                )
            marks[0, label] = True
    bits = np.packbits(marks, axis=1)
    bits = np.broadcast_to(bits, (len(records), bits.shape[1])).copy()
    return replace(records, images=replace(records.images, unlabelled=bits))


def _mark_by_lvis_lists(marks: np.ndarray, records: Records, by_id: dict[int | str, int | None], name: str) -> None:
    """In LVIS an image labels the classes that it has boxes of, unless not exhaustively, and its negative ones."""
    marks[:] = True
    marks[records.image_classes()] = False
    for index in range(len(records)):
        fields = records.images.extra.fields(index)
        if "neg_category_ids" not in fields:
            raise InputError(f"{name}: `unlabelled` is lvis, and {records.file(index)} has no `neg_category_ids`.")
        for key, is_unlabelled in (("neg_category_ids", False), ("not_exhaustive_category_ids", True)):
            listed = (by_id.get(normal_id(own)) for own in fields.get(key, ()))
            marks[index, [label for label in listed if label is not None]] = is_unlabelled
