"""Pre-labels from a prediction's parts: each image's priority, and the boxes of those that are chosen."""

import pickle
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, Self

import numpy as np

from raydet.data.metadata import DataMetadata
from raydet.data.skeletons import KEYPOINTS_BY_CLASS
from raydet.data.writers.labelled import Json, model_labelled
from raydet.evaluation import acquisition
from raydet.store.predictions import PredictionParts
from raydet.tasks import shape_tasks

Row = dict[str, Any]


def coco_categories(known: DataMetadata) -> list[Json]:
    """A model's classes, with the ids of its training files and the names of their keypoints."""
    by_class = known.catalog_metadata.get(KEYPOINTS_BY_CLASS, {})
    categories = []
    for class_id, name in zip(known.class_ids, known.classes, strict=True):
        category: Json = {"id": class_id, "name": name}
        keypoints = by_class.get(name) if by_class else known.metadata.get("keypoint_names")
        if keypoints:
            category["keypoints"] = list(keypoints)
        categories.append(category)
    return categories


def _by_image(parts: PredictionParts, columns: list[str] | None = None) -> Iterator[tuple[int, list[Row]]]:
    """Each image that has detections, with them. Only one part is in memory at a time."""
    for number in range(parts.count()):
        for image, rows in groupby(parts.rows(number, columns), itemgetter("image_id")):
            yield image, list(rows)


def priorities(
    parts: PredictionParts, images: int, classes: Sequence[str], images_per_class: Sequence[int]
) -> np.ndarray:
    """For each of so many `images`. It is 0 for one without detections."""
    label_of = {name: label for label, name in enumerate(classes)}
    found = np.zeros(images)
    for image, rows in _by_image(parts, ["image_id", "category_name", "score"]):
        scores = np.array([row["score"] for row in rows])
        labels = np.array([label_of[row["category_name"]] for row in rows])
        found[image] = acquisition.priority(scores, labels, images_per_class)
    return found


class Prelabels:
    """The objects of the chosen images. They wait on disk, since they are written in another order than they came.

    Args:
        parts: The detections.
        is_chosen: For each image.
        categories: COCO's.
        thresholds: The lowest score to keep, by class name.

    Attributes:
        boxes: How many each class has.
    """

    def __init__(
        self,
        parts: PredictionParts,
        is_chosen: np.ndarray,
        categories: Sequence[Json],
        thresholds: Mapping[str, float],
    ) -> None:
        self.boxes = Counter[str]()
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115, as `__exit__` closes it
        self._starts = np.full(len(is_chosen), -1)
        by_name = {category["name"]: category for category in categories}
        for image, rows in _by_image(parts):
            sure = [row for row in rows if row["score"] >= thresholds[row["category_name"]]]
            kept = [row for row in sure if min(row["bbox"][2:]) > 0]
            if is_chosen[image] and kept:
                self.boxes.update(row["category_name"] for row in kept)
                self._starts[image] = self._spool.tell()
                pickle.dump([_as_object(row, by_name[row["category_name"]]) for row in kept], self._spool)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._spool.close()

    def of(self, image: int) -> list[Json]:
        """A chosen image's objects, as COCO annotations."""
        if self._starts[image] < 0:
            return []
        self._spool.seek(self._starts[image])
        return list(pickle.load(self._spool))


def _as_object(row: Row, category: Json) -> Json:
    shapes = {task.key: row.get(task.key) for task in shape_tasks()}
    return model_labelled(category, row["bbox"], row["score"], **shapes)
