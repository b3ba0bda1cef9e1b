"""Which detection found which object. From this, AP can be worked out for any weighting of the images."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

import hotcoco
import numpy as np

_RECALLS = np.linspace(0, 1, 101)
_ANNOTATIONS_AT_ONCE = 1000  # objects and detections; as hotcoco's lists, each takes up to 9 kB
_MOST_PIECES = 100  # under LVIS's protocol, each piece costs a pass over the whole set
_WEIGHTS_AT_ONCE = 100_000  # detections times weightings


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
    image_group: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # empty where it is not known

    @classmethod
    def of(cls, evaluation: hotcoco.COCOeval, rows: np.ndarray, is_lone: np.ndarray, images: int, classes: int) -> Self:
        """`evaluation` has one range of areas, and those of `rows` that are not lone. Its ids count from 1.

        A lone detection is of a class that its image lacks, so it can match nothing.
        This uses `evaluation` up: it is run again on a few images at a time.
        """
        thresholds = len(evaluation.params.iou_thrs)
        pieces = [_as_arrays(cells, thresholds) for cells in _cells_in_pieces(evaluation, images)]
        place, is_hit, is_ignored, found, objects = (np.hstack(arrays) for arrays in zip(*pieces, strict=True))
        del pieces
        lone = _within_limit(rows, np.flatnonzero(is_lone), evaluation.params.max_dets[-1])
        is_too_small = rows[lone, 3] * rows[lone, 4] < evaluation.params.area_rng[0][0]
        row = np.concatenate([np.flatnonzero(~is_lone)[place], lone])
        order = np.lexsort((rows[row, 0], -rows[row, 5], rows[row, 6]))  # ties go as in COCO's scoring
        row, found = row[order], np.append(found, np.full(len(lone), -1))[order]
        is_hit = np.hstack([is_hit, np.zeros((thresholds, len(lone)), bool)]).take(order, 1)
        is_ignored = np.hstack([is_ignored, np.tile(is_too_small, (thresholds, 1))]).take(order, 1)
        detections = row, rows[row, 0].astype(int), rows[row, 6].astype(int), is_hit, is_ignored, found
        return cls(images, classes, *detections, *objects.take(objects[0].argsort(), 1))

    @property
    def groups(self) -> np.ndarray:
        """For each image, a number that related images share. They count from 0 in the order of the images."""
        if not len(self.image_group):
            return np.arange(self.images)
        _, firsts, numbers = np.unique(self.image_group, return_index=True, return_inverse=True)
        return firsts.argsort().argsort()[numbers]  # type: ignore[no-any-return]

    def groups_per_class(self, is_chosen: np.ndarray) -> np.ndarray:
        """How many groups have an object of each class, in the images where `is_chosen`."""
        pairs = self.groups[self.object_image] * self.classes + self.object_label
        return np.bincount(np.unique(pairs[is_chosen[self.object_image]]) % self.classes, minlength=self.classes)

    def class_ap(self, weights: np.ndarray, thresholds: slice = slice(None)) -> np.ndarray:
        """COCO's AP in per cent, as (weighting, class), where `weights` is (weighting, image).

        An image of weight 2 counts as if it were in the set twice. A class that has no object left gets NaN.
        """
        ap = np.full((len(weights), self.classes), np.nan)
        starts = np.searchsorted(self.label, np.arange(self.classes + 1))
        for label in np.unique(self.object_label):
            rows = slice(starts[label], starts[label + 1])
            images, object_images = self.image[rows], self.object_image[self.object_label == label]
            flags = zip(self.is_hit[thresholds, rows], self.is_ignored[thresholds, rows], strict=True)
            runs = [(_runs(is_hit), _runs(is_ignored)) for is_hit, is_ignored in flags]
            step = max(_WEIGHTS_AT_ONCE // (len(images) + len(object_images)), 1)
            for first in range(0, len(weights), step):
                some = slice(first, first + step)
                objects = weights[some].take(object_images, 1).sum(1, dtype=np.float64)
                before = _sums_before(weights[some].take(images, 1))
                areas = [_area_under_the_curve(before, *pair, np.maximum(objects, 1)) for pair in runs]
                ap[some, label] = np.where(objects > 0, 100 * np.mean(areas, 0), np.nan)
        return ap

    def class_recall(self, is_chosen: np.ndarray) -> np.ndarray:
        """COCO's average recall in per cent, for each class, over the images where `is_chosen`."""
        objects = np.bincount(self.object_label, is_chosen[self.object_image], self.classes)
        found = np.bincount(self.label, self.is_hit.mean(0) * is_chosen[self.image], self.classes)
        return np.where(objects > 0, 100 * found / np.maximum(objects, 1), np.nan)


def _cells_in_pieces(evaluation: hotcoco.COCOeval, images: int) -> Iterator[list[dict[str, Any]]]:
    """hotcoco's matches for each image and class. It gives all that it has as lists, so it gets few images at once."""
    truth, found = evaluation.coco_gt, evaluation.coco_dt
    sizes = np.array([len(truth.get_ann_ids(image)) + len(found.get_ann_ids(image)) for image in range(images)])
    piece = sizes.cumsum() // max(_ANNOTATIONS_AT_ONCE, sizes.sum() / _MOST_PIECES)
    for some in np.split(np.arange(images), np.flatnonzero(np.diff(piece)) + 1):
        evaluation.params.img_ids = some.tolist()
        evaluation.evaluate()
        yield [cell for cell in evaluation.eval_imgs if cell]


def _as_arrays(cells: list[dict[str, Any]], thresholds: int) -> tuple[np.ndarray, ...]:
    """The detections' places, `is_hit`, `is_ignored` and `found_object`; then the objects' rows, images and labels."""

    def by_threshold(key: str) -> np.ndarray:
        joined = (
            chain.from_iterable(cell[key][number] for cell in cells if cell["dtIds"]) for number in range(thresholds)
        )
        return np.array([np.fromiter(values, np.int64) for values in joined])

    ids = np.fromiter(chain.from_iterable(cell["dtIds"] for cell in cells), np.int64)
    is_ignored = by_threshold("dtIgnore").astype(bool)
    found = np.where(is_ignored, -1, by_threshold("dtMatches") - 1)
    counted = [
        (number - 1, cell["image_id"], cell["category_id"])
        for cell in cells
        for number, is_left_out in zip(cell["gtIds"], cell["gtIgnore"], strict=True)
        if not is_left_out
    ]
    # A view of the first threshold would keep all of them in memory.
    return ids - 1, found >= 0, is_ignored, found[0].copy(), np.array(counted, np.int64).reshape(-1, 3).T


def _within_limit(rows: np.ndarray, chosen: np.ndarray, limit: int) -> np.ndarray:
    """Of the `chosen` rows, the `limit` with the highest scores for each image and class."""
    chosen = chosen[np.lexsort((-rows[chosen, 5], rows[chosen, 6], rows[chosen, 0]))]
    image_and_class = rows[:, [0, 6]][chosen]
    is_over = np.zeros(len(chosen), bool)
    is_over[limit:] = (image_and_class[limit:] == image_and_class[:-limit]).all(1)
    return chosen[~is_over]


def _runs(flags: np.ndarray) -> np.ndarray:
    """Where each unbroken run of true flags starts, and where it stops, as two rows."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).T.copy()


def _sums_before(values: np.ndarray) -> np.ndarray:
    """Along each row, the sum of the values before each place, and last the sum of all."""
    sums = np.zeros((len(values), values.shape[1] + 1))
    np.cumsum(values, 1, dtype=np.float64, out=sums[:, 1:])
    return sums


def _area_under_the_curve(before: np.ndarray, hits: np.ndarray, ignored: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """For one class and IoU threshold. `before` is the weight before each detection, as (weighting, detection).

    `hits` and `ignored` are runs. Precision rises along a run of hits, so the curve has corners only where one stops.
    """
    starts, stops = hits
    judged = before.take(stops, 1)
    right = (judged - before.take(starts, 1)).cumsum(1)
    if ignored.size:
        ignored_before = _sums_before(before.take(ignored[1], 1) - before.take(ignored[0], 1))
        judged -= ignored_before.take(np.searchsorted(ignored[0], stops), 1)
    best_precision = np.maximum.accumulate((right / np.maximum(judged, 1))[:, ::-1], 1)[:, ::-1]
    recalls_reached = np.searchsorted(_RECALLS, right / objects[:, None], "right")
    return (np.diff(recalls_reached, prepend=0) * best_precision).sum(1) / len(_RECALLS)
