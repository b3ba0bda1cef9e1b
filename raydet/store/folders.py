"""Tells the folder of a run or a sweep from one of the user's, and moves it out of the way for `--fresh`."""

import json
import time

from raydet.store.outputs import unused_name
from raydet.utils import paths
from raydet.utils.errors import InputError, some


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
