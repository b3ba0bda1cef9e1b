"""Which classes a set's images may show without a box: those of its `unlabelled` key, or those it does not declare."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.labels import positions_in
from raydet.data.readers.coco import normal_id
from raydet.data.records import Records
from raydet.data.sets import LabelledSet
from raydet.utils.class_ids import ClassId
from raydet.utils.errors import InputError, suggest


def taught_labels(train: Sequence[LabelledSet], classes: tuple[str, ...]) -> set[int]:
    """Those that some training set has boxes of."""
    return {label for item in train for label in _labels_with_boxes(item, classes)}


def _labels_with_boxes(item: LabelledSet, classes: tuple[str, ...]) -> set[int]:
    pairs = zip(item.labels_in(classes), item.annotations.records.boxes_per_class(), strict=True)
    return {label for label, boxes in pairs if boxes and label is not None}


def undeclared(item: LabelledSet, classes: tuple[str, ...], taught: Collection[int]) -> list[int]:
    """The labels that are unlabelled by default. A format that declares nothing has declared the classes it uses."""
    if item.is_background or item.entry.unlabelled is not None:
        return []
    return sorted(set(taught) - set(item.labels_in(classes)))


def mark_unlabelled(records: Records, item: LabelledSet, taught: Collection[int], problems: Problems) -> Records:
    """`records` are those of `item`, in the job's label space."""
    wanted, classes, labelled = item.entry.unlabelled, records.classes, _labels_with_boxes(item, records.classes)
    marks = np.zeros((len(records) if wanted == "lvis" else 1, len(classes)), bool)
    if wanted is None:
        marks[0, undeclared(item, classes, taught)] = True
        message = (
            "{n} [class|classes] of other sets [is|are] not declared here, and so [counts|count] as unlabelled in "
            "these images, not as background.\nIf they never show [it|them], set `unlabelled: []` on this set"
        )
        problems.add("undeclared_class", item.origin, message, [classes[label] for label in np.flatnonzero(marks[0])])
    elif wanted == "others":
        marks[0] = [label not in labelled for label in range(len(classes))]
    elif wanted == "lvis":
        _mark_by_lvis_lists(marks, records, item.labels_by_id(classes), item.origin)
    else:
        for name, label in zip(wanted, positions_in(classes, wanted), strict=True):
            if label is None:
                raise InputError(
                    f"{item.origin}: `unlabelled` names '{name}', which is no class here. {suggest(name, classes)}"
                )
            if label in labelled:
                raise InputError(
                    f"{item.origin}: `unlabelled` names '{name}', and this set has boxes of it. Take it off the list."
                )
            marks[0, label] = True
    bits = np.packbits(marks, axis=1)
    bits = np.broadcast_to(bits, (len(records), bits.shape[1])).copy()
    return replace(records, images=replace(records.images, unlabelled=bits))


def _mark_by_lvis_lists(marks: np.ndarray, records: Records, by_id: dict[ClassId, int], name: str) -> None:
    """In LVIS an image labels the classes that it has boxes of, unless not exhaustively, and its negative ones."""
    marks[:] = True
    marks[records.image_classes()] = False
    for index in range(len(records)):
        fields = records.images.extra.fields(index)
        if "neg_category_ids" not in fields:
            raise InputError(f"{name}: `unlabelled` is lvis, and {records.file(index)} has no `neg_category_ids`.")
        for key, is_unlabelled in (("neg_category_ids", False), ("not_exhaustive_category_ids", True)):
            listed = (by_id.get(normal_id(class_id)) for class_id in fields.get(key, ()))
            marks[index, [label for label in listed if label is not None]] = is_unlabelled
