"""Which images and labels differ between two runs' records."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from raydet.evaluation.overlaps import Overlaps
from raydet.store.label_record import LabelRecord

IGNORED_REGIONS = "(regions to ignore)"
_LEAST_IOU = 0.3  # of a box before and after it was mended. With less, one was removed and another added.
_ROUNDING = 0.1  # in pixels, such as an export to another format brings


@dataclass(frozen=True)
class ImageChange:
    """Of the training images, or of the validation images. A renamed or moved file is the same image."""

    before: int
    after: int
    added: int
    removed: int
    changed_sides: int  # those of the added that were on the other side before


@dataclass(frozen=True)
class LabelChange:
    """Of one class. `added`, `removed` and `changed` are on the images that both runs have."""

    before: int
    after: int
    added: int
    removed: int
    changed: int  # moved, resized, made a crowd, or given another class
    on_added_images: int
    on_removed_images: int


@dataclass(frozen=True)
class MatchedLabels:
    """Two records, and which of their images and objects are the same ones."""

    old: LabelRecord
    new: LabelRecord
    new_image: np.ndarray  # for each old image: its place among the new ones, or -1
    pairs: np.ndarray  # rows of an old object and the new one that it has become

    @classmethod
    def of(cls, old: LabelRecord, new: LabelRecord) -> Self:
        """Images are matched by their content, and objects by their overlap."""
        new_image = _same_images(old, new)
        candidates = np.flatnonzero(new_image[old.image] >= 0)
        found = Overlaps.of(np.column_stack([new_image[old.image], old.box])[candidates], new.image, new.box)
        found = found[found.iou >= _LEAST_IOU]
        ours, theirs = candidates[found.detection], found.object
        # One box may be labelled with two classes, so the same name wins among equal overlaps.
        is_same_class = _names(old)[ours] == _names(new)[theirs]
        order = np.lexsort((~is_same_class, -found.iou.round(2)))
        partner: dict[int, int] = {}
        taken: set[int] = set()
        for one, other in zip(ours[order].tolist(), theirs[order].tolist(), strict=True):
            if one not in partner and other not in taken:
                partner[one] = other
                taken.add(other)
        return cls(old, new, new_image, np.array(list(partner.items()), int).reshape(-1, 2))

    def images(self) -> dict[str, ImageChange]:
        """For `training` and for `validation`."""
        old, new = self.old, self.new
        is_kept = self.new_image >= 0
        sides = {"training": (old.is_trained, new.is_trained), "validation": (old.is_scored, new.is_scored)}
        changes = {}
        for side, (was_there, is_there) in sides.items():
            is_there_now = is_there[self.new_image[is_kept]]
            stayed = int((was_there[is_kept] & is_there_now).sum())
            before = int(was_there.sum())
            after = int(is_there.sum())
            changes[side] = ImageChange(
                before=before,
                after=after,
                added=after - stayed,
                removed=before - stayed,
                changed_sides=int(is_there_now.sum()) - stayed,
            )
        return changes

    def successors(self) -> dict[str, Counter[str]]:
        """For each old class: how many of its matched objects have each new class."""
        counts = defaultdict[str, Counter[str]](Counter)
        ours, theirs = self.pairs.T
        for before, after in zip(_names(self.old)[ours], _names(self.new)[theirs], strict=True):
            counts[before][after] += 1
        return counts

    def labels(self, new_names: Mapping[str, str]) -> dict[str, LabelChange]:
        """By class. `new_names` has what the old classes are called now, since a new name changes no label."""
        old, new = self.old, self.new
        before, after = _names(old, new_names), _names(new)
        ours, theirs = self.pairs.T
        is_changed = (before[ours] != after[theirs]) | (old.crowd[ours] != new.crowd[theirs])
        is_changed |= (abs(old.box[ours] - new.box[theirs]) > _ROUNDING).any(1)
        has_image_still = self.new_image[old.image] >= 0
        had_image_before = np.isin(new.image, self.new_image)
        is_removed = has_image_still & ~np.isin(np.arange(len(before)), ours)
        is_added = had_image_before & ~np.isin(np.arange(len(after)), theirs)
        counts = {
            "before": Counter(before),
            "after": Counter(after),
            "added": Counter(after[is_added]),
            "removed": Counter(before[is_removed]),
            "changed": Counter(after[theirs[is_changed]]),
            "on_added_images": Counter(after[~had_image_before]),
            "on_removed_images": Counter(before[~has_image_still]),
        }
        return {
            name: LabelChange(**{field: by_class[name] for field, by_class in counts.items()})
            for name in sorted({*before, *after})
        }


def _names(record: LabelRecord, new_names: Mapping[str, str] | None = None) -> np.ndarray:
    """Each object's class."""
    names = [(new_names or {}).get(name, name) for name in record.classes]
    return np.array([*names, IGNORED_REGIONS], object)[record.label]  # type: ignore[no-any-return]


def _same_images(old: LabelRecord, new: LabelRecord) -> np.ndarray:
    """By their content. Copies of one file are told apart by their names."""
    free = defaultdict[int, list[int]](list)
    for place, checksum in enumerate(new.checksum.tolist()):
        free[checksum].append(place)
    found = np.full(len(old.names), -1)
    for needs_same_name in (True, False):
        for place in np.flatnonzero(found < 0).tolist():
            copies = free[int(old.checksum[place])]
            fitting = (copy for copy in copies if not needs_same_name or new.names[copy] == old.names[place])
            if (copy := next(fitting, None)) is not None:
                found[place] = copy
                copies.remove(copy)
    return found
