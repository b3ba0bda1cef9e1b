"""Semantic segmentation: a class for each pixel, scored by mIoU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from raydet.tasks.base import Json, LabelMapTask
from raydet.tasks.colours import colour, encoded

if TYPE_CHECKING:
    from raydet.evaluation.label_maps import SegmentNames
    from raydet.tasks.label_maps import LabelMaps, Tally


class SemanticTask(LabelMapTask):
    name = "sem_seg"
    main_score = "mIoU"
    part = "sem_seg_head"
    target = "sem_seg"
    suffixes = (".png",)

    def scores(self, tallies: Sequence[Tally], names: SegmentNames) -> dict[str, float]:
        """As in detectron2, mIoU is over the classes present."""
        confusion = np.sum([tally.confusion for tally in tallies], axis=0)
        hits = confusion.diagonal()
        truth = confusion.sum(1)
        present = np.flatnonzero(truth)
        if not len(present):
            return {}
        iou = 100 * hits[present] / (truth + confusion.sum(0) - hits)[present]
        scores = {"mIoU": iou.mean(), "pACC": 100 * hits.sum() / truth.sum()}
        scores |= {f"IoU-{names.semantic[label]}": value for label, value in zip(present.tolist(), iou, strict=True)}
        return {f"{self.name}/{name}": float(value) for name, value in scores.items()}

    def files(self, maps: LabelMaps, names: SegmentNames, image: str) -> list[bytes | Json]:
        return [] if maps.semantic is None else [semantic_png(maps.semantic)]


def semantic_png(labels: np.ndarray) -> bytes:
    """Each pixel's value is its class. Up to 256 classes, a palette gives them the colours of the drawings."""
    if labels.max(initial=0) > 255:
        return encoded(Image.fromarray(labels.astype(np.uint16)))
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette([value for label in range(256) for value in colour(label)])
    return encoded(image)
