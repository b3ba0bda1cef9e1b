"""`raydet audit`."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydet.api.evaluating import evaluation_of, looking_at_scored_images, warn_of_the_scored_data
from raydet.api.folds import train_folds, without_validation
from raydet.cluster.first_look import looking_at_images
from raydet.data.checks.problems import raise_fatal
from raydet.data.corrections.applying import UNMATCHED
from raydet.data.corrections.decisions import Listed, in_force, read_decisions
from raydet.data.datasets import load
from raydet.data.validation import val_fingerprint
from raydet.evaluation.audit import WEAK_AP, ap_by_label, findings_in, without_rejected
from raydet.evaluation.kept import KeptEvaluation
from raydet.evaluation.scoring import Detections, Scored
from raydet.inference.saved_run import SavedRun
from raydet.inference.sources import OpenedModel, Source, is_job, open_model
from raydet.job import jobfile
from raydet.job.schema import Data, Job
from raydet.reporting import logs, review_files
from raydet.reporting.audit_files import LIKELY, NAMES, Audited, write_audit
from raydet.reporting.audit_page import Review
from raydet.reporting.console import Screen
from raydet.run.resolve import Resolver
from raydet.store import warning_record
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

    The labels are read with `data.corrections`, and the findings that were rejected there are left out.

    Args:
        source: A run, to audit its validation sets. Or a job or a job file, to audit its training sets by
            cross-validation, so that each image is judged by a model that never saw it.
        overrides: As for `load_job`.
        folds: How many models a job is trained as. By default 3.
        out: The folder to write to. By default `audit` in the run's folder, or `<name>-audit` in the job's `storage`.
        test: Whether to audit a run's test sets too.
        fresh: Whether to train the folds again, and not resume them.
    """
    screen = Screen()
    overrides = jobfile.as_mapping(overrides)
    if is_job(source):
        if test:
            raise InputError("--test needs a run, whose model judges the test set. Train the job, and audit its run.")
        job = jobfile.override(source, overrides) if isinstance(source, Job) else jobfile.load_job(source, overrides)
        job = jobfile.make_absolute(job)
        name, home = job.name, paths.join(job.storage, f"{job.name}-audit")
        identity = home
    else:
        assert not isinstance(source, Job)
        if folds:
            raise InputError(f"--folds trains a job, and {source} is a run. Name its job.yaml, or leave --folds out.")
        saved = SavedRun.open(source)
        job = jobfile.override(saved.job, overrides)
        place = saved.place
        name, home = paths.name(place), paths.join(place if paths.is_folder(place) else os.getcwd(), "audit")
        identity = saved.record.id or place
    outputs = Outputs(paths.join(os.getcwd(), os.fspath(out)) if out else home, "audit")
    outputs.require_free([*NAMES, *review_files.NAMES])
    earlier = in_force([read_decisions(file) for file in job.data.corrections])
    if is_job(source):
        screen.recall(job.folder)
        runs = _fold_runs(job, folds or _FOLDS, home, fresh, screen)
        latest = {"data.corrections": list(job.data.corrections)}  # the folds may be older
        judged = [item for run in runs for item in _audit_sets(run, latest, False, screen)]
        warning_record.add_pending(job.folder, screen.standing_warnings)
    else:
        judged = _audit_run(place, job.data, overrides, test, screen)

    sets = [item.audited for item in judged]
    weakness = _weakness(np.concatenate([item.ap_by_label for item in judged]))
    next_steps = _next_steps(_command(source, overrides, folds, out, test), bool(earlier))
    review = Review(identity, weakness, [item.entry for item in earlier], next_steps)
    stated = review_files.as_stated(job.data, sets)
    likely = write_audit(outputs, name, sets, review, stated)
    for_tools = review_files.write_review(outputs, stated, sets, screen.warn)
    if weakness:
        screen.say(weakness, "bold yellow")
    kinds = ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in likely.most_common()) or "none"
    images = counted(sum(len(item.records) for item in sets), "image")
    screen.say(f"Audited {images}. Possible label errors with a score of {LIKELY} or more: {kinds}.", "bold")
    if rejected := sum(item.rejected for item in judged):
        screen.say(f"Left out, as you have rejected them: {counted(rejected, 'finding')}.")
    for file in [*NAMES, *for_tools]:
        screen.say(f"  {outputs.path(file)}")
    _warn_of_unused_decisions(outputs.path("decisions.json"), earlier, screen)
    if any(item.findings for item in sets):
        screen.say("Next: open audit.html, and accept or reject each finding with one key.")
        for sentence, line in next_steps:
            screen.say(f"  {sentence} {line}".rstrip())
    return outputs.folder


@dataclass(frozen=True)
class _Judged:
    audited: Audited
    ap_by_label: np.ndarray
    rejected: int  # findings that were left out


def _audit_run(place: str, data: Data, overrides: Mapping[str, Any], test: bool, screen: Screen) -> list[_Judged]:
    if data.test and not data.has_validation and not test:
        raise InputError(f"{place} has no validation data. To audit its test set, add --test.")
    if not test:
        return _audit_sets(place, overrides, False, screen)
    on_test = _audit_sets(place, overrides, True, screen)  # first, as it fails where there is none
    on_val = _audit_sets(place, overrides, False, screen) if data.has_validation else []
    return on_val + on_test


def _audit_sets(place: str, overrides: Mapping[str, Any], on_test: bool, screen: Screen) -> list[_Judged]:
    with logs.quiet(), looking_at_scored_images(place, overrides, screen):
        opened = open_model(place, None, screen.warn, overrides, for_scoring=True, on_test=on_test)
        assert opened.datasets
        _require_boxes(opened.traits.tasks)
        found = _kept_detections(opened) if overrides.keys() <= {"data.corrections"} else None
        if found is None:
            found = [scored.detections for scored in evaluation_of(opened, screen).sets]
        else:  # scoring does this too
            warn_of_the_scored_data(opened, screen)
    if opened.builder.needs.label_maps:
        warning = "This model also learns from label maps, so data.corrections cannot apply findings for it."
        screen.warn_once([warning], opened.run_folder)
    sets = []
    for val, detections in zip(opened.datasets.val, found, strict=True):
        if trained := int(val.leakage.was_trained.sum()):
            images = counted(trained, "training image")
            screen.warn(f"{val.name} has {images}. A model misses errors in labels that it has learnt: use --folds.")
        if val.leakage.left_out:
            images = counted(val.leakage.left_out, "image")
            screen.warn(f"The audit leaves out {images} of {val.name} that the weights had seen.")
        scored = Scored(opened.scoring_rules.scorer(val), detections, opened.scoring_rules.main_task)
        rows, matches = detections.rows, scored.box_matches
        findings = findings_in(scored)
        still_open = without_rejected(findings, val.records, rows, opened.datasets.corrections.rejected, scored.rotated)
        audited = Audited(val.name, val.records, rows, still_open, scored.rotated)
        sets.append(_Judged(audited, ap_by_label(matches), len(findings) - len(still_open)))
    return sets


def _weakness(ap_of_labels: np.ndarray) -> str | None:
    if not len(ap_of_labels) or ap_of_labels.mean() >= WEAK_AP:
        return None
    return (
        f"This model is too weak to judge your labels: its box AP on them is {ap_of_labels.mean():.1f}, "
        "weighted by class frequency.\n"
        f"Below {WEAK_AP}, most findings are the model's own mistakes. Train it for longer, and audit again."
    )


def _command(source: Source, overrides: Mapping[str, Any], folds: int | None, out: object, test: bool) -> str:
    """The one that repeats this audit, less its `data.corrections`."""
    words = ["raydet", "audit", "JOB.yaml" if isinstance(source, Job) else os.fspath(source)]
    for key, value in overrides.items():
        if not key.startswith("data.corrections"):
            words.append(f"{key}={json.dumps(value, default=str)}")
    for flag, value in {"--folds": folds, "--out": out}.items():
        if value:
            words += [flag, str(value)]
    return shlex.join([*words, "--test"] if test else words)


def _next_steps(command: str, has_earlier: bool) -> list[tuple[str, str]]:
    saving = "Save decisions.json, and put it beside your job file. Your label files are never changed."
    if has_earlier:
        saving += " It has the earlier rounds' decisions too, so it can replace their files."
    return [
        (saving, ""),
        ("Add this to the job's data section, and train under a new name:", "corrections: [decisions.json]"),
        ("For the findings that are still open:", f"{command} data.corrections=decisions.json"),
    ]


def _warn_of_unused_decisions(file: str, earlier: Sequence[Listed], screen: Screen) -> None:
    """Those that were saved into the audit's folder are not read unless they are named."""
    with suppress(InputError):
        if {item.decision for item in in_force([read_decisions(file)])} - {item.decision for item in earlier}:
            screen.warn(f"{file} has decisions that this audit does not know. Name it in data.corrections.")


def _require_boxes(tasks: Sequence[str]) -> None:
    require_object_task(tasks, "An audit is of boxes, and this model predicts only label maps.")


def _kept_detections(opened: OpenedModel) -> list[Detections] | None:
    """The run's own, if they are of these weights and of these very images. A run keeps only upright boxes."""
    assert opened.run and opened.datasets
    run, sets = opened.run, opened.datasets.val
    needs = opened.builder.needs
    kept = KeptEvaluation.read(run.place) if paths.is_folder(run.place) and not needs.is_rotated else None
    if not kept or kept.step != opened.about["step"]:
        return None
    checksums = val_fingerprint(sets, needs)
    has_unlabelled = run.data_metadata.has_unlabelled or any(val.records.has_unlabelled for val in sets)
    # Other labels give the same detections, unless a mapper reads them or they say which classes are scored.
    if not needs.own_mapper and not has_unlabelled:
        checksums = {"pixels": checksums["pixels"]}
    is_same = checksums.items() <= run.record.validation_parts.items()
    return [Detections(item.rows) for item in kept.sets] if is_same else None


def _fold_runs(job: Job, folds: int, folder: str, fresh: bool, screen: Screen) -> list[str]:
    if folds < 2:
        raise InputError("--folds must be 2 or more, so that each image has a model that never saw it.")
    scored = {"val": job.data.val, "test": job.data.test}
    job = without_validation(job)
    with logs.quiet(), looking_at_images(job, screen):
        whole = Resolver().despite_problems(job)
        raise_fatal(problem for problem in whole.datasets.problems if problem.kind != UNMATCHED)
        if any(problem.kind == UNMATCHED for problem in whole.datasets.problems):
            # Those decisions may be on the sets that the folds do without.
            every_set = load(whole.job.data.model_copy(update=scored), whole.builder.needs)
            unmatched = [problem for problem in every_set.problems if problem.kind == UNMATCHED]
            raise_fatal(unmatched)
            screen.warn_once(unmatched, None)
    _require_boxes(whole.traits.tasks)
    job = jobfile.override(job, {"data.classes": list(whole.datasets.classes)})
    return train_folds(job, folds, folder, fresh, screen)
