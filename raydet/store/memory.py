"""memory.json: how many images a run has found to fit into a worker's GPU at once."""

from dataclasses import asdict, dataclass
from typing import Self

from raydet.store import documents
from raydet.utils import paths

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Fit:
    """What `training.accumulate: auto` has found. A resumed run keeps to it."""

    images: int
    is_the_most: bool  # false where that was a worker's whole share, so that more was never tried

    @classmethod
    def read(cls, folder: str) -> Self | None:
        """None where the run has not measured it."""
        content = documents.read(paths.join(folder, "memory.json"), FORMAT_VERSION)
        return cls(content["images"], content["is_the_most"]) if content else None

    def write(self, folder: str) -> None:
        documents.write(paths.join(folder, "memory.json"), FORMAT_VERSION, asdict(self))
