"""Runs one job on Ray Train, again and again from its last checkpoint, until it ends or keeps failing."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import ray
import ray.train

from raydet.cluster import private
from raydet.cluster.capacity import Capacity, worker_range, worker_resources
from raydet.cluster.connect import use_our_train_settings
from raydet.cluster.mailbox import POLL_SECONDS, RunState
from raydet.cluster.train.reservation import others_wait_for_room, reserving
from raydet.cluster.train.task import Task
from raydet.cluster.train.worker_group import WorkerGroup
from raydet.engine.control import Order
from raydet.engine.restarts import AttemptFailed, with_restarts
from raydet.reporting.events import Event
from raydet.store.checkpoints import Checkpoints
from raydet.utils.errors import TrainingError

_SETTLE_SECONDS = 3  # how long an elastic run waits for all of its workers before it starts with fewer
_LEAST_SECONDS_BEFORE_GROWING = 30


class Supervisor:
    """`workers` come in as those of an earlier trial, if any, and are left as those of the last attempt."""

    def __init__(self, task: Task, callbacks: Sequence[Any] = (), workers: WorkerGroup | None = None) -> None:
        self._task, self._scaling, self._callbacks, self.workers = task, task.job.scaling, callbacks, workers
        self._fewest, self._most = worker_range(task.job)

    def run(self) -> Any:
        """What rank 0 returned, or `interrupted` if the run was told to stop while it had no workers."""
        use_our_train_settings()
        return with_restarts(self._run_while_it_regroups, self._saved_step, self._scaling.max_failures, self._say)

    def _run_while_it_regroups(self) -> Any:
        while workers := self._reuse_workers() or self._start_workers():
            try:
                outcome = self._attempt(workers)
            except ray.train.TrainingFailedError as error:
                if fatal := self._state().error:
                    raise fatal from None
                if private.found_no_room(error) and not self._has_room():  # another job took it first
                    self.workers = None
                    continue
                raise AttemptFailed("The workers failed", _cause(error)) from None
            if outcome != "running":
                return outcome
        return "interrupted"

    def _has_room(self) -> bool:
        with reserving(self._scaling, self._fewest, self._fewest) as reservation:
            return bool(reservation.settled(_SETTLE_SECONDS))

    def _saved_step(self) -> int:
        return max(Checkpoints(folder).newest_step() for folder in self._task.folders)

    def _state(self, *events: Event) -> RunState:
        return ray.get(self._task.mailbox.exchange.remote(self._task.job.name, events))  # type: ignore[no-any-return]

    def _say(self, text: str) -> None:
        self._state(Event.note(text))

    def _order(self, order: Order) -> None:
        ray.get(self._task.mailbox.give_order.remote(self._task.job.name, order))

    def _reuse_workers(self) -> WorkerGroup | None:
        """Workers that went from trial to trial regardless would keep other jobs out until their sweep had ended."""
        if not self.workers:
            return None
        if self.workers.size < self._most or others_wait_for_room() or not self.workers.take(self._task):
            self.workers.dismiss()
            self.workers = None
        return self.workers

    def _start_workers(self) -> WorkerGroup | None:
        if size := self._wait_for_room():
            self._order(Order.NONE)
            ray.get(self._task.mailbox.end_attempt.remote(self._task.job.name))
            self.workers = WorkerGroup(self._task, size, self._callbacks)
        return self.workers

    def _wait_for_room(self) -> int:
        """It waits its turn for as long as others use the room. Only missing nodes make it give up."""
        last_had_nodes = time.monotonic()
        announced = False
        with reserving(self._scaling, self._fewest, self._most) as reservation:
            while self._state().order != Order.STOP:
                if (placed := reservation.settled(_SETTLE_SECONDS)) >= self._fewest:
                    return placed
                if Capacity.of_nodes_that_are_up().room_for(self._scaling) >= self._fewest:
                    last_had_nodes = time.monotonic()
                if time.monotonic() - last_had_nodes > self._scaling.timeout_minutes * 60:
                    raise TrainingError(
                        f"The cluster had no nodes for {self._fewest} workers within scaling.timeout_minutes. "
                        "The same command resumes."
                    )
                if not announced:
                    announced = True
                    each = worker_resources(self._scaling)
                    self._say(f"Waiting for room for {self._fewest} workers, each with {each}.")
                    if "GPU" in each and each["CPU"] <= 1:
                        self._say("One CPU cannot feed a GPU. Set scaling.cpus_per_worker to a node's CPUs per GPU.")
        return 0

    def _attempt(self, workers: WorkerGroup) -> Any:
        """Waits for the workers to end. A run that has fewer than it may have is told when there is room for more."""
        may_grow = workers.size < self._most and self._task.kind == "train"
        with ExitStack() as stack:
            spare, started = None, time.monotonic()
            while not workers.wait(POLL_SECONDS):
                if not may_grow or not self._state().has_started:
                    continue
                spare = spare or stack.enter_context(reserving(self._scaling, 0, self._most - workers.size))
                is_due = time.monotonic() - started > _LEAST_SECONDS_BEFORE_GROWING
                if is_due and spare.placed() and self._state().has_started:
                    may_grow = False
                    self._say("There is room for more workers, so the run saves and grows.")
                    self._order(Order.REGROUP)
            return workers.result()


def _cause(error: Exception) -> str:
    """A worker that died explains the errors of those that were waiting for it."""
    failures = getattr(error, "worker_failures", {})
    for rank, failure in failures.items():
        if not isinstance(failure, RuntimeError) or "actor died" in str(failure):
            return f"rank {rank} died"
    cause = " ".join(str(next(iter(failures.values()), error)).split())
    return "one lost touch with the others" if "gloo/transport" in cause else cause[:300]
