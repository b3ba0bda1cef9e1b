"""TEST.PRECISE_BN: BatchNorm statistics measured on the finished weights, for scoring and for the saved model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from fvcore.nn.precise_bn import get_bn_modules, update_bn_stats

from raydet.engine.hooks.base import StepHook, Weights, scratch_storage
from raydet.model import state


class PreciseBnHook(StepHook):
    """Unlike detectron2's, it leaves the statistics that training keeps alone, so a schedule cannot change them."""

    activity = "evaluation"

    def __init__(self, batches: int, weights: Weights, is_needed: Callable[[int], bool]) -> None:
        self._batches = batches
        self._weights = weights
        self._is_needed = is_needed
        self._measured: tuple[int, state.RankState] = (-1, {})

    def after_step(self) -> None:
        if self._is_needed(self.step) or self.step == self.trainer.max_iter:
            self.measure()

    def measure(self) -> None:
        """Every rank calls this together."""
        if self._measured[0] == self.trainer.step:
            return
        batches = self.trainer.data_loader.typical_batches(self._batches)
        with self.measuring(self._weights), scratch_storage(self.step), torch.no_grad():
            layers = get_bn_modules(self.model.train())
            buffers = [(layer, layer.running_mean, layer.running_var) for layer in layers]
            update_bn_stats(self.model, batches, self._batches)
            names = {path for path, module in self.model.named_modules() if module in layers}
            statistics = {path: own for path, own in state.rank_state(self.model).items() if path in names}
            for layer, mean, variance in buffers:  # fvcore has replaced the tensors, which the moving average holds
                layer.running_mean = mean
                layer.running_var = variance
        self._measured = self.trainer.step, statistics

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The weights to score and to save, with the statistics if they were measured at this step."""
        step, statistics = self._measured
        with self._weights():
            before = state.rank_state(self.model)
            state.load_rank_state(self.model, statistics if step == self.trainer.step else {})
            try:
                yield
            finally:
                state.load_rank_state(self.model, before)
