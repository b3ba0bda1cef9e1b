"""One label space, by class name, for every dataset of a job."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from raydet.data.checks.problems import Problem, Problems
from raydet.data.records import IGNORED, Records
from raydet.utils.errors import InputError, some, suggest

_LEFT_OUT = -2


def spelling(name: str) -> str:
    """Equal for names that differ only in outer spaces or in how an accent is encoded."""
    return unicodedata.normalize("NFC", name.strip())


def class_key(name: str) -> str:
    """Equal for names that differ only in case, outer spaces or how an accent is encoded."""
    return spelling(name).casefold()


def positions_in(classes: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Each of one file's `names` among `classes`. Case counts only where a side has two names that differ in it."""
    by_key = {class_key(name): label for label, name in enumerate(classes)}
    exact = {spelling(name): label for label, name in enumerate(classes)}
    counts = [Counter(map(class_key, set(map(spelling, side)))) for side in (classes, names)]
    distinct = {key for count in counts for key in count if count[key] > 1}
    return [exact.get(spelling(name)) if class_key(name) in distinct else by_key.get(class_key(name)) for name in names]


def as_spelled_in(classes: Sequence[str], name: str | None) -> str | None:
    """The one of `classes` that is this class, as `positions_in` matches names. None if they lack it."""
    if name is None:
        return None
    (position,) = positions_in(classes, [name])
    return None if position is None else classes[position]


def has_class(classes: Iterable[str], name: str) -> bool:
    """Whether one of `classes` is this class, as `positions_in` matches names."""
    return as_spelled_in(list(classes), name) is not None


def renamed(names: Sequence[str], rename: Mapping[str, str], dataset: str) -> tuple[str, ...]:
    for old, position in zip(rename, positions_in(names, list(rename)), strict=True):
        if position is None:
            raise InputError(f"{dataset}: `rename` names '{old}', which this dataset lacks. {suggest(old, names)}")
    new_names, positions = list(rename.values()), positions_in(list(rename), names)
    return tuple(
        (name if place is None else new_names[place]).strip() for name, place in zip(names, positions, strict=True)
    )


def used_classes(records: Records) -> list[str]:
    """Those that have a box."""
    return [name for name, boxes in zip(records.classes, records.boxes_per_class(), strict=True) if boxes]


def chosen_classes(chosen: Sequence[str]) -> tuple[str, ...]:
    """The classes that `data.classes` lists."""
    if twice := [name for name, count in Counter(map(spelling, chosen)).items() if count > 1]:
        raise InputError(f"data.classes lists '{twice[0]}' twice (outer spaces do not count).")
    return tuple(name.strip() for name in chosen)


def label_space(sets: Sequence[Records], orders: Iterable[Sequence[str]], first: Sequence[str] = ()) -> tuple[str, ...]:
    """`first`, and then the names that have a box, each as first spelled. `orders` has each set's own order."""
    classes = {spelling(name): name for name in first}
    for records in sets:
        known = positions_in(list(classes.values()), records.classes)
        for name, position, boxes in zip(records.classes, known, records.boxes_per_class(), strict=True):
            if boxes and position is None:
                classes.setdefault(spelling(name), name)
    names = list(classes.values())
    labels = [label for order in (first, *orders) for label in positions_in(names, order) if label is not None]
    return tuple(names[label] for label in dict.fromkeys([*labels, *range(len(names))]))


def report_crowds(records: Records, dataset: str, problems: Problems, is_needed: bool) -> None:
    """With `is_needed`, a set of nothing but crowds is an error."""
    real, in_all = records.boxes_per_class(), records.boxes_per_class(with_crowds=True)
    only_crowds = [
        f"{name}: {count}" for name, count, own in zip(records.classes, in_all, real, strict=True) if count and not own
    ]
    message = (
        "all objects of {n} [class|classes] are crowds (`iscrowd` or `ignore` is 1), so they are neither learnt "
        "nor scored.\nIf they are single objects, set that to 0"
    )
    problems.add("only_crowds", dataset, message, only_crowds, fatal=is_needed and not real.any())


def relabel(records: Records, classes: tuple[str, ...], dataset: str, problems: Problems) -> Records:
    positions = [_LEFT_OUT if label is None else label for label in positions_in(classes, records.classes)]
    labels = np.array([*positions, IGNORED], np.int32)[records.objects.label]
    left_out = [
        records.classes[label] for label in records.objects.label[(labels == _LEFT_OUT) & ~records.objects.crowd]
    ]
    problems.add("unlisted_class", dataset, "{n} [box|boxes] of unlisted classes [is|are] dropped", left_out)
    relabelled = replace(records, classes=classes, objects=replace(records.objects, label=labels))
    return relabelled.keep_objects(labels != _LEFT_OUT)


def report_gaps(train: Records, val: Iterable[Records], problems: Problems) -> None:
    trained = set(used_classes(train))
    validated = {name for records in val for name in used_classes(records)}
    untrained = [name for name in train.classes if name not in trained]
    only_val = [name for name in untrained if name in validated]
    problems.add("class_only_in_val", "", "{n} [class is|classes are] in validation only, and will score 0", only_val)
    nowhere = [name for name in untrained if name not in validated]
    message = "{n} [class keeps its number|classes keep their numbers] in the model, but [has|have] no box anywhere"
    problems.add("class_without_boxes", "", message, nowhere)
    for source, by_class in boxes_by_source(train).items():
        message = (
            "{n} [class has|classes have] no box in this source, so [it counts|they count] as absent from its images\n"
            "If its images may show [it|them], list [it|them] under the dataset's `unlabelled`"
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


def report_unscored(train: Records, val: Iterable[Records], problems: Problems) -> None:
    """For a job with a holdout, which has every class that it can."""
    validated = {name for records in val for name in used_classes(records)}
    unscored = [name for name in used_classes(train) if name not in validated]
    message = (
        f"AP leaves out the classes that no held-out image has: {some(unscored, 30)}.\nEach is in too few photos or "
        "groups to be on both sides, or the holdout is too small for them all"
    )
    if unscored:
        problems.append(Problem("class_not_scored", "warning", "", len(unscored), message))
