"""What raydet's own augmentations share."""

from dataclasses import dataclass, field

import numpy as np

from raydet.data.records import Records
from raydet.data.transforms.geometry import Sample
from raydet.data.transforms.mirror import Mirror


@dataclass(frozen=True)
class Context:
    """What an augmentation may need to know of the run's data."""

    is_bgr: bool = False
    ignore_label: int = 255
    mirror: Mirror = field(default_factory=Mirror)
    boxes_per_class: tuple[int, ...] = ()  # in the training set


class BuiltIn:
    """One of raydet's augmentations. It draws from the global generators, which the loader has seeded."""

    other_images = 0

    def weights_of_others(self, records: Records, sampled: np.ndarray) -> np.ndarray:
        """How likely each training image is to be one of the others. `sampled` are the sampler's own weights."""
        return sampled

    def __call__(self, sample: Sample, others: list[Sample], context: Context) -> Sample:
        raise NotImplementedError
