"""Runs a logger on a thread of its own, so that it can neither stall training nor end it."""

import queue
import threading
from collections.abc import Callable, Mapping, Sequence

from raydet.tracking.loggers.base import Logger, Picture, RunInfo
from raydet.utils.errors import one_line

FINISH_SECONDS = 60
_BACKLOG = 2000


class BackgroundLogger(Logger):
    """Passes each call on to `logger` later. Its first failure goes to `warn`."""

    def __init__(self, logger: Logger, warn: Callable[[str], None]) -> None:
        self._logger, self._warn, self._has_warned = logger, warn, False
        self._calls: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._serve, name="raydet-logger", daemon=True)

    def start(self, run: RunInfo) -> None:
        self._thread.start()
        self._submit(lambda: self._logger.start(run))

    def log_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        self._submit(lambda: self._logger.log_scalars(step, scalars))

    def log_images(self, step: int, key: str, pictures: Sequence[Picture]) -> None:
        self._submit(lambda: self._logger.log_images(step, key, pictures))

    def finish(self, failed: bool) -> None:
        if self._thread.is_alive():
            self._calls.put(lambda: self._logger.finish(failed))
            self._calls.put(None)
            self._thread.join(FINISH_SECONDS)
        if self._thread.is_alive():
            self._report(f"has not finished after {FINISH_SECONDS} s")

    def _submit(self, call: Callable[[], None]) -> None:
        if self._calls.qsize() < _BACKLOG:
            self._calls.put(call)
        else:
            self._report("has fallen far behind, so points are left out of it")

    def _serve(self) -> None:
        while call := self._calls.get():
            try:
                call()
            except Exception as error:
                self._report(f"failed ({one_line(error):.200})")

    def _report(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"{type(self._logger).__name__} {what}. Training goes on, and metrics.jsonl is whole.")
