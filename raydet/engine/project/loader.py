"""A project's own training loader, in the place of raydet's."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

from detectron2.utils import comm

from raydet.config.builder import Builder
from raydet.data.datasets import Datasets
from raydet.data.loader import Sample, samples_in
from raydet.data.metadata import TRAIN_NAME
from raydet.data.records import Records
from raydet.job.schema import Job
from raydet.utils import private, watchdog
from raydet.utils.errors import InputError
from raydet.utils.seeds import Stream, derive, seeded

HOW_TO_NAME_THE_DATA = f"Have it read cfg.DATASETS.TRAIN, or set the key that it reads to '{TRAIN_NAME}'."


@contextmanager
def choosing_images(seed: int, finished_steps: int) -> Iterator[None]:
    """For building a project's loader. On a resume it chooses the same images, and draws them in another order."""
    (of_this_rank,) = derive(seed, Stream.PROJECT, comm.get_rank())
    with seeded(of_this_rank), private.samplers_shuffled_by(finished_steps):
        yield


def seed_of_start(seed: int, finished_steps: int) -> int:
    """For starting a project's loader. As under its own script, each rank has another."""
    return derive(seed, Stream.PROJECT, comm.get_rank(), finished_steps)[0]


def files_of(samples: Iterable[Sample]) -> set[str]:
    """The images that these samples or records come from, each under one spelling."""
    return {os.path.abspath(sample["file_name"]) for sample in samples if isinstance(sample.get("file_name"), str)}


def _files(records: Records) -> set[str]:
    return set(map(os.path.abspath, records.files()))


class DataGuard:
    """Checks the images that a project's own code has drawn."""

    def __init__(self, datasets: Datasets) -> None:
        self._training_files = _files(datasets.train)
        self._scored_files = {file for val in datasets.val for file in _files(val.records)} - self._training_files

    def require_unscored(self, batch: Any) -> None:
        """Refuses a batch, or a list of records, that has a validation image."""
        if leaked := files_of(samples_in(batch)) & self._scored_files:
            raise InputError(
                f"Your project trains on {min(leaked)}, which is a validation image. {HOW_TO_NAME_THE_DATA}"
            )

    def require_the_jobs_data(self, batch: Any) -> None:
        """Refuses a batch that names its images, if none of them is in `data.train`."""
        files = files_of(samples_in(batch))
        if files and not files & self._training_files:
            raise InputError(f"Your project trains on {min(files)}, which is not in data.train. {HOW_TO_NAME_THE_DATA}")


class OwnLoader:
    """It offers the trainer what `TrainLoader` does. A batch may have any form, and is never cut up."""

    def __init__(self, job: Job, builder: Builder, datasets: Datasets, processes: int = 0) -> None:
        assert job.training.batch_size
        self.batch_size = job.training.batch_size
        self._seed = job.seed
        self._builder = builder
        self._processes = processes
        self.guard = DataGuard(datasets)

    def batches(self, steps: Iterable[int]) -> Iterator[Any]:
        """Without end, for a run that begins at the first of these steps. It starts loading at once."""
        finished_steps = next(iter(steps), 1) - 1
        with choosing_images(self._seed, finished_steps):
            loader = self._builder.build_own_loader(self._processes)
        with seeded(seed_of_start(self._seed, finished_steps)):
            return self._checked(loader, iter(loader))

    def _checked(self, loader: Iterable[Any], first_pass: Iterator[Any]) -> Iterator[Any]:
        for number in count():
            has_given = False
            for batch in loader if number else first_pass:
                watchdog.progress()
                self.guard.require_unscored(batch)
                has_given = True
                yield batch
            if not has_given:
                raise InputError(f"{self._builder.own_loader_name} has no more batches. Make it go on without end.")

    def typical_batches(self, count: int) -> Iterator[Any]:
        """So many batches that stand for the whole run."""
        return islice(self.batches([1]), count)

    def split_into_micro_batches(self, batch: Any) -> list[tuple[Any, float]]:
        """The batch itself, with the weight of its loss."""
        return [(batch, 1.0)]
