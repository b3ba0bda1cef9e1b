"""Keeps metrics.jsonl, and tells the display how the run is going."""

import time
from collections.abc import Callable, Sequence

from raydet.engine.control import Link
from raydet.engine.hooks.base import StepHook
from raydet.engine.scalars import ScalarReader
from raydet.reporting.events import Event
from raydet.store.metrics import MetricsLog, Row

_PROGRESS_SECONDS = 0.25


class MetricsHook(StepHook):
    """For rank 0. A step is logged when its losses have been settled; `followers` are then called."""

    def __init__(self, log: MetricsLog, link: Link, followers: Sequence[Callable[[], None]]) -> None:
        self._log = log
        self._link = link
        self._followers = followers
        self._last_progress = 0.0

    def before_train(self) -> None:
        self._scalars = ScalarReader(self.trainer.step)

    def after_step(self) -> None:
        if self.fresh_scalar("images_per_second") is not None:
            self.flush()
        elif time.monotonic() - self._last_progress > _PROGRESS_SECONDS:
            self._last_progress = time.monotonic()
            self._link.send(Event("progress", self.step))

    def flush(self) -> None:
        for step, scalars in self._scalars.read(self.trainer.storage).items():
            row: Row = {"step": step, **scalars}
            if "images_per_second" in row:
                row["size"] = list(self.trainer.input_size)
            self._log.add(row)
            self._link.send(Event("row", step, row))
        for follower in self._followers:
            follower()
