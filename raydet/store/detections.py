"""validation.npz: the best weights' detections on the validation sets, and what they matched."""

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydet.store import documents
from raydet.utils import paths

FORMAT_VERSION = 2  # adds each image's group
NAME = "validation.npz"


def write_arrays(folder: str, about: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """`about` is stored as JSON, in the array of that name."""
    file = io.BytesIO()
    named: dict[str, Any] = {"about": np.frombuffer(documents.encode({"version": FORMAT_VERSION, **about}), np.uint8)}
    named.update(arrays)
    np.savez_compressed(file, **named)
    paths.write_bytes(paths.join(folder, NAME), file.getbuffer())


def read_arrays(folder: str) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
    """What `write_arrays` was given, or None for a run that has no such file."""
    path = paths.join(folder, NAME)
    if not paths.is_file(path):
        return None
    try:
        arrays = dict(np.load(io.BytesIO(paths.read_bytes(path))))
        about = json.loads(arrays.pop("about").tobytes())
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise documents.Damaged(f"{path} is damaged. Restore it from a copy, or remove it.") from None
    return documents.opened(about, path, FORMAT_VERSION), arrays
