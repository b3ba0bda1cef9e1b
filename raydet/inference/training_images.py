"""Tells how many of the images that a model is scored on it has been trained on."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from raydet.data import splitting
from raydet.data.checks.problems import Problems
from raydet.data.datasets import Datasets, mark_trained_on, read_sets, val_fingerprint
from raydet.data.needs import Needs
from raydet.data.twins.groups import find_twins
from raydet.data.twins.hashes import index_images
from raydet.inference.saved_run import SavedRun
from raydet.inference.sources import OpenedModel
from raydet.utils.errors import InputError
from raydet.weights.starting import NOT_FILES


def mark_training_images(opened: OpenedModel, say: Callable[[str], None]) -> Datasets:
    """The model's validation sets, with `trained_on` filled in where its weights come from a run."""
    datasets, needs = opened.datasets, opened.builder.needs
    assert datasets
    if not (run := opened.run or _run_of(str(opened.builder.job.model.weights))):
        return datasets
    images = run.images
    is_its_own = val_fingerprint(datasets.val, needs).items() <= run.record.validation_parts.items()
    if images and is_its_own:
        counts = zip(datasets.val, images.trained_on.values(), strict=True)
        return replace(datasets, val=tuple(replace(val, trained_on=count) for val, count in counts))
    try:
        trained = _training_files(run, needs)
    except InputError as error:
        say(f"Only exact copies of training images can be told here, since the training data is away: {error}")
        trained = []
    twins = find_twins([*trained, *(file for val in datasets.val for file in val.records.files())])
    marked = []
    for val in mark_trained_on(datasets.val, trained, twins):
        index = index_images(val.records.files())
        copies = np.isin(index["checksum"], images.checksums if images else []) & index["has_detail"]
        marked.append(replace(val, trained_on=max(val.trained_on, int(copies.sum()))))
    return replace(datasets, val=tuple(marked))


def _run_of(weights: str) -> SavedRun | None:
    with suppress(InputError):  # they are not a run's
        return None if weights.startswith(NOT_FILES) else SavedRun.open(weights)
    return None


def _training_files(run: SavedRun, needs: Needs) -> list[str]:
    settled, trained = run.settled(), []
    for item in read_sets(run.job.data, "train", needs, Problems()):
        stored = settled.held_out.get(item.name)
        if run.job.data.fold:
            item = item.take(~splitting.are_listed(item.records.files(), stored or ()))
        elif item.entry.holdout:
            item = item.take(~splitting.held_out_before(item.records.files(), item.entry.holdout, stored))
        item = item.first(run.job.data.limit)
        if not settled.saw_left_out:
            item = item.take(~splitting.are_listed(item.records.files(), settled.left_out.get(item.name, ())))
        trained += item.records.files()
    return trained
