"""Notices a worker that has stopped making progress, as when a mapper or a network mount blocks for ever."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raydet.utils.errors import TrainingError

WARN_SECONDS = 300
_latest = (time.monotonic(), "starting")


class Stalled(TrainingError):
    """No progress for `scaling.timeout_minutes`."""


def progress(activity: str | None = None) -> None:
    """Call it whenever something has been done, with what comes next."""
    global _latest
    _latest = time.monotonic(), activity or _latest[1]


@contextmanager
def watching(rank: int, timeout: float, warn: Callable[[str], None], give_up: Callable[[str], None]) -> Iterator[None]:
    """Watches the calling thread. It warns after five minutes or half the timeout, and gives up at the timeout."""
    ended = threading.Event()
    watched = threading.get_ident()
    patience = min(WARN_SECONDS, timeout / 2)

    def watch() -> None:
        warned_of = None
        while not ended.wait(patience / 10):
            (since, activity) = _latest
            stack = traceback.extract_stack(sys._current_frames().get(watched))
            if any(frame.filename.endswith(("bdb.py", "pydevd.py")) for frame in stack):  # at a debugger's prompt
                progress()
            elif (waited := time.monotonic() - since) > patience:
                own = [frame for frame in stack if not frame.filename.startswith(("<", sys.base_prefix))]
                place = (own or stack)[-1]
                text = f"Rank {rank} has waited {waited:.0f} s in {activity} ({place.filename}, line {place.lineno})"
                if waited > timeout:
                    return give_up(text)
                if warned_of != since:
                    warned_of = since
                    warn(f"{text}. After {timeout:g} s the run restarts from its last checkpoint.")

    progress("starting")
    thread = threading.Thread(target=watch, name="raydet-watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
