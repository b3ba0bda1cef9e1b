"""Runs one job on Ray Train, again and again from its last checkpoint, until it ends or keeps failing."""

import time
from contextlib import ExitStack
from typing import Any

import ray
import ray.train

from raydet.cluster.capacity import worker_range
from raydet.cluster.connect import use_our_train_settings
from raydet.cluster.crew import Crew
from raydet.cluster.mailbox import POLL_SECONDS
from raydet.cluster.scouts import Scouts
from raydet.cluster.ticket import Ticket
from raydet.store.checkpoints import Checkpoints
from raydet.tracking.events import Event, Order
from raydet.utils.errors import TrainingError

_SETTLE_SECONDS = 3  # how long an elastic run waits for all of its workers before it starts with fewer
_LEAST_SECONDS_BEFORE_GROWING = 30


class Supervisor:
    """`crew` comes in as the workers of an earlier trial, if any, and is left as those of the last attempt."""

    def __init__(self, ticket: Ticket, crew: Crew | None = None) -> None:
        self._ticket, self._scaling, self.crew = ticket, ticket.job.scaling, crew
        self._fewest, self._most = worker_range(ticket.job)
        self._resources = {"CPU": float(self._scaling.cpus_per_worker)} | (
            {"GPU": 1.0} if self._scaling.gpus_per_worker else {}
        )

    def run(self) -> Any:
        """What rank 0 returned, or `interrupted` if the run was told to stop while it had no workers."""
        use_our_train_settings()
        checkpoints, failures = Checkpoints(self._ticket.job.folder), 0
        while crew := self._inherit() or self._hire():
            saved = checkpoints.names()[:1]
            try:
                outcome = self._attempt(crew)
            except ray.train.TrainingFailedError as error:
                if fatal := self._slots().get("error"):
                    raise fatal from None
                failures = 1 if checkpoints.names()[:1] != saved else failures + 1
                if failures > self._scaling.max_failures:
                    raise TrainingError(
                        f"The workers failed {failures} time{'s in a row' * (failures > 1)}: {_cause(error)}. "
                        "log.txt has more; the same command resumes."
                    ) from None
                self._say(f"The workers failed ({_cause(error)}). Restart {failures} of {self._scaling.max_failures}.")
                continue
            if outcome != "running":
                return outcome
        return "interrupted"

    def _slots(self, *events: Event) -> dict[Any, Any]:
        return dict(ray.get(self._ticket.mailbox.exchange.remote(self._ticket.job.name, list(events))))

    def _say(self, text: str) -> None:
        self._slots(Event.note(text))

    def _inherit(self) -> Crew | None:
        if self.crew and not (self.crew.size == self._most and self.crew.take(self._ticket)):
            self.crew.dismiss()
            self.crew = None
        return self.crew

    def _hire(self) -> Crew | None:
        if workers := self._wait_for_room():
            mailbox, name = self._ticket.mailbox, self._ticket.job.name
            ray.get([mailbox.order.remote(name, Order.NONE), mailbox.put.remote(name, "started", False)])
            self.crew = Crew(self._ticket, workers, self._resources)
        return self.crew

    def _wait_for_room(self) -> int:
        deadline, announced = time.monotonic() + self._scaling.timeout_minutes * 60, False
        with Scouts(self._resources, self._most) as scouts:
            while self._slots().get("order") != Order.STOP:
                if (placed := scouts.settled(_SETTLE_SECONDS)) >= self._fewest:
                    return placed
                if time.monotonic() > deadline:
                    raise TrainingError(
                        f"There was no room for {self._fewest} workers within scaling.timeout_minutes. "
                        "The same command resumes."
                    )
                if not announced:
                    announced = True
                    self._say(f"Waiting for room for {self._fewest} workers; there is room for {placed}.")
        return 0

    def _attempt(self, crew: Crew) -> Any:
        with ExitStack() as stack:
            scouts, started, is_growing = None, time.monotonic(), False
            while not crew.wait(POLL_SECONDS):
                if (
                    is_growing
                    or crew.size == self._most
                    or self._ticket.task != "train"
                    or not self._slots()["started"]
                ):
                    continue
                scouts = scouts or stack.enter_context(Scouts(self._resources, self._most - crew.size))
                is_due = time.monotonic() - started > _LEAST_SECONDS_BEFORE_GROWING
                if is_due and scouts.placed() and self._slots()["started"]:
                    is_growing = True
                    self._say("There is room for more workers, so the run saves and grows.")
                    self._ticket.mailbox.order.remote(self._ticket.job.name, Order.REGROUP)
            return crew.result()


def _cause(error: Exception) -> str:
    """A worker that died explains the errors of those that were waiting for it."""
    failures = getattr(error, "worker_failures", {})
    for rank, failure in failures.items():
        if not isinstance(failure, RuntimeError) or "actor died" in str(failure):
            return f"rank {rank} died"
    cause = " ".join(str(next(iter(failures.values()), error)).split())
    return "one lost touch with the others" if "gloo/transport" in cause else cause[:300]
