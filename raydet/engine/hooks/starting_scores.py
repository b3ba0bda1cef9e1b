"""Scores the starting weights, so that the report can say which classes training has made worse."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from raydet.engine.hooks.base import StepHook, scratch_storage
from raydet.evaluation.evaluator import Evaluator


class StartingScoresHook(StepHook):
    """`keep` gets the box AP of those `classes` that the validation sets have. It leaves no trace on training."""

    def __init__(self, evaluator: Evaluator, classes: Sequence[str], keep: Callable[[dict[str, float]], None]) -> None:
        self._evaluator = evaluator
        self._classes = classes
        self._keep = keep

    def before_train(self) -> None:
        if self.trainer.step:
            return
        with self.trainer.timed("starting scores"), self.measuring(nullcontext), scratch_storage(1):
            scores = self._evaluator(self.model).scores
        self._keep({name: scores[f"bbox/AP-{name}"] for name in self._classes if f"bbox/AP-{name}" in scores})
