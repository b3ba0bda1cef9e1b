"""Writes the files that describe a run, before its first step and at each resume."""

import hashlib
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raydet.job import jobfile, roles
from raydet.reporting.summary import overview_of
from raydet.run.checksums import checksums, describe_changes
from raydet.run.kept_labels import write_labels
from raydet.run.resolve import ResolvedJob
from raydet.store.image_record import ImageRecord
from raydet.store.result import RunResult, git_commit, library_versions
from raydet.store.run import ResolvedRun, differences
from raydet.store.seen import write_seen
from raydet.store.weights import keep_aside
from raydet.utils import paths
from raydet.utils.errors import InputError


def write_description(
    resolved: ResolvedJob, sampling: dict[str, Any], resumes: bool, warn: Callable[[str], None]
) -> ResolvedRun:
    """Returns the run as run.json now has it, with its `sampling` summary. The caller holds the folder's lock."""
    folder = resolved.job.folder
    datasets = resolved.datasets
    before = ResolvedRun.read(folder)
    result = RunResult.read(folder)
    run = replace(
        resolved.run,
        id=before.id if before else uuid.uuid4().hex[:12],
        validation=hashlib.sha256(repr(resolved.run.validation_parts).encode()).hexdigest()[:16],
        sampling=sampling,
        checksums=checksums(resolved.job),
    )
    if before and resumes:
        if not differences(before, run, roles.changes_validation):
            run = replace(run, validation=before.validation)  # the best so far was stored under this name
        if changes := describe_changes(before.checksums, run.checksums):
            warn(changes)
    if before:
        goes_further = bool(result and result.is_over and result.step < resolved.steps)
        _keep_earlier_weights(folder, resumes, goes_further, warn)
        paths.remove(paths.join(folder, "report.html"))  # it is written again at the end
    # The next round of an audit may overwrite the user's decisions, so the run's own job names copies of them.
    copies = dict(file.stored_copy() for file in datasets.corrections.files)
    data = resolved.job.data.model_copy(update={"corrections": tuple(paths.join(folder, name) for name in copies)})
    job = resolved.job.model_copy(update={"data": data})
    files = resolved.builder.files() | copies | {"job.yaml": jobfile.dump_job(job).encode()}
    assert datasets.train_fingerprint
    try:
        run.write(folder)
        overview_of(resolved.job, resolved.builder, datasets).write(folder)
        write_seen(folder, datasets.seen.as_document())
        ImageRecord(datasets.held_out, datasets.left_out, datasets.train_fingerprint.pixels).write(folder)
        write_labels(folder, datasets, resumes)
        for name, content in files.items():
            paths.write_bytes(paths.join(folder, name), content)
        replace(
            result if result and resumes else RunResult(folder),
            status="running",
            reason=None,
            failed_on=None,
            classes=list(datasets.classes),
            versions=library_versions(),
            git_commit=git_commit(),
        ).write()
    except OSError as error:
        raise InputError(f"storage: {folder} cannot be written to: {error}") from None
    return run


def _keep_earlier_weights(folder: str, resumes: bool, goes_further: bool, warn: Callable[[str], None]) -> None:
    """Those of an attempt that never reached a checkpoint, and the final ones of a run that is made longer."""
    if resumes:
        to_keep = ["final"] if goes_further else []
    else:
        to_keep = ["best", "final"]
        paths.remove(paths.join(folder, "analysis.json"))
        paths.remove(paths.join(folder, "validation.npz"))
    for which in to_keep:
        if kept := keep_aside(folder, which, copy=resumes):
            warn(f"The earlier model_{which}.pth is kept as {kept}.")
