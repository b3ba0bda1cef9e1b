"""Which images of the training sets are held out: by `holdout`, or as a fold."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from raydet.data.records import Records
from raydet.data.sets import LabelledSet
from raydet.data.splits import dealing, names, stretches
from raydet.data.splits.dealing import Unit
from raydet.data.splits.relations import Relations
from raydet.data.splits.seen import TRAINED, VALIDATED
from raydet.data.splits.twins import components, pairs_with_equal_keys
from raydet.utils.errors import InputError

_UNDECIDED = -1
_LONG = 1.5  # a video with so many times the images that one side should have is cut into stretches
_STRETCH, _MOST_STRETCHES = 50, 4  # a holdout takes up to so many stretches, if each then has so many images
_MOST_NAMESAKES = 12
_MOST_OF_THE_NEW = 0.5  # the share of new images that may be held out, to make up for those that the weights have seen


def holdouts(sets: Sequence[LabelledSet], whole: Sequence[LabelledSet], relations: Relations) -> list[np.ndarray]:
    """For each of `sets`: for each image, whether it is held out. `whole` are the other training sets.

    An image that the starting weights know keeps its side, and new ones follow the images that they are related to.
    """
    known = np.full(len(relations.photos), _UNDECIDED)
    known[relations.twins_among(relations.used(VALIDATED)) >= 0] = 1
    known[relations.twins_among(relations.used(TRAINED)) >= 0] = 0
    images = [relations.of_set(item.records) for item in sets]
    shares = [float(item.entry.holdout or 0) for item in sets]
    for own in images:
        if (known[own] == 1).all():  # a set that was only scored so far is now there to be trained on
            known[own] = _UNDECIDED
    is_new = known == _UNDECIDED
    unit_of, is_cut = _units(relations, images, shares, is_new)

    side_of_unit = np.full(len(unit_of), _UNDECIDED)
    side_of_unit[unit_of[known == 1]] = 1
    side_of_unit[unit_of[(known == 0) | (relations.group_was_trained & ~is_cut)]] = 0
    is_trained_anyway = np.isin(unit_of, unit_of[relations.marked(item.records for item in whole)])
    found = []
    for item, own, share in zip(sets, images, shares, strict=True):
        sides = np.where(is_new[own], side_of_unit[unit_of[own]], known[own])
        members = _members(relations, own, unit_of[own] * 3 + sides, is_trained_anyway[own])
        wanted = min(max(round(share * len(own)), 1), len(own) - 1)
        most = (known[own] == 1).sum() + np.ceil(max(share, _MOST_OF_THE_NEW) * is_new[own].sum())
        units = _described(members, _classes_by_image([item.records]), sides)
        for indices, is_held in zip(members, dealing.hold_out(units, int(min(wanted, most))), strict=True):
            sides[indices] = is_held
        side_of_unit[unit_of[own][is_new[own]]] = sides[is_new[own]]
        found.append(sides == 1)
    return found


def folds(
    sets: Sequence[LabelledSet], count: int, dealt: Mapping[str, Sequence[Sequence[str]]], relations: Relations
) -> list[np.ndarray]:
    """For each of `sets`: each image's fold, from 1. `dealt` has, by set and by fold, the names that keep theirs.

    The sets are dealt together, since a photo may be in several.
    """
    by_set = [np.full(len(item.records), _UNDECIDED) for item in sets]
    for item, own in zip(sets, by_set, strict=True):
        for number, listed in enumerate(dealt.get(item.name, ()), 1):
            own[names.are_listed(item.records.files(), listed)] = number
    sides, images = np.concatenate(by_set), np.concatenate([relations.of_set(item.records) for item in sets])
    unit_of, _ = _units(relations, [images], [1 / count], np.ones(len(relations.photos), bool))
    members = _members(relations, images, unit_of[images] * (count + 2) + sides, np.zeros(len(images), bool))
    units = _described(members, _classes_by_image([item.records for item in sets]), sides)
    for indices, number in zip(members, dealing.deal_folds(units, count), strict=True):
        sides[indices] = number
    if len(set(sides.tolist())) < count:
        raise InputError(
            f"The training images are too few for {count} folds: {len(units)} photos or groups, each of which stays "
            "in one fold. Use fewer folds, or change `group_by`."
        )
    return np.split(sides, np.cumsum([len(own) for own in by_set])[:-1])


def _units(
    relations: Relations, sets: Sequence[np.ndarray], shares: Sequence[float], is_new: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each image: a number that all share which stay together, and whether its video or scene is cut."""
    keys = [origin.group for origin in relations.origins]
    is_cut = np.zeros(len(keys), bool)
    for images, share in zip(sets, shares, strict=True):
        share, by_series = min(share, 1 - share), defaultdict(list)
        for image in images.tolist():
            if relations.origins[image].can_be_cut:
                by_series[relations.origins[image].series].append(image)
        for name, members in by_series.items():
            is_still = np.bincount(relations.twin[members]).max() > len(members) / 2
            if len(members) > _LONG * share * len(images) and not is_still:
                held = np.clip(int(share * len(members) / _STRETCH), 1, _MOST_STRETCHES)
                pieces = stretches.cut([relations.origins[image] for image in members], round(held / share))
                for image, piece in zip(members, pieces.tolist(), strict=True):
                    keys[image], is_cut[image] = f"{name}, stretch {piece}", True
    # A view that comes back later must not tie two stretches together. Its twin is left out of training instead.
    links = [pairs_with_equal_keys(np.where(is_cut, 0, relations.twin + 1).tolist()), pairs_with_equal_keys(keys)]
    links += [pairs[~is_cut[pairs].any(1)] for pairs in (relations.scenes, _namesakes(relations, sets, is_new))]
    return components(len(keys), *links), is_cut


def _namesakes(relations: Relations, sets: Sequence[np.ndarray], is_new: np.ndarray) -> np.ndarray:
    """Pairs that Roboflow gave one name. Pixels cannot tell every version, and keeping a few together loses nothing."""
    pairs = []
    for images in sets:
        by_name = defaultdict(list)
        for image in images[is_new[images]].tolist():
            if name := names.roboflow_name(relations.photos.files[image]):
                by_name[name].append(image)
        few = [own for own in by_name.values() if len(own) <= min(_MOST_NAMESAKES, len(images) / 4)]
        pairs += [(own[0], image) for own in few for image in own[1:]]
    return np.array(pairs, np.int64).reshape(-1, 2)


def _members(relations: Relations, images: np.ndarray, keys: np.ndarray, comes_last: np.ndarray) -> list[list[int]]:
    """For each key, the places in `images` that have it, in the order of their names' hashes."""
    hashes = (names.name_hash(relations.photos.files[image]) for image in images.tolist())
    order = list(zip(comes_last.tolist(), hashes, strict=True))
    by_key = defaultdict(list)
    for place in sorted(range(len(images)), key=order.__getitem__):
        by_key[int(keys[place])].append(place)
    return list(by_key.values())


def _classes_by_image(sets: Sequence[Records]) -> list[list[int]]:
    """For the sets one after another. A class has one number in all of them."""
    numbers = {name: number for number, name in enumerate(sorted({name for own in sets for name in own.classes}))}
    found: list[list[int]] = []
    for records in sets:
        by_image: list[list[int]] = [[] for _ in range(len(records))]
        images, labels = records.keep_objects(records.objects.is_single()).image_classes()
        for image, label in zip(images.tolist(), labels.tolist(), strict=True):
            by_image[image].append(numbers[records.classes[label]])
        found += by_image
    return found


def _described(members: Sequence[list[int]], classes: Sequence[list[int]], sides: np.ndarray) -> list[Unit]:
    units = []
    for places in members:
        side = int(sides[places[0]])
        labels = frozenset(label for place in places for label in classes[place])
        units.append(Unit(len(places), labels, None if side == _UNDECIDED else side))
    return units
