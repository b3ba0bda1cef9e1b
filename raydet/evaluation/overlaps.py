"""The pairs of boxes that overlap, over a whole set."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from raydet.utils.rotated import area, intersection_area

_PAIRS_AT_ONCE = 20_000


@dataclass(frozen=True)
class ComparedBoxes:
    """The rotated boxes of some detections, and of some objects."""

    found: np.ndarray
    true: np.ndarray

    def take(self, detections: np.ndarray | slice, objects: np.ndarray) -> Self:
        """Only these rows of each."""
        return type(self)(self.found[detections], self.true[objects])

    def areas(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Row by row: the area that the two share, the detection's and the object's."""
        found, true = torch.from_numpy(self.found), torch.from_numpy(self.true)
        return intersection_area(found, true).numpy(), area(found).numpy(), area(true).numpy()


@dataclass(frozen=True)
class Overlaps:
    """A row for each detection and object that are in one image and touch."""

    detection: np.ndarray
    object: np.ndarray
    iou: np.ndarray
    inside: np.ndarray  # the share of the detection that lies in the object

    @classmethod
    def of(
        cls, rows: np.ndarray, object_images: np.ndarray, object_boxes: np.ndarray, rotated: ComparedBoxes | None = None
    ) -> Self:
        """`rows` are those of `Detections`. `object_images` must rise. With `rotated`, those boxes are compared."""
        pieces = cls.in_pieces(rows, object_images, object_boxes, rotated)
        columns = zip(*((piece.detection, piece.object, piece.iou, piece.inside) for piece in pieces), strict=True)
        return cls(*map(np.concatenate, columns))

    @classmethod
    def in_pieces(
        cls, rows: np.ndarray, object_images: np.ndarray, object_boxes: np.ndarray, rotated: ComparedBoxes | None = None
    ) -> Iterator[Self]:
        """The same for a few detections at a time, in their order. All the pairs of a detection are in one piece."""
        first = np.searchsorted(object_images, rows[:, 0])
        counts = np.searchsorted(object_images, rows[:, 0], "right") - first
        cuts = np.searchsorted(counts.cumsum(), np.arange(_PAIRS_AT_ONCE, counts.sum(), _PAIRS_AT_ONCE))
        for some in np.split(np.arange(len(rows)), cuts):
            detections = np.repeat(some, counts[some])
            starts = counts[some].cumsum() - counts[some]
            objects = np.arange(len(detections)) + np.repeat(first[some] - starts, counts[some])
            found, true = rows[detections, 1:5], object_boxes[objects]
            sides = np.minimum(found[:, :2] + found[:, 2:], true[:, :2] + true[:, 2:])
            shared = (sides - np.maximum(found[:, :2], true[:, :2])).clip(min=0).prod(1)
            touch = shared > 0
            detections, objects = detections[touch], objects[touch]
            shared, areas, true_areas = shared[touch], found[touch, 2:].prod(1), true[touch, 2:].prod(1)
            if rotated:
                shared, areas, true_areas = rotated.take(detections, objects).areas()
            pairs = cls(detections, objects, shared / (areas + true_areas - shared), shared / areas)
            yield pairs[shared > 0] if rotated else pairs

    def __getitem__(self, wanted: np.ndarray) -> Self:
        return type(self)(self.detection[wanted], self.object[wanted], self.iou[wanted], self.inside[wanted])


def highest(groups: np.ndarray, values: np.ndarray, partners: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of `count` groups: its highest value and the partner in that row, or 0 and -1 if it has no row."""
    best, partner = np.zeros(count), np.full(count, -1)
    rows = highest_rows(groups, values)
    best[groups[rows]], partner[groups[rows]] = values[rows], partners[rows]
    return best, partner


def highest_rows(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The row with the highest value in each group that has one. Of equals, it is the last."""
    order = np.lexsort((values, groups))
    return order[np.diff(groups[order], append=-1) != 0]  # type: ignore[no-any-return]
