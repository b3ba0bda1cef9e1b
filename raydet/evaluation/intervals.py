"""How far AP would move on other images of the same kind. It says nothing of the luck of training.

The groups of related images are drawn again with replacement (the bootstrap), and the matches are kept. Most images are
a group of their own. docs/reference/metrics.md has the method.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import stdtrit

from raydet.evaluation.matches import Matches

RESAMPLES = 300
# A resample has 63% of the images, so its AP is too high by a little more. In simulations the whole excess is 1.7
# times that little for classes of hundreds of objects, and 2.5 times for smaller ones. The interval allows for both.
_BIAS_FACTORS = (1.7, 2.5)


@dataclass(frozen=True)
class Interval:
    """A value, and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Resampled:
    """The AP of some classes, on their images as they are and on each resample. A mean of the columns is a score."""

    ap: np.ndarray  # (class,)
    resamples: np.ndarray  # (resample, class); NaN where one has no object of the class
    groups: np.ndarray  # (class,): how many have the class
    draws: float  # how many groups of one size would be as informative as all of them
    is_difference: bool = False

    @classmethod
    def of(cls, matches: Matches, is_chosen: np.ndarray | None = None, seed: int = 0) -> Self:
        """On the images where `is_chosen`, by default all. With one seed, two models get the same resamples."""
        chosen = np.arange(matches.images) if is_chosen is None else np.flatnonzero(is_chosen)
        _, group, sizes = np.unique(matches.groups[chosen], return_inverse=True, return_counts=True)
        weights = np.zeros((1 + RESAMPLES, matches.images), np.uint8)  # no group is drawn 256 times
        weights[0, chosen] = 1
        random, chances = np.random.default_rng(seed), np.full(len(sizes), 1 / len(sizes))
        for resample in weights[1:]:
            resample[chosen] = random.multinomial(len(sizes), chances)[group]
        ap = matches.class_ap(weights)
        return cls(ap[0], ap[1:], matches.groups_per_class(weights[0] > 0), sizes.sum() ** 2 / (sizes**2).sum())

    def __getitem__(self, classes: np.ndarray) -> Self:
        return replace(self, ap=self.ap[classes], resamples=self.resamples[:, classes], groups=self.groups[classes])

    def __sub__(self, other: Self) -> Self:
        """The paired difference, where both are of the same images and classes."""
        return replace(self, ap=self.ap - other.ap, resamples=self.resamples - other.resamples, is_difference=True)


def mean_ap(sets: Sequence[Resampled], by_class: bool = False) -> Interval | None:
    """The mean of the sets' APs, or None if they have no object, or are a single group.

    With `by_class`, each class counts once, however many of the sets have it.
    """
    is_present = ~np.isnan([item.ap for item in sets])
    draws = sum(item.draws for item in sets) - (len(sets) - 1)  # each set is resampled around its own mean
    if not is_present.any() or draws <= 1:
        return None
    shares = is_present / np.maximum(is_present.sum(0 if by_class else 1, keepdims=True), 1)
    shares, is_present = (shares / shares.sum()).ravel(), is_present.ravel()
    joined = Resampled(
        np.concatenate([item.ap for item in sets]),
        np.hstack([item.resamples for item in sets]),
        np.concatenate([item.groups for item in sets]),
        draws,
        sets[0].is_difference,
    )
    return _interval(joined[is_present], shares[is_present])


def ap_interval(sets: Sequence[Matches], by_class: bool = False) -> Interval | None:
    """Of one model's AP, which lies between 0 and 100."""
    found = mean_ap([Resampled.of(matches, seed=number) for number, matches in enumerate(sets)], by_class)
    return found and Interval(found.value, max(found.low, 0.0), min(found.high, 100.0))


def _interval(classes: Resampled, shares: np.ndarray) -> Interval:
    # A class that a resample lacks keeps its AP. Left out, it would move the mean by how hard it is.
    resamples = np.where(np.isnan(classes.resamples), classes.ap, classes.resamples)
    value, means = float(classes.ap @ shares), resamples @ shares
    # The bootstrap sees only (n - 1) / n of the variance of a class with n groups, and none at all with one.
    # The rest is taken from how much one group matters in the other classes.
    groups = classes.groups
    of_one_group = (resamples.var(0) * groups**2 / np.maximum(groups - 1, 1))[groups > 1]
    unseen = of_one_group.mean() * (shares**2 / groups**2).sum() if len(of_one_group) else 0
    if classes.is_difference:
        # Between equal models, a class's few groups can all favour one by chance, and then show no spread at all.
        # Were the models equal, the whole of the class's difference would be spread.
        unseen += (np.square(shares * classes.ap) / groups).sum()
    # Student's t, since a few videos tell their own spread poorly.
    reach = float(stdtrit(max(classes.draws - 1, 1), 0.975) * np.sqrt(means.var(ddof=1) + unseen))
    # AP comes out too high on few objects, since it takes the best precision at each recall.
    centres = [value - factor * (float(means.mean()) - value) for factor in _BIAS_FACTORS]
    return Interval(value, min(min(centres) - reach, value), max(max(centres) + reach, value))
