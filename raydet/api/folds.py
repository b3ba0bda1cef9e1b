"""Trains a job once for each fold of its training images, for `raydet audit --folds`."""

from typing import Any

from raydet.api.training import train_showing
from raydet.cluster.first_look import reading_to_train
from raydet.cluster.tune.driver import run_all
from raydet.data.corrections.decisions import read_decisions
from raydet.job import jobfile
from raydet.job.schema import MAX_STEPS, Job
from raydet.reporting import logs
from raydet.reporting.console import Screen
from raydet.run.earlier import EarlierRun, begun_recipe
from raydet.run.recipe import with_recipe
from raydet.run.resolve import Resolver
from raydet.run.resume import require_same_run
from raydet.store.folds import Folds, write_folds
from raydet.store.sweep import SweepResult
from raydet.utils import paths
from raydet.utils.errors import TrainingError, some


def without_validation(job: Job) -> Job:
    """Only the last weights are scored. Choosing among several by a fold's own labels would fit the model to those."""
    changes: dict[str, Any] = {"data.val": [], "data.test": [], "data.fold": None, "sweep": None}
    changes |= {"validation_loss": None, "evaluation.schedule": None, "evaluation.best": None}
    changes["data.train"] = [entry.model_copy(update={"holdout": None}) for entry in job.data.train]
    return jobfile.override(job, changes)


def train_folds(job: Job, count: int, folder: str, fresh: bool, screen: Screen) -> list[str]:
    """Returns their run folders, which are in `folder`. Every fold is checked before the first is trained."""
    of_its_run = None if fresh else begun_recipe(job.folder)
    changes = {"storage": folder, "evaluation.schedule.every": MAX_STEPS}
    job = jobfile.override(job, changes | {"wandb.group": job.wandb.group or paths.name(folder)})
    each = [{"number": number, "of": count} for number in range(1, count + 1)]
    sweep_name, names = f"{count}-folds", [f"fold-{fold['number']}-of-{count}" for fold in each]
    runs = [paths.join(folder, name) for name in names]
    if job.scaling.workers != 0:
        state = SweepResult.read(paths.join(folder, f"{sweep_name}-sweep"))
        runs = [state.folder_of(trial) for trial in state.trials] if state else []
    earlier = [] if fresh else map(EarlierRun.read, runs)
    begun = {run.job.data.fold.number: run for run in earlier if run and run.job.data.fold}
    job = with_recipe(job, *(run.recipe for run in begun.values()), of_its_run)
    if begun:
        job = _with_the_decisions_of(next(iter(begun.values())).job, job, screen)

    with logs.quiet(), reading_to_train(job, screen):
        job = jobfile.override(job, {"data.folds_file": _dealt(job, count, folder, begun)})
        jobs = [
            jobfile.override(job, {"name": name, "data.fold": fold}) for name, fold in zip(names, each, strict=True)
        ]
        for number, one in enumerate(jobs, 1):
            resolved = Resolver()(one, begun.get(number))
            if number in begun:
                require_same_run(begun[number], resolved)
    if job.scaling.workers == 0:
        return [train_showing(one, screen, fresh).folder for one in jobs]
    sweep = {"space": {"data.fold": each}, "scheduler": "none"}
    state = run_all(jobfile.override(job, {"name": sweep_name, "sweep": sweep}), fresh, screen)
    if failed := [f"{trial.name} ({trial.reason})" for trial in state.trials if not trial.is_complete]:
        raise TrainingError(f"Not every fold was trained: {some(failed)}. The same command resumes.")
    in_order = sorted(state.trials, key=lambda trial: trial.values["data.fold"]["number"])
    return [state.folder_of(trial) for trial in in_order]


def _with_the_decisions_of(begun: Job, job: Job, screen: Screen) -> Job:
    """A later round of the audit needs no new training, so the folds keep the decisions that they began with."""
    before = [read_decisions(file).stored_copy() for file in begun.data.corrections]
    now = [read_decisions(file).stored_copy() for file in job.data.corrections]
    if before == now:
        return job
    screen.say("The folds keep the data.corrections that they were trained with. To train them again, add --fresh.")
    return jobfile.override(job, {"data.corrections": list(begun.data.corrections)})


def _dealt(job: Job, count: int, folder: str, begun: dict[int, EarlierRun]) -> str:
    """The file of the folds. Once one has begun they stay as they are, and without the file its own list holds."""
    file = paths.join(folder, f"{count}-folds.json")
    if begun and paths.is_file(file):
        return file
    known: Folds = {}
    for number, run in begun.items():
        for name, listed in run.images.held_out.items() if run.images else ():
            known.setdefault(name, [[] for _ in range(count)])[number - 1] = listed
    if known:
        write_folds(file, known)
    first = jobfile.override(job, {"data.fold": {"number": 1, "of": count}, "data.folds_file": file if known else None})
    write_folds(file, Resolver().despite_problems(first).datasets.folds)
    return file
