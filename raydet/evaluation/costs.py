"""How much box AP each kind of mistake, and each hard part of the data, costs. The costs overlap."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from raydet.evaluation.scoring import Scored
from raydet.tasks import box_task

_TIDE_KINDS = {
    "wrong_class": ("Cls", "Both"),
    "loose_box": ("Loc",),
    "duplicate": ("Dupe",),
    "false_alarm": ("Bkg",),
    "miss": ("Miss",),
}
_SMALL_AREA = 32**2


@dataclass(frozen=True)
class Cost:
    """What AP would gain without a cause."""

    cause: str  # one of TIDE's kinds, `small_objects`, `rare_classes` or `source`
    ap: float
    source: str | None = None


def costs(sets: Sequence[Scored]) -> list[Cost]:
    """Of the mean AP over the sets, the largest first. Each of several sets is a source."""
    # A set of upright labels has no part in a rotated model's AP.
    sets = [scored for scored in sets if scored.box_task == box_task([scored.task]).name]
    gains: dict[tuple[str, str | None], float] = defaultdict(float)
    for scored in sets:
        for key, gain in _gains(scored).items():
            gains[key] += gain / len(sets)
    by_set = {scored.scorer.val.name: float(np.nanmean(scored.box_ap)) for scored in sets}
    for name in by_set if len(by_set) > 1 else ():
        gains["source", name] = fmean(ap for other, ap in by_set.items() if other != name) - fmean(by_set.values())
    found = [Cost(cause, gain, source) for (cause, source), gain in gains.items() if gain > 0]
    return sorted(found, key=lambda cost: -cost.ap)


def _gains(scored: Scored) -> dict[tuple[str, str | None], float]:
    scorer, ap = scored.scorer, scored.box_ap
    evaluation = scorer.match(scored.detections, scored.box_task, least_area=0)
    # TIDE takes one IoU threshold, and AP is the mean over ten.
    by_iou = [evaluation.tide_errors(threshold)["delta_ap"] for threshold in evaluation.params.iou_thrs]
    gains: dict[tuple[str, str | None], float] = {
        (kind, None): 100 * fmean(sum(deltas[name] for name in names) for deltas in by_iou)
        for kind, names in _TIDE_KINDS.items()
    }
    without_small = scorer.matches(scored.detections, scored.box_task, _SMALL_AREA)
    gains["small_objects", None] = _mean_gain(without_small.class_ap(np.ones((1, without_small.images)))[0], ap)
    frequent = ap[(scorer.groups == "f") & ~np.isnan(ap)]
    if len(frequent):
        gains["rare_classes", None] = float(frequent.mean() - np.nanmean(ap))
    records = scorer.val.records
    for number in np.unique(records.images.source) if len(records.sources) > 1 else ():
        others = scored.box_matches.class_ap((records.images.source != number)[None])[0]
        gains["source", records.sources[number]] = _mean_gain(others, ap)
    return gains


def _mean_gain(after: np.ndarray, before: np.ndarray) -> float:
    """Over the classes that have objects. One that has none left gains nothing."""
    return float(np.nansum(after - before) / np.count_nonzero(~np.isnan(before)))
