"""A run as a comparison reads it from its folder, with none of its data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from raydet.data.metadata import DataMetadata
from raydet.data.splits.names import short_names
from raydet.data.splits.seen import SCORED, TRAINED, Seen
from raydet.data.validation import pixels_checksum
from raydet.evaluation.kept import KeptEvaluation
from raydet.job import jobfile
from raydet.job.schema import Job
from raydet.store.image_record import ImageRecord
from raydet.store.label_record import LabelRecord
from raydet.store.result import RunResult
from raydet.store.run import ResolvedRun
from raydet.store.seen import read_seen
from raydet.utils import paths
from raydet.utils.errors import InputError


@dataclass(frozen=True, eq=False)
class ComparedRun:
    """Runs of earlier releases lack some of these files."""

    name: str  # on the page
    folder: str
    job: Job
    record: ResolvedRun
    result: RunResult
    kept: KeptEvaluation | None  # only if it is of the best weights
    labels: LabelRecord | None

    @classmethod
    def read(cls, name: str, folder: str) -> Self:
        """Refuses a folder that holds no run."""
        result = RunResult.read(folder)
        record = ResolvedRun.read(folder)
        if not result or not record:
            raise InputError(
                f"{folder} is not a run folder: it has no result.json. Name a run, such as runs/first, "
                "or a trial of a sweep."
            )
        kept = KeptEvaluation.read(folder)
        if not (kept and result.best and kept.step == result.best.step):
            kept = None
        job = jobfile.load_job(paths.join(folder, "job.yaml"))
        return cls(name, folder, job, record, result, kept, LabelRecord.read(folder))

    @cached_property
    def data_metadata(self) -> DataMetadata:
        """What its model knows of the training data."""
        return DataMetadata(**self.record.facts)

    @property
    def classes(self) -> list[str]:
        """Its model's."""
        return self.data_metadata.classes

    @cached_property
    def learnt_classes(self) -> list[str]:
        """Those that it had training boxes of, or that its starting weights could find."""
        counts = zip(self.classes, self.data_metadata.images_per_class, strict=True)
        return [name for name, images in counts if images or self.result.starting_scores.get(name)]

    @cached_property
    def _seen(self) -> Seen | None:
        stored = read_seen(self.folder)
        return Seen.of_document(stored) if stored else None

    @cached_property
    def boxes(self) -> LabelRecord | None:
        """Its images and boxes from seen.json, for a run that has no `labels`. They are all of one nameless class."""
        seen = self._seen
        images = ImageRecord.read(self.folder)
        if seen is None or images is None:
            return None
        # The file also has the images of the runs that this one started from.
        is_trained = ((seen.rows["uses"] & TRAINED) > 0) & np.isin(seen.rows["checksum"], images.checksums)
        is_scored = (seen.rows["uses"] & SCORED) > 0
        own = np.flatnonzero(is_trained | is_scored)
        files = seen.files()
        by_image = [seen.boxes(row) for row in own.tolist()]
        image = np.repeat(np.arange(len(own)), list(map(len, by_image)))
        return LabelRecord(
            time=0,
            classes=[""],
            names=[paths.name(files[row]) for row in own],
            checksum=seen.rows["checksum"][own],
            is_trained=is_trained[own],
            is_scored=is_scored[own],
            image=image,
            box=np.concatenate([np.zeros((0, 4)), *by_image]),
            label=np.zeros(len(image), int),
            crowd=np.zeros(len(image), bool),
        )

    def kept_images(self) -> list[np.ndarray] | None:
        """For each set of `kept`, the checksums of its images in their order, or None if that cannot be told."""
        # A run that was resumed on other images holds the earlier detections until it has scored the new ones.
        if not self.kept or self._seen is None or not self.result.is_over:
            return None
        scored = self._seen.rows["checksum"][(self._seen.rows["uses"] & SCORED) > 0]
        sizes = [item.matches.images for item in self.kept.sets]
        by_set = np.split(scored, np.cumsum(sizes)[:-1])
        pixels = pixels_checksum(by_set)
        is_right = len(scored) == sum(sizes) and pixels == self.record.validation_parts.get("pixels")
        return by_set if is_right else None


def read_runs(folders: Sequence[str]) -> list[ComparedRun]:
    """Each is named by as much of its path as tells it from the others."""
    names = short_names([paths.join(folder, ".") for folder in folders])
    if len(set(names)) < len(names):  # a folder is named twice
        names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    return [ComparedRun.read(name, folder) for name, folder in zip(names, folders, strict=True)]


def by_age(runs: Sequence[ComparedRun]) -> list[ComparedRun]:
    """From the run that read its labels first to the one that read them last, in whatever order they are given."""

    def generation(run: ComparedRun, others: list[ComparedRun]) -> int:
        weights = str(run.job.model.weights)
        names = (paths.name(weights), paths.name(paths.parent(weights)))  # the folders may have moved
        others = [other for other in others if other is not run]
        parents = [other for other in others if paths.name(other.folder) in names]
        return max((1 + generation(parent, others) for parent in parents), default=0)

    def age(run: ComparedRun) -> tuple[float, int, int, str]:
        # An earlier release noted no time. Its run is later than the one that it started from, or as its file says.
        time = run.labels.time if run.labels else 0
        depth = 0 if time else generation(run, list(runs))
        _, written = paths.size_and_time(paths.join(run.folder, "run.json"))
        return time, depth, written, run.folder

    return sorted(runs, key=age)
