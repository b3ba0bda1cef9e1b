"""Keeps what it takes to tell how much of the best score is luck."""

from collections.abc import Callable
from typing import Any

from raydet.engine.hooks.base import StepHook
from raydet.engine.hooks.best import BestHook
from raydet.evaluation.evaluator import Evaluation
from raydet.evaluation.selection import held_out_gain, scores_on_halves


class SelectionHook(StepHook):
    """For rank 0. `evaluation_at` gives the evaluation of a step that the schedule has scored, and otherwise None."""

    activity = "evaluation"
    state_is_shared = True

    def __init__(self, best: BestHook, evaluation_at: Callable[[int], Evaluation | None]) -> None:
        self._best = best
        self._evaluation_at = evaluation_at
        self._halves: dict[int, list[float]] = {}  # by step
        self._last_score = 0.0

    def after_step(self) -> None:
        evaluation = self._evaluation_at(self.step)
        metric = self._best.metric
        if evaluation and metric in evaluation.scores and (halves := scores_on_halves(evaluation.sets, metric)):
            self._halves[self.step] = halves
            self._last_score = evaluation.scores[metric]

    @property
    def fair_score(self) -> float | None:
        """The last score, and what choosing the best evaluation gains over it on images that did not choose."""
        return self._last_score + held_out_gain(list(self._halves.values())) if self._halves else None

    def state_dict(self) -> dict[str, Any]:
        return {"basis": self._best.basis, "halves": self._halves, "last_score": self._last_score}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["basis"] == self._best.basis:
            self._halves = saved["halves"]
            self._last_score = saved["last_score"]
