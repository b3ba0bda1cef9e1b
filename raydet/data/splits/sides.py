"""Which images of the training sets are held out: by `holdout`, or as a fold."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from raydet.data.checks.problems import Problem, Problems
from raydet.data.sets import LabelledSet
from raydet.data.splits import dealing, names, units
from raydet.data.splits.dealing import HELD, KEPT, Unit
from raydet.data.splits.leakage import are_too_few
from raydet.data.splits.relations import Relations
from raydet.data.splits.seen import TRAINED, VALIDATED
from raydet.data.splits.units import UNDECIDED, Pool
from raydet.job.schema import Dataset
from raydet.utils.errors import InputError, counted

_MOST_OF_THE_NEW = 0.5  # the share of new images that may be held out, to make up for those that the weights have seen


class CannotSplit(InputError):
    """A set with `holdout` whose images must all stay together."""

    entry: Dataset
    cause: str


def holdouts(sets: Sequence[LabelledSet], relations: Relations, problems: Problems) -> list[np.ndarray]:
    """For each training set: for each image, whether it is held out.

    An image that the starting weights know keeps its side, and new ones follow the images that they are related to.
    """
    are_held = [np.zeros(len(item.records), bool) for item in sets]
    pools = {
        at: Pool.of([item.records], item.entry.holdout, relations) for at, item in enumerate(sets) if item.entry.holdout
    }
    if not pools:
        return are_held
    inherited = _inherited_sides(list(pools.values()), relations)
    is_new = inherited == UNDECIDED
    unit_of, is_cut = units.join(list(pools.values()), is_new, relations)
    side_of_unit = np.full(len(unit_of), UNDECIDED)
    side_of_unit[unit_of[(inherited == HELD) & ~is_cut]] = HELD
    side_of_unit[unit_of[((inherited == KEPT) | relations.group_was_trained) & ~is_cut]] = KEPT

    whole = [item for item in sets if not item.entry.holdout]
    may_be_trained = relations.marked(item.records for item in whole) | relations.is_namesake_of_the_gone
    comes_last = np.isin(unit_of, unit_of[may_be_trained])
    trained_anyway = Unit(0, frozenset(name for item in whole for name in item.classes_with_boxes), KEPT)
    for at, pool in pools.items():
        images, share = pool.images, float(sets[at].entry.holdout or 0)
        sides = np.where(is_new[images], side_of_unit[unit_of[images]], inherited[images])
        at_most = (inherited[images] == HELD).sum() + math.ceil(max(share, _MOST_OF_THE_NEW) * is_new[images].sum())
        asked = dealing.share_of(len(images), share)
        wanted = min(asked, int(at_most))
        described, members = pool.units(unit_of, sides, comes_last[images], relations)
        for places, is_held in zip(members, dealing.hold_out([*described, trained_anyway], wanted), strict=False):
            sides[places] = HELD if is_held else KEPT
        side_of_unit[unit_of[images][is_new[images]]] = sides[is_new[images]]
        are_held[at] = sides == HELD
        _require_two_sides(sets[at], are_held[at], asked, len(described), relations)
        _report_share(sets[at], are_held[at], asked, is_new[images].all(), problems)
    return are_held


def _report_share(item: LabelledSet, is_held: np.ndarray, asked: int, are_all_new: bool, problems: Problems) -> None:
    if abs(is_held.sum() - asked) > asked / 4 + 1:
        cause = "related images stay together" if are_all_new else "images keep the sides of the starting weights' run"
        message = f"{is_held.sum():,} of {len(is_held):,} images are held out, and not {asked:,}, as {cause}"
        problems.append(Problem("holdout_share", "warning", item.origin, int(is_held.sum()), message))


def _inherited_sides(pools: Sequence[Pool], relations: Relations) -> np.ndarray:
    sides = np.full(len(relations.photos), UNDECIDED)
    sides[relations.copies_among(relations.used(VALIDATED)) >= 0] = HELD
    sides[relations.was_trained] = KEPT
    # A new frame next to a trained one is too like it to be scored.
    sides[(relations.neighbours_among(relations.was_trained) >= 0) & (sides == UNDECIDED)] = KEPT
    for pool in pools:
        if (sides[pool.images] == HELD).all():  # a set that was only scored so far is now there to be trained on
            sides[pool.images] = UNDECIDED
    return sides


def _require_two_sides(
    item: LabelledSet, is_held: np.ndarray, asked: int, unit_count: int, relations: Relations
) -> None:
    """Refuses a holdout that leaves nothing to train on, or too little to validate on."""
    images, held = relations.of_set(item.records), int(is_held.sum())
    trained = relations.was_trained[images].sum()
    related = relations.related_to_training(relations.used(TRAINED))[images].sum()
    if related and are_too_few(held, asked):
        more = f", and on the groups of {related - trained:,} more" if related > trained else ""
        raise InputError(
            f"{item.origin}: the weights were trained on {trained:,} of its {len(images):,} images{more}. "
            f"That leaves {counted(held, 'image')} to hold out, too few for a score.\n"
            "  Remove `holdout` and name other images in data.val, or start from weights that have not seen these."
        )
    if 0 < held < len(images):
        return
    if len(images) == 1:
        cause, fix = "it has one image", "add others"
    elif len(set(relations.photo_of[images].tolist())) == 1:
        cause, fix = "its images are all near-duplicates", "add other photos"
    elif unit_count > 1 and not held:
        cause, fix = "each of its photos or groups has a class that no other has", "add images of those classes"
    else:
        cause, fix = "its images are all related, or all of one group", "change `group_by`"
    error = CannotSplit(f"{item.origin} cannot be split in two, as {cause}. Remove `holdout`, or {fix}.")
    error.entry, error.cause = item.entry, cause
    raise error


def folds(
    sets: Sequence[LabelledSet], count: int, dealt: Mapping[str, Sequence[Sequence[str]]], relations: Relations
) -> list[np.ndarray]:
    """For each training set: each image's fold, from 1. `dealt` has, by set and by fold, the names that keep theirs.

    The sets are dealt together, since a photo may be in several.
    """
    by_set = [np.full(len(item.records), UNDECIDED) for item in sets]
    for item, numbers in zip(sets, by_set, strict=True):
        for number, listed in enumerate(dealt.get(item.name, ()), 1):
            numbers[names.are_listed(item.records.files(), listed)] = number
    sides, pool = np.concatenate(by_set), Pool.of([item.records for item in sets], 1 / count, relations)
    unit_of, _ = units.join([pool], np.ones(len(relations.photos), bool), relations)
    described, members = pool.units(unit_of, sides, np.zeros(len(sides), bool), relations)
    for places, number in zip(members, dealing.deal_folds(described, count), strict=True):
        sides[places] = number
    if len(set(sides.tolist())) < count:
        raise InputError(
            f"The training images are too few for {count} folds: {len(described)} photos or groups, each of which "
            "stays in one fold. Use fewer folds, or change `group_by`."
        )
    return np.split(sides, np.cumsum([len(numbers) for numbers in by_set])[:-1])
