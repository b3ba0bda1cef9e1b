"""A run that has begun: what it has settled, and whether a job may go on with it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from raydet.data.datasets import Datasets
from raydet.data.splits.seen import Seen
from raydet.data.splits.settled import Settled
from raydet.job import jobfile
from raydet.job.schema import Job
from raydet.run.ancestry import stored_split
from raydet.store.checkpoints import Checkpoints
from raydet.store.image_record import ImageRecord
from raydet.store.result import RunResult
from raydet.store.run import RunRecord
from raydet.utils import paths
from raydet.utils.errors import InputError, some


@dataclass(frozen=True)
class EarlierRun:
    folder: str
    job: Job
    record: RunRecord
    images: ImageRecord | None  # formats 1 and 2 have none
    result: RunResult | None

    @classmethod
    def read(cls, folder: str) -> Self | None:
        """None unless the folder holds a run that has saved a step."""
        record, result = RunRecord.read(folder), RunResult.read(folder)
        if record is None or not ((result and result.step) or Checkpoints(folder).newest_step()):
            return None
        return cls(folder, jobfile.load_job(paths.join(folder, "job.yaml")), record, ImageRecord.read(folder), result)

    def require_same_training_data(self, datasets: Datasets) -> list[str]:
        """Refuses changed data. Returns what is mended now that the run's own release let through, if it differs."""
        stored, now = self.record.training, training_parts(datasets)
        if stored["boxes"] != now["boxes"]:
            if mended := self.read_better(datasets):
                return mended
            before, after = ("{images} images, checksum {boxes}".format(**side) for side in (stored, now))
            raise self._refusal(f"the training data was '{before}' and is now '{after}'")
        if stored.get("fields", now["fields"]) != now["fields"]:
            raise self._refusal("the training masks, keypoints, label maps or other fields have changed")
        if changed := self._changed_images(datasets):
            raise self._refusal(f"the pixels of {some(changed)} have changed")
        return []

    def read_better(self, datasets: Datasets) -> list[str]:
        """The kinds of fault and the parts of formats in this data that the run's own release did not read well."""
        kinds = [problem.kind for problem in datasets.problems]
        return [kind for kind in dict.fromkeys(kinds) if kind in self.record.unmended]

    def _changed_images(self, datasets: Datasets) -> list[str]:
        """Less those that were damaged, then or now. Mending such an image must not cost the run."""
        assert datasets.train_fingerprint
        if self.images is None:
            return []
        before, now = self.images.checksums, datasets.train_fingerprint.pixels
        reported = " ".join([self.result.reason or "", *self.result.skipped_images]) if self.result else ""
        changed = np.flatnonzero((before != now) & (before != 0) & (now != 0)).tolist()
        return [name for index in changed if (name := paths.name(datasets.train.file(index))) not in reported]

    def _refusal(self, what: str) -> InputError:
        return InputError(
            f"{self.folder} was started with other data: {what}. Undo that to resume. (A new release may "
            "also read the same files better: see CHANGELOG.md.) "
            f"To train further on the new data, use another `name` with model.weights={self.folder}. "
            "To start over, use --fresh. To pass over an image that is damaged, leave it listed and set "
            "data.on_bad_image: skip."
        )

    def has_same_validation(self, parts: dict[str, Any]) -> bool:
        """A part that an earlier format did not store cannot be compared."""
        return all(parts.get(name) == stored for name, stored in self.record.validation_parts.items())


def training_parts(datasets: Datasets) -> dict[str, Any]:
    """What run.json keeps of the training data's fingerprint."""
    assert datasets.train_fingerprint
    fingerprint = datasets.train_fingerprint
    return {"images": len(datasets.train), "boxes": fingerprint.boxes, "fields": fingerprint.fields}


def settled_by(job: Job, record: RunRecord, images: ImageRecord | None, seen: Seen) -> Settled:
    """What a stored run has decided about its data. `job` is its own."""
    return replace(
        stored_split(job, images),
        classes=tuple(record.facts["classes"]),
        seen=seen,
        validation=record.validation_parts,
    )
