"""Semantic segmentation: a class for each pixel, scored by mIoU."""

from __future__ import annotations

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

    def scores(self, tally: Tally, names: SegmentNames) -> dict[str, float]:
        """As in detectron2, mIoU is over the classes present."""
        hits, truth, predicted = sum(tally.pixels.values(), np.zeros((3, tally.classes), np.int64))
        present = np.flatnonzero(truth)
        if not len(present):
            return {}
        iou = 100 * hits[present] / (truth + predicted - hits)[present]
        scores = {"mIoU": iou.mean(), "pACC": 100 * hits.sum() / truth.sum()}
        scores |= {f"IoU-{names.semantic[label]}": value for label, value in zip(present.tolist(), iou, strict=True)}
        return {f"{self.name}/{name}": float(value) for name, value in scores.items()}

    def main_score_on(self, subsets: np.ndarray, tally: Tally) -> np.ndarray:
        hits, truth, predicted = (
            subsets[:, list(tally.pixels)] @ counts for counts in np.stack([*tally.pixels.values()], 1)
        )
        iou = 100 * hits / np.ma.masked_where(truth == 0, truth + predicted - hits)
        return np.asarray(iou.mean(1).filled(np.nan))

    def files(self, maps: LabelMaps, names: SegmentNames, image: str) -> list[bytes | Json]:
        return [] if maps.semantic is None else [semantic_png(maps.semantic)]


def semantic_png(labels: np.ndarray) -> bytes:
    """Each pixel's value is its class. Up to 256 classes, a palette gives them the colours of the drawings."""
    if labels.max(initial=0) > 255:
        return encoded(Image.fromarray(labels.astype(np.uint16)))
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette([value for label in range(256) for value in colour(label)])
    return encoded(image)
