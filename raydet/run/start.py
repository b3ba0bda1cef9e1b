"""The start of a run, however it is launched: by `raydet train`, in a user's `TorchTrainer`, or as a trial."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raydet.engine.spec import Logins, RunSpec
from raydet.job.schema import Job, Scaling
from raydet.loggers import announcements, tracker_environment, wandb_run
from raydet.reporting.console import Screen
from raydet.run.dry_run import DryRun, dry_run
from raydet.run.earlier import EarlierRun
from raydet.run.end import conclude
from raydet.run.folder import write_description
from raydet.run.inherited import classes_in, inherited_classes
from raydet.run.own_code import require_even_shares
from raydet.run.resolve import ResolvedJob, Resolver
from raydet.run.resume import can_resume, finished_result
from raydet.store import warning_record
from raydet.store.folders import require_ours, set_aside
from raydet.store.result import RunResult
from raydet.utils.errors import InputError


def resolve_job(job: Job, fresh: bool = False) -> ResolvedJob:
    """Reads the job's config and data. Unless it is `fresh`, it goes on with what its folder has settled."""
    require_ours(job.folder, "run.json")
    return Resolver()(job, None if fresh else EarlierRun.read(job.folder))


def start_run(
    resolved: ResolvedJob,
    place: Callable[[Job], Scaling] = lambda job: job.scaling,
    *,
    screen: Screen | None = None,
    fresh: bool = False,
    tried: Callable[[ResolvedJob, bool], DryRun] = dry_run,
    is_taken_over: bool = False,
    logins: Logins | None = None,
) -> RunSpec | RunResult:
    """Checks the run against its folder, makes the dry run, decides its workers, and writes the folder.

    The caller holds the folder's lock. Nothing is written until every check has passed.

    Args:
        resolved: The job and its data.
        place: Decides the job's workers. It is called only if there is something to train.
        screen: Where the run is described. A trial has none, since its sweep describes it.
        fresh: Whether to set the folder aside and start over.
        tried: Makes the dry run, given whether the starting weights are needed, or returns one that was made before.
        is_taken_over: Whether the folder has just got another trial's checkpoint, with other settings on purpose.
        logins: The driver's settings for the trackers, where this process is not the driver.

    Returns:
        What the workers need, or the result if the folder holds this job trained to its end.
    """
    folder = resolved.job.folder
    warn = screen.warn if screen else print
    if not fresh and not is_taken_over and finished_result(resolved, warn):
        return conclude(folder)
    resumes = not fresh and can_resume(folder)
    found = tried(resolved, not resumes)
    scaling = place(resolved.job)
    require_even_shares(resolved.job, resolved.builder.own, scaling)
    if found.traits.needs_gpu and not scaling.gpus_per_worker:
        config = resolved.job.model.config
        raise InputError(f"{config} has deformable convolutions, which detectron2 trains on GPUs only.")
    sampling = resolved.sampling_summary  # before the copy below, which would survey a user's sampler again
    resolved = replace(resolved, traits=found.traits).with_job(resolved.job.model_copy(update={"scaling": scaling}))
    if screen:
        describe(resolved, sampling, screen)
    if fresh and (old := set_aside(folder, "run.json")) and screen:
        screen.say(f"The old run is now {old}")
    run = write_description(resolved, sampling, resumes, warn)
    warnings = [*resolved.datasets.problems, *found.notes]
    if screen:
        screen.warn_once(warnings, folder)
    else:
        warning_record.add(folder, warnings)
    warning_record.drop_pending(folder)
    inherited: tuple[str, ...] = ()
    if not resumes:
        inherited = inherited_classes(classes_in(str(resolved.job.model.weights)), resolved.job)
    return RunSpec(
        resolved.job,
        resolved.builder,
        resolved.traits,
        weights=None if resumes else found.weights,
        image_factors=resolved.image_factors,
        run_id=run.id,
        validation=run.validation,
        inherited_classes=inherited,
        logins=logins or logins_of(resolved.job),
    )


def describe(resolved: ResolvedJob, sampling: dict[str, Any], screen: Screen) -> None:
    """Prints what a run starts by saying: the job, the summary of its `sampling` and its trackers."""
    datasets = resolved.datasets
    screen.job(resolved.job, {val.name: len(val.records) for val in datasets.val}, resolved.eval_steps)
    if not resolved.builder.own.loader:  # which draws the images in its own way
        screen.sampling(sampling)
    announce_trackers(resolved.job, screen)


def announce_trackers(job: Job, screen: Screen) -> None:
    """Says where the run will be logged."""
    for line in filter(None, [wandb_run.announcement(job.wandb, _wandb_key(job)), *announcements(job)]):
        screen.say(line)


def _wandb_key(job: Job) -> str | None:
    return wandb_run.api_key() if job.wandb.mode in ("auto", "online") else None


def logins_of(job: Job) -> Logins:
    """This process's settings for the job's trackers."""
    environment = tracker_environment(job)
    if key := _wandb_key(job):
        environment = environment | {"WANDB_BASE_URL": wandb_run.base_url()}
    return Logins(environment, key)
