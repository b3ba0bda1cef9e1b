"""A set's labels as COCO annotations, whose image ids are positions and whose category ids are labels."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pycocotools import mask as rle

from raydet.data.readers.shapes import corners
from raydet.data.records import Records
from raydet.evaluation.overlaps import Overlaps, highest

_ON_AN_OBJECT = 0.5  # COCO's lowest IoU
_SHAPE_KEYS = {"segm": "segmentation", "keypoints": "keypoints"}


def as_text(mask: Any) -> dict[str, Any]:
    """An RLE mask as JSON can hold it."""
    counts = mask["counts"]
    return {"size": list(mask["size"]), "counts": counts.decode() if isinstance(counts, bytes) else counts}


def as_rle(mask: Any, height: int, width: int) -> Any:
    """From RLE or polygons."""
    return mask if isinstance(mask, dict) else rle.merge(rle.frPyObjects(mask, height, width))


def coco_annotations(records: Records, shapes: bool) -> list[dict[str, Any]]:
    """Those that have a class. With `shapes`, they have their masks and keypoints."""
    return [_annotation(records, row, shapes) for row in np.flatnonzero(records.objects.label >= 0).tolist()]


def _annotation(records: Records, row: int, shapes: bool) -> dict[str, Any]:
    objects = records.objects
    image, box, area = int(objects.image[row]), objects.box[row].tolist(), float(objects.area[row])
    annotation = {"id": row + 1, "image_id": image, "category_id": int(objects.label[row]), "bbox": box}
    fields = records.annotation(row) if shapes else {}
    if (mask := fields.get("segmentation")) is not None:
        annotation["segmentation"] = as_text(mask) if isinstance(mask, dict) else mask
        area = float(rle.area(as_rle(mask, *records.images.size[image].tolist()))) if np.isnan(area) else area
    elif shapes:  # a crowd without a mask covers its box
        annotation["segmentation"] = [corners(box).ravel().tolist()]
    listed = fields.get("keypoints")
    if shapes and records.keypoint_count and (listed is None or len(listed) != 3 * records.keypoint_count):
        listed = [0] * (3 * records.keypoint_count)
    if listed is not None:
        points = np.reshape(listed, (-1, 3)) - (0.5, 0.5, 0)
        annotation |= {"keypoints": points.ravel().tolist(), "num_keypoints": int(np.count_nonzero(points[:, 2]))}
    area = box[2] * box[3] if np.isnan(area) else area
    # COCO ignores an object whose area is out of range, which is just what VOC does with a difficult one.
    return annotation | {"area": 1e11 if objects.difficult[row] else area, "iscrowd": int(not objects.is_single(row))}


def region_crowds(records: Records, pairs: np.ndarray, shapes: bool) -> list[dict[str, Any]]:
    """COCO's scoring knows only crowds of one class. `pairs` has an ignored region's row and a label for each."""
    regions = {row: _annotation(records, row, shapes) for row in np.unique(pairs[:, 0]).tolist()}
    first_id = len(records.objects.label) + 1
    return [
        regions[row] | {"id": id_, "category_id": label} for id_, (row, label) in enumerate(pairs.tolist(), first_id)
    ]


def classes_in_regions(records: Records, rows: np.ndarray, task: str) -> np.ndarray:
    """The pairs for `region_crowds` that can matter to these rows of `Detections`."""
    regions = np.flatnonzero(records.objects.label < 0)
    if not len(regions):
        return np.zeros((0, 2), int)
    boxes = records.objects.box[regions]
    if task == "keypoints":  # COCO lets the points of an ignored object lie one box's side away
        boxes = np.hstack([boxes[:, :2] - boxes[:, 2:], 3 * boxes[:, 2:]])
    touching = Overlaps.of(rows, records.objects.image[regions], boxes)
    if task == "bbox":
        touching = touching[touching.inside >= _ON_AN_OBJECT - 1e-6]
    return np.unique(np.column_stack([regions[touching.object], rows[touching.detection, 6].astype(int)]), axis=0)


@dataclass(frozen=True)
class OnlyBoxes:
    """The objects that lack the shape that a task scores. They do not count for it, nor do their detections."""

    records: Records
    lacks: np.ndarray  # for each object

    @classmethod
    def of(cls, records: Records, task: str) -> Self:
        """Those of one task. For `bbox` there are none."""
        if task not in _SHAPE_KEYS:
            return cls(records, np.zeros(len(records.objects.label), bool))
        return cls(records, records.lacks(_SHAPE_KEYS[task]))

    def are_found_by(self, rows: np.ndarray) -> np.ndarray:
        """For each row of `Detections`, whether its box fits one of them, and better than any other of its class."""
        if not self.lacks.any():
            return np.zeros(len(rows), bool)
        objects = self.records.objects
        pairs = Overlaps.of(rows, objects.image, objects.box)
        pairs = pairs[(objects.label[pairs.object] == rows[pairs.detection, 6]) & ~objects.crowd[pairs.object]]
        on_theirs, on_others = (
            highest(among.detection, among.iou, among.object, len(rows))[0]
            for among in (pairs[self.lacks[pairs.object]], pairs[~self.lacks[pairs.object]])
        )
        return (on_theirs >= _ON_AN_OBJECT) & (on_theirs > on_others)  # type: ignore[no-any-return]
