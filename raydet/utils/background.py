"""A call on a thread of its own, while the main thread keeps the display and hears Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Background(Generic[T]):
    """A daemon, unlike an executor's threads, so that a second Ctrl-C can end the process."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._future: Future[T] = Future()
        self._thread = threading.Thread(target=self._run, args=(call,), daemon=True)
        self._thread.start()

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._future.set_result(call())
        except BaseException as error:
            self._future.set_exception(error)

    def wait(self, seconds: float | None) -> bool:
        """Whether it has ended."""
        self._thread.join(seconds)
        return self._future.done()

    def result(self) -> T:
        return self._future.result()


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C, SIGTERM or SIGHUP sets the event, so that the work can be saved.

    A second Ctrl-C does not wait.
    """
    requested = threading.Event()

    def handle(number: int, frame: Any) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    with handling(numbers, handle):
        yield requested


@contextmanager
def handling(numbers: Sequence[signal.Signals], handler: Any) -> Iterator[bool]:
    """Sets a handler for the block. Yields whether it could, as only the main thread can."""
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield is_main
    finally:
        for number, before in earlier.items():
            signal.signal(number, before)


@contextmanager
def blocking(number: signal.Signals) -> Iterator[None]:
    """Holds a signal back during the block. A process that is started there never gets it, whatever handler it sets."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
