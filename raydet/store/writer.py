"""Writes to the run folder while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from raydet.utils.errors import TrainingError


class BackgroundWriter:
    """One write is in flight at a time: a new one waits for it, so slow storage cannot fill the memory."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1, "raydet-writer")
        self._pending: tuple[str, Future[None]] | None = None

    def submit(self, what: str, write: Callable[[], None]) -> None:
        self.wait()
        self._pending = what, self._thread.submit(write)

    def is_idle(self) -> bool:
        """Raises if the last write has failed."""
        if self._pending and self._pending[1].done():
            self.wait()
        return self._pending is None

    def wait(self) -> None:
        if self._pending is None:
            return
        (what, write), self._pending = self._pending, None
        try:
            write.result()
        except OSError as error:
            raise TrainingError(
                f"Could not write {what} to {self._folder}: {error.strerror or error}. Earlier checkpoints are "
                "intact. Make room or mend the storage, and run the same command to resume."
            ) from error

    def close(self) -> None:
        """Lets a write that is under way finish."""
        self._thread.shutdown()
