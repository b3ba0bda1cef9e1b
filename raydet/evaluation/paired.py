"""The difference between two models on the same images, with its interval."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from raydet.evaluation.intervals import Interval, Resampled, mean_ap
from raydet.evaluation.kept import KeptEvaluation, KeptSet

GROUP_NAMES = {"f": "frequent classes", "c": "common classes", "r": "rare classes"}


def has_same_truth(one: KeptEvaluation, other: KeptEvaluation) -> bool:
    """Whether both were scored against the same labels on the same images."""
    return [item.truth for item in one.sets] == [item.truth for item in other.sets]


@dataclass(frozen=True)
class Gain:
    """Two APs, and the second less the first."""

    first: float
    second: float
    difference: Interval


@dataclass(frozen=True)
class Paired:
    """Two evaluations against the same labels. Classes are matched by name, and those in `apart` do not count."""

    first: KeptEvaluation
    second: KeptEvaluation
    apart: Collection[str] = ()

    @cached_property
    def _by_set(self) -> list[tuple[Resampled, Resampled]]:
        pairs = zip(self.first.sets, self.second.sets, strict=True)
        return [_resampled(ours, theirs, seed) for seed, (ours, theirs) in enumerate(pairs)]

    @property
    def classes(self) -> list[str]:
        """The first's. Every set of an evaluation has the same ones."""
        return self.first.sets[0].classes

    @cached_property
    def objects(self) -> np.ndarray:
        """How many of each class are scored."""
        labels = np.concatenate([item.matches.object_label for item in self.first.sets])
        return np.bincount(labels, minlength=len(self.classes))

    @cached_property
    def is_shared(self) -> np.ndarray:
        """For each class, whether it counts."""
        return np.array([name not in self.apart for name in self.classes])

    def gain(self, classes: np.ndarray) -> Gain | None:
        """Over the classes at these places. None if they have no object, or the images are a single group."""
        by_class = self.first.counts_by_class
        first = mean_ap([ours[classes] for ours, _ in self._by_set], by_class)
        difference = mean_ap([theirs[classes] - ours[classes] for ours, theirs in self._by_set], by_class)
        return Gain(first.value, max(first.value + difference.value, 0), difference) if first and difference else None

    def differences(self) -> dict[str, Interval]:
        """Over the classes that count: overall, by the first's class frequencies, by set and by source."""
        shared = self.is_shared
        by_set = [theirs[shared] - ours[shared] for ours, theirs in self._by_set]
        found = {"all": mean_ap(by_set, self.first.counts_by_class)}
        groups = [np.array(item.groups)[shared] for item in self.first.sets]
        for group, title in GROUP_NAMES.items():
            found[title] = mean_ap([_only(own, of_set, group) for own, of_set in zip(by_set, groups, strict=True)])
        has_several = len(by_set) > 1
        for number, (ours, theirs) in enumerate(zip(self.first.sets, self.second.sets, strict=True)):
            if has_several:
                found[f"set {ours.name}"] = mean_ap([by_set[number]])
            sources = np.unique(ours.source)
            for source in sources if len(sources) > 1 else ():
                title = f"source {ours.sources[source]}" + (f" of {ours.name}" if has_several else "")
                one, other = _resampled(ours, theirs, number, ours.source == source)
                found[title] = mean_ap([other[shared] - one[shared]])
        return {title: interval for title, interval in found.items() if interval}


def _resampled(
    first: KeptSet, second: KeptSet, seed: int, is_chosen: np.ndarray | None = None
) -> tuple[Resampled, Resampled]:
    """In the order of the first's classes. One that the second lacks has no objects, and so no AP in the first."""
    places = {name: label for label, name in enumerate(second.classes)}
    in_second = np.array([places.get(name, 0) for name in first.classes])
    group = max(first.matches.image_group, second.matches.image_group, key=len)  # both need the same resamples
    ours, theirs = (Resampled.of(replace(item.matches, image_group=group), is_chosen, seed) for item in (first, second))
    return ours, theirs[in_second]


def _only(difference: Resampled, groups: np.ndarray, group: str) -> Resampled:
    return replace(difference, ap=np.where(groups == group, difference.ap, np.nan))
