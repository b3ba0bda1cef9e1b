"""run.json: what stays the same for the whole life of a run."""

import json
import time
from dataclasses import asdict, dataclass, field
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
    checksums: dict[str, str] = field(default_factory=dict)  # of files that a resume warns about if they change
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
    is_about_data = any(change.startswith("the training data") for change in changes)
    if changes:
        raise InputError(
            f"{folder} was started with other settings: {some(changes, 6)}. "
            "Undo that to resume, or use --fresh or another `name` to start over."
            + " To pass over an image that is damaged, leave it listed and set data.on_bad_image: skip."
            * is_about_data
        )


def set_aside(folder: str, marker: str) -> str | None:
    """Moves one of our folders out of the way, and returns where it went."""
    require_ours(folder, marker)
    if not paths.listing(folder):
        return None
    stem = f"{paths.name(folder)}.old-{time.strftime('%Y%m%d-%H%M%S')}"
    places = (paths.join(paths.parent(folder), f"{stem}{f'-{number}' * bool(number)}") for number in count())
    place = next(place for place in places if not paths.is_folder(place))
    paths.move(folder, place)
    return place


def require_ours(folder: str, marker: str) -> None:
    """A folder of the user's own files must not be written over or moved. `marker` is run.json or sweep.json."""
    names = [name for name in paths.listing(folder) if not name.startswith(".") and name != "log.txt"]
    if marker in names:
        has_our_others = {"result.json", "job.yaml"} <= set(names) or "trials.csv" in names  # if it is damaged
        if has_our_others or b'"identity"' in paths.read_bytes(paths.join(folder, marker)):
            return
    if names:
        raise InputError(
            f"{folder} holds files that raydet did not write ({some(names)}). Use another `name` or `storage`."
        )
