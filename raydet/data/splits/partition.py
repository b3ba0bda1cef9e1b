"""Decides which images are trained on, and which are kept from training to be scored."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.sets import LabelledSet
from raydet.data.splits import names, sides
from raydet.data.splits.left_out import too_like_validation
from raydet.data.splits.relations import Relations
from raydet.data.splits.seen import TRAINED, VALIDATED
from raydet.data.splits.stored_split import StoredSplit
from raydet.job.schema import Data
from raydet.utils import paths
from raydet.utils.errors import InputError

ShortNames = Callable[[str], Mapping[str, str]]  # for a set's name, by file


@dataclass(frozen=True)
class Partition:
    """The sets, each with only the images that are used for its purpose."""

    train: list[LabelledSet]
    fold: list[LabelledSet]  # what `data.fold` holds out of each training set
    val: list[LabelledSet]
    test: list[LabelledSet]
    relations: Relations
    named_for_training: list[LabelledSet]  # the whole sets that `train` and any held-out ones come from
    held_out: dict[str, list[str]]  # the images, by training set
    left_out: dict[str, dict[str, str]]  # likewise, each with the scored image that it is too like
    folds: dict[str, list[list[str]]]  # by training set and fold, if they were dealt now


def partition(
    sets: Mapping[str, list[LabelledSet]], data: Data, settled: StoredSplit, for_training: bool, problems: Problems
) -> Partition:
    """Holds images out, applies `data.limit`, and leaves out of training what is too like a validation image.

    `sets` has those of `train`, `val` and `test`.
    """
    train = [item if item.entry.holdout else item.first(data.limit) for item in sets["train"]]
    val = [item if settled.scores_test else item.first(data.limit) for item in sets["val"]]
    relations = _relations(train, [*val, *sets["test"]], data, settled, problems)
    name_of = cache(partial(_short_names, sets["train"]))  # most sets list no image

    folds = {}
    if data.fold and not settled.has_begun:
        numbers = sides.folds(train, data.fold.of, settled.folds, relations)
        are_held = [fold == data.fold.number for fold in numbers]
        folds = _by_fold(train, numbers, data.fold.of, name_of)
    elif settled.has_begun:
        are_held = [_held_out_before(item, settled, relations, bool(data.fold), for_training) for item in train]
    else:
        are_held = sides.holdouts(train, relations, problems)
    pairs = list(zip(train, are_held, strict=True))
    kept = [item.take(~is_held).first(data.limit) for item, is_held in pairs]
    held = _named_as_held([item.take(is_held).first(data.limit) for item, is_held in pairs if is_held.any()])
    all_val = val if data.fold else held + val
    if twice := [name for name, count in Counter(item.name for item in all_val).items() if count > 1]:
        raise InputError(f"Two validation sets are named '{twice[0]}'. Give each a `name` of its own.")

    left_out = {name: dict(listed) for name, listed in settled.left_out.items()}
    if for_training and not settled.has_begun:
        meant_to_be_new = [item for item in val if not item.is_one_of(train)]
        too_like = too_like_validation(kept, held, meant_to_be_new, relations, problems)
        left_out = _by_name(kept, too_like, relations, name_of)
    kept = [item.without(left_out.get(item.name, ())) for item in kept]
    kept = [item for item in kept if len(item.records)]
    if for_training and train and not kept:
        raise InputError(f"{train[0].origin}: no image is left to train on. Add other images, or hold out fewer.")
    return Partition(
        train=kept,
        fold=held if data.fold else [],
        val=all_val,
        test=sets["test"],
        relations=relations,
        named_for_training=train,
        held_out=_listed([(item, is_held) for item, is_held in pairs if item.entry.holdout or data.fold], name_of),
        left_out=left_out,
        folds=folds,
    )


def _relations(
    train: Sequence[LabelledSet], others: Sequence[LabelledSet], data: Data, settled: StoredSplit, problems: Problems
) -> Relations:
    scored = [*(item for item in train if item.entry.holdout or data.fold), *others]
    # The scored sets follow the training sets' rule, since a patient is the same patient in both.
    group_by = next(filter(None, (entry.group_by for entry in (*data.train, *settled.train_sets))), "auto")
    rules = ["auto"] * len(train) + [group_by] * len(others)
    return Relations.of([*train, *others], scored, settled.seen, data.near_duplicates == "auto", problems, rules)


def _held_out_before(
    item: LabelledSet, settled: StoredSplit, relations: Relations, has_fold: bool, for_training: bool
) -> np.ndarray:
    if not (item.entry.holdout or has_fold):
        return np.zeros(len(item.records), bool)
    if item.name in settled.held_out:
        is_held = settled.holds_out(item)
    else:  # a weights file lists no names
        is_held = (relations.used(VALIDATED) & ~relations.used(TRAINED))[relations.of_set(item.records)]
    if item.entry.holdout and not is_held.any():
        if for_training:
            fix = "To hold out others, use another `name`, or `raydet train --fresh`"
        else:
            fix = "Put them back, or name other images in data.val"
        raise InputError(f"{item.origin} has no image that the run has held out. {fix}.")
    return is_held


def _named_as_held(sets: Sequence[LabelledSet]) -> list[LabelledSet]:
    """Two splits of one folder have one name, and their holdouts need two."""
    counts, named = Counter(item.name for item in sets), []
    for item in sets:
        split = f"-{item.entry.split}" if counts[item.name] > 1 and item.entry.split else ""
        named.append(replace(item, name=f"{item.name}{split}-holdout"))
    return named


def _short_names(sets: Sequence[LabelledSet], name: str) -> dict[str, str]:
    """By file, for the sets of that name, which are listed together."""
    files = [file for item in sets if item.name == name for file in item.annotations.records.files()]
    return dict(zip(files, names.short_names(files), strict=True))


def _listed(chosen: Sequence[tuple[LabelledSet, np.ndarray]], name_of: ShortNames) -> dict[str, list[str]]:
    listed: dict[str, list[str]] = defaultdict(list)
    for item, is_chosen in chosen:
        listed[item.name] += [name_of(item.name)[file] for file in item.take(is_chosen).records.files()]
    return dict(listed)


def _by_fold(
    sets: Sequence[LabelledSet], numbers: Sequence[np.ndarray], count: int, name_of: ShortNames
) -> dict[str, list[list[str]]]:
    folds = defaultdict(list)
    for number in range(1, count + 1):
        chosen = [(item, fold == number) for item, fold in zip(sets, numbers, strict=True)]
        for name, listed in _listed(chosen, name_of).items():
            folds[name].append(listed)
    return dict(folds)


def _by_name(
    sets: Sequence[LabelledSet], too_like: np.ndarray, relations: Relations, name_of: ShortNames
) -> dict[str, dict[str, str]]:
    files, left_out = relations.photos.files, defaultdict[str, dict[str, str]](dict)
    for item in sets:
        images = relations.of_set(item.records)
        for image in images[too_like[images] >= 0].tolist():
            left_out[item.name][name_of(item.name)[files[image]]] = paths.name(files[too_like[image]])
    return dict(left_out)
