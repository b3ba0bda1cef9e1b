""".prelabels.json: what a finished folder of pre-labels was made from. It is written last."""

from dataclasses import dataclass
from typing import Any, Self

from raydet.store import documents
from raydet.utils import paths

FORMAT_VERSION = 1
_NAME = ".prelabels.json"


@dataclass(frozen=True)
class BatchRecord:
    """It tells a repeated command from a new one, and lets a later batch leave out this one's images."""

    request: str  # a checksum of all that decided the files
    images: dict[str, Any]  # the chosen ones, as in seen.json

    @classmethod
    def read(cls, folder: str) -> Self | None:
        """None for a folder that holds no finished batch."""
        content = documents.read(paths.join(folder, _NAME), FORMAT_VERSION)
        return None if content is None else cls(**content)

    def write(self, folder: str) -> None:
        """Marks the folder as finished."""
        documents.write(paths.join(folder, _NAME), FORMAT_VERSION, vars(self))

    @staticmethod
    def remove(folder: str) -> None:
        """For a folder whose files the user has deleted."""
        paths.remove(paths.join(folder, _NAME))
