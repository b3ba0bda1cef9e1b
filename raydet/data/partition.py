"""Decides which images are trained on, and which are kept from training to be scored."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from raydet.data import splitting
from raydet.data.checks.problems import Problems
from raydet.data.sets import LabelledSet
from raydet.data.twins.groups import find_twins
from raydet.job.schema import Data, Fold
from raydet.utils import paths
from raydet.utils.errors import InputError


@dataclass(frozen=True)
class Settled:
    """What an earlier start of the run, or the run that its weights come from, has decided already."""

    classes: tuple[str, ...] = ()  # they keep their numbers
    has_begun: bool = False
    held_out: Mapping[str, Sequence[str] | None] = field(default_factory=dict)  # None is by name alone
    left_out: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    saw_left_out: bool = False  # whether its first steps trained on the images that are left out now
    has_unlabelled: bool = False
    keypoint_count: int = 0  # of its longest skeleton, where its classes have several
    merges_case: bool = False  # whether a name that differs from one of `classes` only in case is that class


@dataclass(frozen=True)
class Partition:
    """The sets, each with only the images that are used for its purpose."""

    train: list[LabelledSet]
    fold: list[LabelledSet]  # what `data.fold` holds out of each training set
    val: list[LabelledSet]
    test: list[LabelledSet]
    twins: splitting.Twins
    held_out: dict[str, list[str]]
    left_out: dict[str, dict[str, str]] = field(default_factory=dict)
    seen: list[str] = field(default_factory=list)  # the training images, with those that are left out


def partition(
    sets: Mapping[str, list[LabelledSet]], data: Data, settled: Settled, for_training: bool, problems: Problems
) -> Partition:
    """Holds images out, applies `data.limit`, and leaves the twins of scored images out of training.

    `sets` has those of `train`, `val` and `test`.
    """
    train = [item if item.entry.holdout else item.first(data.limit) for item in sets["train"]]
    val, test = ([item.first(data.limit) for item in sets[role]] for role in ("val", "test"))
    to_split = [item for item in train if item.entry.holdout or data.fold]
    twins: splitting.Twins = {}
    if (for_training and (val or test or to_split)) or any(item.name not in settled.held_out for item in to_split):
        whole = [item for item in train if not (item.entry.holdout or data.fold)]
        twins = find_twins(file for item in (*to_split, *whole, *val, *test) for file in item.records.files())

    sides = _fold_sides(train, data.fold, twins, settled) if data.fold else _holdout_sides(to_split, twins, settled)
    kept, held, held_out = [], [], {}
    for item in train:
        if (is_held := sides.get(item.name)) is not None:
            held_out[item.name] = np.array(splitting.short_names(item.records.files()), object)[is_held].tolist()
            held.append(replace(item.take(is_held).first(data.limit), name=f"{item.name}-holdout"))
            item = item.take(~is_held)
        kept.append(item.first(data.limit))
    kept, held = ([item for item in listed if len(item.records)] for listed in (kept, held))
    fold, val = (held, val) if data.fold else ([], held + val)
    if twice := [name for name, count in Counter(item.name for item in val).items() if count > 1]:
        raise InputError(f"Two validation sets are named '{twice[0]}'. Give each a `name` of its own.")
    if not for_training:
        return Partition(kept, fold, val, test, twins, held_out)
    seen = [file for item in kept for file in item.records.files()]
    kept, left_out = _without_twins(kept, [*val, *test], twins, settled, problems)
    for item in test:
        _report_validated(item, val, twins, problems)
    return Partition(kept, fold, val, test, twins, held_out, left_out, seen)


def _holdout_sides(sets: Sequence[LabelledSet], twins: splitting.Twins, settled: Settled) -> dict[str, np.ndarray]:
    """By set: for each image, whether it is held out."""
    of_photos: dict[int, bool] = {}
    sides = {}
    for item in sets:
        assert item.entry.holdout
        files = item.records.files()
        if item.name in settled.held_out:
            sides[item.name] = splitting.held_out_before(files, item.entry.holdout, settled.held_out[item.name])
        else:
            sides[item.name] = splitting.hold_out(files, item.entry.holdout, twins, of_photos)
        splitting.require_two_sides(item, sides[item.name])
    return sides


def _fold_sides(
    sets: Sequence[LabelledSet], fold: Fold, twins: splitting.Twins, settled: Settled
) -> dict[str, np.ndarray]:
    """As `_holdout_sides`. All the sets are dealt together, since a photo may be in several."""
    files = {item.name: item.records.files() for item in sets}
    if all(name in settled.held_out for name in files):
        return {name: splitting.are_listed(listed, settled.held_out[name] or ()) for name, listed in files.items()}
    is_held = (
        splitting.deal_folds([file for listed in files.values() for file in listed], fold.of, twins) == fold.number
    )
    return dict(zip(files, np.split(is_held, np.cumsum(list(map(len, files.values())))[:-1]), strict=True))


def _report_validated(
    test: LabelledSet, val: Sequence[LabelledSet], twins: splitting.Twins, problems: Problems
) -> None:
    validated = {twins[file] for item in val for file in item.records.files()}
    message = (
        "{n} test [image is a version|images are versions] of validation images, on which the best weights and their "
        "thresholds are chosen. Take [it|them] out of one of the sets"
    )
    shared = [paths.name(file) for file in test.records.files() if twins[file] in validated]
    problems.add("val_test_overlap", test.origin, message, shared)


def _without_twins(
    train: list[LabelledSet], val: list[LabelledSet], twins: splitting.Twins, settled: Settled, problems: Problems
) -> tuple[list[LabelledSet], dict[str, dict[str, str]]]:
    """What a run has left out stays out, so that its validation sets can still change."""
    found = splitting.twins_in_training(train, val, twins) if val else {}
    if not splitting.report_twins(found, sum(len(item.records) for item in train), settled.has_begun, problems):
        return train, {}
    kept, left_out = [], {name: dict(listed) for name, listed in settled.left_out.items()}
    for item in train:
        if item.name in found or item.name in left_out:
            every_file = item.annotations.records.files()
            names = dict(zip(every_file, splitting.short_names(every_file), strict=True))
            listed = left_out.setdefault(item.name, {})
            listed |= {
                names[file]: paths.name(twin) for file, twin in found.get(item.name, {}).items() if file in names
            }
            item = item.take(~splitting.are_listed(item.records.files(), listed))
        if len(item.records):
            kept.append(item)
    return kept, left_out
