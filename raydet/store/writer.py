"""Writes to the run folder while training goes on."""

import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor

from raydet.utils import paths
from raydet.utils.errors import TrainingError

_PATIENCE_SECONDS = 5


class BackgroundWriter:
    """Writes in order. A new write waits for the earlier ones, so that slow storage cannot fill the memory.

    If remote storage keeps it waiting, it takes the place of a waiting write of its kind instead, and training goes on.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1, "raydet-writer")
        self._pending: list[tuple[str, str, Future[None]]] = []
        self._began = time.monotonic()  # the latest write

    def submit(self, what: str, write: Callable[[], None], kind: str | None = None) -> None:
        while not self.is_idle() and not self._is_held_up():
            futures.wait([self._pending[0][2]], timeout=0.1)
        kind = kind or what
        self._pending = [entry for entry in self._pending if not (entry[0] == kind and entry[2].cancel())]
        self._pending.append((kind, what, self._thread.submit(self._timed, write)))

    def _timed(self, write: Callable[[], None]) -> None:
        self._began = time.monotonic()
        write()

    def _is_held_up(self) -> bool:
        is_under_way = self._pending[0][2].running()
        return paths.is_remote(self._folder) and is_under_way and time.monotonic() - self._began > _PATIENCE_SECONDS

    def is_idle(self) -> bool:
        """Raises if a write has failed."""
        while self._pending and self._pending[0][2].done():
            self._finish_oldest()
        return not self._pending

    def wait(self) -> None:
        while self._pending:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        _, what, write = self._pending.pop(0)
        try:
            write.result()
        except OSError as error:
            for *_, later in self._pending:
                later.cancel()
            self._pending = []
            raise WriteFailed(
                f"Could not write {what} to {self._folder}: {error.strerror or error}.\nEarlier checkpoints are "
                "intact. Make room or fix the storage, and run the same command to resume."
            ) from error

    def close(self) -> None:
        """Lets the writes that are under way finish."""
        self._thread.shutdown()


class WriteFailed(TrainingError):
    """The run folder cannot be written to."""
