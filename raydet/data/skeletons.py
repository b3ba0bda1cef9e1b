"""Each class's keypoints. Classes may differ in their names and in their number, and share one head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raydet.data.records import Records
from raydet.data.sets import LabelledSet
from raydet.utils.errors import InputError, some

KEYPOINTS_BY_CLASS = "keypoint_names_by_class"  # in the metadata, where the classes differ in them


@dataclass(frozen=True)
class Skeleton:
    """A class that has only boxes has no names. Keypoints that no file names are called by their numbers."""

    names: tuple[str, ...] = ()
    flip_pairs: tuple[tuple[str, str], ...] | None = None  # where the set states them


def find_skeletons(
    sets: Sequence[LabelledSet], counts: Sequence[Sequence[int]], classes: tuple[str, ...]
) -> tuple[Skeleton, ...]:
    """For each class. `counts` has each set's number of keypoints, by class. Sets must agree on a class."""
    found: dict[int, tuple[Skeleton, str]] = {}
    for item, per_class in zip(sets, counts, strict=True):
        stated = names_by_class(item, classes)
        for label, count in enumerate(per_class):
            if not count:
                continue
            own = _skeleton(item, stated[label], count)
            first, origin = found.setdefault(label, (own, item.origin))
            both = f"{origin} and {item.origin}"
            if len(first.names) != len(own.names):
                raise InputError(
                    f"{both} have {len(first.names)} and {len(own.names)} keypoints for '{classes[label]}'. "
                    "Use sets that agree."
                )
            if own.names != first.names and sorted(own.names) == sorted(first.names):
                raise InputError(
                    f"{both} list the keypoints in different orders ({some(first.names)}; {some(own.names)}). "
                    "Export them in one order."
                )
    return tuple(found[label][0] if label in found else Skeleton() for label in range(len(classes)))


def with_skeletons(records: Records, skeletons: Sequence[Skeleton], least: int) -> Records:
    """The records, with every object's keypoints filled up to the longest skeleton, and to `least`."""
    per_class = tuple(len(skeleton.names) for skeleton in skeletons)
    return replace(records, keypoints_per_class=per_class, keypoint_count=max((*per_class, least)))


def keypoint_metadata(skeletons: Sequence[Skeleton], classes: tuple[str, ...]) -> dict[str, Any]:
    """detectron2 knows one list of names, and gets the longest."""
    by_class = {name: list(own.names) for name, own in zip(classes, skeletons, strict=True) if own.names}
    if not by_class:
        return {}
    longest = max(by_class.values(), key=len)
    differ = any(names != longest for names in by_class.values())
    return {"keypoint_names": longest} | ({KEYPOINTS_BY_CLASS: by_class} if differ else {})


def names_by_class(item: LabelledSet, classes: tuple[str, ...]) -> list[list[tuple[str, ...]]]:
    """For each class, the lists of names that a set has for it: its own first, and last that of the whole set."""
    own: list[list[tuple[str, ...]]] = [[] for _ in classes]
    for label, names in zip(item.labels_in(classes), item.annotations.keypoint_names, strict=False):
        if label is not None:
            own[label].append(names)
    of_the_set = tuple(item.annotations.metadata.get("keypoint_names", ()))
    return [list(filter(None, [*lists, of_the_set])) for lists in own]


def _skeleton(item: LabelledSet, stated: list[tuple[str, ...]], count: int) -> Skeleton:
    # A file may fill every list up to its longest skeleton, as YOLO's rows must.
    fits = any(len(names) == count for names in stated) and len(stated[0]) <= count
    names = stated[0] if fits else _numbered(count)
    metadata = item.annotations.metadata
    # A set's own pairs are in the names of its first skeleton.
    are_its_pairs = "keypoint_flip_map" in metadata and tuple(metadata.get("keypoint_names", ())) == names
    return Skeleton(names, tuple(map(tuple, metadata["keypoint_flip_map"])) if are_its_pairs else None)


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))
