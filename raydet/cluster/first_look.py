"""Spreads the first look at a job's images over the cluster, and keeps the image index in its `storage`.

It starts on the driver, which finishes a small set sooner than Ray could begin. Ray is imported only for a large one.
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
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
from raydet.utils.errors import InputError

_BATCH_SECONDS = 1  # of work, so that a task's own cost is small beside it
_WORTH_RAY_SECONDS = 20  # of work that is left
_PATIENCE_SECONDS = 10  # for an answer from a cluster that is busy or has no nodes, before the driver goes on itself
_TASK_BYTES = 1.5e9  # for the largest image

Batches = Iterator[tuple[range, list[Answer]]]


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
        self._screen, self._connection = screen, connection

    def __call__(self, look: Look, work: Sequence[Arguments]) -> Batches:
        with counting(self._screen, len(work), "images looked at, once") as advance:
            for positions, answers in self._batches(look, work):
                advance(len(positions))
                yield positions, answers

    def _batches(self, look: Look, work: Sequence[Arguments]) -> Batches:
        done, size, started = 0, 4, time.monotonic()
        while done < len(work):
            batch = range(done, min(done + size, len(work)))
            yield batch, look_at(look, work[batch.start : batch.stop])
            done, elapsed = batch.stop, time.monotonic() - started
            seconds_each = elapsed / done
            size = min(max(round(_BATCH_SECONDS / seconds_each), 1), 4 * size)
            is_long = elapsed > _BATCH_SECONDS and (len(work) - done) * seconds_each > _WORTH_RAY_SECONDS
            if is_long and self._connect():
                yield from spread(look, work, range(done, len(work)), size)
                return

    def _connect(self) -> bool:
        """Whether there is a Ray to use. Looking at images needs none, so it is for training to refuse that."""
        if self._connection:
            try:
                self._connection.enter_context(connect.connected())
            except InputError:
                self._connection = None
        return self._connection is not None


def spread(look: Look, work: Sequence[Arguments], positions: range, size: int) -> Batches:
    """Looks at these positions of `work` in Ray tasks of `size` items. The driver does whatever they cannot."""
    import ray

    waiting = deque(positions[start : start + size] for start in range(0, len(positions), size))
    running: dict[Any, range] = {}
    remote, patience = ray.remote(_look_on_a_node), _PATIENCE_SECONDS
    try:
        while waiting or running:
            nodes = Capacity.of_nodes_that_are_up().nodes
            memory = min(max((node.others.get("memory", 0) for node in nodes if node.cpus), default=0), _TASK_BYTES)
            task = remote.options(num_cpus=1, memory=memory or None)
            # No more tasks than CPUs, as those that wait would make an autoscaler start nodes.
            while waiting and len(running) < max(sum(int(node.cpus) for node in nodes), 1):
                batch = waiting.popleft()
                items = work[batch.start : batch.stop]
                running[task.remote(look, items, _view_of(items))] = batch
            has_answer = bool(ray.wait(list(running), timeout=patience)[0])
            patience = _PATIENCE_SECONDS if has_answer else 0
            if not has_answer:
                batch = waiting.popleft() if waiting else _take_back(running)
                yield batch, look_at(look, work[batch.start : batch.stop])
            for reference in ray.wait(list(running), num_returns=len(running), timeout=0)[0] if running else ():
                batch = running.pop(reference)
                yield batch, _answers(reference, look, work[batch.start : batch.stop])
    finally:
        while running:
            _take_back(running)


def _take_back(running: dict[Any, range]) -> range:
    """The batch of the newest task, which is cancelled."""
    import ray

    reference, batch = running.popitem()
    ray.cancel(reference)
    return batch


def _answers(reference: Any, look: Look, items: Sequence[Arguments]) -> list[Answer]:
    """A task's own, or else the driver's. So a file's fault is reported from here, and a node's is not at all."""
    import ray

    try:
        answers: list[Answer] = ray.get(reference)
    except ray.exceptions.RayError:
        return look_at(look, items)
    return [look(*item) if answer is None else answer for item, answer in zip(items, answers, strict=True)]


def _look_on_a_node(look: Look, items: Sequence[Arguments], drivers_view: Any) -> list[Answer]:
    if _view_of(items) != drivers_view:
        raise LookupError("This node has other files or another raydet than the driver.")
    return look_at(look, items)


def _view_of(items: Sequence[Arguments]) -> Any:
    """What two machines must agree on, for the answers of one to hold on the other."""
    files = [file for item in items for file in item if isinstance(file, str) and not paths.is_remote(file)]
    return code_checksums()["raydet"], [paths.state_of(file)[:2] for file in files]
