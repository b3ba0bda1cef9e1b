"""Opens a run folder again, wherever it is now."""

import os
from dataclasses import dataclass, replace
from typing import Self

from raydet.data import datasets as loading
from raydet.data import metadata
from raydet.data.datasets import Datasets, Settled
from raydet.data.metadata import DataMetadata
from raydet.data.problems import raise_fatal
from raydet.data.sets import named
from raydet.job import jobfile, targets
from raydet.job.schema import Job
from raydet.model.configs import open_recipe
from raydet.model.recipe import Recipe
from raydet.preflight.earlier import settled_by
from raydet.preflight.resolve import require_objects
from raydet.store import weights
from raydet.store.image_record import ImageRecord
from raydet.store.run import RunRecord
from raydet.utils import paths
from raydet.utils.errors import InputError


@dataclass(frozen=True)
class SavedRun:
    folder: str
    job: Job  # with the folder's own copy of the config
    data_metadata: DataMetadata
    record: RunRecord

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        folder = paths.join(os.getcwd(), os.fspath(folder))
        record = RunRecord.read(folder)
        if record is None:
            hint = "Name one of its trials." if paths.is_file(paths.join(folder, "sweep.json")) else "Check the path."
            raise InputError(f"{folder} is not a run folder: it has no run.json. {hint}")
        job = jobfile.load_job(paths.join(folder, "job.yaml"))
        changes = {"model.config": _local_config(folder, record.config), "python_path": [*job.python_path, os.getcwd()]}
        if record.config == "config.yaml":
            changes["model.overrides"] = {}  # type: ignore[assignment]
        return cls(folder, jobfile.override(job, changes), DataMetadata(**record.facts), record)

    def recipe(self) -> Recipe:
        targets.import_project(self.job)
        recipe = open_recipe(self.job)
        recipe.stored_values = self.record.config_values
        recipe.score_as(self.record.tasks or recipe.tasks)
        recipe.fit(self.job, self.data_metadata)
        metadata.register(self.data_metadata)
        return recipe

    def settled(self) -> Settled:
        """What it has decided about its data."""
        settled = settled_by(self.job, self.record, ImageRecord.read(self.folder))
        return replace(settled, has_unlabelled=self.data_metadata.has_unlabelled)

    def weights(self, which: str | None) -> bytes:
        state, _ = weights.read_weights(weights.weights_file(self.folder, which))
        return bytes(weights.serialise(state))

    def for_scoring(self, overrides: jobfile.Overrides) -> tuple[Recipe, Datasets]:
        """The run's model, and the data that `overrides` names or else its own validation sets."""
        # The run's workers may not exist here, and any number of them can score.
        job = jobfile.override(
            self.job, {"scaling": {"workers": 0} if self.job.scaling.workers == 0 else {}, "training.batch_size": None}
        )
        job = jobfile.override(job, overrides)
        held_out = [entry for entry in named(job.data.train) if entry.holdout and job.data.val == self.job.data.val]
        if not job.data.val and not held_out:
            raise InputError(f"{self.folder} has no validation data. Name some: 'data.val=[{{path: val.json}}]'")
        data = job.data.model_copy(
            update={"train": tuple(held_out), "classes": tuple(self.data_metadata.classes) or None}
        )
        if data.pixel_range == "auto" and self.data_metadata.pixel_range:
            data = data.model_copy(update={"pixel_range": tuple(self.data_metadata.pixel_range)})
        training = job.training.model_copy(update={"batch_size": self.job.training.batch_size})
        recipe = replace(self, job=job.model_copy(update={"training": training})).recipe()
        datasets = loading.load(data, recipe.needs, settled=self.settled(), for_training=False)
        raise_fatal(datasets.problems)
        require_objects(datasets, recipe)
        found = DataMetadata.of(datasets)
        most_objects = max(found.most_objects, self.data_metadata.most_objects)
        scored = replace(self.data_metadata, val_names=found.val_names, pixel_range=found.pixel_range)
        recipe.fit(recipe.job, replace(scored, most_objects=most_objects))
        return recipe, datasets


def _local_config(folder: str, name: str) -> str:
    """A LazyConfig imports its neighbours, so on remote storage they are fetched together."""
    if not paths.is_remote(folder):
        return paths.join(folder, name)
    local = paths.cache_path(folder)
    for file in [name, *(f"config/{file}" for file in paths.listing(paths.join(folder, "config"), recursive=True))]:
        paths.write_bytes(paths.join(local, file), paths.read_input(paths.join(folder, file)))
    return paths.join(local, name)
