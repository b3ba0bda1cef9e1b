"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from raydet.engine.hooks.base import StepHook


class EmaHook(StepHook):
    state_is_shared = True  # the ranks' averages differ only in BatchNorm statistics, and rank 0's are the ones scored

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        self._live = {name: value for name, value in model.state_dict().items() if value.is_floating_point()}
        self._average = {name: value.clone() for name, value in self._live.items()}

    def after_step(self) -> None:
        # A short memory at first, so that a short run is not an average of its starting weights.
        decay = min(self._decay, self.step / (self.step + 9))
        with self.trainer.timed("compute"):
            get_ema_multi_avg_fn(decay)(list(self._average.values()), list(self._live.values()), None)

    @contextmanager
    def applied(self) -> Iterator[None]:
        trained = {name: value.clone() for name, value in self._live.items()}
        _copy(self._average, self._live)
        try:
            yield
        finally:
            _copy(trained, self._live)

    def state_dict(self) -> dict[str, Any]:
        return self._average

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        _copy(saved, self._average)


def _copy(source: dict[str, torch.Tensor], target: dict[str, torch.Tensor]) -> None:
    for name, value in target.items():
        value.copy_(source[name])
