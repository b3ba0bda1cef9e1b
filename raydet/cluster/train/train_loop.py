"""`raydet.train_loop`: a job as the function that a user's own `TorchTrainer` runs on each worker."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import ray
import ray.train

from raydet.cluster import ray_versions
from raydet.cluster.first_look import looking_at_images
from raydet.cluster.train import worker
from raydet.cluster.train.task import relative_python_path
from raydet.data.datasets import Datasets
from raydet.engine.control import Order
from raydet.engine.spec import RunSpec
from raydet.job import jobfile
from raydet.job.schema import Job
from raydet.reporting import logs
from raydet.reporting.console import Screen
from raydet.reporting.events import Event
from raydet.reporting.progress import RunProgress
from raydet.run import prepare, run_folder
from raydet.run.prepare import ResolvedRun
from raydet.store import documents
from raydet.store.lock import exclusive
from raydet.utils import distributed, paths

POINTER_VERSION = 1
api: Any = ray.train  # mypy sees Train V1


def train_loop(job: Job) -> Callable[[], None]:
    """Checks the job now, and returns the `train_loop_per_worker` for a `TorchTrainer`.

    The trainer's `ScalingConfig` and `FailureConfig` take the place of the job's `scaling`. The run folder is in the
    job's `storage`, and a retry or a later `fit` resumes from it.
    """
    job, screen = jobfile.override(jobfile.make_absolute(job), {"sweep": None, "scaling.workers": "auto"}), Screen()
    with logs.quiet():
        with looking_at_images(job, screen, may_start_ray=False):
            resolved = prepare.resolve_job(job)
        run_folder.finished_result(resolved, screen.warn)  # refuses a folder that holds another job
        run = prepare.prepare_run(resolved)
        run_folder.describe(resolved, screen, run.notes)
    # The data stays outside the pickle, so that Ray shares its arrays among a node's workers.
    checked = cloudpickle.dumps((_with_data(run, None), run_folder.logins(job)))
    return partial(_on_each_worker, resolved.job, relative_python_path(job), checked, resolved.datasets)


def _with_data(run: ResolvedRun, datasets: Any) -> ResolvedRun:
    return replace(run, resolved=replace(run.resolved, datasets=datasets))


def _on_each_worker(job: Job, python_path: tuple[str, ...], checked: bytes, datasets: Datasets) -> None:
    worker.import_engine()
    run, logins = worker.load_for(job, python_path, checked)
    context, resources = api.get_context(), ray.get_runtime_context().get_assigned_resources()
    workers = context.get_world_size()
    scaling = {"workers": (workers, workers), "cpus_per_worker": resources.get("CPU", 1)}
    scaling |= {"gpus_per_worker": int(bool(resources.get("GPU")))}
    job = jobfile.override(job, {f"scaling.{key}": value for key, value in scaling.items()})
    run = prepare.placed(_with_data(run, datasets), job.scaling)
    resolved, is_rank_zero = run.resolved, context.get_world_rank() == 0
    link = _TrainLink(RunProgress(Screen(), resolved.steps, job.evaluation.best.metric), is_rank_zero)
    device = worker.join_workers(job, link)
    with ExitStack() as stack:
        if is_rank_zero:
            link.check = stack.enter_context(exclusive(job.folder))
        finished = distributed.from_rank_zero(is_rank_zero and run_folder.finished_result(resolved, print))
        if finished:
            link.report({"step": finished.step, **finished.metrics}, paths.join(job.folder, "checkpoints"))
            return
        try:
            # It comes back as `running` when it has saved for a node that is about to go. Train restarts it then.
            status = "running"
            while status == "running":
                spec = distributed.from_rank_zero(_open(run, logins) if is_rank_zero else None)
                status = worker.work("train", spec, datasets, device, link)
        except BaseException as error:
            if is_rank_zero:
                run_folder.record_failure(job.folder, error)
            raise
        if is_rank_zero:
            run_folder.conclude(job.folder)


def _open(run: ResolvedRun, logins: dict[str, Any]) -> RunSpec:
    """Ray Train may be starting the run for a second time."""
    if run_folder.can_resume(run.resolved.job):
        run = replace(run, weights=None)
    return replace(prepare.open_run(run), **logins)


class _TrainLink:
    """With no driver of ours, rank 0 prints its own progress, and Ray Train is all there is to report to."""

    def __init__(self, show: Callable[[Event], None], is_rank_zero: bool) -> None:
        self._show, self._is_rank_zero, self._has_had_notice = show, is_rank_zero, False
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
