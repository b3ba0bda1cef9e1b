"""One actor that carries progress, stop orders and a scheduler's verdicts. Ray Train has no way to message a worker."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydet.store.lock import LeaseLost
from raydet.tracking.events import Event, Order
from raydet.utils import watchdog

POLL_SECONDS = 0.2


class Mailbox:
    """Events go from runs to whoever shows them. Each run also has named slots, such as a verdict by its step."""

    def __init__(self) -> None:
        self._events: deque[tuple[str, Event]] = deque(maxlen=100_000)  # in a user's own Tuner, nobody collects them
        self._slots: dict[str, dict[Any, Any]] = defaultdict(dict)
        self._is_stopping = False

    def exchange(self, run: str, events: list[Event]) -> dict[Any, Any]:
        """Takes a run's events, and returns its slots."""
        self._events += [(run, event) for event in events]
        for event in events:
            if event.kind in ("start", "rung"):
                self._slots[run][event.kind] = event
        return self._slots[run] | ({"order": Order.STOP} if self._is_stopping else {})

    def get(self, run: str, slot: Any) -> Any:
        return self._slots[run].get(slot)

    def offer(self, run: str, slot: Any, value: Any) -> Any:
        """The first offer stands, and is returned."""
        return self._slots[run].setdefault(slot, value)

    def put(self, run: str, slot: Any, value: Any) -> None:
        self._slots[run][slot] = value

    def clear(self, run: str) -> None:
        self._slots.pop(run, None)

    def stop_all(self) -> None:
        """Every run saves and ends."""
        self._is_stopping = True

    def collect(self) -> list[tuple[str, Event]]:
        events = list(self._events)
        self._events.clear()
        return events


@contextmanager
def open_mailbox() -> Iterator[Any]:
    """On the driver's node, which is the one node whose loss ends the command anyway."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox = ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
    try:
        yield mailbox
    finally:
        ray.kill(mailbox)  # type: ignore[arg-type]


class WorkerLink:
    """A worker's end. On rank 0 a thread does the talking, so that a step never waits for the network."""

    def __init__(self, mailbox: Any, run: str, is_rank_zero: bool, report: Callable[..., None]) -> None:
        self.report = report
        self._mailbox, self._run, self._is_rank_zero = mailbox, run, is_rank_zero
        self._outbox: list[Event] = []
        self._slots: dict[Any, Any] = {}
        self._driver_is_gone = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._talk, daemon=True)
        if is_rank_zero:
            self._thread.start()

    def send(self, event: Event) -> None:
        if self._is_rank_zero:
            self._outbox.append(event)

    def alert(self, text: str) -> None:
        """A note from any rank, sent at once."""
        with suppress(ray.exceptions.RayError):
            ray.get(self._mailbox.exchange.remote(self._run, [Event.note(text)]), timeout=10)

    def order(self) -> Order:
        if self._driver_is_gone:
            raise LeaseLost("The command that started this run has ended, so the folder is no longer ours.")
        return Order(self._slots.get("order", Order.NONE))

    def is_preempted(self) -> bool:
        from ray.train import get_preemption_info  # the mailbox's own process need not import Ray Train

        return get_preemption_info() is not None

    def may_go_on(self, step: int, scores: dict[str, float]) -> bool:
        self.send(Event("rung", step, scores))
        while step not in self._slots:
            if self.order() == Order.STOP:
                return True  # as far as the next step, where it saves and ends
            watchdog.progress()
            self._closed.wait(POLL_SECONDS / 10)
        return bool(self._slots[step])

    def close(self) -> None:
        self._closed.set()
        if self._is_rank_zero:
            self._thread.join()

    def _talk(self) -> None:
        while not self._driver_is_gone:
            is_last = self._closed.wait(POLL_SECONDS)
            count = len(self._outbox)
            try:
                self._slots = ray.get(self._mailbox.exchange.remote(self._run, self._outbox[:count]))
                del self._outbox[:count]
            except ray.exceptions.ActorUnavailableError:
                pass  # a network fault; the events are sent again
            except ray.exceptions.RayError:
                self._driver_is_gone = True
            if is_last:
                return
