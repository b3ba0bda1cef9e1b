"""Scores a sweep's trial at the scheduler's steps, and ends it when the scheduler says so."""

from collections.abc import Callable, Sequence
from typing import Any

from detectron2.utils import comm

from raydet.engine.hooks.base import StepHook, StopTraining
from raydet.engine.hooks.best import BestHook
from raydet.tracking.events import Link
from raydet.utils import distributed
from raydet.utils.errors import TrainingError


class RungHook(StepHook):
    """A score that the trial's own schedule did not ask for goes to the scheduler alone."""

    activity = "rungs"

    def __init__(
        self, steps: Sequence[int], metric: str, measure: Callable[[], dict[str, float]], link: Link, best: BestHook
    ) -> None:
        self._steps, self._metric, self._measure, self._link, self._best = steps, metric, measure, link, best
        self._stopped = False

    def is_due(self, step: int) -> bool:
        return step in self._steps and step < self.trainer.max_iter

    def before_step(self) -> None:
        if self._stopped:
            raise StopTraining("scheduler")

    def after_step(self) -> None:
        if not self.is_due(self.step):
            return
        scheduled = self.fresh_scalar(self._metric)
        scores = self._measure() if scheduled is None else {self._metric: scheduled}
        if self._metric not in scores:
            raise TrainingError(f"There is no {self._metric} at the rung of step {self.step}. Put it at every rung.")
        score = scores[self._metric]
        self._stopped = not distributed.from_rank_zero(
            comm.is_main_process() and self._link.may_go_on(self.step, score)
        )
        if self._stopped and scheduled is None:
            # This has turned out to be the last step, which is always evaluated.
            self.trainer.storage.put_scalars(**scores, smoothing_hint=False)
            if self._best.best is None:
                self._best.offer(score)

    def state_dict(self) -> dict[str, Any]:
        return {"stopped": self._stopped}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._stopped = saved["stopped"]
