"""labels.npz: the boxes that a run was trained and validated on, as they were when it read them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from raydet.store import arrays
from raydet.utils import paths

FORMAT_VERSION = 1
NAME = "labels.npz"
_ARRAYS = ("checksum", "is_trained", "is_scored", "image", "box", "label", "crowd")


@dataclass(frozen=True)
class LabelRecord:
    """Users edit their files in place, so this may be the only copy from which to tell what has changed."""

    time: float  # at which a start of the run first read these labels, in seconds since 1970; 0 if not known
    classes: list[str]
    # For each image:
    names: list[str]
    checksum: np.ndarray
    is_trained: np.ndarray
    is_scored: np.ndarray
    # For each object:
    image: np.ndarray  # rising
    box: np.ndarray  # x, y, width, height
    label: np.ndarray  # -1 for a region to ignore
    crowd: np.ndarray

    @classmethod
    def read(cls, folder: str) -> Self | None:
        """None for a run of an earlier release."""
        stored = arrays.read(paths.join(folder, NAME), FORMAT_VERSION)
        return cls(**stored[0] | stored[1]) if stored else None

    def write(self, folder: str) -> None:
        """Writes over the folder's record."""
        about = {"time": self.time, "classes": self.classes, "names": self.names}
        arrays.write(paths.join(folder, NAME), FORMAT_VERSION, about, {name: getattr(self, name) for name in _ARRAYS})

    def has_same_labels(self, other: Self) -> bool:
        """Whether both have the same objects on the same images."""
        are_equal = (np.array_equal(getattr(self, name), getattr(other, name)) for name in _ARRAYS)
        return self.classes == other.classes and all(are_equal)
