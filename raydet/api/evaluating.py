"""`raydet eval`."""

import os
import pickle
from contextlib import AbstractContextManager
from dataclasses import replace

from more_itertools import flatten

from raydet.api.placing import capacity_for
from raydet.cluster.capacity import place
from raydet.cluster.first_look import looking_at_images
from raydet.cluster.train.launch import launch
from raydet.data.splits.leakage import MAY_BE_SEEN
from raydet.data.validation import has_changed
from raydet.engine.spec import RunSpec
from raydet.evaluation.evaluator import Evaluation
from raydet.evaluation.thresholds import scores_at
from raydet.inference import thresholds
from raydet.inference.saved_run import SavedRun
from raydet.inference.sources import OpenedModel, Source, is_job, open_model
from raydet.job import jobfile
from raydet.job.schema import Job
from raydet.reporting import logs
from raydet.reporting.console import Screen
from raydet.reporting.evaluation_records import origin
from raydet.reporting.progress import RunProgress
from raydet.store.weights import deserialise
from raydet.utils import paths
from raydet.utils.errors import InputError


def evaluate(
    run: str | os.PathLike[str] | Job, overrides: jobfile.Overrides = (), weights: str | None = None, test: bool = False
) -> dict[str, float]:
    """Evaluates a model, and returns its scores by name. A run's folder gets a record of it, in `evaluations`.

    Args:
        run: A run folder, one of its weights files, or a job or a job file, for its starting weights.
        overrides: As for `load_job`. Set `data.val` to evaluate on other data.
        weights: A run's `best` or `final`. By default the best.
        test: Whether to evaluate on `data.test`, and not on the validation sets.
    """
    screen = Screen(stderr=True)
    overrides = jobfile.as_mapping(overrides)
    with logs.quiet(), looking_at_scored_images(run, overrides, screen):
        opened = open_model(run, weights, screen.warn, overrides, for_scoring=True, on_test=test)
        keeps_record = _can_keep_record(opened, screen)
        evaluation, least = evaluation_of(opened, screen), None
        if test and evaluation.sets:
            least = thresholds.from_validation(run, weights, opened, overrides)
        if least is not None:
            evaluation = replace(evaluation, scores=evaluation.scores | scores_at(evaluation.sets, least))
        if test and least is None:
            least = {}  # a test set never chooses its own thresholds
        if keeps_record:
            _keep(opened, evaluation, "test" if test else "val", least, overrides, screen)
    return evaluation.scores


def looking_at_scored_images(
    source: Source, overrides: jobfile.Overrides, screen: Screen
) -> AbstractContextManager[None]:
    """`looking_at_images`, for a run or a job that is scored. Weights may be anywhere, so it makes no index."""
    if isinstance(source, Job):
        job = jobfile.make_absolute(source)
    elif is_job(source):
        job = jobfile.load_job(source, overrides)
    else:
        job = SavedRun.open(source).job
    job = jobfile.override(job, {"training.batch_size": None})  # any number of workers can score
    return looking_at_images(jobfile.override(job, overrides), screen, may_create_index=False)


def evaluation_of(opened: OpenedModel, screen: Screen) -> Evaluation:
    """Runs a model that was opened for scoring over its sets, on its job's workers."""
    assert opened.datasets
    warn_of_the_scored_data(opened, screen)
    job = jobfile.override(opened.job, {"training.batch_size": None})  # any number of workers can score
    with capacity_for(job) as capacity:
        placed = opened.with_job(opened.job.model_copy(update={"scaling": place(job, capacity).scaling}))
        spec = RunSpec(placed.job, placed.builder, placed.traits, placed.weights)
        outcome, _ = launch("evaluate", spec, opened.datasets, RunProgress(screen, 0, None), lambda: None)
    return pickle.loads(outcome).on(opened.datasets.val, opened.scoring_rules)  # type: ignore[no-any-return]


def warn_of_the_scored_data(opened: OpenedModel, screen: Screen) -> None:
    """Prints the standing warnings that are new to the run, and every caution without which a score would mislead."""
    assert opened.datasets
    data = opened.job.data
    own = opened.run.job.data if opened.run else data
    is_as_validated = opened.run is not None and not has_changed(
        opened.datasets.val, opened.builder.needs, opened.run.record.validation_parts
    )
    has_own_keys = all(getattr(data, key) == getattr(own, key) for key in ("train", "val", "corrections", "limit"))
    if opened.run and has_own_keys and not is_as_validated:
        screen.warn("The validation images or labels have changed since this run was trained.")
    # Dropped classes raise a score. On the run's own validation data, they did so during training too.
    cautions = [MAY_BE_SEEN] if is_as_validated else [MAY_BE_SEEN, "unlisted_class"]
    standing = [problem for problem in opened.datasets.problems if problem.kind not in cautions]
    is_the_runs_data = data.val in (own.val, own.test)
    screen.warn_once([*standing, *opened.notes], opened.run_folder if is_the_runs_data else None)
    for problem in opened.datasets.problems:
        if problem.kind in cautions:
            screen.warn(str(problem))


def _can_keep_record(opened: OpenedModel, screen: Screen) -> bool:
    """Someone else's folder can still be scored, and the user hears before the work that nothing will be kept."""
    if not opened.run or not paths.is_folder(opened.run.place):
        return False
    if fault := paths.write_fault(paths.join(opened.run.place, "evaluations")):
        screen.warn(
            f"{opened.run.place} cannot be written to ({fault}), so the scores are only shown.\n"
            "To keep them, with the detections and a report, score a copy of the folder."
        )
    return not fault


def _keep(
    opened: OpenedModel,
    evaluation: Evaluation,
    split: str,
    least: dict[str, float] | None,
    overrides: jobfile.Overrides,
    screen: Screen,
) -> None:
    from raydet.reporting.evaluation_files import write_evaluation  # matplotlib is slow to import
    from raydet.reporting.report import update_report

    assert opened.run
    job = opened.job.without_secrets()
    about = {"split": split, "step": opened.about["step"], "data": job["data"]["val"], "evaluation": job["evaluation"]}
    assert opened.datasets
    dropped = (problem.examples for problem in opened.datasets.problems if problem.kind == "unlisted_class")
    about["unscored_classes"] = list(dict.fromkeys(flatten(dropped)))
    about |= origin(opened.run.place, deserialise(opened.weights), overrides)
    try:
        folder = write_evaluation(opened.run.place, about, evaluation, opened.builder.data_metadata, least, opened.job)
    except OSError as error:  # a full disk must not cost the scores
        screen.warn(f"The scores could not be kept in {opened.run.place}: {error}")
        return
    screen.say(f"Wrote {paths.join(folder, 'report.html')}, with the scores and the detections beside it.")
    if split == "test" and about["own_settings"]:
        try:
            if page := update_report(opened.run.place):
                screen.say(f"Updated {page}.")
        except (OSError, InputError) as error:
            screen.warn(f"The run's report could not be updated: {error}")
