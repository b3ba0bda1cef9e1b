"""The classes that raydet adds to a file for a labelling tool are no classes to learn, in any format."""

from dataclasses import replace
from itertools import compress

import numpy as np

from raydet.data import marks
from raydet.data.readers.annotations import Annotations
from raydet.data.records import IGNORED
from raydet.job.schema import Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError


def without_reserved_classes(found: Annotations, dataset: Dataset) -> Annotations:
    """Regions to ignore lose their class, and an audit's suggestions are set aside."""
    if name := next(filter(marks.suggested_by, dataset.rename), None):
        raise InputError(
            f"{dataset.path}: `rename` cannot accept '{name}', as some suggestions are meant to replace a label.\n"
            "Decide on them in the labelling tool or in audit.html, and remove it from `rename`."
        )
    records, objects = found.records, found.records.objects
    suggested = [marks.suggested_by(name) for name in records.classes]
    is_suggestion = [own is not None for own in suggested]
    is_real = [
        not (is_so or marks.is_ignored_class(name)) for name, is_so in zip(records.classes, is_suggestion, strict=True)
    ]
    is_reviewed = found.is_reviewed or any(is_suggestion)
    if all(is_real):
        return replace(found, is_reviewed=is_reviewed)

    # The last entry of each table is for IGNORED.
    is_left_over = np.array([*is_suggestion, False])[objects.label]
    is_removal = np.array([*(str(own).lower() == marks.REMOVE for own in suggested), False])[objects.label]
    new_labels = np.append(np.where(is_real, np.cumsum(is_real) - 1, IGNORED), IGNORED).astype(np.int32)
    objects = replace(objects, label=new_labels[objects.label])
    message = (
        "{n} model-labelled [suggestion of an audit is|suggestions of an audit are] still in the file, and [is|are] "
        "not learnt or scored.\nTo accept one, give it its real class"
    )
    files = [paths.name(records.file(image)) for image in objects.image[is_left_over]]
    found.problems.add("left_over_suggestion", str(dataset.path), message, files)
    return replace(
        found,
        records=replace(records, classes=tuple(compress(records.classes, is_real)), objects=objects[~is_left_over]),
        class_ids=tuple(compress(found.class_ids, is_real)),
        keypoint_names=tuple(compress(found.keypoint_names, is_real)),
        categories=tuple(compress(found.categories, is_real)),
        suggestions=objects[is_left_over & ~is_removal],
        is_reviewed=is_reviewed,
    )
