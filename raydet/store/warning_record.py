"""warnings.json: the warnings about a run's job and data, which later commands do not print again.

`raydet check` must not create or change a run folder. So its warnings are pending, in a hidden file beside that
folder, until the run next starts. Nothing here fails a command: a warning that is not on record is printed again.
"""

import re
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from raydet.store import documents
from raydet.utils import paths
from raydet.utils.errors import InputError
from raydet.utils.secrets import redact

FORMAT_VERSION = 1
NAME = "warnings.json"


def as_stored(warnings: Iterable[object]) -> list[str]:
    """Each text once, with no password and one indentation. Two warnings are the same if these texts are."""
    texts = [redact(str(warning)).encode(errors="backslashreplace").decode() for warning in warnings]
    return list(dict.fromkeys(re.sub(r"\n *", "\n  ", text) for text in texts))


def read(folder: str) -> list[str]:
    """The warnings of a run or a sweep, oldest first."""
    return _read(paths.join(folder, NAME)) or []


def read_pending(folder: str) -> list[str]:
    """The warnings that were printed for the folder's job since its run last started."""
    return _read(_pending_file(folder)) or []


def add(folder: str, warnings: Iterable[object]) -> str | None:
    """Adds them to the folder's record, and returns that file if it now has them all.

    Where the folder holds no run or sweep yet, they become pending.
    """
    with suppress(OSError):
        if not any(paths.is_file(paths.join(folder, marker)) for marker in ("run.json", "sweep.json")):
            add_pending(folder, warnings)
        elif _add(file := paths.join(folder, NAME), warnings):
            return file
    return None


def add_pending(folder: str, warnings: Iterable[object]) -> None:
    """Records that they were printed, and leaves the folder itself alone."""
    _add(_pending_file(folder), warnings)


def drop_pending(folder: str) -> None:
    """For a run that has started. Its own record has every warning from then on."""
    with suppress(OSError):
        paths.remove(_pending_file(folder))


def _pending_file(folder: str) -> str:
    return paths.join(paths.parent(folder), f".{paths.name(folder)}.{NAME}")


def _read(file: str) -> list[str] | None:
    """None for a file that must not be replaced: one of a newer release, or one that cannot be read now."""
    try:
        content = documents.read(file, FORMAT_VERSION) or {}
        return msgspec.convert(content.get("warnings", []), list[str])
    except (documents.Damaged, msgspec.ValidationError):
        return []
    except (InputError, OSError):
        return None


def _add(file: str, warnings: Iterable[object]) -> bool:
    before = _read(file)
    if before is None:
        return False
    after = as_stored([*before, *warnings])
    try:
        if after != before:
            documents.write(file, FORMAT_VERSION, {"warnings": after})
    except OSError:
        return False
    return True
