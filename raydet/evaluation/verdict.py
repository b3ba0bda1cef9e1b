"""How much a setting gains over the job's own values, with other seeds and on other images. Pure functions of scores.

The intervals are made to hold all together, however often they are looked at. docs/reference/sweeps.md says how.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from raydet.evaluation.intervals import Interval
from raydet.evaluation.selection import SPLITS

BySeed = Mapping[int, float]  # a setting's scores, of which higher ones are better

# A look at so many seeds may err this often, and earlier and later looks less. These figures are tuned by simulation
# (benchmarks/verdicts.py). The looks share their runs, so false winners stay under 5% though their chances add to more.
_USUAL_SEEDS = 8
_MOST_ALPHA = 0.022
_EARLY_POWER, _LATE_POWER, _PLACE_POWER = 2, 3, 1.7
_ALPHA_OF_THE_IMAGES = 0.025
_SMALL_SHARE = 0.1  # of an alpha, for the upper end of an interval, and for a second way to work one out
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Noise:
    """A variance, and the degrees of freedom that it is known with."""

    variance: float = 0
    degrees: int = 0

    @classmethod
    def pooled(cls, groups: Iterable[Collection[float]]) -> "Noise":
        """That of the values in each group about the group's own mean."""
        squares, freedom = 0.0, 0
        for values in filter(None, groups):
            mean = sum(values) / len(values)
            squares += sum((value - mean) ** 2 for value in values)
            freedom += len(values) - 1
        return cls(squares / max(freedom, 1), freedom)

    def times(self, factor: float) -> "Noise":
        """The variance of a mean or a difference of such values."""
        return Noise(self.variance * factor, self.degrees)

    def margin(self, alpha: float) -> float:
        """The one-sided margin of Student's t: the error exceeds it with the chance `alpha`."""
        return float(-stdtrit(self.degrees, alpha)) * math.sqrt(self.variance) if self.degrees else 0


def image_noise(gaps: Sequence[Sequence[float]], groups: int) -> Noise:
    """How far a gain would move on other images, which no number of seeds makes less.

    Args:
        gaps: For each seed and split, the gain on one half of the images less that on the other half.
        groups: How many groups of related images there are.
    """
    by_split = np.array(list(zip(*gaps, strict=False))) / 2
    if not by_split.size:
        return Noise()
    # What one seed alone does on these images is counted among the seeds already. It is taken out with one standard
    # error of its own, or chance would leave some over in half of all sweeps.
    of_the_seeds = by_split.var(1, ddof=1).mean() / len(gaps) if len(gaps) > 1 else 0
    variance = np.square(by_split.mean(1)).mean() - of_the_seeds * (1 + math.sqrt(2 / SPLITS))
    return Noise(max(float(variance), 0), min(groups - 1, len(by_split)))


def image_margin(images: Noise, settings: int) -> float:
    """What luck on the images can add to a gain. Each of the `settings` had its try at fitting them."""
    return images.margin(_ALPHA_OF_THE_IMAGES / settings)


def seed_alpha(place: int, seeds: int) -> float:
    """How often one look may err, for the setting that the search put in that `place`, counted from 0.

    The fresh seeds had no part in the search. So the better places can take the larger shares of the sweep's alpha.
    """
    timing = min((seeds / _USUAL_SEEDS) ** _EARLY_POWER, (_USUAL_SEEDS / seeds) ** _LATE_POWER)
    return float(_MOST_ALPHA * timing / (place + 1) ** _PLACE_POWER)


def gains(
    own: BySeed, contenders: Sequence[BySeed], noise: Noise | None = None, image_margins: Sequence[float] = ()
) -> list[Interval | None]:
    """Each contender's mean gain over the job's own values. None where its runs cannot tell how sure that is.

    Args:
        own: The job's scores.
        contenders: Those of each other setting, in the search's order, and on seeds that did not choose that order.
        noise: How much the seeds of one setting differ, if more runs than these are known.
        image_margins: Each contender's `image_margin`.
    """
    noise = noise or Noise.pooled(scores.values() for scores in (own, *contenders))
    found: list[Interval | None] = []
    for place, scores in enumerate(contenders):
        seeds = min(len(own), len(scores))
        if seeds < 2:
            found.append(None)
        else:
            of_the_images = image_margins[place] if image_margins else 0
            found.append(_gain(own, scores, noise, seed_alpha(place, seeds), of_the_images))
    return found


def _gain(own: BySeed, other: BySeed, noise: Noise, alpha: float, of_the_images: float) -> Interval | None:
    gain = sum(other.values()) / len(other) - sum(own.values()) / len(own)
    # Quiet settings must not make a noisy one look sure.
    variances = [max(noise.variance, Noise.pooled([scores.values()]).variance) / len(scores) for scores in (own, other)]
    error = Noise(sum(variances), noise.degrees)

    # Where a seed moves both alike, as when they share a training, the differences by seed tell more.
    differences = [score - own[seed] for seed, score in other.items() if seed in own]
    paired = Noise.pooled([differences]).times(1 / max(len(differences), 1))
    if _ROUNDING < paired.margin(alpha * _SMALL_SHARE) < error.margin(alpha):
        gain, error, alpha = sum(differences) / len(differences), paired, alpha * _SMALL_SHARE

    low = gain - math.hypot(error.margin(alpha), of_the_images)
    high = gain + math.hypot(error.margin(alpha * _SMALL_SHARE), of_the_images)
    return Interval(gain, low, high) if max(-low, high) > _ROUNDING else None  # equal scores throughout show nothing


def is_shown(gain: Interval | None) -> bool:
    """Whether the setting is known to beat the job."""
    return gain is not None and gain.low > _ROUNDING


def is_ruled_out(gain: Interval | None) -> bool:
    """Whether the setting is known to be worse than the job."""
    return gain is not None and gain.high < 0
