"""Deals units of images that must stay together: to training and a holdout, or to folds."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

KEPT, HELD = 0, 1
_MOST_EXCESS = 1.25  # a holdout may be so many times as large as was asked for, to have every class
_MOST_TRIES, _UNITS_IN_ALL_TRIES = 200, 200_000


@dataclass(frozen=True, slots=True)
class Unit:
    """Images that stay together."""

    size: int
    classes: frozenset[str] = frozenset()
    side: int | None = None  # where that is decided: KEPT or HELD, or its fold


def share_of(images: int, share: float) -> int:
    """How many of so many images to hold out: at least one, and never all."""
    return min(max(round(share * images), 1), images - 1)


def hold_out(units: Sequence[Unit], wanted: int) -> list[bool]:
    """For each unit, whether it is held out. The earlier ones are preferred.

    The holdout has as nearly `wanted` images as the units allow. It has each class that can be on both sides, and it
    takes no class away from training. If it then has to be empty, it is.
    """
    free = [place for place, unit in enumerate(units) if unit.side is None]
    best, shuffler = _Holdout(units, free, wanted), random.Random(0)
    # With few and large units, the order matters.
    for _ in range(min(_UNITS_IN_ALL_TRIES // max(len(units), 1), _MOST_TRIES)):
        if best.faults == (0, 0):
            break
        best = min(
            best,
            _Holdout(units, shuffler.sample(free, len(free)), wanted, may_overshoot=True),
            key=lambda tried: tried.faults,
        )
    is_held = [bool(unit.side) or place in best.taken for place, unit in enumerate(units)]
    if not any(is_held) and (possible := [place for place in free if best.can_take(place)]):
        is_held[min(possible, key=lambda place: units[place].size)] = True  # all are far too large
    return is_held


class _Holdout:
    """One try, which goes through the `free` units in their order: first for the classes, and then for the count."""

    def __init__(self, units: Sequence[Unit], free: Sequence[int], wanted: int, may_overshoot: bool = False) -> None:
        self._units, self._wanted = units, wanted
        self._in_training = Counter(label for unit in units if not unit.side for label in unit.classes)
        self._scored = {label for unit in units if unit.side for label in unit.classes}
        self._count = sum(unit.size for unit in units if unit.side)
        self._total = sum(unit.size for unit in units)
        self.taken: set[int] = set()

        by_class = defaultdict(list)
        for place in free:
            for label in units[place].classes:
                by_class[label].append(place)
        self._to_score = sorted(by_class, key=lambda label: (len(by_class[label]), label))  # the rarest first
        for label in self._to_score:
            for place in by_class[label]:
                if label in self._scored:
                    break
                self._take_within(place, math.ceil(_MOST_EXCESS * wanted))
        if not may_overshoot:
            for place in free:
                self._take_within(place, wanted)
        for place in free:  # whatever comes nearer, even from above
            self._take_within(place, 2 * wanted - self._count - 1)

    def can_take(self, place: int) -> bool:
        """Whether training would still have an image, and all its classes."""
        unit = self._units[place]
        leaves_some = place not in self.taken and self._count + unit.size < self._total
        return leaves_some and all(self._in_training[label] > 1 for label in unit.classes)

    def _take_within(self, place: int, most: int) -> None:
        unit = self._units[place]
        if self._count + unit.size <= most and self.can_take(place):
            self.taken.add(place)
            self._count += unit.size
            self._scored |= unit.classes
            self._in_training.subtract(unit.classes)

    @property
    def faults(self) -> tuple[int, int]:
        """The classes that are in several units and not held out, and the images too many or too few."""
        unscored = [label for label in self._to_score if self._in_training[label] > 1 and label not in self._scored]
        return len(unscored), abs(self._count - self._wanted)


def deal_folds(units: Sequence[Unit], folds: int) -> list[int]:
    """For each unit, its fold from 1. The folds are of one size, and share out each class, as far as that can be.

    While some folds are empty and others are decided, the rest goes to the empty ones.
    """
    sizes = Counter[int]()
    has_class: dict[int, Counter[str]] = {fold: Counter() for fold in range(1, folds + 1)}
    dealt = [unit.side or 0 for unit in units]
    for unit in units:
        if unit.side:
            sizes[unit.side] += unit.size
            has_class[unit.side].update(unit.classes)
    open_folds = [fold for fold in has_class if not sizes[fold]] or list(has_class)
    full = math.ceil(sum(unit.size for unit in units) / folds)
    frequency = Counter(label for unit in units for label in unit.classes)
    rarest = [min(unit.classes, key=lambda label: (frequency[label], label), default="") for unit in units]
    free = [place for place, unit in enumerate(units) if not unit.side]
    for place in sorted(free, key=lambda place: (-units[place].size, frequency[rarest[place]] or math.inf)):
        unit = units[place]
        with_room = [fold for fold in open_folds if sizes[fold] + unit.size <= full]
        if with_room:
            fold = min(with_room, key=lambda fold: (has_class[fold][rarest[place]], sizes[fold]))
        else:
            fold = min(open_folds, key=sizes.__getitem__)
        dealt[place] = fold
        sizes[fold] += unit.size
        has_class[fold].update(unit.classes)
    return dealt
