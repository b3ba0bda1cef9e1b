"""run.json: what stays the same for the whole life of a run."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Self

from raydet.store import documents
from raydet.store.migrations import migrate_run
from raydet.store.outputs import unused_name
from raydet.utils import paths
from raydet.utils.errors import InputError, some

FORMAT_VERSION = 3


@dataclass(frozen=True)
class RunRecord:
    id: str  # also the wandb run's
    config: str  # the file of this folder that opens the model
    facts: dict[str, Any]  # classes, keypoint names and the like
    sampling: dict[str, Any]
    identity: dict[str, Any]  # the settings that a resume may not change
    training: dict[str, Any]  # the number of training images, and checksums of their annotations
    validation: str  # names the validation data. Two scores compare only where this is the same.
    validation_parts: dict[str, Any]  # checksums of all that scoring reads
    checksums: dict[str, str] = field(default_factory=dict)  # of files that a resume warns about if they change
    tasks: list[str] | None = None  # what the model's outputs are scored as
    # A run that began under an earlier release keeps these, in place of what its config would give today.
    job_values: dict[str, Any] = field(default_factory=dict)
    config_values: dict[str, Any] = field(default_factory=dict)
    merges_case: bool = False  # whether names that differ only in case are one class, even within one file
    unmended: list[str] = field(default_factory=list)  # the kinds of fault in the data that its release let through

    @classmethod
    def read(cls, folder: str) -> Self | None:
        content = documents.read(paths.join(folder, "run.json"), FORMAT_VERSION, partial(migrate_run, folder))
        return None if content is None else cls(**content)

    def write(self, folder: str) -> None:
        documents.write(paths.join(folder, "run.json"), FORMAT_VERSION, asdict(self))


def require_same(
    folder: str, stored: dict[str, Any], wanted: dict[str, Any], may_lack: Callable[[str], bool] = lambda key: True
) -> None:
    """Refuses other settings. `may_lack` says which keys can be on one side only, as another version has added them."""
    wanted = json.loads(documents.encode(wanted))
    compared = [key for key in stored | wanted if (key in stored and key in wanted) or not may_lack(key)]
    changes = [
        f"{key} was {_shown(stored, key)} and is now {_shown(wanted, key)}"
        for key in compared
        if stored.get(key) != wanted.get(key)
    ]
    if changes:
        raise InputError(
            f"{folder} was started with other settings: {some(changes, 6)}. "
            "Undo that to resume, or use --fresh or another `name` to start over."
        )


def _shown(settings: dict[str, Any], key: str) -> str:
    return repr(settings[key]) if key in settings else "unset"


def set_aside(folder: str, marker: str) -> str | None:
    """Moves one of our folders out of the way, and returns where it went."""
    require_ours(folder, marker)
    if not paths.listing(folder):
        return None
    place = unused_name(folder, time.strftime(".old-%Y%m%d-%H%M%S"))
    paths.move(folder, place)
    return place


def require_ours(folder: str, marker: str) -> None:
    """A folder of the user's own files must not be written over or moved. `marker` is run.json or sweep.json."""
    names = [name for name in paths.listing(folder) if not name.startswith(".") and name != "log.txt"]
    if marker in names:
        has_our_others = {"result.json", "job.yaml"} <= set(names) or "trials.csv" in names  # if it is damaged
        if has_our_others or _has_identity(paths.join(folder, marker)):
            return
    if names:
        raise InputError(
            f"{folder} holds files that raydet did not write ({some(names)}). Use another `name` or `storage`."
        )


def _has_identity(file: str) -> bool:
    """Every format of run.json and of sweep.json has that key."""
    try:
        content = json.loads(paths.read_bytes(file))
    except ValueError:
        return False
    return isinstance(content, dict) and "identity" in content
