"""Spreads the first look at a job's images over the cluster, and keeps the image index in its `storage`.

It starts on the driver, which finishes a small set sooner than Ray could begin. Ray is imported only for a large one.
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

from raydet.cluster import connect
from raydet.cluster.capacity import Capacity
from raydet.data.images import index
from raydet.data.images.index import Answer, Arguments, ImageIndex, Look, look_at
from raydet.install.installed import code_checksums
from raydet.job.schema import Job
from raydet.reporting.console import Screen
from raydet.reporting.progress import counting
from raydet.utils import paths
from raydet.utils.errors import InputError, one_line

_BATCH_SECONDS = 1  # of work, so that a task's own cost is small beside it
_WORTH_RAY_SECONDS = 20  # of work that is left
_PATIENCE_SECONDS = 10  # for an answer from a cluster that is busy or has no nodes, before the driver goes on itself
_TASK_BYTES = 1.5e9  # for the largest image

Batches = Iterator[tuple[slice, list[Answer]]]


@contextmanager
def looking_at_images(
    job: Job | None, screen: Screen, may_start_ray: bool = True, may_create_index: bool = True
) -> Iterator[None]:
    """For a block that reads a job's data. With `workers: 0` it uses no Ray.

    Without `may_start_ray` it uses only a Ray that is there, and without `may_create_index` only an index that is in
    `storage`. Without a job, the index stays on this machine.
    """
    storage = job.storage if job else None
    if storage and not may_create_index and not _has_index(storage):
        storage = None
    uses_ray = (job is None or job.scaling.workers != 0) and (may_start_ray or not connect.will_be_local())
    with ExitStack() as connection, index.using(ImageIndex(storage, _Runner(screen, connection if uses_ray else None))):
        yield


def _has_index(storage: str) -> bool:
    with suppress(OSError, InputError):  # someone else's bucket
        return paths.is_folder(index.folder_in(storage))
    return False


class _Runner:
    """The index's `Runner`. It connects on `connection` when that is first worth it."""

    def __init__(self, screen: Screen, connection: ExitStack | None) -> None:
        self._screen = screen
        self._connection = connection

    def __call__(self, look: Look, work: Sequence[Arguments]) -> Batches:
        with counting(self._screen, len(work), "images looked at, once") as advance:
            for batch, answers in self._batches(look, work):
                advance(len(answers))
                yield batch, answers

    def _batches(self, look: Look, work: Sequence[Arguments]) -> Batches:
        started = time.monotonic()
        done = 0
        size = 4
        while done < len(work):
            batch = slice(done, min(done + size, len(work)))
            yield batch, look_at(look, work[batch])
            done = batch.stop
            elapsed = time.monotonic() - started
            seconds_each = elapsed / done
            size = min(max(round(_BATCH_SECONDS / seconds_each), 1), 4 * size)
            is_long = elapsed > _BATCH_SECONDS and (len(work) - done) * seconds_each > _WORTH_RAY_SECONDS
            if is_long and self._connect():
                rest = [slice(start, start + size) for start in range(done, len(work), size)]
                yield from _Tasks(look, work, self._screen).run(rest)
                return

    def _connect(self) -> bool:
        """Whether there is a Ray to use. Looking at images needs none, so it is for training to refuse that."""
        if self._connection:
            try:
                self._connection.enter_context(connect.connected())
            except InputError as error:
                self._screen.warn(f"This machine looks at the images alone. {error}")
                self._connection = None
        return self._connection is not None


class _Tasks:
    """Batches of `work` as Ray tasks. The driver does whatever they cannot."""

    def __init__(self, look: Look, work: Sequence[Arguments], screen: Screen) -> None:
        import ray

        self._ray: Any = ray
        self._look, self._work, self._screen = look, work, screen
        self._running: dict[Any, slice] = {}
        self._cpus = 0  # that other jobs leave to these tasks
        self._has_warned = False

    def run(self, batches: Sequence[slice]) -> Batches:
        waiting, patience = deque(batches), _PATIENCE_SECONDS
        try:
            while waiting or self._running:
                self._submit(waiting)
                if self._ray.wait(list(self._running), timeout=patience)[0]:
                    patience = _PATIENCE_SECONDS
                    yield from self._finished()
                else:
                    patience = 0  # from now on the driver works without a pause, until the cluster answers
                    batch = waiting.popleft() if waiting else self._take_back()
                    yield batch, look_at(self._look, self._work[batch])
        finally:
            while self._running:
                self._take_back()

    def _submit(self, waiting: deque[slice]) -> None:
        """As many as can start now, and at least one. More would wait, and make an autoscaler start nodes."""
        nodes = [node for node in Capacity.of_nodes_that_are_up().nodes if node.cpus]
        memory = min(max((node.others["memory"] for node in nodes), default=_TASK_BYTES), _TASK_BYTES)
        room = sum(min(node.cpus, node.others["memory"] // memory) for node in nodes)
        # It never falls, since the CPU of a task that has just ended does not show as free.
        self._cpus = max(self._cpus, len(self._running) + int(self._ray.available_resources().get("CPU", 0)))
        while waiting and len(self._running) < max(min(int(room), self._cpus), 1):
            items = self._work[waiting[0]]
            task = _remote_look().options(num_cpus=1, memory=memory)
            self._running[task.remote(self._look, items, _code_and_file_states(items))] = waiting.popleft()

    def _take_back(self) -> slice:
        """The batch of the newest task, which is cancelled."""
        task, batch = self._running.popitem()
        self._ray.cancel(task)
        return batch

    def _finished(self) -> Batches:
        for task in self._ray.wait(list(self._running), num_returns=len(self._running), timeout=0)[0]:
            batch = self._running.pop(task)
            yield batch, self._answers(task, self._work[batch])

    def _answers(self, task: Any, items: Sequence[Arguments]) -> list[Answer]:
        """The task's own, or else the driver's. So a file's fault is reported from here, and a node's ends nothing."""
        try:
            answers = self._ray.get(task)
        except self._ray.exceptions.RayError as error:
            if not self._has_warned:
                self._has_warned = True
                cause = one_line(getattr(error, "cause", error))
                self._screen.warn(f"The driver looks at the images that a node cannot, which is slower: {cause:.200}")
            return look_at(self._look, items)
        return [self._look(*item) if answer is None else answer for item, answer in zip(items, answers, strict=True)]


@cache
def _remote_look() -> Any:
    import ray

    return ray.remote(_look_on_a_node)


def _look_on_a_node(look: Look, items: Sequence[Arguments], on_the_driver: Any) -> list[Answer]:
    if _code_and_file_states(items) != on_the_driver:
        raise LookupError("it sees other files, or has another raydet, than the driver")
    return look_at(look, items)


def _code_and_file_states(items: Sequence[Arguments]) -> Any:
    """What two machines must agree on, for the answers of one to hold on the other."""
    files = [file for item in items for file in item if isinstance(file, str) and not paths.is_remote(file)]
    return code_checksums()["raydet"], [paths.state_of(file)[:2] for file in files]


@contextmanager
def reading_to_train(job: Job, screen: Screen, may_start_ray: bool = True) -> Iterator[None]:
    """For the block that resolves a job to train or to sweep. It refuses storage that would not outlast the job."""
    connect.require_lasting_storage(job)
    with looking_at_images(job, screen, may_start_ray=may_start_ray):
        yield
