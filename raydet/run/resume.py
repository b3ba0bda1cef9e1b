"""Decides whether a job may go on with the run in its folder, and whether that run is already over."""

from collections.abc import Callable

import numpy as np

from raydet.data.datasets import Datasets
from raydet.job import roles
from raydet.job.schema import Job
from raydet.run.earlier import EarlierRun
from raydet.run.resolve import ResolvedJob
from raydet.store.checkpoints import Checkpoints
from raydet.store.folders import require_ours
from raydet.store.result import RunResult
from raydet.store.run import CLASSES, TRAINING_DATA, TRAINING_FIELDS, Concern, differences
from raydet.utils import paths
from raydet.utils.errors import InputError, some
from raydet.utils.secrets import redact


def can_resume(folder: str) -> bool:
    """Whether it has a sound checkpoint."""
    return Checkpoints(folder).newest_sound(lambda warning: None) is not None  # the workers report a damaged one


def require_same_run(earlier: EarlierRun, resolved: ResolvedJob, concern: Concern = roles.blocks_resume) -> None:
    """Refuses a job that differs from the `earlier` run in its training data, or in a value that `concern` chooses."""
    changes = differences(earlier.resolved, resolved.run, concern, resolved.builder.config.is_library_key)
    of_the_data = [changes.pop(name) for name in (TRAINING_DATA, TRAINING_FIELDS) if name in changes]
    has_new_classes = CLASSES in changes and not resolved.job.data.classes  # they change config keys too
    if changes and not (of_the_data and has_new_classes):
        raise other_settings(earlier.folder, list(changes.values()))
    if of_the_data:
        raise _other_data(earlier.folder, of_the_data[0])
    if changed := _changed_images(earlier, resolved.datasets):
        raise _other_data(earlier.folder, f"the pixels of {some(changed)} have changed")


def other_settings(folder: str, changes: list[str]) -> InputError:
    """The refusal of a run or a sweep whose settings have these `changes`."""
    return InputError(
        f"{folder} was started with other settings: {some(changes, 6)}.\n"
        "Undo that to resume, or use --fresh or another `name` to start over."
    )


def _other_data(folder: str, change: str) -> InputError:
    return InputError(
        f"{folder} was started with other data: {change}.\n"
        "Undo that to resume, or use --fresh to start over. An upgrade of raydet can also change how files are read.\n"
        f"To train further on the new data, use another `name` with model.weights={folder}.\n"
        "To skip a damaged image, leave it listed and set data.on_bad_image: skip."
    )


def _changed_images(earlier: EarlierRun, datasets: Datasets) -> list[str]:
    """Less those that were damaged, then or now. Mending such an image must not cost the run."""
    assert datasets.train_fingerprint
    if earlier.images is None:
        return []
    before = earlier.images.checksums
    now = datasets.train_fingerprint.pixels
    rows = np.flatnonzero((before != now) & (before != 0) & (now != 0)).tolist()
    changed = [redact(datasets.train.file(row)) for row in rows]
    if not changed:
        return []
    damaged = earlier.result.bad_images if earlier.result else set()
    # Where the dataset has moved since, only its name can tell a damaged image.
    moved = {paths.name(file) for file in damaged - set(map(redact, datasets.train.files()))}
    return [paths.name(file) for file in changed if file not in damaged and paths.name(file) not in moved]


def finished_result(resolved: ResolvedJob, say: Callable[[str], None]) -> RunResult | None:
    """The result, if the folder holds this job trained to its end. Refuses a folder that holds another job."""
    folder = resolved.job.folder
    require_ours(folder, "run.json")
    if not (earlier := EarlierRun.read(folder)):
        return None
    require_same_run(earlier, resolved)
    result = earlier.result
    saved = Checkpoints(folder).newest_step()
    is_at_its_own_end = saved == resolved.steps == earlier.job.training.steps
    if saved >= resolved.steps and not is_at_its_own_end:
        raise InputError(f"{folder} is already at step {saved}. Raise training.steps above that, or use --fresh.")
    if result is None or not _is_over(result, earlier.job, resolved.job):
        if result and not saved:
            raise _without_checkpoints(result)
        return None
    if resolved.datasets.val and differences(earlier.resolved, resolved.run, roles.changes_validation):
        if not saved:
            raise InputError(f"The validation data has changed since {folder} ended. For scores: raydet eval {folder}")
        say("The validation data has changed since this run ended, so its last weights are scored again.")
        return None
    return result


def _is_over(result: RunResult, earlier: Job, job: Job) -> bool:
    if result.reason == "patience":
        return earlier.evaluation.best == job.evaluation.best
    return result.status == "finished" and result.step == job.training.steps


def _without_checkpoints(result: RunResult) -> InputError:
    if result.status == "finished":
        return InputError(f"{result.folder} has no checkpoint to go on from. Name it in model.weights of a new run.")
    return InputError(
        f"{result.folder} had reached step {result.step:,}, and its checkpoints are gone.\n"
        "Put `checkpoints` back to resume, or use another `name` with model.weights set to this folder.\n"
        "To start over, use --fresh, which keeps this folder under another name."
    )
