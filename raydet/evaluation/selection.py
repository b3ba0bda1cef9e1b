"""What choosing the best of a run's evaluations really gains.

The best of many scores is high partly by luck. So the checkpoint is chosen on one half of the images, and scored on the
other half.
"""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from raydet.evaluation.scoring import Scored

_SPLITS = 10
_IOU_THRESHOLDS = {"AP50": slice(0, 1), "AP75": slice(5, 6)}
_SCORES = ("AP", "AP50", "AP75", "APr", "APc", "APf")


def scores_on_halves(sets: Sequence[Scored], metric: str) -> list[float] | None:
    """The metric on both halves of some fixed splits, each half beside its other. None unless it is a kind of AP."""
    prefix, _, score = metric.rpartition("/")
    chosen = [item for item in sets if prefix in (item.task, f"{item.scorer.val.name}/{item.task}")]
    if score not in _SCORES or not chosen:
        return None
    by_set = []
    for item in chosen:
        random, groups = np.random.default_rng(0), item.matches.groups
        count = groups.max() + 1
        firsts = [(random.permutation(count) < count / 2)[groups] for _ in range(_SPLITS)]
        halves = np.array([half for first in firsts for half in (first, ~first)])
        ap = item.matches.class_ap(halves, _IOU_THRESHOLDS.get(score, slice(None)))
        if score in ("APr", "APc", "APf"):
            ap = ap[:, item.scorer.groups == score[-1]]
        by_set.append(np.ma.masked_invalid(ap).mean(1))
    return list(np.ma.stack(by_set).mean(0).filled(0).tolist())


def held_out_gain(halves_by_evaluation: Sequence[Sequence[float]]) -> float:
    """How much better than the last the best evaluation is, on images that had no part in choosing it."""
    scores = np.array(halves_by_evaluation)
    last_best = len(scores) - 1 - scores[::-1].argmax(0)  # a half that cannot tell them apart takes the latest
    gains = [scores[best, half ^ 1] - scores[-1, half ^ 1] for half, best in enumerate(last_best.tolist())]
    return fmean(gains)
