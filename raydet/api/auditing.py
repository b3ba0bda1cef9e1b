"""`raydet audit`."""

import os
from collections.abc import Sequence

import numpy as np

from raydet.api.evaluating import evaluation_of, looking_at_scored_images
from raydet.api.folds import train_folds, without_validation
from raydet.cluster.first_look import looking_at_images
from raydet.data.validation import val_fingerprint
from raydet.evaluation.audit import find_label_errors
from raydet.evaluation.kept import KeptEvaluation
from raydet.evaluation.scoring import Detections
from raydet.inference.saved_run import SavedRun
from raydet.inference.sources import OpenedModel, is_job, open_model
from raydet.job import jobfile
from raydet.job.schema import Job
from raydet.reporting import logs
from raydet.reporting.audit_files import LIKELY, NAMES, Audited, write_audit
from raydet.reporting.console import Screen
from raydet.run.resolve import Resolver
from raydet.store.outputs import Outputs
from raydet.tasks.choosing import require_object_task
from raydet.utils import paths
from raydet.utils.errors import InputError, counted

_FOLDS = 3


def audit(
    source: str | os.PathLike[str] | Job,
    overrides: jobfile.Overrides = (),
    *,
    folds: int | None = None,
    out: str | os.PathLike[str] | None = None,
    test: bool = False,
    fresh: bool = False,
) -> str:
    """Ranks likely label errors, and returns the folder that it wrote them to.

    For a run they are in its validation and test sets. For a job they are in its training sets: it is trained `folds`
    times, and each image is judged by the model that never saw it. That resumes, unless it is `fresh`.
    """
    screen = Screen()
    overrides = jobfile.as_mapping(overrides)
    if is_job(source):
        job = jobfile.override(source, overrides) if isinstance(source, Job) else jobfile.load_job(source, overrides)
        job = jobfile.make_absolute(job)
        name, home = job.name, paths.join(job.storage, f"{job.name}-audit")
    else:
        assert not isinstance(source, Job)
        if folds:
            raise InputError(f"--folds trains a job, and {source} is a run. Name its job.yaml, or leave --folds out.")
        place = SavedRun.open(source).place
        name, home = paths.name(place), paths.join(place if paths.is_folder(place) else os.getcwd(), "audit")
    outputs = Outputs(paths.join(os.getcwd(), os.fspath(out)) if out else home, "audit")
    outputs.require_free(NAMES)
    if is_job(source):
        runs = _fold_runs(job, folds or _FOLDS, home, fresh, screen)
        sets = [item for run in runs for item in _audit_sets(run, (), False, screen)]
    else:
        sets = _audit_run(place, overrides, screen)
    likely = write_audit(outputs, name, sets)
    kinds = ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in likely.most_common()) or "none"
    images = counted(sum(len(item.records) for item in sets), "image")
    screen.say(f"Findings with a score from {LIKELY}, in {images}: {kinds}. They are a model's doubts.", "bold")
    for file in NAMES:
        screen.say(f"  {outputs.path(file)}")
    return outputs.folder


def _audit_run(place: str, overrides: jobfile.Overrides, screen: Screen) -> list[Audited]:
    data = jobfile.override(SavedRun.open(place).job, overrides).data
    has_val = bool(data.val or data.fold) or any(entry.holdout for entry in data.train)
    sets = _audit_sets(place, overrides, False, screen) if has_val or not data.test else []
    return sets + (_audit_sets(place, overrides, True, screen) if data.test else [])


def _audit_sets(place: str, overrides: jobfile.Overrides, on_test: bool, screen: Screen) -> list[Audited]:
    with logs.quiet(), looking_at_scored_images(place, overrides, screen):
        opened = open_model(place, None, screen.warn, overrides, for_scoring=True, on_test=on_test)
        assert opened.datasets
        _require_boxes(opened.traits.tasks)
        found = None if overrides else _kept_rows(opened)
        if found is None:
            found = [scored.detections.rows for scored in evaluation_of(opened, screen).sets]
    sets = []
    for val, rows in zip(opened.datasets.val, found, strict=True):
        if trained := int(val.leakage.was_trained.sum()):
            images = counted(trained, "training image")
            screen.warn(f"{val.name} has {images}. A model does not doubt the labels that it has learnt: use --folds.")
        if val.leakage.left_out:
            images = counted(val.leakage.left_out, "image")
            screen.warn(f"The audit leaves out {images} of {val.name} that the weights had seen.")
        matches = opened.scoring_rules.scorer(val).matches(Detections(rows), "bbox")
        sets.append(Audited(val.name, val.records, rows, find_label_errors(val.records, rows, matches)))
    return sets


def _require_boxes(tasks: Sequence[str]) -> None:
    require_object_task(tasks, "An audit is of boxes, and this model predicts only label maps.")


def _kept_rows(opened: OpenedModel) -> list[np.ndarray] | None:
    """The run's own detections, if they are of these weights and of these very images."""
    assert opened.run and opened.datasets
    run, sets = opened.run, opened.datasets.val
    kept = KeptEvaluation.read(run.place) if paths.is_folder(run.place) else None
    if not kept or kept.step != opened.about["step"]:
        return None
    is_same = val_fingerprint(sets, opened.builder.needs).items() <= run.record.validation_parts.items()
    return [item.rows for item in kept.sets] if is_same else None


def _fold_runs(job: Job, folds: int, folder: str, fresh: bool, screen: Screen) -> list[str]:
    if folds < 2:
        raise InputError("--folds must be 2 or more, so that each image has a model that never saw it.")
    job = without_validation(job)
    with logs.quiet(), looking_at_images(job, screen):
        whole = Resolver()(job)
    _require_boxes(whole.traits.tasks)
    job = jobfile.override(job, {"data.classes": list(whole.datasets.classes)})
    return train_folds(job, folds, folder, fresh, screen)
