"""One actor that carries progress, stop orders and a scheduler's verdicts. Ray Train has no way to message a worker."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydet.cluster import ray_versions
from raydet.engine.control import Link, Order
from raydet.reporting.events import Event
from raydet.store.lock import LeaseLost
from raydet.store.sweep import Rung
from raydet.utils import watchdog
from raydet.utils.errors import RaydetError

POLL_SECONDS = 0.2
Turn = tuple[str, int]  # a group of workers, and the number of tasks that it has had before this one


@dataclass
class RunState:
    """What one run's workers and its supervisor have told each other."""

    order: Order = Order.NONE
    has_started: bool = False  # whether this attempt's workers are training
    rung: Event | None = None  # the latest that they have reached
    verdicts: dict[int, bool] = field(default_factory=dict)  # whether the run goes on, by a rung's step
    error: RaydetError | None = None  # one that another attempt would only repeat


@dataclass(frozen=True)
class Briefing:
    """What a sweep's driver tells a trial before it starts."""

    companions: dict[str, dict[str, Any]] = field(default_factory=dict)  # their values, by name
    last_rung: Rung | None = None  # the last that the scheduler heard of before a resume
    passed_rungs: int = 0  # it goes through so many without asking the scheduler


@dataclass(frozen=True)
class Ending:
    """Why a trial has no result."""

    message: str
    is_interrupted: bool = False


class Mailbox:
    """Events go from runs to whoever shows them. Runs are known by name, and groups of workers by `Turn`."""

    def __init__(self) -> None:
        self._events: deque[tuple[str, Event]] = deque(maxlen=100_000)  # in a user's own Tuner, nobody collects them
        self._runs: dict[str, RunState] = defaultdict(RunState)
        self._briefings: dict[str, Briefing] = {}
        self._endings: dict[str, Ending] = {}
        self._outcomes: dict[Turn, Any] = {}
        self._next_tasks: dict[Turn, Any] = {}
        self._is_stopping = False

    def exchange(self, run: str, events: Sequence[Event] = ()) -> RunState:
        """Takes a run's events, and returns its state."""
        state = self._runs[run]
        for event in events:
            self._events.append((run, event))
            state.has_started |= event.kind == "start"
            if event.kind == "rung":
                state.rung = event
        return replace(state, order=Order.STOP) if self._is_stopping else state

    def collect(self) -> list[tuple[str, Event]]:
        """The events since the last call, each with its run."""
        events = list(self._events)
        self._events.clear()
        return events

    def clear(self, run: str) -> None:
        self._runs.pop(run, None)

    def give_order(self, run: str, order: Order) -> None:
        self._runs[run].order = order

    def stop_all(self) -> None:
        """Every run saves and ends."""
        self._is_stopping = True

    def end_attempt(self, run: str, error: RaydetError | None = None) -> None:
        """With an `error` that another attempt would only repeat, if there was one."""
        state = self._runs[run]
        state.has_started, state.error = False, error or state.error

    def decide(self, run: str, step: int, goes_on: bool) -> None:
        """The first verdict on a rung stands."""
        self._runs[run].verdicts.setdefault(step, goes_on)

    def brief(self, run: str, briefing: Briefing) -> None:
        self._briefings[run] = briefing

    def take_briefing(self, run: str) -> Briefing:
        return self._briefings.pop(run, Briefing())

    def set_ending(self, run: str, ending: Ending) -> None:
        self._endings[run] = ending

    def ending(self, run: str) -> Ending | None:
        return self._endings.get(run)

    def set_outcome(self, turn: Turn, outcome: Any) -> None:
        """What rank 0 has of its task: a run's status, or an evaluation's scores."""
        self._outcomes[turn] = outcome

    def outcome(self, turn: Turn) -> Any:
        return self._outcomes.get(turn)

    def offer_task(self, turn: Turn, task: Any) -> Any:
        """The task that follows this turn, or None for none. The first offer stands, and is returned."""
        return self._next_tasks.setdefault(turn, task)

    def has_offer(self, turn: Turn) -> bool:
        return turn in self._next_tasks

    def forget_task(self, turn: Turn) -> None:
        """Once it is taken, so that its starting weights can be freed. The offer still counts as accepted."""
        self._next_tasks[turn] = True


@contextmanager
def open_mailbox() -> Iterator[Any]:
    """On the driver's node, which is the one node whose loss ends the command anyway."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox = ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
    try:
        yield mailbox
    finally:
        ray.kill(mailbox)  # type: ignore[arg-type]


class WorkerLink(Link):
    """A worker's end. On rank 0 a thread does the talking, so that a step never waits for the network."""

    def __init__(self, mailbox: Any, run: str, is_rank_zero: bool, report: Callable[..., None]) -> None:
        self._report = report
        self._mailbox, self._run, self._is_rank_zero = mailbox, run, is_rank_zero
        self._outbox: list[Event] = []
        self._state = RunState()
        self._driver_is_gone = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._talk, daemon=True)
        if is_rank_zero:
            self._thread.start()

    def send(self, event: Event) -> None:
        if self._is_rank_zero:
            self._outbox.append(event)

    def report(self, metrics: dict[str, Any], checkpoint: str | None) -> None:
        self._report(metrics, checkpoint)

    def alert(self, text: str) -> None:
        """A note from any rank, sent at once."""
        with suppress(ray.exceptions.RayError):
            ray.get(self._mailbox.exchange.remote(self._run, [Event.note(text)]), timeout=10)

    def order(self) -> Order:
        if self._driver_is_gone:
            raise LeaseLost("The command that started this run has ended, so the folder is no longer ours.")
        return self._state.order

    def is_preempted(self) -> bool:
        return ray_versions.is_preempted()

    def may_go_on(self, step: int, scores: dict[str, dict[str, float]]) -> bool:
        self.send(Event("rung", step, scores))
        while step not in self._state.verdicts:
            if self.order() == Order.STOP:
                return True  # as far as the next step, where it saves and ends
            watchdog.progress()
            self._closed.wait(POLL_SECONDS / 10)
        return self._state.verdicts[step]

    def close(self) -> None:
        self._closed.set()
        if self._is_rank_zero:
            self._thread.join()

    def _talk(self) -> None:
        while not self._driver_is_gone:
            is_last = self._closed.wait(POLL_SECONDS)
            count = len(self._outbox)
            try:
                self._state = ray.get(self._mailbox.exchange.remote(self._run, self._outbox[:count]))
                del self._outbox[:count]
            except ray.exceptions.ActorUnavailableError:
                pass  # a network fault; the events are sent again
            except ray.exceptions.RayError:
                self._driver_is_gone = True
            if is_last:
                return
