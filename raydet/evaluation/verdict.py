"""How much a setting gains over the job's own values, with other seeds and on other images. Pure functions of scores.

An interval holds however often it is looked at, and the intervals of one sweep hold all together. docs/sweeps.md has
the method, and tests/laws/test_verdicts_hold.py counts how often they fail.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from raydet.evaluation.intervals import Interval
from raydet.evaluation.selection import SPLITS

BySeed = Mapping[int, float]  # a setting's scores, of which higher ones are better

# A look at so many seeds may err this often. Earlier and later looks may err less, so that all come to under 5%.
_USUAL_SEEDS = 8
_MOST_RISK = 0.022
_RISK_OF_THE_IMAGES = 0.025
_SMALL_SHARE = 0.1  # of a risk, for the upper end of an interval, and for a second way to work one out
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Noise:
    """A variance, and the degrees of freedom that it is known with."""

    variance: float = 0
    freedom: int = 0

    @classmethod
    def within(cls, groups: Iterable[Collection[float]]) -> "Noise":
        """That of the values in each group about the group's own mean."""
        squares, freedom = 0.0, 0
        for values in filter(None, groups):
            mean = sum(values) / len(values)
            squares += sum((value - mean) ** 2 for value in values)
            freedom += len(values) - 1
        return cls(squares / max(freedom, 1), freedom)

    def times(self, factor: float) -> "Noise":
        """The variance of a mean or a difference of such values."""
        return Noise(self.variance * factor, self.freedom)

    def reach(self, risk: float) -> float:
        """What the error exceeds, in one direction, with that chance. It is Student's."""
        return float(-stdtrit(self.freedom, risk)) * math.sqrt(self.variance) if self.freedom else 0


def image_noise(gaps: Sequence[Sequence[float]], groups: int) -> Noise:
    """How far a gain would move on other images, which no number of seeds makes less.

    Args:
        gaps: For each seed and split, the gain on one half of the images less that on the other half.
        groups: How many groups of related images there are.
    """
    by_split = np.array(list(zip(*gaps, strict=False))) / 2
    if not by_split.size:
        return Noise()
    # What one seed alone does on these images is counted among the seeds already. Chance alone leaves a little over.
    of_the_seeds = by_split.var(1, ddof=1).mean() / len(gaps) if len(gaps) > 1 else 0
    variance = np.square(by_split.mean(1)).mean() - of_the_seeds * (1 + math.sqrt(2 / SPLITS))
    return Noise(max(float(variance), 0), min(groups - 1, len(by_split)))


def image_reach(images: Noise, settings: int) -> float:
    """What luck on the images can add to a gain. Each of the `settings` had its try at fitting them."""
    return images.reach(_RISK_OF_THE_IMAGES / settings)


def seed_risk(place: int, seeds: int) -> float:
    """How often one look may err, for the setting that the search put in that `place`, counted from 0.

    The fresh seeds had no part in the search. So the better places can take the larger shares of the sweep's risk.
    """
    timing = min((seeds / _USUAL_SEEDS) ** 2, (_USUAL_SEEDS / seeds) ** 3)
    return float(_MOST_RISK * timing / (place + 1) ** 1.7)


def gains(
    own: BySeed, contenders: Sequence[BySeed], noise: Noise | None = None, luck: Sequence[float] = ()
) -> list[Interval | None]:
    """Each contender's mean gain over the job's own values. None where its runs cannot tell how sure that is.

    Args:
        own: The job's scores.
        contenders: Those of each other setting, in the search's order, and on seeds that did not choose that order.
        noise: How much the seeds of one setting differ, if more runs than these are known.
        luck: Each contender's `image_reach`.
    """
    noise = noise or Noise.within(scores.values() for scores in (own, *contenders))
    found: list[Interval | None] = []
    for place, scores in enumerate(contenders):
        seeds = min(len(own), len(scores))
        if seeds < 2:
            found.append(None)
        else:
            found.append(_gain(own, scores, noise, seed_risk(place, seeds), luck[place] if luck else 0))
    return found


def _gain(own: BySeed, other: BySeed, noise: Noise, risk: float, luck: float) -> Interval | None:
    gain = sum(other.values()) / len(other) - sum(own.values()) / len(own)
    # Quiet settings must not make a noisy one look sure.
    variances = [max(noise.variance, Noise.within([scores.values()]).variance) / len(scores) for scores in (own, other)]
    error = Noise(sum(variances), noise.freedom)

    # Where a seed moves both alike, as when they share a training, the differences by seed tell more.
    differences = [score - own[seed] for seed, score in other.items() if seed in own]
    paired = Noise.within([differences]).times(1 / max(len(differences), 1))
    if _ROUNDING < paired.reach(risk * _SMALL_SHARE) < error.reach(risk):
        gain, error, risk = sum(differences) / len(differences), paired, risk * _SMALL_SHARE

    low = gain - math.hypot(error.reach(risk), luck)
    high = gain + math.hypot(error.reach(risk * _SMALL_SHARE), luck)
    return Interval(gain, low, high) if max(-low, high) > _ROUNDING else None  # equal scores throughout show nothing


def is_shown(gain: Interval | None) -> bool:
    """Whether the setting is known to beat the job."""
    return gain is not None and gain.low > _ROUNDING


def is_ruled_out(gain: Interval | None) -> bool:
    """Whether the setting is known to be worse than the job."""
    return gain is not None and gain.high < 0
