"""An image's semantic and panoptic maps together, since either can stand in for the other in mIoU."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from PIL import Image

from raydet.tasks.base import VOID, Json
from raydet.tasks.colours import tint
from raydet.tasks.panoptic import PanopticMap
from raydet.utils.errors import InputError


@dataclass(frozen=True)
class LabelMaps:
    """What a model says of each pixel of one image. It has at least one of the two."""

    semantic: np.ndarray | None
    panoptic: PanopticMap | None

    @classmethod
    def of_output(cls, output: dict[str, Any], metadata: dict[str, Any]) -> Self | None:
        """None for a model that gives neither."""
        semantic = output["sem_seg"].argmax(0).cpu().numpy() if "sem_seg" in output else None
        panoptic = PanopticMap.of_output(output["panoptic_seg"], metadata) if "panoptic_seg" in output else None
        return None if semantic is None and panoptic is None else cls(semantic, panoptic)

    def labels(self) -> np.ndarray:
        """Each pixel's class."""
        if self.semantic is not None:
            return self.semantic
        assert self.panoptic
        return self.panoptic.labels()

    def drawn_on(self, picture: Image.Image) -> Image.Image:
        """Each class in its colour, with a white line between segments."""
        pixels = np.array(tint(picture, self.labels()))
        if self.panoptic:
            ids = self.panoptic.ids
            pixels[1:][ids[1:] != ids[:-1]] = 255
            pixels[:, 1:][ids[:, 1:] != ids[:, :-1]] = 255
        return Image.fromarray(pixels)


@dataclass
class Tally:
    """What has been seen of a set, by image."""

    classes: int
    pixels: dict[int, np.ndarray] = field(default_factory=dict)  # for each class: those found, true and predicted
    panoptic: dict[int, tuple[list[Json], list[Json]]] = field(default_factory=dict)  # truth and prediction

    def add(self, index: int, truth: LabelMaps, predicted: LabelMaps) -> None:
        """Counts the image at `index`, whose maps all have one size."""
        true_labels = truth.labels()
        labels = predicted.labels()
        count = self.classes
        if (highest := max(labels.max(), true_labels.max())) >= count and predicted.semantic is not None:
            raise InputError(f"A label map holds the class number {highest}, which stuff_classes does not name.")
        # A panoptic map alone may leave pixels without a class, and may number its things apart.
        if predicted.semantic is not None or not (truth.panoptic and predicted.panoptic):
            counted = (true_labels != VOID) & (labels != VOID) & (labels < count)
            pairs = true_labels[counted].astype(np.int64) * count + labels[counted]
            confusion = np.bincount(pairs, minlength=count**2).reshape(count, count)
            self.pixels[index] = np.array([confusion.diagonal(), confusion.sum(1), confusion.sum(0)])
        if truth.panoptic and predicted.panoptic:
            self.panoptic[index] = truth.panoptic.annotations(index), predicted.panoptic.annotations(index)

    def update(self, other: Self) -> None:
        """Adds the images that another rank has seen."""
        self.pixels |= other.pixels
        self.panoptic |= other.panoptic
