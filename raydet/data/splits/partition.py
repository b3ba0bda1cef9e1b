"""Decides which images are trained on, and which are kept from training to be scored."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from raydet.data.checks.problems import MOST_PICTURES, Problems
from raydet.data.sets import LabelledSet
from raydet.data.splits import names, sides, stretches
from raydet.data.splits.exposure import are_too_few
from raydet.data.splits.relations import Relations
from raydet.data.splits.seen import TRAINED, VALIDATED
from raydet.data.splits.settled import Settled
from raydet.job.schema import Data, Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError, counted, some

_MOST_LEFT_OUT = 1 / 5  # of the training images
OVERLAP = "train_val_overlap"


class CannotSplit(InputError):
    """A set with `holdout` whose images must all stay together."""

    entry: Dataset
    cause: str

    @classmethod
    def of(cls, item: LabelledSet, cause: str, fix: str) -> Self:
        error = cls(f"{item.origin} cannot be split in two, as {cause}. Remove `holdout`, or {fix}.")
        error.entry, error.cause = item.entry, cause
        return error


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
    left_out: dict[str, dict[str, str]] = field(default_factory=dict)  # and the scored image that each is too like
    folds: dict[str, list[list[str]]] = field(default_factory=dict)  # by training set and fold, if they were dealt now


def partition(
    sets: Mapping[str, list[LabelledSet]], data: Data, settled: Settled, for_training: bool, problems: Problems
) -> Partition:
    """Holds images out, applies `data.limit`, and leaves out of training what is too like a validation image.

    `sets` has those of `train`, `val` and `test`.
    """
    train = [item if item.entry.holdout else item.first(data.limit) for item in sets["train"]]
    val = [item if settled.scores_test else item.first(data.limit) for item in sets["val"]]
    to_split = [item for item in train if item.entry.holdout or data.fold]
    whole = [item for item in train if not (item.entry.holdout or data.fold)]
    scored = [*to_split, *val, *sets["test"]]
    # The scored sets follow the training sets' rule, since a patient is the same patient in both.
    group_by = next(filter(None, (entry.group_by for entry in (*data.train, *settled.train_sets))), "auto")
    rules = ["auto"] * len(train) + [group_by] * len([*val, *sets["test"]])
    compares_pixels = data.near_duplicates == "auto"
    relations = Relations.of([*train, *val, *sets["test"]], scored, settled.seen, compares_pixels, problems, rules)
    name_of = _short_names(sets["train"])

    folds = {}
    if settled.has_begun:
        are_held = [_held_out_before(item, settled, relations) for item in to_split]
    elif data.fold:
        numbers = sides.folds(to_split, data.fold.of, settled.folds, relations)
        are_held = [own == data.fold.number for own in numbers]
        by_fold = [_listed(to_split, [own == fold + 1 for own in numbers], name_of) for fold in range(data.fold.of)]
        folds = {name: [listed[name] for listed in by_fold] for name in by_fold[0]}
    else:
        are_held = sides.holdouts(to_split, whole, relations)
    for item, is_held in zip(to_split, are_held, strict=True):
        if item.entry.holdout and (for_training or not settled.has_begun):
            _require_two_sides(item, is_held, relations, settled.has_begun)

    kept, held, remaining = [], [], iter(are_held)
    for item in train:
        if item.entry.holdout or data.fold:
            is_held = next(remaining)
            held.append(replace(item.take(is_held).first(data.limit), name=_holdout_name(item, to_split)))
            item = item.take(~is_held)
        kept.append(item.first(data.limit))
    held = [item for item in held if len(item.records)]
    fold, all_val = (held, val) if data.fold else ([], held + val)
    if twice := [name for name, count in Counter(item.name for item in all_val).items() if count > 1]:
        raise InputError(f"Two validation sets are named '{twice[0]}'. Give each a `name` of its own.")

    left_out = {name: dict(listed) for name, listed in settled.left_out.items()}
    if for_training and not settled.has_begun:
        too_like = _too_like(kept, held, [item for item in val if not item.is_one_of(train)], relations, problems)
        for item in kept:
            for file, image in zip(item.records.files(), relations.of_set(item.records).tolist(), strict=True):
                if too_like[image] >= 0:
                    scored_name = paths.name(relations.photos.files[too_like[image]])
                    left_out.setdefault(item.name, {})[name_of[item.name][file]] = scored_name
    kept = [item.take(~names.are_listed(item.records.files(), left_out.get(item.name, ()))) for item in kept]
    kept = [item for item in kept if len(item.records)]
    if for_training and train and not kept:
        raise InputError(f"{train[0].origin}: no image is left to train on. Add other images, or hold out fewer.")
    held_out = _listed(to_split, are_held, name_of)
    return Partition(kept, fold, all_val, sets["test"], relations, train, held_out, left_out, folds)


def _short_names(sets: Sequence[LabelledSet]) -> dict[str, dict[str, str]]:
    """By set and by file. Two splits of one folder have one name, and are listed together."""
    files: dict[str, list[str]] = defaultdict(list)
    for item in sets:
        files[item.name] += item.annotations.records.files()
    return {name: dict(zip(own, names.short_names(own), strict=True)) for name, own in files.items()}


def _listed(
    sets: Sequence[LabelledSet], are_chosen: Sequence[np.ndarray], name_of: Mapping[str, Mapping[str, str]]
) -> dict[str, list[str]]:
    listed: dict[str, list[str]] = defaultdict(list)
    for item, is_chosen in zip(sets, are_chosen, strict=True):
        listed[item.name] += [name_of[item.name][file] for file in item.take(is_chosen).records.files()]
    return dict(listed)


def _holdout_name(item: LabelledSet, split_sets: Sequence[LabelledSet]) -> str:
    has_namesake = sum(other.name == item.name for other in split_sets) > 1
    return f"{item.name}-{item.entry.split}-holdout" if has_namesake and item.entry.split else f"{item.name}-holdout"


def _held_out_before(item: LabelledSet, settled: Settled, relations: Relations) -> np.ndarray:
    if item.name in settled.held_out:
        return settled.holds_out(item)
    # A weights file lists no names.
    return (relations.used(VALIDATED) & ~relations.used(TRAINED))[relations.of_set(item.records)]  # type: ignore[no-any-return]


def _require_two_sides(item: LabelledSet, is_held: np.ndarray, relations: Relations, has_begun: bool) -> None:
    """Refuses a holdout that leaves nothing to train on, or too little to validate on."""
    images = relations.of_set(item.records)
    if len(images) < 2:
        raise CannotSplit.of(item, "it has one image", "add others")
    was_trained = (relations.twins_among(relations.used(TRAINED)) >= 0)[images]
    is_related = relations.related_to_training(relations.used(TRAINED))[images]
    wanted = round(float(item.entry.holdout or 0) * len(images))
    if is_related.any() and (not is_held.any() or (are_too_few(int(is_held.sum()), wanted) and not has_begun)):
        others = (is_related & ~was_trained).sum()
        more = f", and on the groups of {others:,} more" if others else ""
        raise InputError(
            f"{item.origin}: the weights were trained on {was_trained.sum():,} of its {len(images):,} images{more}. "
            f"That leaves {counted(int(is_held.sum()), 'image')} to hold out, too few for a score.\n"
            "Remove `holdout` and name other images in data.val, or start from weights that have not seen these."
        )
    if is_held.all() or not is_held.any():
        if len(set(relations.twin[images].tolist())) <= len(images) / 2 and not relations.origins[images[0]].group:
            cause, fix = "its images are versions of one photo", "add other photos"
        else:
            cause, fix = "its images are all related, or all of one group", "change `group_by`"
        raise CannotSplit.of(item, cause, fix)


def _too_like(
    train: Sequence[LabelledSet],
    held: Sequence[LabelledSet],
    val: Sequence[LabelledSet],
    relations: Relations,
    problems: Problems,
) -> np.ndarray:
    """For each image: the scored one for which it is left out of training, or -1."""
    is_training = relations.marked(item.records for item in train)
    # What the starting weights have seen is left out of the score instead, so it costs no training image.
    is_new = relations.twins_among(relations.used(TRAINED)) < 0
    is_val = relations.marked(item.records for item in val) & is_new
    is_held = relations.marked(item.records for item in held) & is_new
    of_val = np.where(is_training, relations.duplicates_among(is_val, is_training), -1)
    of_held = relations.twins_among(is_held)
    for members in relations.series.values():
        if relations.origins[members[0]].can_be_cut:
            near = stretches.neighbours([relations.origins[image] for image in members], is_held[members])
            in_the_gap = (near >= 0) & is_new[members]
            of_held[members[in_the_gap]] = members[near[in_the_gap]]
    of_held[~is_training | (of_val >= 0)] = -1

    def report(kind: str, message: str, found: np.ndarray, fatal: bool = False) -> None:
        pairs = [(image, int(found[image])) for image in np.flatnonzero(found >= 0).tolist()]
        files = relations.photos.files
        cases = [f"{names.shown_name(files[one])} like {names.shown_name(files[other])}" for one, other in pairs]
        owners = [item.name for item in train if (found[relations.of_set(item.records)] >= 0).any()]
        pictures = [relations.shown(*pair) for pair in pairs[:MOST_PICTURES]]
        problems.add(kind, some(dict.fromkeys(owners)), message, cases, fatal, pictures)

    message = "{n} training [image is|images are] next to held-out ones, or like them, and [is|are] left out"
    report("next_to_holdout", message, of_held)
    if (of_val >= 0).sum() > _MOST_LEFT_OUT * is_training.sum():
        has_holdout = any(item.entry.holdout for item in held)
        message = (
            f"{{n}} of the {is_training.sum():,} training images [is a duplicate|are duplicates] of images in "
            "data.val, which is too many to leave out\n"
            f"To score on new images, remove data.val{'' if has_holdout else ' and set `holdout: 0.2` on this set'}.\n"
            "To score on training images, name the training set itself in data.val.\n"
            "If they are different photos, set data.near_duplicates: ignore."
        )
        report(OVERLAP, message, of_val, fatal=True)
        return of_held
    message = "{n} training [image is a duplicate|images are duplicates] of validation images, and [is|are] left out"
    report(OVERLAP, message, of_val)
    return np.maximum(of_val, of_held)  # type: ignore[no-any-return]
