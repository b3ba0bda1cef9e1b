"""Keeps the best score so far, and ends a run that has stopped improving."""

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict
from difflib import get_close_matches
from typing import Any

from raydet.engine.hooks.base import StepHook, StopTraining
from raydet.store.result import BestScore
from raydet.utils.errors import TrainingError, suggest


class BestHook(StepHook):
    """Tracks the best score, and can stop early. Register it after the hook that puts `metric`.

    Args:
        metric: The name of a scalar in the `EventStorage`.
        save: Called on every rank at each new best, with its `step`, `metric` and `value`.
        mode: `max` or `min`.
        patience: After this many scores in a row without improvement, the hook raises `StopTraining`.
    """

    activity = "checkpoints"

    def __init__(
        self,
        metric: str,
        save: Callable[[BestScore], object],
        mode: str = "max",
        patience: int | None = None,
        *,
        is_expected: Callable[[int], bool] = lambda step: False,
        is_scored: Callable[[int], bool] = lambda step: False,
        basis: str = "",
    ) -> None:
        if mode not in ("max", "min"):
            raise ValueError(f"mode is max or min, not {mode!r}")
        self.metric = metric
        self._save = save
        self._patience = patience
        self._is_expected = is_expected
        self._is_scored = is_scored
        self.sign = 1 if mode == "max" else -1  # times this, a higher score is a better one
        self.basis = f"{metric} {mode} {basis}"  # scores compare only while this stays the same
        self.best: BestScore | None = None
        self._misses = 0

    def is_due(self, step: int) -> bool:
        return self._is_expected(step) or self._is_scored(step)

    def before_step(self) -> None:
        if self._patience and self._misses >= self._patience:
            raise StopTraining("patience")

    def after_step(self) -> None:
        value = self.fresh_scalar(self.metric)
        if value is not None:
            self.offer(value)
        elif self.is_due(self.step) and self.metric not in (known := self.trainer.storage.latest()):
            # A hook may put it later. A name that is nearly the same shows a mistyped one sooner.
            hint = suggest(self.metric, known)
            if self._is_expected(self.step) or _is_mistyped(self.metric, known):
                raise TrainingError(f"evaluation.best.metric '{self.metric}' is not scored. {hint}")

    def offer(self, value: float) -> None:
        if math.isfinite(value) and (self.best is None or self.sign * value > self.sign * self.best.value):
            self.best = BestScore(self.step, self.metric, value)
            self._misses = 0
            self._save(self.best)
        elif self.best and self.step <= self.best.step:  # a resumed run is catching up with its best
            self._misses = 0
            if (self.step, value) == (self.best.step, self.best.value):
                self._save(self.best)  # the lost attempt may have ended before all its files were written
        else:
            self._misses += 1

    def state_dict(self) -> dict[str, Any]:
        return {"basis": self.basis, "best": self.best and asdict(self.best), "misses": self._misses}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["basis"] == self.basis:
            self.best = saved["best"] and BestScore(**saved["best"])
            self._misses = saved["misses"]


def _is_mistyped(metric: str, known: Iterable[str]) -> bool:
    """One name that only adds to the other, as `my_loss_cls` does to `loss_cls`, is no slip."""
    return any(name not in metric and metric not in name for name in get_close_matches(metric, known, cutoff=0.8))
