"""Versioned .npz files."""

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydet.store import documents
from raydet.utils import paths


def write(path: str, version: int, about: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """`about` is stored as JSON, in the array of that name."""
    file = io.BytesIO()
    named: dict[str, Any] = {"about": np.frombuffer(documents.encode({"version": version, **about}), np.uint8)}
    named.update(arrays)
    np.savez_compressed(file, **named)
    paths.write_bytes(path, file.getbuffer())


def read(path: str, version: int) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
    """What `write` was given, or None if there is no such file."""
    if not paths.is_file(path):
        return None
    try:
        arrays = dict(np.load(io.BytesIO(paths.read_bytes(path))))
        about = json.loads(arrays.pop("about").tobytes())
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise documents.Damaged(f"{path} is damaged. Restore it from a copy, or remove it.") from None
    return documents.opened(about, path, version), arrays
