"""run.json: what stays the same for the whole life of a run."""

import json
import time
from dataclasses import asdict, dataclass
from itertools import count
from typing import Any, Self

from raydet.store import documents
from raydet.utils import paths, revisions
from raydet.utils.errors import InputError, some

FORMAT_VERSION = 2


@dataclass(frozen=True)
class RunRecord:
    id: str  # also the wandb run's
    config: str  # the file of this folder that opens the model
    facts: dict[str, Any]  # classes, keypoint names and the like
    sampling: dict[str, Any]
    identity: dict[str, Any]  # what a resume may not change
    validation: str  # a fingerprint of the validation sets
    revision: int = revisions.FIRST  # format 1 has neither this field nor those below
    tasks: list[str] | None = None  # what the model's outputs are scored as

    @classmethod
    def read(cls, folder: str) -> Self | None:
        content = documents.read(paths.join(folder, "run.json"), FORMAT_VERSION)
        return None if content is None else cls(**content)

    def write(self, folder: str) -> None:
        documents.write(paths.join(folder, "run.json"), FORMAT_VERSION, asdict(self))


def require_same(folder: str, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    """A key that only one side has comes from another version of detectron2 or raydet, and is no difference."""
    wanted = json.loads(documents.encode(wanted))
    changes = [
        f"{key} was {stored[key]!r} and is now {wanted[key]!r}"
        for key in stored
        if wanted.get(key, stored[key]) != stored[key]
    ]
    if changes:
        raise InputError(
            f"{folder} was started with other settings: {some(changes, 6)}. "
            "Undo that to resume, or use --fresh or another `name` to start over."
        )


def set_aside(folder: str) -> str | None:
    """Moves a folder out of the way, and returns where it went."""
    if not paths.listing(folder):
        return None
    stem = f"{paths.name(folder)}.old-{time.strftime('%Y%m%d-%H%M%S')}"
    places = (paths.join(paths.parent(folder), f"{stem}{f'-{number}' * bool(number)}") for number in count())
    place = next(place for place in places if not paths.is_folder(place))
    paths.move(folder, place)
    return place


def require_ours(folder: str, marker: str) -> None:
    """A folder of the user's own files must not be written over."""
    names = [name for name in paths.listing(folder) if not name.startswith(".") and name != "log.txt"]
    if names and marker not in names:
        raise InputError(
            f"{folder} holds files that raydet did not write ({some(names)}). Use another `name`, or --fresh."
        )
