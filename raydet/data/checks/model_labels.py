"""Labels that a model made and nobody has reviewed may be trained on, but no model is scored against them."""

from dataclasses import replace

import numpy as np
from pycocotools import mask as rle

from raydet.data.checks.problems import Problems
from raydet.data.marks import MODEL_LABELLED, YOLO_MARKS
from raydet.data.records import Blobs, Objects, Records
from raydet.data.sets import LabelledSet
from raydet.utils import paths

_SAME_OBJECT_IOU = 0.5


def check_model_labels(item: LabelledSet, role: str, problems: Problems) -> LabelledSet:
    """Deals with pre-labels and with an audit's suggestions, in a set of `train`, `val` or `test`."""
    _report(item, role, problems)
    return item if _is_scored(item, role) else _with_suggestions_ignored(item)


def _with_suggestions_ignored(item: LabelledSet) -> LabelledSet:
    """A suggestion that is left in the file becomes a region to ignore, as someone may have left it to accept it.

    In a set that is scored it is nothing, since such a region would forgive the very model that suggested it.
    """
    suggestions, records = item.annotations.suggestions, item.records
    if suggestions is None:
        return item
    index_of = {file: index for index, file in enumerate(records.files())}
    images = [index_of.get(item.annotations.records.file(image), -1) for image in suggestions.image]
    regions = replace(
        suggestions,
        image=np.array(images, np.int64),
        crowd=np.ones(len(images), bool),
        extra=Blobs.of([b""] * len(images)),
    )
    pairs = zip(images, regions.box, strict=True)
    is_wanted = [image >= 0 and not _is_labelled(records, image, box) for image, box in pairs]
    objects = Objects.join([records.objects, regions[np.array(is_wanted, bool)]])
    return replace(item, records=replace(records, objects=objects[np.argsort(objects.image, kind="stable")]))


def _report(item: LabelledSet, role: str, problems: Problems) -> None:
    """One line for a training set that has any, and an error for a set that is scored."""
    marked = set(item.annotations.model_labelled)
    if not marked:
        return
    names = [paths.name(file) for file in item.records.files() if file in marked]
    drop_note_on_scores(item, problems)
    message = "{n} [image has|images have] model-labelled labels that nobody has reviewed"
    if not _is_scored(item, role):
        problems.add("model_labelled", item.origin, f"{message}, and [is|are] trained on with them", names)
        return
    way_on = "remove this set's `holdout`" if role == "train" else f"take the set out of data.{role}"
    message += (
        ", so a model would be scored against a model.\nCorrect them in a labelling tool and name its export, or "
        f"{way_on}.\nIf people have checked them in place, remove the marks (`{MODEL_LABELLED}`, or {YOLO_MARKS})"
    )
    problems.add("model_labelled", item.origin, message, names, fatal=True)


def drop_note_on_scores(item: LabelledSet, problems: Problems) -> None:
    """For a set that gets a line on its model-labelled images, which says more than the reader's note."""
    noted = [problem for problem in item.annotations.problems if problem.kind == "scored_box"]
    problems[:] = [problem for problem in problems if problem not in noted]


def _is_scored(item: LabelledSet, role: str) -> bool:
    return role != "train" or bool(item.entry.holdout)


def _is_labelled(records: Records, image: int, box: np.ndarray) -> bool:
    boxes = records.objects.box[records.rows(image)]
    return bool(len(boxes)) and bool(rle.iou(box[None], boxes, [False] * len(boxes)).max() > _SAME_OBJECT_IOU)
