"""The workers of one Ray Train run. In a sweep they go on to the next trial, as starting others takes many seconds.

After a trial, rank 0 fills the trial's mailbox slot `outcome`, and all ranks wait for its slot `next`: the name of
another trial, or False. Whoever fills `next` first decides. `outcome` is emptied once the workers are gone.
"""

import tempfile
from contextlib import suppress
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from raydet.cluster.background import Background
from raydet.cluster.private import DataParallelTrainer
from raydet.cluster.ticket import Ticket
from raydet.cluster.worker import run_worker


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see the node's other GPUs


class _Backend(BackendConfig):
    """The workers make their process group themselves."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class Crew:
    def __init__(self, ticket: Ticket, size: int, resources: dict[str, float]) -> None:
        self._ticket, self.size = ticket, size
        self._outcome: Any = None
        # On the main thread, `fit` would take over Ctrl-C and not save.
        self._fitting = Background(lambda: self._fit(resources))

    def _fit(self, resources: dict[str, float]) -> Any:
        """Ray's own retries are off: they would repeat a NaN, and count failures over the whole run."""
        api: Any = ray.train  # mypy sees the classes of Train V1
        no_retries = api.FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)
        with tempfile.TemporaryDirectory(prefix="raydet-") as unused:
            trainer: Any = DataParallelTrainer(
                run_worker,
                train_loop_config={"ticket": self._ticket},
                backend_config=_Backend(),
                scaling_config=api.ScalingConfig(
                    num_workers=self.size, use_gpu="GPU" in resources, resources_per_worker=resources
                ),
                run_config=api.RunConfig(storage_path=unused, failure_config=no_retries),
            )
            try:
                return trainer.fit().return_value
            finally:
                with suppress(ray.exceptions.RayError):
                    ray.get(self._ticket.mailbox.put.remote(self._ticket.job.name, "outcome", None))

    def wait(self, seconds: float) -> bool:
        """Whether the workers are done with their ticket."""
        if self._fitting.wait(seconds):
            return True
        if self._ticket.keeps_workers:  # others never fill the slot, and asking takes CPU time from them
            self._outcome = ray.get(self._ticket.mailbox.get.remote(self._ticket.job.name, "outcome"))
        return self._outcome is not None

    def result(self) -> Any:
        """What rank 0 returned."""
        return self._fitting.result() if self._outcome is None else self._outcome

    def take(self, ticket: Ticket) -> bool:
        """Whether the workers go on to this ticket. What a process has imported cannot be undone."""
        done, job = self._ticket.job, ticket.job
        is_alike = (job.scaling, job.imports, job.python_path) == (done.scaling, done.imports, done.python_path)
        if not is_alike or self._fitting.wait(0) or not self._send_to(job.name):
            return False
        self._ticket, self._outcome = ticket, None
        return True

    def dismiss(self) -> None:
        """Killed instead, a run would keep its resources on a cluster without the dashboard."""
        if self._outcome is not None:
            self._send_to(False)
            self._fitting.wait(None)

    def _send_to(self, trial: str | bool) -> bool:
        return bool(ray.get(self._ticket.mailbox.offer.remote(self._ticket.job.name, "next", trial)) == trial)
