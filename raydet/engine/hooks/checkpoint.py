"""Saves at fixed steps, and after a time."""

from collections.abc import Callable, Sequence

from raydet.engine.hooks.base import StepHook
from raydet.engine.hooks.control import ControlHook


class CheckpointHook(StepHook):
    """Comes last, so that it saves what the other hooks made of this step."""

    activity = "checkpoints"

    def __init__(
        self, every: int | None, control: ControlHook, save: Callable[[], None], also_at: Sequence[int]
    ) -> None:
        self._every = every
        self._control = control
        self._save = save
        self._also_at = also_at

    def after_step(self) -> None:
        is_due = (
            self._control.is_time_to_save
            or self.step in self._also_at
            or (self._every and self.step % self._every == 0)
        )
        if is_due and self.step < self.trainer.max_iter:  # the end of the run saves for itself
            self._save()
