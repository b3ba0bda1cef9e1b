"""Which detection found which object. From this, AP can be worked out for any weighting of the images."""

from dataclasses import dataclass
from itertools import chain
from typing import Self

import hotcoco
import numpy as np

_RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Matches:
    """The detections that are scored, by class and then by falling score, and the objects that count."""

    images: int
    classes: int
    row: np.ndarray  # of each detection, in `Detections.rows`
    image: np.ndarray
    label: np.ndarray
    is_hit: np.ndarray  # (IoU threshold, detection)
    is_ignored: np.ndarray  # likewise: it is neither right nor wrong, such as one on a crowd
    found_object: np.ndarray  # the row in `Records.objects` that it hits at the lowest IoU threshold, or -1
    object_row: np.ndarray
    object_image: np.ndarray
    object_label: np.ndarray

    @classmethod
    def of(cls, evaluation: hotcoco.COCOeval, rows: np.ndarray, is_lone: np.ndarray, images: int, classes: int) -> Self:
        """`evaluation` has one range of areas, and those of `rows` that are not lone. Its ids count from 1.

        A lone detection is of a class that its image lacks, so it can match nothing.
        """
        cells = [cell for cell in evaluation.eval_imgs if cell]
        thresholds = range(len(evaluation.params.iou_thrs))

        def by_threshold(key: str) -> np.ndarray:
            joined = (
                chain.from_iterable(cell[key][number] for cell in cells if cell["dtIds"]) for number in thresholds
            )
            return np.array([np.fromiter(values, np.int64) for values in joined])

        ids = np.fromiter(chain.from_iterable(cell["dtIds"] for cell in cells), np.int64)
        lone = _within_limit(rows, np.flatnonzero(is_lone), evaluation.params.max_dets[-1])
        is_too_small = rows[lone, 3] * rows[lone, 4] < evaluation.params.area_rng[0][0]
        row = np.concatenate([np.flatnonzero(~is_lone)[ids - 1], lone])
        found = np.hstack([by_threshold("dtMatches") - 1, np.full((len(thresholds), len(lone)), -1)])
        is_ignored = np.hstack([by_threshold("dtIgnore").astype(bool), np.tile(is_too_small, (len(thresholds), 1))])
        image, score, label = rows[row, 0].astype(int), rows[row, 5], rows[row, 6].astype(int)
        order = np.lexsort((image, -score, label))  # ties go as in COCO's scoring
        found = np.where(is_ignored, -1, found)[:, order]
        counted = [
            (number - 1, cell["image_id"], cell["category_id"])
            for cell in cells
            for number, is_left_out in zip(cell["gtIds"], cell["gtIgnore"], strict=True)
            if not is_left_out
        ]
        objects = np.array(sorted(counted), np.int64).reshape(-1, 3).T
        detections = row[order], image[order], label[order], found >= 0, is_ignored[:, order], found[0]
        return cls(images, classes, *detections, *objects)

    def images_per_class(self, is_chosen: np.ndarray) -> np.ndarray:
        """How many of the images where `is_chosen` have an object of each class."""
        pairs = np.unique((self.object_image * self.classes + self.object_label)[is_chosen[self.object_image]])
        return np.bincount(pairs % self.classes, minlength=self.classes)

    def class_ap(self, weights: np.ndarray, thresholds: slice = slice(None)) -> np.ndarray:
        """COCO's AP in per cent, as (weighting, class), where `weights` is (weighting, image).

        An image of weight 2 counts as if it were in the set twice. A class that has no object left gets NaN.
        """
        by_image = np.ascontiguousarray(weights.T, np.float32)
        ap = np.full((len(weights), self.classes), np.nan)
        starts = np.searchsorted(self.label, np.arange(self.classes + 1))
        for label in np.unique(self.object_label):
            objects = by_image[self.object_image[self.object_label == label]].sum(0, dtype=np.float64)
            rows = slice(starts[label], starts[label + 1])
            counts = by_image[self.image[rows]]
            so_far = counts.cumsum(0)
            pairs = zip(self.is_hit[thresholds, rows], self.is_ignored[thresholds, rows], strict=True)
            areas = [_area_under_the_curve(counts, so_far, *pair, np.maximum(objects, 1)) for pair in pairs]
            ap[:, label] = np.where(objects > 0, 100 * np.mean(areas, 0), np.nan)
        return ap

    def class_recall(self, is_chosen: np.ndarray) -> np.ndarray:
        """COCO's average recall in per cent, for each class, over the images where `is_chosen`."""
        objects = np.bincount(self.object_label, is_chosen[self.object_image], self.classes)
        found = np.bincount(self.label, self.is_hit.mean(0) * is_chosen[self.image], self.classes)
        return np.where(objects > 0, 100 * found / np.maximum(objects, 1), np.nan)


def _within_limit(rows: np.ndarray, chosen: np.ndarray, limit: int) -> np.ndarray:
    """Of the `chosen` rows, the `limit` with the highest scores for each image and class."""
    chosen = chosen[np.lexsort((-rows[chosen, 5], rows[chosen, 6], rows[chosen, 0]))]
    image_and_class = rows[chosen][:, [0, 6]]
    is_over = np.zeros(len(chosen), bool)
    is_over[limit:] = (image_and_class[limit:] == image_and_class[:-limit]).all(1)
    return chosen[~is_over]


def _area_under_the_curve(
    counts: np.ndarray, so_far: np.ndarray, is_hit: np.ndarray, is_ignored: np.ndarray, objects: np.ndarray
) -> np.ndarray:
    """For one class and IoU threshold. `counts` is (detection, weighting). The curve has corners only at the hits."""
    hits, ignored = np.flatnonzero(is_hit), np.flatnonzero(is_ignored)
    right, judged = counts[hits].cumsum(0, dtype=np.float64), so_far[hits]
    if len(ignored):
        ignored_so_far = np.vstack([np.zeros_like(counts[0]), counts[ignored].cumsum(0)])
        judged = judged - ignored_so_far[np.searchsorted(ignored, hits)]
    best_precision = np.maximum.accumulate((right / np.maximum(judged, 1))[::-1])[::-1]
    recalls_reached = np.searchsorted(_RECALLS, right / objects, "right")
    return (np.diff(recalls_reached, axis=0, prepend=0) * best_precision).sum(0) / len(_RECALLS)
