"""Decides whether a run starts, resumes or is done, and writes the files that describe it."""

import uuid
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from raydet.data import sampling
from raydet.engine.spec import RunSpec
from raydet.job import jobfile
from raydet.job.schema import Job
from raydet.preflight.checksums import checksums, describe_changes
from raydet.preflight.resolve import Resolved
from raydet.preflight.try_out import TryOut
from raydet.store import run as run_files
from raydet.store.checkpoints import Checkpoints
from raydet.store.result import RunResult, git_commit, library_versions
from raydet.store.run import RunRecord
from raydet.store.weights import keep_aside
from raydet.tracking.console import Screen
from raydet.tracking.loggers import tracker_environment, wandb_run
from raydet.utils import paths, revisions
from raydet.utils.errors import InputError


def revision_of(folder: str) -> int:
    """The rules of the run in this folder, or today's if it has not saved a step."""
    record, result = RunRecord.read(folder), RunResult.read(folder)
    has_begun = Checkpoints(folder).newest_step() or (result and result.step)
    return record.revision if record and has_begun else revisions.CURRENT


def can_resume(job: Job) -> bool:
    return Checkpoints(job.folder).newest_sound(lambda warning: None) is not None  # the workers report a damaged one


def describe(resolved: Resolved, screen: Screen, notes: list[str]) -> None:
    """What a run starts by printing."""
    job, datasets = resolved.job, resolved.datasets
    screen.job(job, {val.name: len(val.records) for val in datasets.val}, resolved.eval_steps)
    screen.sampling(sampling.summarise(datasets.train, resolved.weights))
    warn_of(resolved, screen, notes)


def warn_of(resolved: Resolved, screen: Screen, notes: list[str]) -> None:
    job = resolved.job
    for warning in [*resolved.datasets.problems, *notes]:
        screen.warn(str(warning))
    if resolved.recipe.revision < revisions.CURRENT:
        screen.warn(
            "This began under an earlier release, and keeps its defaults, its reading of the data and its pixel "
            "scaling. A new run could differ: docs/run-folder.md says how."
        )
    if wandb_run.choose_mode(job.wandb, _wandb_key(job)) == "offline":
        cause = "" if job.wandb.mode == "offline" or _wandb_key(job) else ", as there is no login"
        screen.say(f"wandb logs offline{cause}. `wandb sync` can send the run's wandb folder later.")


def _wandb_key(job: Job) -> str | None:
    return wandb_run.api_key() if job.wandb.mode in ("auto", "online") else None


def finished_result(resolved: Resolved, say: Callable[[str], None]) -> RunResult | None:
    """The result, if the folder holds this job trained to its end. Refuses a folder that holds another job."""
    folder = resolved.job.folder
    run_files.require_ours(folder, "run.json")
    record, saved = RunRecord.read(folder), Checkpoints(folder).newest_step()
    result = RunResult.read(folder)
    if record is None or not (saved or (result and result.step)):
        return None
    run_files.require_same(folder, record.identity, resolved.identity)
    earlier = jobfile.load_job(paths.join(folder, "job.yaml"))
    if saved >= resolved.steps and (saved, saved) != (resolved.steps, earlier.training.steps):
        raise InputError(f"{folder} is already at step {saved}. Raise training.steps above that, or use --fresh.")
    if result is None or not _is_over(result, earlier, resolved):
        if result and result.status == "finished" and not saved:
            raise InputError(f"{folder} has no checkpoint to go on from. Name it in model.weights of a new run.")
        if result and not saved:
            raise InputError(
                f"{folder} had reached step {result.step:,}, and its checkpoints are gone. Put `checkpoints` back to "
                "resume; or start a run of another `name` with model.weights set to this folder; or use --fresh, "
                "which keeps this folder under another name."
            )
        return None
    if record.validation != resolved.datasets.val_fingerprint:
        say(f"The validation data has changed since these scores. For new ones: raydet eval {folder}")
    return result


def _is_over(result: RunResult, earlier: Job, resolved: Resolved) -> bool:
    if result.reason == "patience":
        return earlier.evaluation.best == resolved.job.evaluation.best
    return result.status == "finished" and result.step == resolved.steps


def open_run(resolved: Resolved, tried: TryOut, warn: Callable[[str], None] = print) -> RunSpec:
    """Writes the files that describe the run. The caller holds the folder's lock."""
    job, recipe, folder = resolved.job, resolved.recipe, resolved.job.folder
    resumes = tried.weights is None
    earlier, result = RunRecord.read(folder), RunResult.read(folder)
    now = checksums(job, resolved.datasets.train)
    if earlier:
        if resumes and (changes := describe_changes(earlier.checksums, now)):
            warn(changes)
        _keep_earlier_weights(folder, resumes, bool(result and result.status in ("finished", "stopped")), warn)
        paths.remove(paths.join(folder, "report.html"))  # it is written again at the end
    files = recipe.files()
    record = RunRecord(
        id=earlier.id if earlier else uuid.uuid4().hex[:12],
        config=next(iter(files)),
        facts=asdict(recipe.data_metadata),
        sampling=sampling.summarise(resolved.datasets.train, resolved.weights),
        identity=resolved.identity,
        validation=resolved.datasets.val_fingerprint,
        revision=recipe.revision,
        tasks=list(recipe.tasks),
        checksums=now,
    )
    try:
        record.write(folder)
        for name, content in (files | {"job.yaml": jobfile.dump_job(job).encode()}).items():
            paths.write_bytes(paths.join(folder, name), content)
        replace(
            result if result and resumes else RunResult(folder),
            status="running",
            reason=None,
            classes=recipe.data_metadata.classes,
            versions=library_versions(),
            git_commit=git_commit(),
        ).write()
    except OSError as error:
        raise InputError(f"storage: {folder} cannot be written to: {error}") from None
    return RunSpec(recipe, tried.weights, record.id, needs_dry_run=tried.needs_dry_run, **logins(job))


def logins(job: Job) -> dict[str, Any]:
    """The fields of `RunSpec` that hold this process's settings for the trackers. They must never be stored."""
    key = _wandb_key(job)
    return {
        "environment": tracker_environment() | ({"WANDB_BASE_URL": wandb_run.base_url()} if key else {}),
        "wandb_key": key,
    }


def _keep_earlier_weights(folder: str, resumes: bool, had_ended: bool, warn: Callable[[str], None]) -> None:
    """Those of an attempt that never reached a checkpoint, and the final ones of a run that is made longer."""
    if not resumes:
        paths.remove(paths.join(folder, "analysis.json"))
    for which in ("final",) * had_ended if resumes else ("best", "final"):
        if kept := keep_aside(folder, which, copy=resumes):
            warn(f"The earlier model_{which}.pth is kept as {kept}.")


def record_failure(folder: str, error: BaseException) -> None:
    status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
    try:
        result = RunResult.read(folder)
        if result and result.status == "running":
            replace(result, status=status, reason=str(error) or None).write()  # type: ignore[arg-type]
    except OSError:
        pass  # the storage may be what failed, and the first error says so


def conclude(folder: str) -> RunResult:
    from raydet.tracking.report import write_report  # matplotlib is slow to import, and the workers never need it

    write_report(folder)
    result = RunResult.read(folder)
    assert result
    return result
