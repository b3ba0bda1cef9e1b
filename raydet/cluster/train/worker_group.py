"""The workers of one Ray Train run. In a sweep they go on to the next trial, as starting others takes many seconds.

Rank 0 leaves each task's outcome in the mailbox. After a trial, all ranks wait there for an offer: another task, or
None. Whoever offers first decides, the supervisor or the workers who have waited long enough.
"""

import tempfile
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from raydet.cluster import private, ray_versions
from raydet.cluster.train.task import Task
from raydet.cluster.train.worker import run_tasks
from raydet.job.schema import Scaling
from raydet.utils import paths
from raydet.utils.background import Background

api: Any = ray.train  # mypy sees the classes of Train V1


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see the node's other GPUs


class _Backend(BackendConfig):
    """The workers make their process group themselves."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


def scaling_config(scaling: Scaling, workers: int) -> Any:
    """Ray's, for a job whose `auto` values have been decided."""
    gpus = {"GPU": 1} if scaling.gpus_per_worker else {}
    # Ray 2.52 does not know this argument.
    labels = {"label_selector": scaling.label_selector} if scaling.label_selector else {}
    return api.ScalingConfig(
        num_workers=workers,
        use_gpu=bool(gpus),
        resources_per_worker={"CPU": float(scaling.cpus_per_worker), **gpus, **scaling.resources},
        accelerator_type=scaling.accelerator_type,
        **labels,
    )


class WorkerGroup:
    """Starts at once. `ray_result` is Ray Train's, once the workers have ended."""

    def __init__(self, task: Task, size: int, callbacks: Sequence[Any]) -> None:
        self._task, self.size, self._name, self._number = task, size, uuid.uuid4().hex, 0
        self.ray_result: Any = None
        # On the main thread, `fit` would take over Ctrl-C and not save.
        self._fitting = Background(lambda: self._fit(task, list(callbacks)))

    def _fit(self, task: Task, callbacks: list[Any]) -> None:
        """Ray's own retries are off: they would repeat a NaN, and count failures over the whole run."""
        with tempfile.TemporaryDirectory(prefix="raydet-") as scratch:
            place: dict[str, Any] = {"storage_path": scratch}
            if task.kind == "train" and not task.is_trial:
                # Ray takes a checkpoint where it lies only inside its own folder.
                callbacks = [*callbacks, private.WithoutCheckpointIndex()]
                system, folder = paths.locate(task.job.folder)
                place = {"storage_filesystem": system, "storage_path": folder, "name": "checkpoints"}
            trainer: Any = private.DataParallelTrainer(
                partial(run_tasks, task, self._name),
                backend_config=_Backend(),
                scaling_config=scaling_config(task.job.scaling, self.size),
                run_config=api.RunConfig(failure_config=ray_versions.no_retries(), callbacks=callbacks, **place),
            )
            self.ray_result = trainer.fit()

    def wait(self, seconds: float) -> bool:
        """Whether the workers are done with their task."""
        return self._fitting.wait(seconds) or self._are_idle()

    def result(self) -> Any:
        """The task's outcome, once `wait` has said that it is done."""
        if not self._are_idle():
            self._fitting.result()  # raises what the workers failed with
        return self._outcome()

    def _are_idle(self) -> bool:
        """Whether they have ended a trial, and stayed for another."""
        return self._task.is_trial and self._task.keeps_workers(self._outcome())

    def _outcome(self) -> Any:
        """From the mailbox, since Ray Train hands back nothing until they end, and before Ray 2.56 not even then."""
        return ray.get(self._task.mailbox.outcome.remote((self._name, self._number)))

    def take(self, task: Task) -> bool:
        """Whether the workers go on to this task. What a process has imported cannot be undone."""
        done, job = self._task.job, task.job
        is_alike = (job.scaling, job.imports, job.python_path) == (done.scaling, done.imports, done.python_path)
        if not is_alike or not self._are_idle() or self._fitting.wait(0) or not self._offer(task):
            return False
        self._task = task
        self._number += 1
        return True

    def dismiss(self) -> None:
        """Killed instead, a run would keep its resources on a cluster without the dashboard."""
        if self._are_idle():
            self._offer(None)
            self._fitting.wait(None)

    def _offer(self, task: Task | None) -> bool:
        return bool(ray.get(self._task.mailbox.offer_task.remote((self._name, self._number), task)))
