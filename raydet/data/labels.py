"""One label space, by class name, for every dataset of a job."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from raydet.data.problems import Problems
from raydet.data.records import IGNORED, Records
from raydet.utils.errors import InputError, suggest

_LEFT_OUT = -2


def class_key(name: str) -> str:
    """Names that differ only in case, outer spaces or how an accent is encoded are one class."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


def renamed(names: Sequence[str], rename: Mapping[str, str], dataset: str) -> tuple[str, ...]:
    known = set(map(class_key, names))
    for old in rename:
        if class_key(old) not in known:
            raise InputError(f"{dataset}: `rename` names '{old}', which this dataset lacks. {suggest(old, names)}")
    new_names = {class_key(old): new for old, new in rename.items()}
    return tuple(new_names.get(class_key(name), name).strip() for name in names)


def _used(records: Records) -> list[str]:
    return [name for name, boxes in zip(records.classes, records.boxes_per_class(), strict=True) if boxes]


def label_space(sets: Iterable[Records], chosen: Sequence[str] | None) -> tuple[str, ...]:
    """The classes that the job lists, or else the sorted names that have a box, each as first spelled."""
    if chosen is not None:
        keys = [class_key(name) for name in chosen]
        if twice := [name for position, name in enumerate(chosen) if keys.index(keys[position]) != position]:
            raise InputError(f"data.classes lists '{twice[0]}' twice (case and outer spaces do not count).")
        return tuple(name.strip() for name in chosen)
    spellings: dict[str, str] = {}
    for records in sets:
        for name in _used(records):
            spellings.setdefault(class_key(name), name)
    return tuple(sorted(spellings.values()))


def positions_in(classes: Sequence[str], names: Sequence[str]) -> list[int | None]:
    labels = {class_key(name): label for label, name in enumerate(classes)}
    return [labels.get(class_key(name)) for name in names]


def relabel(records: Records, classes: tuple[str, ...], dataset: str, problems: Problems) -> Records:
    positions = [_LEFT_OUT if label is None else label for label in positions_in(classes, records.classes)]
    labels = np.array([*positions, IGNORED], np.int32)[records.objects.label]
    left_out = [records.classes[label] for label in records.objects.label[labels == _LEFT_OUT]]
    problems.add("unlisted_class", dataset, "{n} [box|boxes] of unlisted classes [is|are] dropped", left_out)
    relabelled = replace(records, classes=classes, objects=replace(records.objects, label=labels))
    return relabelled.keep_objects(labels != _LEFT_OUT)


def report_gaps(train: Records, val: Iterable[Records], problems: Problems) -> None:
    trained = set(_used(train))
    validated = {name for records in val for name in _used(records)}
    untrained = [name for name in train.classes if name not in trained]
    only_val = [name for name in untrained if name in validated]
    problems.add("class_only_in_val", "", "{n} [class is|classes are] in validation only, and will score 0", only_val)
    nowhere = [name for name in untrained if name not in validated]
    problems.add("class_without_boxes", "", "{n} of data.classes [has|have] no box anywhere", nowhere)
    images, labels = train.image_classes()
    for number, source in enumerate(train.sources):
        own = {train.classes[label] for label in np.unique(labels[train.images.source[images] == number])}
        message = "{n} [class is|classes are] never labelled in this source, whose images teach [it|them] as background"
        problems.add("class_missing_in_source", source, message, sorted(trained - own))
