"""Decides whether a run starts, resumes or is done, and writes the files that describe it."""

import hashlib
import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from raydet.data.sampling import image_weights
from raydet.job import jobfile, keys
from raydet.job.schema import Job
from raydet.loggers import announcements, tracker_environment, wandb_run
from raydet.reporting.console import Screen
from raydet.run.checksums import checksums, describe_changes
from raydet.run.earlier import EarlierRun, training_parts
from raydet.run.resolve import ResolvedJob
from raydet.store import run as run_files
from raydet.store.checkpoints import Checkpoints
from raydet.store.image_record import ImageRecord
from raydet.store.result import RunResult, git_commit, library_versions
from raydet.store.run import RunRecord
from raydet.store.seen import write_seen
from raydet.store.weights import keep_aside
from raydet.utils import paths
from raydet.utils.errors import InputError, some


def can_resume(job: Job) -> bool:
    return Checkpoints(job.folder).newest_sound(lambda warning: None) is not None  # the workers report a damaged one


def describe(resolved: ResolvedJob, screen: Screen, notes: Sequence[str]) -> None:
    """What a run starts by printing."""
    job, datasets = resolved.job, resolved.datasets
    screen.job(job, {val.name: len(val.records) for val in datasets.val}, resolved.eval_steps)
    screen.sampling(image_weights.summarise(datasets.train, resolved.image_weights))
    warn_of(resolved, screen, notes)


def warn_of(resolved: ResolvedJob, screen: Screen, notes: Sequence[str]) -> None:
    job = resolved.job
    for warning in [*resolved.datasets.problems, *notes]:
        screen.warn(str(warning))
    for line in filter(None, [wandb_run.announcement(job.wandb, _wandb_key(job)), *announcements(job)]):
        screen.say(line)


def _wandb_key(job: Job) -> str | None:
    return wandb_run.api_key() if job.wandb.mode in ("auto", "online") else None


def require_same_run(earlier: EarlierRun, resolved: ResolvedJob, settings_may_differ: bool = False) -> list[str]:
    """Refuses other settings or other training data. Returns the kinds of fault that only today's reading mends."""
    stored = keys.fixed_defaults() | earlier.record.identity
    data_first = stored["the classes"] != list(resolved.datasets.classes) and not resolved.job.data.classes
    if data_first and earlier.record.training["boxes"] != training_parts(resolved.datasets)["boxes"]:
        earlier.require_same_training_data(resolved.datasets)  # a new class is new data, and has its ways on
    if not settings_may_differ:
        run_files.require_same(earlier.folder, stored, resolved.identity, resolved.builder.config.is_library_key)
    return earlier.require_same_training_data(resolved.datasets)


def finished_result(resolved: ResolvedJob, say: Callable[[str], None]) -> RunResult | None:
    """The result, if the folder holds this job trained to its end. Refuses a folder that holds another job."""
    folder = resolved.job.folder
    run_files.require_ours(folder, "run.json")
    if not (earlier := EarlierRun.read(folder)):
        return None
    result, saved = earlier.result, Checkpoints(folder).newest_step()
    mended = require_same_run(earlier, resolved)
    if saved >= resolved.steps and (saved, saved) != (resolved.steps, earlier.job.training.steps):
        raise InputError(f"{folder} is already at step {saved}. Raise training.steps above that, or use --fresh.")
    if result is None or not _is_over(result, earlier.job, resolved):
        if result and result.status == "finished" and not saved:
            raise InputError(f"{folder} has no checkpoint to go on from. Name it in model.weights of a new run.")
        if result and not saved:
            raise InputError(
                f"{folder} had reached step {result.step:,}, and its checkpoints are gone. Put `checkpoints` back to "
                "resume; or start a run of another `name` with model.weights set to this folder; or use --fresh, "
                "which keeps this folder under another name."
            )
        return None
    if resolved.datasets.val and not earlier.has_same_validation(resolved.validation_parts):
        if not saved:
            raise InputError(f"The validation data has changed since {folder} ended. For scores: raydet eval {folder}")
        say("The validation data has changed since this run ended, so its last weights are scored again.")
        return None
    if mended:
        say(f"An earlier release trained this. Its data is now read better ({some(mended)}), which --fresh would use.")
    return result


def _is_over(result: RunResult, earlier: Job, resolved: ResolvedJob) -> bool:
    if result.reason == "patience":
        return earlier.evaluation.best == resolved.job.evaluation.best
    return result.status == "finished" and result.step == resolved.steps


def write_description(resolved: ResolvedJob, resumes: bool, warn: Callable[[str], None]) -> RunRecord:
    """Writes the files that describe the run. The caller holds the folder's lock."""
    job, builder, folder = resolved.job, resolved.builder, resolved.job.folder
    before, result = RunRecord.read(folder), RunResult.read(folder)
    earlier = EarlierRun.read(folder) if resumes else None
    record = _record_of(resolved, before.id if before else uuid.uuid4().hex[:12], earlier)
    if earlier:
        _say_what_differs(earlier, record, warn)
    if before:
        goes_further = bool(result and result.status in ("finished", "stopped") and result.step < resolved.steps)
        _keep_earlier_weights(folder, resumes, goes_further, warn)
        paths.remove(paths.join(folder, "report.html"))  # it is written again at the end
    files = builder.files()
    try:
        record.write(folder)
        write_seen(folder, resolved.datasets.seen.as_document())
        _images_of(resolved).write(folder)
        for name, content in (files | {"job.yaml": jobfile.dump_job(job).encode()}).items():
            paths.write_bytes(paths.join(folder, name), content)
        replace(
            result if result and resumes else RunResult(folder),
            status="running",
            reason=None,
            classes=builder.data_metadata.classes,
            versions=library_versions(),
            git_commit=git_commit(),
        ).write()
    except OSError as error:
        raise InputError(f"storage: {folder} cannot be written to: {error}") from None
    return record


def _record_of(resolved: ResolvedJob, run_id: str, earlier: EarlierRun | None) -> RunRecord:
    builder, parts = resolved.builder, resolved.validation_parts
    validation = hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
    if earlier and earlier.has_same_validation(parts):
        validation = earlier.record.validation  # the best so far was stored under this name
    inherited = resolved.earlier.record if resolved.earlier else None
    return RunRecord(
        id=run_id,
        config=next(iter(builder.files())),
        facts=asdict(builder.data_metadata),
        sampling=image_weights.summarise(resolved.datasets.train, resolved.image_weights),
        identity=resolved.identity,
        training=training_parts(resolved.datasets),
        validation=validation,
        validation_parts=parts,
        checksums=checksums(resolved.job),
        tasks=list(builder.tasks),
        job_values=inherited.job_values if inherited else {},
        config_values=dict(builder.stored_values),
        merges_case=bool(inherited and inherited.merges_case),
    )


def _images_of(resolved: ResolvedJob) -> ImageRecord:
    datasets = resolved.datasets
    assert datasets.train_fingerprint
    return ImageRecord(datasets.held_out, datasets.left_out, datasets.train_fingerprint.pixels)


def _say_what_differs(earlier: EarlierRun, record: RunRecord, warn: Callable[[str], None]) -> None:
    if changes := describe_changes(earlier.record.checksums, record.checksums):
        warn(changes)
    before, now = earlier.record.training, record.training
    if earlier.record.unmended and before["boxes"] != now["boxes"]:
        warn(
            "This run began under an earlier release. It goes on with today's better reading of its data, as the "
            f"lines above say: {now['images']:,} training images, where it had {before['images']:,}."
        )


def logins(job: Job) -> dict[str, Any]:
    """The fields of `RunSpec` that hold this process's settings for the trackers. They must never be stored."""
    key = _wandb_key(job)
    return {
        "environment": tracker_environment(job) | ({"WANDB_BASE_URL": wandb_run.base_url()} if key else {}),
        "wandb_key": key,
    }


def _keep_earlier_weights(folder: str, resumes: bool, goes_further: bool, warn: Callable[[str], None]) -> None:
    """Those of an attempt that never reached a checkpoint, and the final ones of a run that is made longer."""
    if not resumes:
        paths.remove(paths.join(folder, "analysis.json"))
        paths.remove(paths.join(folder, "validation.npz"))
    to_keep = ["best", "final"]
    if resumes:
        to_keep = ["final"] if goes_further else []
    for which in to_keep:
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
    from raydet.reporting.report import write_report

    write_report(folder)
    result = RunResult.read(folder)
    assert result
    return result
