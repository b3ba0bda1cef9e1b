"""JSON as raydet writes it."""

import hashlib
import json
import math
from typing import Any

from raydet.utils.secrets import redact


def encode(value: Any, indent: int | None = None) -> bytes:
    """Strict JSON, in which a number that is not finite is null, and no URI has a password."""
    return json.dumps(_storable(value), indent=indent, ensure_ascii=False).encode(errors="backslashreplace")


def checksum(value: Any) -> str:
    """The SHA-256 of its JSON, in hexadecimal digits."""
    return hashlib.sha256(encode(value)).hexdigest()


def plain(value: Any) -> Any:
    """A value of the user's own, as JSON would hold it. An object of any other kind, such as a path, becomes text."""
    return json.loads(json.dumps(_storable(value), default=str, skipkeys=True))


def _storable(value: Any) -> Any:
    if hasattr(value, "tolist"):  # the user's records may hold numpy's numbers
        value = value.tolist()
    if isinstance(value, dict):
        return {_storable(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    if isinstance(value, str):
        return redact(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value
