"""`raydet report A B`: scores several runs on one set of labels, and writes the page that compares them."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from raydet.api.evaluating import evaluation_of, looking_at_scored_images
from raydet.evaluation import common_scores
from raydet.evaluation.common_scores import CommonScores
from raydet.evaluation.compared_run import ComparedRun, by_age, read_runs
from raydet.evaluation.run_changes import RunChanges
from raydet.inference.common_labels import CommonLabels, NoImagesLeft
from raydet.inference.other_sets import on_other_sets
from raydet.inference.sources import open_model
from raydet.job import jobfile
from raydet.reporting import logs
from raydet.reporting.comparison import Comparison, write_comparison
from raydet.reporting.console import Screen
from raydet.reporting.pages import require_room_for_a_page
from raydet.tasks import TASKS, object_tasks
from raydet.utils.errors import InputError, counted
from raydet.utils.secrets import redact

_NAME_THE_LABELS = ("data.train.", "data.val.", "data.test.", "data.corrections.")
_FROM_STORED = "The detections are those that the runs have stored."


def compare(folders: Sequence[str], page: str, overrides: jobfile.Overrides = (), test: bool = False) -> Comparison:
    """Writes the `page`, and returns what it says.

    Args:
        folders: Those of the runs. Each is compared with the first.
        page: The HTML file to write.
        overrides: Other labels to score on than those of the newest run's job, such as `data.val=[{path: new.json}]`.
        test: Whether to score on the test sets, and not on the validation sets.
    """
    require_room_for_a_page(page)
    overrides = jobfile.as_mapping(overrides)
    if others := [key for key in overrides if not f"{key}.".startswith(_NAME_THE_LABELS)]:
        raise InputError(
            f"A comparison takes each model as it is, so {others[0]} cannot be set.\n"
            "Only data.train, data.val, data.test and data.corrections can, to say which labels are scored."
        )
    runs = read_runs(folders)
    in_order = by_age(runs)
    changes = {}
    for run in runs[1:]:
        changes[run.name] = RunChanges(*sorted((runs[0], run), key=in_order.index))
    try:
        comparison = Comparison(runs, changes, _scores(runs, in_order, overrides, test))
    except _NoVerdict as reason:
        comparison = Comparison(runs, changes, None, str(reason))
    write_comparison(comparison, page)
    return comparison


class _NoVerdict(Exception):
    """The runs cannot be scored alike. The page still says what has changed, and why it ranks nothing."""


def _scores(
    runs: Sequence[ComparedRun], in_order: Sequence[ComparedRun], overrides: Mapping[str, Any], test: bool
) -> CommonScores:
    command = shlex.join(["raydet", "report", *(redact(run.folder) for run in runs), *(["--test"] if test else [])])
    command += " 'data.test=[{path: test.json}]'" if test else " 'data.val=[{path: val.json}]'"
    for run in runs:
        if not object_tasks(run.record.tasks or TASKS):
            raise _NoVerdict(f"The paired interval is of AP, and {run.name} predicts only label maps.")
    owner = next((run for run in reversed(in_order) if _has_labels(run, overrides, test)), None)
    if owner is None and test:
        raise InputError(f"None of these runs has a data.test. Name one: {command}")
    if owner is None:
        raise _NoVerdict(f"None of these runs has validation data. Name some: `{command}`")
    screen = Screen(stderr=True)
    advice = f" If the labels are elsewhere now, name them: `{command}`"
    try:
        with logs.quiet(), looking_at_scored_images(owner.folder, overrides, screen):
            labels = CommonLabels.read(owner, in_order, overrides, test)
            advice = ""  # what fails from here on is a model
            return _on_the_labels(labels, runs, in_order, screen)
    except NoImagesLeft as error:
        raise _NoVerdict(f"{error} Name images that none of the runs has seen: `{command}`") from None
    except (InputError, OSError) as error:
        if overrides:
            raise
        cause = f"The runs cannot be scored again on the labels of {owner.name}: {str(error).rstrip('.')}."
        why_not = "no detections are kept for a test set" if test else common_scores.why_stored_scores_differ(runs)
        if why_not:
            raise _NoVerdict(f"{cause} What the runs have stored is not enough, as {why_not}.{advice}") from None
        note = "The scores are those that the runs have stored, which are on the same images and labels."
        return common_scores.stored_scores(runs, [note, cause])


def _has_labels(run: ComparedRun, overrides: Mapping[str, Any], test: bool) -> bool:
    data = jobfile.override(run.job, overrides).data
    return bool(data.test) if test else data.has_validation


def _on_the_labels(
    labels: CommonLabels, runs: Sequence[ComparedRun], in_order: Sequence[ComparedRun], screen: Screen
) -> CommonScores:
    """From each run's stored boxes where those will do, and otherwise by running its model."""
    if labels.are_as_stored_by(runs) and not common_scores.why_stored_scores_differ(runs):
        return common_scores.stored_scores(runs, [*labels.notes, _FROM_STORED])
    sets = labels.datasets.val
    classes = labels.datasets.classes
    evaluations, learnt = {}, {}
    run_again = []
    for run in runs:
        new_names = _names_in(labels.owner, run, in_order)
        places = common_scores.labels_of(run.classes, new_names, classes)
        detections = common_scores.stored_boxes(run, sets) if labels.needs_only_boxes else None
        if detections is None:
            screen.say(f"Running {run.name} on {counted(labels.images, 'image')}")
            opened = on_other_sets(open_model(run.folder, None, screen.warn), labels.datasets, places)
            detections = [scored.detections for scored in evaluation_of(opened, screen).sets]
            run_again.append(run.name)
        evaluations[run.name] = common_scores.matched(detections, places, sets, labels.rules, labels.task)
        learnt[run.name] = [new_names[name] for name in run.learnt_classes if name in new_names]
    origin = _FROM_STORED
    if run_again:
        origin = f"The detections of {', '.join(run_again)} were computed again."
    return CommonScores(evaluations, learnt, [*labels.notes, origin])


def _names_in(owner: ComparedRun, run: ComparedRun, in_order: Sequence[ComparedRun]) -> dict[str, str]:
    """For each class of the `run` that the `owner` of the labels has too: its name there."""
    if run is owner:
        return {name: name for name in run.classes}
    if in_order.index(run) < in_order.index(owner):
        return RunChanges(run, owner).new_names
    forwards = RunChanges(owner, run).new_names
    uses = Counter(forwards.values())
    return {new_name: name for name, new_name in forwards.items() if uses[new_name] == 1}
