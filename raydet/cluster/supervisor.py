"""Runs one job on Ray Train, again and again from its last checkpoint, until it ends or keeps failing."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import ray
import ray.train

from raydet.cluster.capacity import worker_range, worker_resources
from raydet.cluster.connect import use_our_train_settings
from raydet.cluster.mailbox import POLL_SECONDS
from raydet.cluster.reservation import reserving
from raydet.cluster.task import Task
from raydet.cluster.worker_group import WorkerGroup
from raydet.engine.restarts import Failures
from raydet.store.checkpoints import Checkpoints
from raydet.tracking.events import Event, Order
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
        checkpoints, most = Checkpoints(self._task.job.folder), self._scaling.max_failures
        failures = Failures()
        while workers := self._reuse_workers() or self._start_workers():
            try:
                outcome = self._attempt(workers)
            except ray.train.TrainingFailedError as error:
                if fatal := self._slots().get("error"):
                    raise fatal from None
                failures = failures.after_another(checkpoints.newest_step())
                if not failures.allow_restart(most):
                    times = "1 time" if failures.count == 1 else f"{failures.count} times in a row"
                    raise TrainingError(
                        f"The workers failed {times}: {_cause(error)}. log.txt has more; the same command resumes."
                    ) from None
                self._say(f"The workers failed ({_cause(error)}). Restart {failures.count} of {most}.")
                continue
            if outcome != "running":
                return outcome
        return "interrupted"

    def _slots(self, *events: Event) -> dict[Any, Any]:
        return dict(ray.get(self._task.mailbox.exchange.remote(self._task.job.name, list(events))))

    def _say(self, text: str) -> None:
        self._slots(Event.note(text))

    def _put(self, slot: str, value: Any) -> None:
        ray.get(self._task.mailbox.put.remote(self._task.job.name, slot, value))

    def _reuse_workers(self) -> WorkerGroup | None:
        if self.workers and not (self.workers.size == self._most and self.workers.take(self._task)):
            self.workers.dismiss()
            self.workers = None
        return self.workers

    def _start_workers(self) -> WorkerGroup | None:
        if size := self._wait_for_room():
            self._put("order", Order.NONE)
            self._put("start", None)
            self.workers = WorkerGroup(self._task, size, self._callbacks)
        return self.workers

    def _wait_for_room(self) -> int:
        deadline, announced = time.monotonic() + self._scaling.timeout_minutes * 60, False
        with reserving(self._scaling, self._fewest, self._most) as reservation:
            while self._slots().get("order") != Order.STOP:
                if (placed := reservation.settled(_SETTLE_SECONDS)) >= self._fewest:
                    return placed
                if time.monotonic() > deadline:
                    raise TrainingError(
                        f"There was no room for {self._fewest} workers within scaling.timeout_minutes. "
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
            while not workers.wait(POLL_SECONDS / 4 if self._task.is_trial else POLL_SECONDS):
                if not may_grow or not self._slots().get("start"):
                    continue
                spare = spare or stack.enter_context(reserving(self._scaling, 1, self._most - workers.size))
                is_due = time.monotonic() - started > _LEAST_SECONDS_BEFORE_GROWING
                if is_due and spare.placed() and self._slots().get("start"):
                    may_grow = False
                    self._say("There is room for more workers, so the run saves and grows.")
                    self._put("order", Order.REGROUP)
            return workers.result()


def _cause(error: Exception) -> str:
    """A worker that died explains the errors of those that were waiting for it."""
    failures = getattr(error, "worker_failures", {})
    for rank, failure in failures.items():
        if not isinstance(failure, RuntimeError) or "actor died" in str(failure):
            return f"rank {rank} died"
    cause = " ".join(str(next(iter(failures.values()), error)).split())
    return "one lost touch with the others" if "gloo/transport" in cause else cause[:300]
