"""Versioned JSON files."""

import json
from collections.abc import Callable
from typing import Any

from raydet.utils import paths
from raydet.utils.errors import InputError
from raydet.utils.jsonio import encode as encode

Migration = Callable[[dict[str, Any]], dict[str, Any]]


def write(path: str, version: int, content: dict[str, Any]) -> None:
    paths.write_bytes(path, encode({"version": version, **content}, indent=1) + b"\n")


def read(path: str, version: int, migrate: Migration = lambda content: content) -> dict[str, Any] | None:
    """The file's content without its version, or None if there is no such file. An older one goes through `migrate`."""
    if not paths.is_file(path):
        return None
    try:
        content = json.loads(paths.read_text(path, paths.MAX_ANNOTATION_BYTES))
    except ValueError:
        content = None
    return opened(content, path, version, migrate)


def opened(content: Any, path: str, version: int, migrate: Migration = lambda content: content) -> dict[str, Any]:
    """As `read`, for a document that has been parsed already."""
    if not isinstance(content, dict) or not isinstance(content.get("version"), int):
        raise Damaged(f"{path} is damaged. Restore it from a copy, or move its folder away and start over.")
    found = content.pop("version")
    require_version(path, found, version)
    return content if found == version else migrate(content)


def require_version(path: str, found: Any, newest: int) -> None:
    if not isinstance(found, int) or found > newest:
        raise InputError(f"{path} has format {found}, and this raydet reads up to {newest}. Upgrade raydet.")


class Damaged(InputError):
    """A stored file that is not as it was written."""
