"""A set's labels as COCO annotations, whose image ids are positions and whose category ids are labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raydet.data.records import Records
from raydet.evaluation.overlaps import Overlaps, highest
from raydet.tasks import ObjectTask, shape_tasks

_ON_AN_OBJECT = 0.5  # COCO's lowest IoU


def coco_annotations(records: Records, shapes: bool) -> list[dict[str, Any]]:
    """Those that have a class. With `shapes`, they have their masks, keypoints and the like."""
    return [_annotation(records, row, shapes) for row in np.flatnonzero(records.objects.label >= 0).tolist()]


def _annotation(records: Records, row: int, shapes: bool) -> dict[str, Any]:
    objects = records.objects
    box = objects.box[row].tolist()
    area = box[2] * box[3] if np.isnan(objects.area[row]) else float(objects.area[row])
    annotation: dict[str, Any] = {"id": row + 1, "image_id": int(objects.image[row]), "bbox": box, "area": area}
    annotation |= {"category_id": int(objects.label[row]), "iscrowd": int(not objects.is_single(row))}
    if shapes:
        fields = records.annotation(row)
        for task in shape_tasks():
            annotation |= task.truth(fields.get(task.key), records, row)
    if objects.difficult[row]:  # COCO ignores an object whose area is out of range, as VOC does a difficult one
        annotation["area"] = 1e11
    return annotation


def region_crowds(records: Records, pairs: np.ndarray, shapes: bool) -> list[dict[str, Any]]:
    """COCO's scoring knows only crowds of one class. `pairs` has an ignored region's row and a label for each."""
    regions = {row: _annotation(records, row, shapes) for row in np.unique(pairs[:, 0]).tolist()}
    first_id = len(records.objects.label) + 1
    return [
        regions[row] | {"id": id_, "category_id": label} for id_, (row, label) in enumerate(pairs.tolist(), first_id)
    ]


def classes_in_regions(records: Records, rows: np.ndarray, task: ObjectTask) -> np.ndarray:
    """The pairs for `region_crowds` that can matter to these rows of `Detections`."""
    regions = np.flatnonzero(records.objects.label < 0)
    if not len(regions):
        return np.zeros((0, 2), int)
    boxes = records.objects.box[regions]
    margins = task.region_margin * boxes[:, 2:]
    touching = Overlaps.of(rows, records.objects.image[regions], boxes + np.hstack([-margins, 2 * margins]))
    touching = touching[touching.inside >= task.share_in_region - 1e-6]
    return np.unique(np.column_stack([regions[touching.object], rows[touching.detection, 6].astype(int)]), axis=0)


@dataclass(frozen=True)
class OnlyBoxes:
    """The objects that lack the shape that a task scores. They do not count for it, nor do their detections."""

    records: Records
    lacks: np.ndarray  # for each object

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
