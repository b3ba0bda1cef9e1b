"""One label space, by class name, for every dataset of a job."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from raydet.data.problems import Problems
from raydet.data.records import IGNORED, Records
from raydet.utils.errors import InputError, suggest

_LEFT_OUT = -2


def _spelling(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def class_key(name: str) -> str:
    """Equal for names that differ only in case, outer spaces or how an accent is encoded."""
    return _spelling(name).casefold()


def positions_in(classes: Sequence[str], names: Sequence[str], merge_case: bool = False) -> list[int | None]:
    """Each of one file's `names` among `classes`. Case counts only where a side has two names that differ in it alone.

    With `merge_case`, as in the first release, it never counts.
    """
    by_key = {class_key(name): label for label, name in enumerate(classes)}
    if merge_case:
        return [by_key.get(class_key(name)) for name in names]
    exact = {_spelling(name): label for label, name in enumerate(classes)}
    counts = [Counter(map(class_key, set(map(_spelling, side)))) for side in (classes, names)]
    distinct = {key for count in counts for key in count if count[key] > 1}
    return [
        exact.get(_spelling(name)) if class_key(name) in distinct else by_key.get(class_key(name)) for name in names
    ]


def renamed(names: Sequence[str], rename: Mapping[str, str], dataset: str, merge_case: bool) -> tuple[str, ...]:
    for old, position in zip(rename, positions_in(names, list(rename), merge_case), strict=True):
        if position is None:
            raise InputError(f"{dataset}: `rename` names '{old}', which this dataset lacks. {suggest(old, names)}")
    new_names, positions = list(rename.values()), positions_in(list(rename), names, merge_case)
    return tuple(
        (name if place is None else new_names[place]).strip() for name, place in zip(names, positions, strict=True)
    )


def _used(records: Records) -> list[str]:
    return [name for name, boxes in zip(records.classes, records.boxes_per_class(), strict=True) if boxes]


def label_space(sets: Iterable[Records], chosen: Sequence[str] | None, as_first_released: bool) -> tuple[str, ...]:
    """The classes that the job lists, or else the sorted names that have a box, each as first spelled."""
    if chosen is not None:
        if twice := [name for name, count in Counter(map(_spelling, chosen)).items() if count > 1]:
            raise InputError(f"data.classes lists '{twice[0]}' twice (outer spaces do not count).")
        return tuple(name.strip() for name in chosen)
    key = class_key if as_first_released else _spelling
    classes: dict[str, str] = {}
    for records in sets:
        known = positions_in(list(classes.values()), records.classes, as_first_released)
        counts = records.boxes_per_class(with_crowds=as_first_released)
        for name, position, boxes in zip(records.classes, known, counts, strict=True):
            if boxes and position is None:
                classes.setdefault(key(name), name)
    return tuple(sorted(classes.values()))


def report_crowds(records: Records, dataset: str, problems: Problems, is_needed: bool) -> None:
    """Some tools mark every brushed mask as a crowd. With `is_needed`, a set of nothing but crowds is an error."""
    real, in_all = records.boxes_per_class(), records.boxes_per_class(with_crowds=True)
    only_crowds = [
        f"{name}: {count}" for name, count, own in zip(records.classes, in_all, real, strict=True) if count and not own
    ]
    message = (
        "all objects of {n} [class|classes] are crowds (`iscrowd` or `ignore` is 1), so they are neither trained on "
        "nor scored. If they are single objects, set that to 0"
    )
    problems.add("only_crowds", dataset, message, only_crowds, fatal=is_needed and not real.any())


def relabel(records: Records, classes: tuple[str, ...], dataset: str, problems: Problems, merge_case: bool) -> Records:
    positions = [_LEFT_OUT if label is None else label for label in positions_in(classes, records.classes, merge_case)]
    labels = np.array([*positions, IGNORED], np.int32)[records.objects.label]
    left_out = [
        records.classes[label] for label in records.objects.label[(labels == _LEFT_OUT) & ~records.objects.crowd]
    ]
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
    for source, by_class in boxes_by_source(train).items():
        message = (
            "{n} [class is|classes are] never labelled in this source, whose images teach [it|them] as background. "
            "If they may show [it|them], list [it|them] under the dataset's `unlabelled`"
        )
        missing = sorted(name for name, boxes in by_class.items() if boxes == 0 and name in trained)
        problems.add("class_missing_in_source", source, message, missing)


def boxes_by_source(records: Records) -> dict[str, dict[str, int | None]]:
    """By source and class: the number of boxes, or None where there are none and the class is `unlabelled`."""
    table = {}
    for number, source in enumerate(records.sources):
        is_own = records.images.source == number
        labels = records.objects.label[is_own[records.objects.image] & (records.objects.label >= 0)]
        counts = np.bincount(labels, minlength=len(records.classes)).tolist()
        unlabelled = records.unlabelled(is_own).any(0).tolist()
        table[source] = {
            name: None if is_unlabelled and not count else count
            for name, count, is_unlabelled in zip(records.classes, counts, unlabelled, strict=True)
        }
    return table
