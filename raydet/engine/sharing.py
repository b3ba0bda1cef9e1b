"""Lets several runs watch one training. Each has its own hooks, scalars and folder, as if it trained alone."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.utils.events import EventStorage

from raydet.engine.control import Link, Order
from raydet.engine.trainer import Trainer
from raydet.model.losses.scalars import pending_in, put_later
from raydet.reporting.events import Event

_TRAINING = ("data", "compute")  # the activities that the runs share


class Shadow(Trainer):
    """A trainer that takes no step. All but its hooks, its scalars and its times are those of the real one."""

    def __init__(self, real: Trainer) -> None:
        self._real = real
        self._hooks: list[HookBase] = []
        self.hooks_to_run = []
        self.put_so_far = {}
        self.seconds = defaultdict(float)
        self.storage = EventStorage(0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def before_train(self) -> None:
        self.storage.iter = self._real.step
        with self.storage:
            super().before_train()
        self.__dict__.pop("iter", None)  # finishing a saved step's hooks has set it

    def before_step(self) -> None:
        with self.storage:
            super().before_step()

    def follow(self, step: "FinishedStep") -> None:
        """Takes over what the real trainer's step gave, and runs the hooks."""
        for activity, seconds in step.seconds.items():
            self.seconds[activity] += seconds
        with self.storage:
            for name, value in step.scalars.items():
                self.storage.put_scalar(name, value)
            put_later(step.pending)
            self.after_step()


class FinishedStep:
    """What the model has put in a step and the time that it took, before any hook adds to those."""

    def __init__(self, trainer: Trainer, seconds_before: dict[str, float]) -> None:
        latest = trainer.storage.latest().items()
        self.scalars: dict[str, float] = {name: value for name, (value, at) in latest if at == trainer.iter}
        self.pending: dict[str, torch.Tensor] = pending_in(trainer.storage)
        self.seconds = {name: trainer.seconds[name] - seconds_before.get(name, 0) for name in _TRAINING}


class FollowerLink:
    """A follower's link. Orders reach it through its leader, and only its notes are passed on."""

    def __init__(self, link: Link, is_stopped: Callable[[], bool]) -> None:
        self._link, self._is_stopped = link, is_stopped

    def send(self, event: Event) -> None:
        if event.kind == "note":
            self._link.send(event)

    def order(self) -> Order:
        return Order.NONE

    def is_preempted(self) -> bool:
        return False

    def may_go_on(self, step: int, scores: dict[str, float]) -> bool:
        return not self._is_stopped()

    def report(self, metrics: dict[str, Any], checkpoint: str | None) -> None:
        pass
