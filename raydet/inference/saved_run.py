"""Opens a run again, wherever it is now: from its folder, or from one of its weights files alone."""

import json
import os
from dataclasses import dataclass, replace
from typing import Any, Self

from raydet.config import zoo
from raydet.config.builder import Builder
from raydet.config.opening import builder_for, open_config
from raydet.data import datasets as loading
from raydet.data import metadata
from raydet.data.checks.problems import raise_fatal
from raydet.data.datasets import Datasets
from raydet.data.metadata import DataMetadata
from raydet.data.sets import named, with_default_split
from raydet.data.skeletons import KEYPOINTS_BY_CLASS
from raydet.data.splits.seen import Seen
from raydet.data.splits.stored_split import StoredSplit
from raydet.job import jobfile, targets
from raydet.job.schema import Job, flatten
from raydet.run.ancestry import seen_by
from raydet.run.earlier import settled_by
from raydet.run.resolve import require_objects
from raydet.store import weights
from raydet.store.image_record import ImageRecord
from raydet.store.run import ResolvedRun
from raydet.utils import paths, secrets
from raydet.utils.errors import InputError


@dataclass(frozen=True)
class SavedRun:
    place: str  # its folder, or the weights file
    job: Job  # with the run's own copy of the config
    data_metadata: DataMetadata
    record: ResolvedRun
    images: ImageRecord | None
    weights_file: str | None = None  # where one was named
    config_text: str | None = None  # the yacs config in that file, which the job then names as its config

    @classmethod
    def open(cls, place: str | os.PathLike[str]) -> Self:
        place = paths.join(os.getcwd(), os.fspath(place))
        return cls._of_weights(place) if paths.is_file(place) else cls._of_folder(place)

    @classmethod
    def _of_folder(cls, folder: str) -> Self:
        record = ResolvedRun.read(folder)
        if record is None:
            hint = "Name one of its trials." if paths.is_file(paths.join(folder, "sweep.json")) else "Check the path."
            raise InputError(f"{folder} is not a run folder: it has no run.json. {hint}")
        job = jobfile.load_job(paths.join(folder, "job.yaml"))
        if record.config == "config.yaml" or not _named_lazy_config(job, folder).startswith(str(zoo.ZOO)):
            config = _local_config(folder, record.config)
        else:
            config = _named_lazy_config(job, folder)
        return cls(folder, _with_config(job, config), DataMetadata(**record.facts), record, ImageRecord.read(folder))

    @classmethod
    def _of_weights(cls, file: str) -> Self:
        _, about = weights.read_weights(file)
        if "run" not in about:
            if ResolvedRun.read(paths.parent(file)) is None:
                raise InputError(f"An earlier release wrote {file}, and it needs the rest of its run folder beside it.")
            return replace(cls._of_folder(paths.parent(file)), weights_file=file)
        stored = json.loads(about["run"])
        record = ResolvedRun.in_weights(stored["run.json"], file)
        images = ImageRecord.in_weights(stored, file)
        tree = secrets.lend_login(stored["job.yaml"], file) if paths.is_remote(file) else stored["job.yaml"]
        job = Job(**jobfile.with_corrections_in(paths.parent(file), tree))
        config = file if stored["config.yaml"] else _lazy_config_here(job, file)
        return cls(
            file, _with_config(job, config), DataMetadata(**record.facts), record, images, file, stored["config.yaml"]
        )

    def builder(self) -> Builder:
        """Of the run's model. It registers the run's classes with detectron2."""
        targets.import_project(self.job)
        config = open_config(self.job, self.config_text if self.job.model.config == self.place else None)
        config = config.scored_as(self.record.tasks or config.traits.tasks)
        metadata.register(self.data_metadata)
        return builder_for(config, self.job, self.data_metadata, self.record.config_values)

    def _settled(self, seen: Seen) -> StoredSplit:
        settled = settled_by(self.job, self.record, self.images, seen)
        known = self.data_metadata
        keypoint_count = known.keypoints if KEYPOINTS_BY_CLASS in known.literals else 0
        return replace(settled, has_unlabelled=known.has_unlabelled, keypoint_count=keypoint_count)

    def read_weights(self, which: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state dict of the `best` or the `final` weights, and what was written about it."""
        if which and self.weights_file:
            raise InputError(
                f"{self.weights_file} is one set of weights. To choose the {which}, name the run's folder."
            )
        return weights.read_weights(self.weights_file or weights.weights_file(self.place, which))

    def for_scoring(self, overrides: jobfile.Overrides, on_test: bool = False) -> tuple[Job, Builder, Datasets]:
        """The run's job and model, and the data that `overrides` names or else its own validation or test sets."""
        job, builder, datasets = self.read_scored_sets(overrides, on_test)
        raise_fatal(datasets.problems)
        require_objects(datasets, builder.config.traits.tasks, are_chosen=True)
        return job, builder, datasets

    def read_scored_sets(self, overrides: jobfile.Overrides, on_test: bool) -> tuple[Job, Builder, Datasets]:
        """As `for_scoring`, and leaves the data's problems to the caller."""
        job = jobfile.override(placed_for_scoring(self.job), overrides)
        train_sets, val_sets = job.data.train, job.data.val if on_test else ()
        if on_test:
            job = with_test_as_val(job, self.place)
        is_its_own = job.data.val == self.job.data.val and not on_test
        held_out = [entry for entry in named(job.data.train) if (entry.holdout or job.data.fold) and is_its_own]
        if not job.data.val and not held_out:
            raise InputError(f"{self.place} has no validation data. Name some: 'data.val=[{{path: val.json}}]'")
        data = job.data.model_copy(
            update={"train": tuple(held_out), "classes": tuple(self.data_metadata.classes) or None}
        )
        if data.pixel_range == "auto" and self.data_metadata.pixel_range:
            data = data.model_copy(update={"pixel_range": tuple(self.data_metadata.pixel_range)})
        training = job.training.model_copy(update={"batch_size": self.job.training.batch_size})
        job = job.model_copy(update={"training": training})
        builder = replace(self, job=job).builder()
        settled = self._settled(seen_by(self.place, builder.needs))
        settled = replace(settled, scores_test=on_test, train_sets=train_sets, val_sets=val_sets)
        datasets = loading.load(data, builder.needs, settled=settled, for_training=False)
        found = DataMetadata.of(datasets)
        most_objects = max(found.most_objects, self.data_metadata.most_objects)
        scored = replace(self.data_metadata, val_names=found.val_names, pixel_range=found.pixel_range)
        return job, builder.refitted(data_metadata=replace(scored, most_objects=most_objects)), datasets


def placed_for_scoring(job: Job) -> Job:
    """A run's workers may not exist here, and any number of them can score."""
    scaling = {"workers": 0} if job.scaling.workers == 0 else {}
    return jobfile.override(job, {"scaling": scaling, "training.batch_size": None})


def with_test_as_val(job: Job, place: str) -> Job:
    """The job with its test sets as the only ones that are scored. `place` names it in a message."""
    if not job.data.test:
        raise InputError(f"{place} has no data.test. Name it here: 'data.test=[{{path: test.json}}]'")
    train = tuple(entry.model_copy(update={"holdout": None}) for entry in job.data.train)
    test = tuple(with_default_split(entry, "test") for entry in job.data.test)
    data = job.data.model_copy(update={"train": train, "val": test, "test": (), "fold": None})
    return job.model_copy(update={"data": data})


def _with_config(job: Job, config: str) -> Job:
    """A module is looked for in the run's own `python_path` only if the job names one."""
    names_code = job.user_modules or config.endswith(".py")
    changes: dict[str, Any] = {
        "model.config": config,
        "python_path": [*job.python_path, os.getcwd()] if names_code else [],
    }
    if not config.endswith(".py"):
        # A stored yacs config has the overrides already, but cannot say that its limit on detections was a choice.
        chosen = flatten(job.model.overrides)
        changes["model.overrides"] = {key: chosen[key] for key in chosen if key == "TEST.DETECTIONS_PER_IMAGE"}
    return jobfile.override(job, changes)


def _named_lazy_config(job: Job, place: str) -> str:
    """The zoo's own file for one of its names. A run must not bring along code that its job does not name."""
    name = job.model.config
    if in_zoo := zoo.configs().get(name if name.endswith(".py") else f"{name}.py"):
        return str(in_zoo)
    if not name.endswith(".py"):
        raise InputError(f"{place} has a config that is Python code, and its job names {name}. It is not opened.")
    return name


def _lazy_config_here(job: Job, file: str) -> str:
    named = _named_lazy_config(job, file)
    for config in (named, paths.join(os.getcwd(), paths.name(named))):
        if paths.is_file(config):
            return config
    raise InputError(
        f"{file} was trained with the LazyConfig {named}. That is code, which a weights file does not hold.\n"
        f"Put your copy of {paths.name(named)} in the working directory, or open the run's folder."
    )


def _local_config(folder: str, name: str) -> str:
    """A LazyConfig imports its neighbours, so on remote storage they are fetched together."""
    if not paths.is_remote(folder):
        return paths.join(folder, name)
    local = paths.cache_path(folder)
    for file in [name, *(f"config/{file}" for file in paths.listing(paths.join(folder, "config"), recursive=True))]:
        paths.write_bytes(paths.join(local, file), paths.read_input(paths.join(folder, file)))
    return paths.join(local, name)
