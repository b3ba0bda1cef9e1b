"""Keeps what it takes to tell how much of the best score is luck."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from raydet.engine.hooks.base import StepHook
from raydet.engine.hooks.best import BestHook
from raydet.evaluation.selection import Halves, held_out_gain


class SelectionHook(StepHook):
    """For rank 0. `halves_at` gives the best metric on halves of the images, at a step where the run has scored it."""

    activity = "evaluation"
    state_is_shared = True

    def __init__(self, best: BestHook, halves_at: Callable[[int], Halves | None]) -> None:
        self._best = best
        self._halves_at = halves_at
        self._halves: dict[int, list[float]] = {}  # by step, and turned so that higher is better
        self._last_score = 0.0
        self._groups = 0

    def after_step(self) -> None:
        score = self.fresh_scalar(self._best.metric)
        if score is not None and (halves := self._halves_at(self.step)):
            self._halves[self.step] = [self._best.sign * half for half in halves.scores]
            self._last_score = score
            self._groups = halves.groups

    def summary(self) -> dict[str, Any]:
        """The fields of result.json, which says what they mean. A metric that cannot be halved has none."""
        if not self._halves:
            return {"fair_score": None, "half_gaps": [], "image_groups": 0}
        best = max(self._halves.values(), key=fmean) if self._groups else []
        return {
            "fair_score": self._last_score + self._best.sign * held_out_gain(list(self._halves.values())),
            "half_gaps": [first - second for first, second in zip(best[::2], best[1::2], strict=True)],
            "image_groups": self._groups,
        }

    def state_dict(self) -> dict[str, Any]:
        kept = {"halves": self._halves, "last_score": self._last_score, "groups": self._groups}
        return {"basis": self._best.basis, **kept}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["basis"] == self._best.basis:
            self._halves = saved["halves"]
            self._last_score = saved["last_score"]
            self._groups = saved.get("groups", 0)  # an earlier release's checkpoint lacks them
