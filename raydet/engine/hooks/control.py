"""Makes all ranks act at the same step on what only rank 0 knows: an order, or the time."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from detectron2.utils import comm

from raydet.engine.control import Link, Order
from raydet.engine.hooks.base import StepHook, StopTraining
from raydet.utils import distributed

_PREEMPTION_POLL_SECONDS = 5


class ControlHook(StepHook):
    """The broadcast starts before a step and is read after it, so no rank waits for it."""

    def __init__(self, link: Link, must_save: Callable[[], bool], has_saved: Callable[[], bool]) -> None:
        self._link = link
        self._must_save = must_save
        self._has_saved = has_saved
        self._last_poll = time.monotonic()
        self._order = Order.NONE
        self.is_time_to_save = self.has_new_checkpoint = False

    def before_step(self) -> None:
        if self._order:
            raise StopTraining("interrupted" if self._order == Order.STOP else "regroup")
        must_poll = time.monotonic() - self._last_poll >= _PREEMPTION_POLL_SECONDS
        self._message = torch.tensor([self._link.order(), self._must_save(), must_poll, self._has_saved()])
        if comm.get_world_size() > 1:
            self._broadcast = dist.broadcast(self._message, src=0, group=distributed.cpu_group(), async_op=True)

    def after_step(self) -> None:
        if comm.get_world_size() > 1:
            self._broadcast.wait()
        order, save, poll, has_saved = self._message.tolist()
        self._order = Order(order)
        self.is_time_to_save = bool(save)
        self.has_new_checkpoint = bool(has_saved)
        if poll:
            self._last_poll = time.monotonic()
            if self._link.is_preempted() and not self._order:
                self._link.say("A node is about to be taken away, so the run saves and moves.")
                self._order = Order.REGROUP
