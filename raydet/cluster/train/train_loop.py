"""`raydet.train_loop`: a job as the function that a user's own `TorchTrainer` runs on each worker."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import ray
import ray.train

from raydet.cluster import ray_versions
from raydet.cluster.first_look import reading_to_train
from raydet.cluster.train import worker
from raydet.cluster.train.task import DriversCode
from raydet.data.datasets import Datasets
from raydet.engine.control import Link, Order
from raydet.job import jobfile
from raydet.job.schema import Job
from raydet.reporting import logs
from raydet.reporting.console import Screen
from raydet.reporting.events import Event
from raydet.reporting.progress import RunProgress
from raydet.run.dry_run import dry_run
from raydet.run.end import conclude, recording_failure
from raydet.run.resume import finished_result
from raydet.run.start import describe, logins_of, resolve_job, start_run
from raydet.store import documents
from raydet.store.lock import exclusive
from raydet.store.result import RunResult
from raydet.utils import distributed, paths

POINTER_VERSION = 1
api: Any = ray.train  # mypy sees Train V1


def train_loop(job: Job) -> Callable[[], None]:
    """Checks the job now, and returns the `train_loop_per_worker` for your own `TorchTrainer`.

    Args:
        job: What to train. The trainer's `ScalingConfig` and `FailureConfig` take the place of its `scaling`. The run
            folder is in its `storage`, and a retry or a later `fit` resumes from there.
    """
    job = jobfile.override(jobfile.make_absolute(job), {"sweep": None, "scaling.workers": "auto"})
    screen = Screen()
    with logs.quiet():
        with reading_to_train(job, screen, may_start_ray=False):
            resolved = resolve_job(job)
        finished_result(resolved, screen.warn)  # refuses a folder that holds another job
        tried = dry_run(resolved)
        describe(resolved, resolved.sampling_summary, screen)
        screen.warn_once([*resolved.datasets.problems, *tried.notes], job.folder)
    # The data stays outside the pickle, so that Ray shares its arrays among a node's workers.
    checked = cloudpickle.dumps((replace(resolved, datasets=None), tried, logins_of(job)))  # type: ignore[arg-type]
    return partial(_on_each_worker, resolved.job, DriversCode.of(job), checked, resolved.datasets)


def _on_each_worker(job: Job, code: DriversCode, checked: bytes, datasets: Datasets) -> None:
    resolved, tried, logins = worker.load_for(job, code, checked)
    resolved = replace(resolved, datasets=datasets)
    job = _with_the_trainers_scaling(job)
    is_rank_zero = api.get_context().get_world_rank() == 0
    link = _TrainLink(RunProgress(Screen(), resolved.steps, job.evaluation.best.metric, job.folder), is_rank_zero)
    device = worker.join_workers(job, link)
    start = partial(start_run, resolved, lambda _: job.scaling, tried=lambda *_: tried, logins=logins)
    with ExitStack() as stack:
        if is_rank_zero:
            link.check = stack.enter_context(exclusive(job.folder))
        # It comes back as `running` when it has saved for a node that is about to go. Train restarts it then.
        status = "running"
        while status == "running":
            started = distributed.from_rank_zero(start() if is_rank_zero else None)
            assert started
            if isinstance(started, RunResult):
                link.report({"step": started.step, **started.metrics}, paths.join(job.folder, "checkpoints"))
                return
            with recording_failure(job.folder) if is_rank_zero else nullcontext():
                status = worker.work("train", started, datasets, device, link)
        if is_rank_zero:
            conclude(job.folder)


def _with_the_trainers_scaling(job: Job) -> Job:
    resources = ray.get_runtime_context().get_assigned_resources()
    workers = api.get_context().get_world_size()
    scaling = {
        "scaling.workers": (workers, workers),
        "scaling.cpus_per_worker": resources.get("CPU", 1),
        "scaling.gpus_per_worker": int(bool(resources.get("GPU"))),
    }
    return jobfile.override(job, scaling)


class _TrainLink(Link):
    """With no driver of ours, rank 0 prints its own progress, and Ray Train is all there is to report to."""

    def __init__(self, show: Callable[[Event], None], is_rank_zero: bool) -> None:
        self._show = show
        self._is_rank_zero = is_rank_zero
        self._has_had_notice = False
        self.check: Callable[[], None] = lambda: None

    def send(self, event: Event) -> None:
        if self._is_rank_zero:
            self._show(event)

    def alert(self, text: str) -> None:
        self._show(Event.note(text))

    def order(self) -> Order:
        self.check()
        return Order.NONE

    def is_preempted(self) -> bool:
        is_news = not self._has_had_notice and ray_versions.is_preempted()
        self._has_had_notice |= is_news
        return is_news

    def report(self, metrics: dict[str, Any], checkpoint: str | None) -> None:
        """Ray takes checkpoints only into its own storage, so it gets a small one that says where ours is."""
        with tempfile.TemporaryDirectory(prefix="raydet-") as folder:
            documents.write(paths.join(folder, "checkpoint.json"), POINTER_VERSION, {"checkpoint": checkpoint})
            api.report(metrics, api.Checkpoint.from_directory(folder) if checkpoint and self._is_rank_zero else None)
