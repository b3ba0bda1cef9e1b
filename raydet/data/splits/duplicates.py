"""Finds the images that are versions of one photo. A hash or a name makes a candidate, and the pixels decide."""

import hashlib
import struct
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from itertools import count

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from raydet.data.images import index
from raydet.data.images.reading import upright_size
from raydet.data.images.thumbnails import read_thumbnail
from raydet.data.splits import candidates, likeness, names
from raydet.data.splits.alignment import Picture
from raydet.data.splits.candidates import NO_PAIRS
from raydet.data.splits.likeness import Likeness

# How a pair is compared. A flip's place in `hashes.FLIPS` stands for a copy with that flip.
AS_VERSIONS, AS_FRAMES = 10, 11
_MOST_ROUNDS = 24
_FULL_SIDE = 4096  # a larger image is compared at this size


@dataclass(frozen=True)
class ImageFiles:
    """Image files, each once. Other values name an image by its place among these."""

    files: Sequence[str]
    entries: np.ndarray  # of the image index
    boxes: Callable[[int], np.ndarray]  # an image's labels, as rows of x, y, width and height

    def __len__(self) -> int:
        return len(self.files)

    @cached_property
    def _place_of(self) -> dict[str, int]:
        return {file: place for place, file in enumerate(self.files)}

    def places(self, files: Iterable[str]) -> np.ndarray:
        """Of some of its files."""
        return np.array([self._place_of[file] for file in files], np.int64)

    def compare(self, pairs: np.ndarray) -> np.ndarray:
        """The `Likeness` of each row of (image, other image, how). The verdicts are kept by content and labels."""
        work, keys = [], []
        for *images, how in pairs.tolist():
            sides = [(int(self.entries["checksum"][image]), self.boxes(image).tobytes(), image) for image in images]
            sides.sort()
            work.append((*(self.files[image] for *_, image in sides), how, *(side[:2] for side in sides)))
            content = b"".join(struct.pack("<QQ", checksum, len(boxes)) + boxes for checksum, boxes, _ in sides)
            keys.append(hashlib.blake2b(content + bytes([how]), digest_size=16).digest())
        verdicts = index.current().answers("verdicts", _close_look, work, keys)
        return np.array([verdict[0] if verdict else Likeness.DIFFERENT for verdict in verdicts], int)

    def are_copies(self, one: int, other: int) -> bool:
        """For a single pair. The verdict is not kept, since the index is saved whole after each question."""
        checksums = self.entries["checksum"]
        first, second = (
            _photo(self.files[image], int(checksums[image]), self.boxes(image).tobytes()) for image in (one, other)
        )
        return likeness.is_copy(first, second, 0)


def find_duplicates(photos: ImageFiles, is_wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of duplicates, and of namesakes that show one scene, as far as they lead to an image that `is_wanted`."""
    entries = photos.entries
    has_content = (entries["checksum"] != 0) & ~entries["is_blank"]
    with_content = np.flatnonzero(has_content)
    duplicates, scenes = [with_content[pairs_with_equal_keys(entries["checksum"][with_content].tolist())]], [NO_PAIRS]
    waiting = _candidates(photos)
    for rounds in count():
        if rounds == _MOST_ROUNDS:  # a chain as long as a video would take a round for each link
            linked = components(len(photos), *duplicates, waiting[:, :2])
            is_wanted = np.isin(linked, linked[is_wanted])
        photo_of = components(len(photos), np.concatenate(duplicates))
        ends = photo_of[waiting[:, :2]]
        waiting = waiting[ends[:, 0] != ends[:, 1]]
        is_due = np.isin(photo_of, photo_of[is_wanted])[waiting[:, :2]].any(1)
        if not is_due.any():
            break
        # The cheap comparisons come first, since they settle most pairs.
        is_due &= waiting[:, 2] == waiting[is_due, 2].min()
        if rounds % 2 == 0:  # among many copies, a few pairs settle all the others
            is_due[is_due] = _spanning(photo_of[waiting[is_due, :2]])
        pairs, waiting = waiting[is_due], waiting[~is_due]
        verdicts = photos.compare(pairs)
        duplicates.append(pairs[verdicts == Likeness.SAME_PHOTO, :2])
        scenes.append(pairs[verdicts == Likeness.SAME_SCENE, :2])
    return np.concatenate(duplicates), np.concatenate(scenes)


def _spanning(pairs: np.ndarray) -> np.ndarray:
    """For each pair, whether it connects what the pairs before it do not."""
    joined = DisjointSet(np.unique(pairs).tolist())
    return np.array([joined.merge(one, other) for one, other in pairs.tolist()], bool)


def _candidates(photos: ImageFiles) -> np.ndarray:
    """Rows of (image, other image, how to compare them)."""
    entries = photos.entries
    detailed = np.flatnonzero(entries["has_detail"])
    distinct = detailed[np.unique(entries["checksum"][detailed], return_index=True)[1]]
    by_hash = candidates.candidate_pairs(entries[distinct])
    by_hash[:, :2] = distinct[by_hash[:, :2]]
    # The sketches of a fixed camera's photos do not show which are nearest. Equal labels do.
    alike = np.unique(by_hash[:, :2])
    labels = (photos.boxes(image).round().tobytes() or None for image in alike.tolist())
    by_labels = np.insert(alike[pairs_with_equal_keys(labels)], 2, 0, 1)
    namesakes = defaultdict(list)
    for image in np.flatnonzero(entries["is_readable"]).tolist():
        if name := names.roboflow_name(photos.files[image]):
            namesakes[name].append(image)
    by_name = [candidates.alike_in_any_position(entries, np.array(own)) for own in namesakes.values() if len(own) > 1]
    as_versions = (np.insert(pairs, 2, AS_VERSIONS, 1) for pairs in by_name)
    return np.unique(np.concatenate([by_hash, by_labels, *as_versions]), axis=0)


def pairs_with_equal_keys(keys: Iterable[Hashable]) -> np.ndarray:
    """Pairs of places that join all with one key. None joins nothing."""
    first: dict[Hashable, int] = {}
    keyed = ((place, key) for place, key in enumerate(keys) if key is not None)
    pairs = [(first[key], place) for place, key in keyed if first.setdefault(key, place) != place]
    return np.array(pairs, np.int64).reshape(-1, 2)


def components(places: int, *pairs: np.ndarray) -> np.ndarray:
    """For each of so many places, a number that all those share which the pairs connect."""
    starts, ends = np.concatenate(pairs).T
    graph = coo_array((np.ones(len(starts), bool), (starts, ends)), shape=(places, places))
    return connected_components(graph, directed=False)[1]  # type: ignore[no-any-return]


def _close_look(file: str, other_file: str, how: int, content: tuple, other_content: tuple) -> bytes:
    one, other = _photo(file, *content), _photo(other_file, *other_content)
    if how == AS_VERSIONS:
        return bytes([likeness.as_versions(one, other)])
    is_same = likeness.are_nearly_equal(one, other) if how == AS_FRAMES else likeness.is_copy(one, other, how)
    return bytes([Likeness.SAME_PHOTO if is_same else Likeness.DIFFERENT])


def _photo(file: str, checksum: int, labels: bytes) -> likeness.Photo:
    def boxes() -> np.ndarray:
        rows = np.frombuffer(labels).reshape(-1, 4)
        rows = rows[np.isfinite(rows).all(1)]
        ends = np.stack([rows[:, :2], rows[:, :2] + rows[:, 2:]]) / (upright_size(file)[::-1] if len(rows) else 1)
        return np.hstack([ends.min(0), ends.max(0)]).clip(0, 1)

    return likeness.Photo(_small(file, checksum), partial(_full, file, checksum), cache(boxes))


@lru_cache(8)
def _full(file: str, checksum: int) -> Picture:
    return Picture(read_thumbnail(file, "RGB", _FULL_SIDE))


@lru_cache(256)
def _small(file: str, checksum: int) -> Picture:
    """The checksum tells a file that has changed from the one in the cache."""
    return Picture(read_thumbnail(file, "RGB"))
