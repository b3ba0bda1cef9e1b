"""A score on two halves of the validation images, for many ways to halve them.

That tells two things. The best of many scores is high partly by luck, so a checkpoint is chosen on one half and scored
on the other. And the gap between the halves shows how far the score would move on other images.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np

from raydet.evaluation.evaluator import Evaluation
from raydet.evaluation.scoring import Scored
from raydet.evaluation.segmentation import ScoredMaps
from raydet.tasks import label_map_tasks

SPLITS = 32
_IOU_THRESHOLDS = {"AP50": slice(0, 1), "AP75": slice(5, 6)}


@dataclass(frozen=True)
class Halves:
    """A score on both halves of each split. The splits depend on the images alone, so all runs have the same."""

    scores: list[float]  # each half beside its other
    groups: int  # how many groups of related images the score rests on

    @classmethod
    def of(cls, scores: np.ndarray, groups: int) -> Self | None:
        """Less the splits in which a half has nothing to score, which is NaN. None if that leaves no split."""
        pairs = scores.reshape(-1, 2)
        pairs = pairs[~np.isnan(pairs).any(1)]
        return cls(pairs.ravel().tolist(), groups) if len(pairs) else None


def split_in_halves(groups: np.ndarray) -> np.ndarray:
    """Whether each image is in each half, as (half, image). Images with one number in `groups` stay together."""
    random = np.random.default_rng(0)
    count = groups.max() + 1
    firsts = [(random.permutation(count) < count / 2)[groups] for _ in range(SPLITS)]
    return np.array([half for first in firsts for half in (first, ~first)])


def scores_on_halves(evaluation: Evaluation, metric: str) -> Halves | None:
    """None unless the metric is mIoU, PQ, or AP over objects of all sizes."""
    by_set = [_ap_on_halves(scored, metric) for scored in evaluation.sets]
    by_set += [_map_score_on_halves(maps, metric) for maps in evaluation.maps]
    found = list(filter(None, by_set))
    if not found:
        return None
    means = np.ma.masked_invalid([scores for scores, _ in found]).mean(0).filled(np.nan)
    # Each set is halved about its own mean, which costs one degree of freedom.
    return Halves.of(means, sum(groups for _, groups in found) - (len(found) - 1))


def _ap_on_halves(scored: Scored, metric: str) -> tuple[np.ndarray, int] | None:
    val = scored.scorer.val
    tasks = "|".join(task.name for task in scored.scorer.tasks)
    named = re.fullmatch(rf"(?:{re.escape(val.name)}/)?({tasks})/(.+)", metric, re.DOTALL)
    if not named:
        return None
    task, score = named.groups()
    is_class = np.ones(len(val.records.classes), bool)
    is_image = np.ones(len(val.records), bool)
    if score in ("APr", "APc", "APf"):
        is_class = scored.scorer.groups == score[-1]
    elif score.startswith("AP-"):
        is_class = np.equal(val.records.classes, score.removeprefix("AP-"))
    elif score.startswith("APsource-"):
        is_image = np.equal(val.records.sources, score.removeprefix("APsource-"))[val.records.images.source]
    elif score not in ("AP", *_IOU_THRESHOLDS):
        return None
    matches = scored.matches_of(task)
    is_counted = is_class[matches.object_label] & is_image[matches.object_image]
    if not is_counted.any():
        return None
    ap = matches.class_ap(split_in_halves(matches.groups) & is_image, _IOU_THRESHOLDS.get(score, slice(None)))
    groups = np.unique(matches.groups[matches.object_image[is_counted]])
    return np.ma.masked_invalid(ap[:, is_class]).mean(1).filled(np.nan), len(groups)


def _map_score_on_halves(maps: ScoredMaps, metric: str) -> tuple[np.ndarray, int] | None:
    task = next((task for task in label_map_tasks() if metric in (task.metric, f"{maps.val.name}/{task.metric}")), None)
    if task is None or task.metric not in maps.scores:
        return None
    related = maps.val.leakage.group
    _, groups = np.unique(related if len(related) else np.arange(len(maps.val.records)), return_inverse=True)
    return task.main_score_on(split_in_halves(groups), maps.tally), int(groups.max()) + 1


def held_out_gain(halves_by_evaluation: Sequence[Sequence[float]]) -> float:
    """How much higher than the last the highest evaluation is, on images that had no part in choosing it."""
    by_half = list(zip(*halves_by_evaluation, strict=False))  # an earlier release's checkpoint has fewer splits
    gains = []
    for half, scores in enumerate(by_half):
        # A half that cannot tell them apart takes the latest.
        last_best = len(scores) - 1 - int(np.argmax(scores[::-1]))
        other = by_half[half ^ 1]
        gains.append(other[last_best] - other[-1])
    return fmean(gains)
