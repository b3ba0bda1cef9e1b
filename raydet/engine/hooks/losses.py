"""Averages the training losses over ranks and steps, and stops at one that is not finite."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from detectron2.utils import comm

from raydet.engine.hooks.base import StepHook
from raydet.model import state
from raydet.model.losses.scalars import put_pending
from raydet.utils import distributed
from raydet.utils.errors import TrainingError, is_about_nan

_GRACE_SECONDS = 10


def diverged(what: str) -> TrainingError:
    return TrainingError(
        f"Training diverged: {what}. The last good checkpoint is kept. "
        "Lower training.lr or clip harder with training.clip_norm, and start over with --fresh."
    )


class LossHook(StepHook):
    """The device and the other ranks are waited for only at logged steps.

    A logged loss is the mean since the last multiple of `every`, so an extra row never changes another's value.
    """

    activity = "compute"

    def __init__(self, every: int, also_at: Callable[[int], bool]) -> None:
        self._every = every
        self._also_at = also_at
        self._pending: dict[int, dict[str, torch.Tensor]] = {}
        self._window: list[dict[str, float]] = []
        self._seconds_at_last_row = 0.0
        self.has_diverged = False

    def before_train(self) -> None:
        self._seconds_at_last_row = self._training_seconds()

    def after_step(self) -> None:
        self._pending[self.step] = self.trainer.losses
        if self.step % self._every == 0 or self.step == self.trainer.max_iter or self._also_at(self.step):
            self.settle()

    def settle(self) -> None:
        """Every rank calls this together."""
        if not self._pending:
            return
        put_pending(self.trainer.storage)
        ranks = distributed.from_all_ranks(self._take_pending())
        self.has_diverged = not all(
            math.isfinite(loss) for own in ranks for row in own.values() for loss in row.values()
        )
        for step in ranks[0]:
            means: dict[str, float] = defaultdict(float)
            for rank, by_step in enumerate(ranks):
                _require_finite(by_step[step], step, rank)
                for name, value in by_step[step].items():
                    means[name] += value / len(ranks)
            if means:  # a project's step may log none, or a total of its own
                self._window.append({**means, "total_loss": means.get("total_loss", sum(means.values()))})

        names = dict.fromkeys(name for row in reversed(self._window) for name in row)  # a step may lack some
        mean_losses = {name: sum(row.get(name, 0) for row in self._window) / len(self._window) for name in names}
        self.trainer.put_logged(mean_losses | {"lr": self.trainer.lr})
        seconds, self._seconds_at_last_row = (
            self._training_seconds() - self._seconds_at_last_row,
            self._training_seconds(),
        )
        speed = len(ranks[0]) * self.trainer.data_loader.batch_size / seconds
        self.trainer.storage.put_scalar("images_per_second", speed, smoothing_hint=False)
        if self.step % self._every == 0:
            self._window = []

    def raise_if_diverged(self, error: Exception) -> None:
        """After a NaN, many models fail in their next forward pass, before the ranks have compared their losses."""
        rank = comm.get_rank()
        step = self.trainer.step + 1
        for earlier, losses in self._take_pending().items():
            _require_finite(losses, earlier, rank)
        if not state.is_finite(self.model):
            # The rank whose loss it was knows more, so let it report first.
            time.sleep(_GRACE_SECONDS if comm.get_world_size() > 1 else 0)
            raise diverged(f"the weights are not finite at step {step}")
        if is_about_nan(error):
            raise diverged(f"at step {step} on rank {rank}, the model reports: {str(error).rstrip('.!')}")

    def _take_pending(self) -> dict[int, dict[str, float]]:
        pending = self._pending
        self._pending = {}
        tensors = [loss for losses in pending.values() for loss in losses.values()]
        values = iter(torch.stack(tensors).tolist() if tensors else [])
        return {step: {name: next(values) for name in losses} for step, losses in pending.items()}

    def _training_seconds(self) -> float:
        return float(self.trainer.seconds["data"] + self.trainer.seconds["compute"])

    def state_dict(self) -> dict[str, Any]:
        return {"window": self._window}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._window = saved["window"]


def _require_finite(losses: dict[str, float], step: int, rank: int) -> None:
    for name, value in losses.items():
        if not math.isfinite(value):
            raise diverged(f"{name} is {value} at step {step}, on rank {rank}")
