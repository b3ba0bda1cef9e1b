"""overview.json: what a run's report says of its data and its config, beyond what run.json compares."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from raydet.store import documents
from raydet.utils import paths

FORMAT_VERSION = 1
NAME = "overview.json"


@dataclass(frozen=True)
class Overview:
    """It is written at each start of a run. Runs of earlier releases have none."""

    counts: dict[str, dict[str, int]]  # for `val` and `test`: the `images`, `boxes` and `classes` of all their sets
    rare_classes: list[str]
    image_side: int  # the median shorter side of a training image, in pixels
    scoring_settings: dict[str, Any]  # the config's keys for loading scored images, where run.json lacks them
    has_trainers_mapper: bool  # whether the project's trainer class builds a loader, whose mapper is then used

    @classmethod
    def read(cls, folder: str) -> Self | None:
        """None for a folder that has none."""
        content = documents.read(paths.join(folder, NAME), FORMAT_VERSION)
        return None if content is None else cls(**content)

    def write(self, folder: str) -> None:
        """Writes over the folder's own."""
        documents.write(paths.join(folder, NAME), FORMAT_VERSION, asdict(self))
