"""Joins images into the units that are dealt whole: photos with their copies, groups, and stretches of long videos."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydet.data.images.label_maps import summarise
from raydet.data.records import Records
from raydet.data.splits import names, stretches
from raydet.data.splits.dealing import Unit
from raydet.data.splits.duplicates import components, pairs_with_equal_keys
from raydet.data.splits.groups import ALONE
from raydet.data.splits.relations import Relations

UNDECIDED = -1  # an image's side
_LONG = 1.5  # a video with so many times the images that one side should have is cut into stretches
_STRETCH, _MOST_STRETCHES = 50, 4  # a side takes up to so many stretches of a video, if each then has so many images
_LEAST_TO_CUT = 8  # images. The gap would take most of a shorter video.
_MOST_NAMESAKES = 12


@dataclass(frozen=True)
class Pool:
    """Images that are dealt at once. `share` of them go to the smaller side."""

    images: np.ndarray  # their places in `Relations`
    classes: list[frozenset[str]]  # of each
    share: float

    @classmethod
    def of(cls, sets: Sequence[Records], share: float, relations: Relations) -> "Pool":
        classes = [labels for records in sets for labels in _classes_by_image(records)]
        return cls(np.concatenate([relations.of_set(records) for records in sets]), classes, min(share, 1 - share))

    def units(
        self, unit_of: np.ndarray, sides: np.ndarray, comes_last: np.ndarray, relations: Relations
    ) -> tuple[list[Unit], list[list[int]]]:
        """The units in the order of their names' hashes, and the places in the pool of each one's images.

        `unit_of` is for each image of `relations`, and the other two for each of the pool.
        """
        files = [relations.photos.files[image] for image in self.images.tolist()]
        order = list(zip(comes_last.tolist(), map(names.name_hash, files), files, strict=True))
        keys = list(zip(unit_of[self.images].tolist(), sides.tolist(), strict=True))
        members = defaultdict(list)
        for place in sorted(range(len(files)), key=order.__getitem__):
            members[keys[place]].append(place)
        units = []
        for (_, side), places in members.items():
            classes = frozenset[str]().union(*(self.classes[place] for place in places))
            units.append(Unit(len(places), classes, None if side == UNDECIDED else side))
        return units, list(members.values())


def _classes_by_image(records: Records) -> list[frozenset[str]]:
    by_image: list[list[str]] = [[] for _ in range(len(records))]
    if "sem_seg_file_name" in records.label_map_keys:
        maps = [str(records.images.extra.fields(image).get("sem_seg_file_name")) for image in range(len(records))]
        by_image = [[f"value {value}" for value in found.values] if found else [] for found in summarise(maps)]
    images, labels = records.keep_objects(records.objects.is_single()).image_classes()
    for image, label in zip(images.tolist(), labels.tolist(), strict=True):
        by_image[image].append(records.classes[label])
    return list(map(frozenset, by_image))


def join(pools: Sequence[Pool], is_new: np.ndarray, relations: Relations) -> tuple[np.ndarray, np.ndarray]:
    """For each image: a number that all share which stay together, and whether its video or scene is cut."""
    groups = [origin.group or None for origin in relations.origins]
    is_cut = np.zeros(len(groups), bool)
    for pool in pools:
        for image, stretch in _stretches(pool, is_new, relations).items():
            groups[image], is_cut[image] = f"{relations.origins[image].series}, stretch {stretch}", True
    # A view that comes back later must not tie two stretches together. Its copy is left out of training instead.
    photos = [None if cut else photo for photo, cut in zip(relations.photo_of.tolist(), is_cut.tolist(), strict=True)]
    by_name = np.concatenate([relations.scenes, *(_namesakes(pool, is_new, relations) for pool in pools)])
    stands_alone = is_cut | np.array([origin is ALONE for origin in relations.origins], bool)
    by_name = by_name[~stands_alone[by_name].any(1)]
    return components(len(groups), pairs_with_equal_keys(photos), pairs_with_equal_keys(groups), by_name), is_cut


def _stretches(pool: Pool, is_new: np.ndarray, relations: Relations) -> dict[int, int]:
    """By image, for the videos and scenes that are too long to go to one side, or that alone have a class."""
    by_series = defaultdict(list)
    for place, image in enumerate(pool.images.tolist()):
        if relations.origins[image].can_be_cut:
            by_series[relations.origins[image].series].append(place)
    images_with = Counter(label for classes in pool.classes for label in classes) if by_series else Counter()
    found: dict[int, int] = {}
    for places in by_series.values():
        images, is_long = pool.images[places], len(places) > _LONG * pool.share * len(pool.images)
        counts = Counter(label for place in places for label in pool.classes[place])
        its_own = {label for label, count in counts.items() if count == images_with[label]}
        if not (is_long or its_own) or len(places) < _LEAST_TO_CUT:
            continue
        if max(Counter(relations.photo_of[images].tolist()).values()) > len(images) / 2:  # it is still
            continue
        pieces = _pieces(images, is_new[images], pool.share, relations)
        shown = {
            (label, piece)
            for place, piece in zip(places, pieces, strict=True)
            for label in pool.classes[place] & its_own
        }
        if is_long or len(shown) > len(its_own):  # or no such class could be on both sides even then
            found.update(zip(images.tolist(), pieces, strict=True))
    return found


def _pieces(images: np.ndarray, is_new: np.ndarray, share: float, relations: Relations) -> list[int]:
    """The stretch of each image of one series. Those that have a side already need none."""
    pieces = np.full(len(images), UNDECIDED)
    if is_new.any():
        on_one_side = np.clip(int(share * is_new.sum() / _STRETCH), 1, _MOST_STRETCHES)
        origins = [relations.origins[image] for image in images[is_new]]
        pieces[is_new] = stretches.cut(origins, round(on_one_side / share))
    return pieces.tolist()  # type: ignore[no-any-return]


def _namesakes(pool: Pool, is_new: np.ndarray, relations: Relations) -> np.ndarray:
    """Pairs that Roboflow gave one name. Pixels cannot tell every version, and keeping a few together loses nothing."""
    by_name = defaultdict(list)
    for image in pool.images[is_new[pool.images]].tolist():
        if name := names.roboflow_name(relations.photos.files[image]):
            by_name[name].append(image)
    few = [images for images in by_name.values() if len(images) <= min(_MOST_NAMESAKES, len(pool.images) / 4)]
    return np.array([(images[0], image) for images in few for image in images[1:]], np.int64).reshape(-1, 2)
