"""Scores a sweep's trial at the scheduler's steps, and ends it when the scheduler says so."""

from collections.abc import Callable, Sequence
from typing import Any

from detectron2.utils import comm

from raydet.engine.hooks.base import StepHook, StopTraining
from raydet.engine.hooks.best import BestHook
from raydet.utils import distributed
from raydet.utils.errors import TrainingError


class RungHook(StepHook):
    """A score that the trial's own schedule did not ask for goes to the scheduler alone.

    `sources` are the hooks that measure. The scheduler is asked before the next step, when the rung is in a checkpoint.
    """

    activity = "rungs"

    def __init__(
        self, steps: Sequence[int], sources: Sequence[Any], ask: Callable[[int], bool], best: BestHook
    ) -> None:
        self._steps = steps
        self._sources = sources
        self._ask = ask
        self._best = best
        self.scores: dict[str, float] = {}  # those that the scheduler has yet to answer

    def is_due(self, step: int) -> bool:
        return step in self._steps and step < self.trainer.max_iter

    def after_step(self) -> None:
        if not self.is_due(self.step):
            return
        latest = self.trainer.storage.latest().items()
        scores = {name: value for name, (value, iteration) in latest if iteration == self.trainer.storage.iter}
        for source in self._sources:
            scores |= {} if source.is_due(self.step) else source.measure()
        if self._best.metric not in scores:
            raise TrainingError(
                f"There is no {self._best.metric} at the rung of step {self.step}. Put it at every rung."
            )
        self.scores = scores

    def before_step(self) -> None:
        step = self.trainer.step
        goes_on = not self.scores or distributed.from_rank_zero(comm.is_main_process() and self._ask(step))
        scores = self.scores
        self.scores = {}  # only now, since `ask` reads them
        if not goes_on:
            # This has turned out to be the last step, which is always evaluated.
            self.trainer.storage.iter = step - 1
            unlogged = {name: value for name, value in scores.items() if self.fresh_scalar(name) is None}
            self.trainer.storage.put_scalars(**unlogged, smoothing_hint=False)
            if self._best.best is None:
                self._best.offer(scores[self._best.metric])
            raise StopTraining("scheduler")

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.scores}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.scores = saved.get("scores", {})
