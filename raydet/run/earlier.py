"""A run that has begun, as its folder holds it."""

from dataclasses import dataclass, replace
from typing import Self

from raydet.data.splits.seen import Seen
from raydet.data.splits.stored_split import StoredSplit
from raydet.job import jobfile
from raydet.job.schema import Job
from raydet.run.ancestry import stored_split
from raydet.store.checkpoints import Checkpoints
from raydet.store.image_record import ImageRecord
from raydet.store.result import RunResult
from raydet.store.run import ResolvedRun
from raydet.utils import paths


@dataclass(frozen=True)
class EarlierRun:
    """The files that a resume reads."""

    folder: str
    job: Job
    resolved: ResolvedRun
    images: ImageRecord | None  # formats 1 and 2 have none
    result: RunResult | None

    @classmethod
    def read(cls, folder: str) -> Self | None:
        """None unless the folder holds a run that has saved a step."""
        resolved = ResolvedRun.read(folder)
        result = RunResult.read(folder)
        if resolved is None or not ((result and result.step) or Checkpoints(folder).newest_step()):
            return None
        return cls(folder, jobfile.load_job(paths.join(folder, "job.yaml")), resolved, ImageRecord.read(folder), result)


def settled_by(job: Job, resolved: ResolvedRun, images: ImageRecord | None, seen: Seen) -> StoredSplit:
    """What a stored run has decided about its data. `job` is its own."""
    classes = tuple(resolved.facts["classes"])
    return replace(stored_split(job, images), classes=classes, seen=seen, validation=resolved.validation_parts)
