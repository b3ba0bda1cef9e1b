"""Runs any logger on a thread of its own."""

from collections.abc import Callable, Mapping, Sequence

from raydet.loggers.base import Logger, Picture, RunInfo
from raydet.loggers.call_queue import FINISH_SECONDS, CallQueue


class BackgroundLogger(Logger):
    """Passes each call on to `logger` later. Its first failure goes to `warn`."""

    def __init__(self, logger: Logger, warn: Callable[[str], None]) -> None:
        self._logger = logger
        self._calls = CallQueue(type(logger).__name__, warn)

    def start(self, run: RunInfo) -> None:
        self._calls.start()
        self._calls.submit(lambda: self._logger.start(run))

    def log_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        self._calls.submit(lambda: self._logger.log_scalars(step, scalars))

    def log_images(self, step: int, key: str, pictures: Sequence[Picture]) -> None:
        self._calls.submit(lambda: self._logger.log_images(step, key, pictures))

    def finish(self, failed: bool) -> None:
        if not self._calls.finish(lambda: self._logger.finish(failed)):
            self._calls.report(f"has not finished after {FINISH_SECONDS} s")
