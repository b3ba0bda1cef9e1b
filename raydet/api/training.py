"""`raydet train` and `raydet sweep`."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from raydet.api.placing import capacity_for
from raydet.cluster import connect
from raydet.cluster.capacity import idle_gpu_notes, place
from raydet.cluster.first_look import reading_to_train
from raydet.cluster.train.launch import launch
from raydet.cluster.tune.driver import TuneParts, run_sweep
from raydet.job import jobfile
from raydet.job.schema import Job, Scaling
from raydet.model.speed import gpu
from raydet.reporting import logs
from raydet.reporting.console import Screen
from raydet.reporting.progress import RunProgress, live
from raydet.run.end import conclude, recording_failure
from raydet.run.start import resolve_job, start_run
from raydet.store.lock import exclusive
from raydet.store.result import RunResult
from raydet.store.sweep import SweepResult
from raydet.utils.errors import InputError, Interrupted


def train(job: Job, *, fresh: bool = False, callbacks: Sequence[Any] = ()) -> RunResult:
    """Trains the job, resumes it, or returns the result that its folder already holds.

    Ctrl-C saves the run, and then raises `KeyboardInterrupt`.

    Args:
        job: What to train.
        fresh: Whether to set the old run folder aside and start over.
        callbacks: Ray Train's `UserCallback`s.
    """
    return train_showing(job, Screen(), fresh, callbacks)


def train_showing(job: Job, screen: Screen, fresh: bool, callbacks: Sequence[Any] = ()) -> RunResult:
    """`train`, for a command that trains several jobs on one `screen`, so that it prints no warning twice."""
    if callbacks and job.scaling.workers == 0:
        raise InputError("callbacks are run by Ray Train, so scaling.workers cannot be 0. Use 1 or more.")
    job = jobfile.make_absolute(job).model_copy(update={"sweep": None})
    in_process = job.scaling.workers == 0
    with logs.quiet(keep_stdout=in_process), ExitStack() as stack:
        with reading_to_train(job, screen):
            resolved = resolve_job(job, fresh)
        check = stack.enter_context(exclusive(job.folder))

        def place_workers(complete: Job) -> Scaling:
            notes = _check_this_machine(job)
            capacity = stack.enter_context(capacity_for(complete))
            placed = place(complete, capacity)
            for note in [*notes, *idle_gpu_notes(job, placed, capacity)]:
                screen.warn(note)  # every time, since a resume may be on another machine
            return placed.scaling

        started = start_run(resolved, place_workers, screen=screen, fresh=fresh)
        if isinstance(started, RunResult):
            screen.say(f"{job.folder} is already finished. Use --fresh to start over, or raise training.steps.")
            screen.result(started)
            return started
        stack.enter_context(logs.log_to(job.folder))
        progress = RunProgress(screen, resolved.steps, resolved.job.evaluation.best.metric, job.folder)
        with recording_failure(job.folder), live(screen, progress.render, wanted=not in_process) as progress.redraws:
            status, ray_result = launch("train", started, resolved.datasets, progress, check, callbacks)
            if status == "interrupted":
                screen.say("Saved. The same command resumes.")
                raise Interrupted
        result = replace(conclude(job.folder), ray_result=ray_result)
    screen.result(result)
    return result


def sweep(
    job: Job,
    *,
    fresh: bool = False,
    space: Mapping[str, Any] | None = None,
    searcher: Any = None,
    scheduler: Any = None,
    callbacks: Sequence[Any] = (),
    command: str | None = None,  # how the sweep was started, for the advice on confirming it
) -> SweepResult:
    """Runs or resumes the hyperparameter sweep in the job's `sweep` section.

    Args:
        job: The job that the trials vary.
        fresh: Whether to set the old sweep folder aside and start over.
        space: More dotted keys to search, with Tune's own domains, such as `tune.loguniform`.
        searcher: A Tune searcher, in place of `sweep.search`.
        scheduler: A Tune scheduler, in place of `sweep.scheduler`.
        callbacks: Tune's `Callback`s.
    """
    return run_sweep(jobfile.make_absolute(job), fresh, TuneParts(space or {}, searcher, scheduler, callbacks), command)


def _check_this_machine(job: Job) -> list[str]:
    """On a cluster, each worker checks its own machine instead."""
    trains_here = job.scaling.workers == 0 or connect.will_be_local()
    return gpu.check_builds(job.scaling.gpus_per_worker, gpu.machine_has_gpu()) if trains_here else []
