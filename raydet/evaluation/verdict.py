"""Whether a setting beats the job's own values, from runs with fresh seeds. Pure functions of the scores.

Every setting is trained with the same seeds, so what a seed does to all of them cancels out. docs/sweeps.md has more.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import scipy  # `scipy.stats` then loads at its first use, which spares each worker a tenth of its start

from raydet.evaluation.intervals import Interval

LEADERS = 2  # how many settings are confirmed. Each one more makes all the intervals wider.
BySeed = Mapping[int, float]  # a setting's scores, of which higher ones are better


def gains(own: BySeed, leaders: Sequence[BySeed], are_independent: bool = True) -> list[Interval | None]:
    """Each leader's mean gain over the job's own values, on the seeds that both have. None with fewer than two.

    The intervals hold all together in 95% of sweeps (Bonferroni's rule). If each setting had a training of its own, the
    noise is estimated from all of them. Settings that share one share their luck too, and would make it look small.
    """
    pooled, pooled_freedom = _noise([own, *leaders])
    found: list[Interval | None] = []
    for leader in leaders:
        differences = [score - own[seed] for seed, score in leader.items() if seed in own]
        if len(differences) < 2:
            found.append(None)
            continue
        variance, freedom = _noise([own, leader])
        if are_independent:
            # A quiet leader, such as one that only adds an average of the weights, must not narrow a noisy one.
            variance, freedom = max(variance, pooled), pooled_freedom
        gain, quantile = float(np.mean(differences)), scipy.stats.t.ppf(1 - 0.025 / len(leaders), freedom)
        reach = float(quantile * np.sqrt(2 * variance / len(differences)))
        found.append(Interval(gain, gain - reach, gain + reach))
    return found


def _noise(settings: Sequence[BySeed]) -> tuple[float, int]:
    """The variance that neither the setting nor the seed explains, and its degrees of freedom."""
    cells = [(number, seed, score) for number, scores in enumerate(settings) for seed, score in scores.items()]
    if not cells:
        return 0, 0
    numbers, seeds, scores = (np.array(column) for column in zip(*cells, strict=True))
    design = np.hstack([numbers[:, None] == np.unique(numbers), seeds[:, None] == np.unique(seeds)]).astype(float)
    effects, _, rank, _ = np.linalg.lstsq(design, scores)
    freedom = len(cells) - int(rank)
    return float(np.square(scores - design @ effects).sum() / max(freedom, 1)), freedom


def cannot_win(gain: Interval | None) -> bool:
    """Whether more seeds would be wasted on a leader, as it is known to be worse than the job's own values."""
    return gain is not None and gain.high < 0


def winner(found: Sequence[Interval | None]) -> int | None:
    """The place of the leader with the highest gain, among those that are shown to gain anything."""
    shown = {place: gain.value for place, gain in enumerate(found) if gain and gain.low > 1e-9}
    return max(shown, key=shown.__getitem__, default=None)
