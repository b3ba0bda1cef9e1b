"""Evaluation on a schedule that may change during the run."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from detectron2.evaluation.testing import flatten_results_dict

from raydet.engine.hooks.base import StepHook, Weights, scratch_storage
from raydet.job.schema import Schedule
from raydet.utils import distributed


class EvaluationHook(StepHook):
    """Evaluates on a schedule, with rank 0's BatchNorm statistics on every rank.

    Each rank gets its own statistics back, so evaluating cannot change the weights.

    Args:
        schedule: As `evaluation.schedule` in a job file.
        evaluate: Called on every rank. The scores that rank 0 returns are put into the `EventStorage`.
        epoch_steps: The number of steps in an epoch, for a schedule in epochs.

    Attributes:
        latest: The last scores.
    """

    activity = "evaluation"

    def __init__(
        self,
        schedule: Schedule | Mapping[str, Any],
        evaluate: Callable[[], Mapping[str, Any] | None],
        *,
        epoch_steps: int | None = None,
        weights: Weights = nullcontext,
    ) -> None:
        self._schedule = Schedule.model_validate(schedule)
        if self._schedule.unit == "epoch" and not epoch_steps:
            raise ValueError("A schedule in epochs needs epoch_steps: ceil(training images / batch size).")
        self._evaluate = evaluate
        self._epoch_steps = epoch_steps or 1
        self._weights = weights
        self.latest: dict[str, float] = {}
        self.count = self.measured_at = self._counted_at = 0

    def is_due(self, step: int) -> bool:
        return self._schedule.is_due(step, self.trainer.max_iter, self._epoch_steps)

    def after_step(self) -> None:
        if self.is_due(self.step):
            self.latest = self.measure()
            self.count += self.step != self._counted_at
            self._counted_at = self.step
            self.trainer.storage.put_scalars(**self.latest, smoothing_hint=False)

    def measure(self) -> dict[str, float]:
        self.measured_at = self.step
        with self.measuring(self._weights), scratch_storage(self.step):
            scores = flatten_results_dict(self._evaluate() or {})
        return distributed.from_rank_zero({name: float(value) for name, value in scores.items()})

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "at": self._counted_at}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.count = saved["count"]
        self._counted_at = saved.get("at", 0)
