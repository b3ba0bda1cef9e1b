"""`train`, `sweep` and `evaluate`: from a job to its result."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from raydet.cluster import connect
from raydet.cluster.capacity import Capacity, place
from raydet.cluster.launch import launch
from raydet.cluster.predict import PartedPrediction
from raydet.engine.spec import RunSpec
from raydet.evaluation.label_maps import SegmentNames
from raydet.inference import map_files, thresholds
from raydet.inference import predict as predicting
from raydet.inference.inputs import Inputs, find_inputs, require_apart
from raydet.inference.predictor import Predictor, Threshold, with_limit
from raydet.inference.sources import open_model
from raydet.inference.training_images import mark_training_images
from raydet.job import jobfile
from raydet.job.schema import Job
from raydet.model import gpu
from raydet.model.tasks import label_map_tasks
from raydet.preflight import run_folder
from raydet.preflight.earlier import EarlierRun
from raydet.preflight.resolve import Resolver
from raydet.preflight.try_out import try_out
from raydet.store.lock import LeaseLost, exclusive
from raydet.store.outputs import Outputs
from raydet.store.result import RunResult
from raydet.store.run import require_ours, set_aside
from raydet.store.sweep import SweepResult
from raydet.tracking import logs
from raydet.tracking.console import Screen, printable
from raydet.tracking.progress import RunProgress, counting, live
from raydet.utils import paths
from raydet.utils.errors import InputError, Interrupted, counted, some


def train(job: Job, *, fresh: bool = False, callbacks: Sequence[Any] = ()) -> RunResult:
    """Trains the job, or resumes it, or returns the result that its folder already holds.

    With `fresh`, the folder is set aside and the run starts over. Ctrl-C saves, then raises KeyboardInterrupt.
    `callbacks` are Ray Train's `UserCallback`s.
    """
    if callbacks and job.scaling.workers == 0:
        raise InputError("callbacks are run by Ray Train, so scaling.workers cannot be 0. Use 1 or more.")
    job, screen = jobfile.make_absolute(job).model_copy(update={"sweep": None}), Screen()
    connect.require_lasting_storage(job)
    in_process = job.scaling.workers == 0
    with logs.quiet(keep_stdout=in_process), ExitStack() as stack:
        require_ours(job.folder, "run.json")
        resolved = Resolver()(job, None if fresh else EarlierRun.read(job.folder))
        check = stack.enter_context(exclusive(job.folder))
        if not fresh and (result := run_folder.finished_result(resolved, screen.warn)):
            screen.say(f"{job.folder} is already finished. Use --fresh to start over, or raise training.steps.")
            screen.result(result)
            return result
        notes = _check_this_machine(job)
        tried = try_out(resolved, notes.append, with_weights=fresh or not run_folder.can_resume(job))
        resolved = resolved.on(stack.enter_context(_room_for(resolved.job)))
        tried.require_device(resolved.job)

        run_folder.describe(resolved, screen, notes)
        if fresh and (old := set_aside(job.folder, "run.json")):
            screen.say(f"The old run is now {old}")
        spec = run_folder.open_run(resolved, tried, screen.warn)
        stack.enter_context(logs.log_to(job.folder))
        progress = RunProgress(screen, resolved.steps, resolved.job.evaluation.best.metric)
        try:
            with live(screen, progress.render, wanted=not in_process) as progress.redraws:
                status, ray_result = launch("train", spec, resolved.datasets, progress, check, callbacks)
                if status == "interrupted":
                    screen.say("Saved. The same command resumes.")
                    raise Interrupted
        except BaseException as error:
            if not isinstance(error, LeaseLost):
                run_folder.record_failure(job.folder, error)
            raise
        result = replace(run_folder.conclude(job.folder), ray_result=ray_result)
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
) -> SweepResult:
    """Runs or resumes the job's `sweep` section.

    `space` adds dotted keys with Tune's own domains, such as `tune.loguniform`. A Tune `searcher` or `scheduler`
    takes the place of `sweep.search` or `sweep.scheduler`. `callbacks` are Tune's.
    """
    from raydet.cluster.sweep.driver import run_sweep

    return run_sweep(jobfile.make_absolute(job), fresh, space or {}, searcher, scheduler, callbacks)


def evaluate(
    run: str | os.PathLike[str] | Job, overrides: jobfile.Overrides = (), weights: str | None = None
) -> dict[str, float]:
    """Scores a run's `best` or `final` weights, or the starting weights of a job or a job file.

    The validation sets are the run's or the job's own, unless `overrides` names others. Returns the scores by name.
    """
    screen = Screen(stderr=True)
    with logs.quiet():
        opened = open_model(run, weights, screen.warn, overrides, for_scoring=True)
        recipe, datasets, spec = opened.recipe, opened.datasets, RunSpec(opened.recipe, opened.weights)
        assert datasets
        for problem in datasets.problems:
            screen.warn(str(problem))
        datasets = mark_training_images(opened, screen.warn)
        batch = {"training.batch_size": None}  # any number of workers can score
        with _room_for(jobfile.override(recipe.job, batch)) as placed:
            recipe.fit(recipe.job.model_copy(update={"scaling": placed.scaling}), recipe.data_metadata)
            return dict(launch("evaluate", spec, datasets, RunProgress(screen, 0, None), lambda: None)[0])


def predict(
    run: str,
    places: Sequence[str],
    out: str,
    threshold: Threshold,
    draw: bool,
    weights: str | None,
    workers: int,
    overwrite: bool = False,
    max_detections: int | None = None,
) -> None:
    """`raydet predict`. With no workers it needs no Ray. Raises at the end if any file could not be read."""
    screen, outputs = Screen(), Outputs(paths.join(os.getcwd(), out), "predict")
    inputs = find_inputs(places)
    files = inputs.files
    names = [*(PartedPrediction.names(files) if workers else ["detections.json"]), "unreadable.txt"]
    if draw:
        require_apart(files, outputs.folder)
        names += [item.drawing for item in files]
    outputs.require_free(names, [item.file for item in files])
    with logs.quiet(), ExitStack() as stack:
        opened = with_limit(open_model(run, weights, screen.warn), max_detections)
        map_tasks = label_map_tasks(opened.recipe.tasks)
        if map_tasks:
            names += map_files.names(files, map_tasks)
            outputs.require_free(names, [item.file for item in files])
        least = thresholds.best_thresholds(run, weights, opened) if threshold == "best" else threshold
        settings = predicting.Settings(least, outputs.folder, draw)
        check = stack.enter_context(exclusive(outputs.path("detections"))) if workers else lambda: None
        parted = PartedPrediction(opened, files, settings) if workers else None
        if overwrite:
            outputs.remove_earlier()
        elif not (parted and parted.goes_on()) and (aside := outputs.set_earlier_aside()):
            screen.say(f"The earlier results are now in {aside}")
        stack.enter_context(outputs.writing(names))
        if map_tasks:
            map_files.write_classes(outputs.folder, SegmentNames(opened.recipe.data_metadata))
        advance = stack.enter_context(counting(screen, len(files), "files"))
        if parted:
            outcome = parted.run(workers, advance, check)
        else:
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
            outcome = predicting.write_json(Predictor(opened, device), files, settings, advance)
        paths.remove(listed := outputs.path("unreadable.txt"))
        if outcome.unreadable:
            lines = "".join(f"{printable(line)}\n" for line in outcome.unreadable)
            paths.write_bytes(listed, lines.encode(errors="replace"))
    _say_what_was_predicted(screen, inputs, outcome, outputs.path("detections" if workers else "detections.json"))
    if map_tasks:
        screen.say(f"Label maps: {' and '.join(map(outputs.path, map_tasks))}")
    if outcome.unreadable:
        raise InputError("\n".join([*outcome.unreadable[:20], f"{listed} lists all that could not be read."]))


def _say_what_was_predicted(screen: Screen, inputs: Inputs, outcome: predicting.Outcome, result: str) -> None:
    kind = "file" if any(item.is_video for item in inputs.files) else "image"
    read = len(inputs.files) - len(outcome.unreadable)
    screen.say(f"{counted(outcome.detections, 'detection')} in {counted(read, kind)}: {result}")
    if inputs.passed_over:
        kinds = some((f"{count:,} {suffix}" for suffix, count in inputs.passed_over.most_common()), 10)
        screen.say(f"Passed over, as neither image nor video: {counted(inputs.passed_over.total(), 'file')} ({kinds}).")
    if outcome.at_the_limit:
        screen.warn(
            f"{counted(outcome.at_the_limit, 'image')} reached the model's limit on detections, so others above the "
            "threshold may be cut off. Raise it with --max-detections."
        )


def _check_this_machine(job: Job) -> list[str]:
    """On a cluster, each worker checks its own machine instead."""
    trains_here = job.scaling.workers == 0 or connect.will_be_local()
    return gpu.check_builds(job.scaling.gpus_per_worker, gpu.machine_has_gpu()) if trains_here else []


@contextmanager
def _room_for(job: Job) -> Iterator[Job]:
    """Connects to Ray, unless the job needs none, and yields the job with its workers decided."""
    if job.scaling.workers == 0:
        yield place(job, Capacity.of_this_machine())
        return
    if connect.will_be_local():
        place(job, Capacity.of_this_machine())  # a refusal need not wait for Ray to start
    with connect.connected():
        yield place(job, Capacity.of_the_cluster())
