"""validation.npz: the best weights' detections on the validation sets, and what they matched."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raydet.store import arrays
from raydet.utils import paths

FORMAT_VERSION = 2  # adds each image's group
NAME = "validation.npz"


def write_arrays(folder: str, about: Mapping[str, Any], named: Mapping[str, np.ndarray]) -> None:
    """`about` is stored as JSON, beside the arrays."""
    arrays.write(paths.join(folder, NAME), FORMAT_VERSION, about, named)


def read_arrays(folder: str) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
    """What `write_arrays` was given, or None for a run that has no such file."""
    return arrays.read(paths.join(folder, NAME), FORMAT_VERSION)
