"""Versioned JSON files."""

import json
import math
from collections.abc import Callable
from typing import Any

from raydet.utils import paths
from raydet.utils.errors import InputError

Migration = Callable[[dict[str, Any]], dict[str, Any]]


def encode(value: Any, indent: int | None = None) -> bytes:
    """Strict JSON, in which a number that is not finite is null."""
    return json.dumps(_finite(value), indent=indent, ensure_ascii=False).encode(errors="backslashreplace")


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write(path: str, version: int, content: dict[str, Any]) -> None:
    paths.write_bytes(path, encode({"version": version, **content}, indent=1) + b"\n")


def read(path: str, version: int, migrate: Migration = lambda content: content) -> dict[str, Any] | None:
    """The file's content without its version, or None if there is no such file. An older one goes through `migrate`."""
    if not paths.is_file(path):
        return None
    try:
        content: dict[str, Any] = json.loads(paths.read_text(path, paths.MAX_ANNOTATION_BYTES))
        found = content.pop("version")
    except (ValueError, KeyError, AttributeError, TypeError):
        raise Damaged(f"{path} is damaged. Restore it from a copy, or start over with --fresh.") from None
    require_version(path, found, version)
    return content if found == version else migrate(content)


def require_version(path: str, found: Any, newest: int) -> None:
    if not isinstance(found, int) or found > newest:
        raise InputError(f"{path} has format {found}, and this raydet reads up to {newest}. Upgrade raydet.")


class Damaged(InputError):
    """A stored file that is not as it was written."""
