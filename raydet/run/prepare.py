"""The start of a run, however it is launched: `resolve_job`, `finished_result`, `prepare_run` and `open_run`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from raydet.engine.spec import RunSpec
from raydet.job.schema import Job, Scaling
from raydet.run import run_folder
from raydet.run.dry_run import dry_run
from raydet.run.earlier import EarlierRun
from raydet.run.resolve import ResolvedJob, Resolver, inherited_classes
from raydet.store.run import require_ours
from raydet.utils.errors import InputError


@dataclass(frozen=True)
class ResolvedRun:
    """A job that has been tried out. All that can change its result is settled, apart from its workers."""

    resolved: ResolvedJob  # its builder has the traits that the dry run found
    weights: bytes | None  # the starting ones; None where a checkpoint is there to resume from
    notes: tuple[str, ...]  # for the user


def resolve_job(job: Job, fresh: bool = False) -> ResolvedJob:
    """Reads the job's config and data. Unless it is `fresh`, it goes on with what its folder has settled."""
    require_ours(job.folder, "run.json")
    return Resolver()(job, None if fresh else EarlierRun.read(job.folder))


def prepare_run(resolved: ResolvedJob, fresh: bool = False, was_tried: bool = False) -> ResolvedRun:
    """Tries the model out, and loads its starting weights. `was_tried` if a sweep has tried these settings already."""
    notes: list[str] = []
    traits = resolved.builder.traits
    # Only a project's own parts can have been switched off by an earlier dry run.
    may_skip = was_tried and not (traits.has_evaluator or traits.has_test_augmentation)
    with_weights = fresh or not run_folder.can_resume(resolved.job)
    tried = dry_run(resolved, notes.append, with_weights, skip_if_stock=may_skip)
    resolved = replace(resolved, builder=resolved.builder.with_traits(tried.traits))
    return ResolvedRun(resolved, tried.weights, tuple(notes))


def placed(run: ResolvedRun, scaling: Scaling) -> ResolvedRun:
    """The run with its workers decided. Refuses those that cannot train its model."""
    builder = run.resolved.builder
    if builder.traits.needs_gpu and not scaling.gpus_per_worker:
        config = builder.job.model.config
        raise InputError(f"{config} has deformable convolutions, which detectron2 trains on GPUs only.")
    builder = replace(builder, job=builder.job.model_copy(update={"scaling": scaling}))
    return replace(run, resolved=replace(run.resolved, builder=builder))


def open_run(run: ResolvedRun, warn: Callable[[str], None] = print) -> RunSpec:
    """Writes the files that describe the run, and returns what its workers need. The caller holds the folder's lock."""
    job = run.resolved.job
    record = run_folder.write_description(run.resolved, resumes=run.weights is None, warn=warn)
    return RunSpec(
        run.resolved.builder,
        run.weights,
        record.id,
        record.validation,
        inherited_classes=inherited_classes(str(job.model.weights)) if run.weights else (),
        **run_folder.logins(job),
    )
