"""The difference between two models on the same images, with its interval."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raydet.evaluation.intervals import Interval, Resampled, mean_ap
from raydet.evaluation.kept import KeptEvaluation, KeptSet

GROUP_NAMES = {"f": "frequent classes", "c": "common classes", "r": "rare classes"}


def has_same_truth(one: KeptEvaluation, other: KeptEvaluation) -> bool:
    """Whether both were scored against the same labels on the same images."""
    return [item.truth for item in one.sets] == [item.truth for item in other.sets]


def differences(first: KeptEvaluation, second: KeptEvaluation) -> dict[str, Interval]:
    """AP of the second less that of the first: overall, by the first's class frequencies, and by source."""
    pairs = list(zip(first.sets, second.sets, strict=True))
    by_set = [_difference(*pair, number) for number, pair in enumerate(pairs)]
    found = {"all": mean_ap(by_set, first.counts_by_class)}
    for group, title in GROUP_NAMES.items():
        members = [_only(difference, item.groups, group) for difference, item in zip(by_set, first.sets, strict=True)]
        found[title] = mean_ap(members)
    for number, (ours, theirs) in enumerate(pairs):
        if len(pairs) > 1:
            found[f"set {ours.name}"] = mean_ap([by_set[number]])
        sources = np.unique(ours.source)
        for source in sources if len(sources) > 1 else ():
            title = f"source {ours.sources[source]}" + (f" of {ours.name}" if len(pairs) > 1 else "")
            found[title] = mean_ap([_difference(ours, theirs, number, ours.source == source)])
    return {title: interval for title, interval in found.items() if interval}


def _difference(first: KeptSet, second: KeptSet, seed: int, is_chosen: np.ndarray | None = None) -> Resampled:
    """In the order of the first's classes. One that the second lacks has no objects, and so no AP in the first."""
    places = {name: label for label, name in enumerate(second.classes)}
    in_second = np.array([places.get(name, 0) for name in first.classes])
    group = max(first.matches.image_group, second.matches.image_group, key=len)  # both need the same resamples
    ours, theirs = (Resampled.of(replace(item.matches, image_group=group), is_chosen, seed) for item in (first, second))
    return theirs[in_second] - ours


def _only(difference: Resampled, groups: Sequence[str], group: str) -> Resampled:
    return replace(difference, ap=np.where(np.equal(groups, group), difference.ap, np.nan))
