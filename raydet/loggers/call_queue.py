"""A thread that makes a logger's calls, so that the logger can neither stall training nor end it."""

import queue
import threading
from collections.abc import Callable

from raydet.utils.errors import one_line

FINISH_SECONDS = 60
_BACKLOG = 2000


class CallQueue:
    """Makes the calls in order. Only its first trouble goes to `warn`, under the logger's `name`."""

    def __init__(self, name: str, warn: Callable[[str], None]) -> None:
        self._name = name
        self._warn = warn
        self._has_warned = False
        self._calls: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._serve, name=f"raydet-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(self, call: Callable[[], None]) -> None:
        """Does nothing unless the queue has been started."""
        if self._calls.qsize() >= _BACKLOG:
            self.report("has fallen far behind, so points are left out of it")
        elif self._thread.is_alive():
            self._calls.put(call)

    def finish(self, last_call: Callable[[], None]) -> bool:
        """Returns whether all the calls were made within `FINISH_SECONDS`."""
        if self._thread.is_alive():
            self._calls.put(last_call)
            self._calls.put(None)
            self._thread.join(FINISH_SECONDS)
        return not self._thread.is_alive()

    def report(self, what: str) -> None:
        """`what` goes on from the logger's name, such as `failed`."""
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"{self._name} {what}. Training goes on, and metrics.jsonl is whole.")

    def _serve(self) -> None:
        while call := self._calls.get():
            try:
                call()
            except Exception as error:
                self.report(f"failed ({one_line(error):.200})")
