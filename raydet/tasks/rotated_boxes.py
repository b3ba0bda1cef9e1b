"""Rotated boxes, in the form that `utils/rotated.py` describes. An object's upright box is the one around it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from raydet.tasks.base import Json, Shape, ShapeTask

if TYPE_CHECKING:
    from detectron2.data.transforms import Transform
    from detectron2.structures import Boxes, Instances
    from torch import Tensor

    from raydet.data.records import Records

HAS_OBB = "gt_has_obb"  # a field of `instances`. It is false for an object with only an upright box, whose angle is 0.
_DETECTRON2_PARTS = {"RRPN", "RROIHeads", "RotatedAnchorGenerator"}
_CUT = 0.01  # the share of a box that a transform must take out of view, before the box is trimmed


class RotatedBoxTask(ShapeTask):
    name = "obb"
    part = "RotatedDetector"
    field = "pred_obb"
    key = "obb"
    noun = "rotated box"
    target = "gt_obb"
    output = "obb"
    is_required_by_projects = True
    lenient_model = "raydet/rotated_r18"
    replaces_box = True

    def is_in_model(self, parts: Collection[str]) -> bool:
        return self.part in parts or not _DETECTRON2_PARTS.isdisjoint(parts)

    def is_in(self, instances: Instances) -> bool:
        return bool(instances.has(self.field)) or has_detectron2_form(instances, "pred_boxes")

    def of_box(self, corners: Sequence[float]) -> Shape:
        left, top, right, bottom = corners
        return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, 0.0]

    def of_object(self, records: Records, row: int) -> Shape:
        """Its rotated box, or else its upright one."""
        left, top, width, height = records.objects.box[row].tolist()
        return records.objects.extra.fields(row).get(self.key) or self.of_box((left, top, left + width, top + height))

    def targets(self, annotations: Sequence[Json], corners: Sequence[Sequence[float]]) -> dict[str, Tensor]:
        import torch

        boxes = [item.get(self.key) or self.of_box(own) for item, own in zip(annotations, corners, strict=True)]
        return {
            self.target: torch.tensor(boxes, dtype=torch.float32).reshape(-1, 5),
            HAS_OBB: torch.tensor([self.key in item for item in annotations], dtype=torch.bool),
        }

    def move(self, objects: Instances, moves: Transform, old_size: tuple[int, int]) -> Tensor:
        """A box that the image's new edge cuts is trimmed. One that was labelled past the old edge stays so."""
        import torch
        from detectron2.structures import Boxes

        from raydet.utils import rotated

        before, has_obb = objects.gt_obb.double(), objects.get(HAS_OBB)
        points = moves.apply_coords(rotated.corners(before).reshape(-1, 2).numpy())
        boxes = rotated.from_corners(torch.as_tensor(points).double().reshape(-1, 4, 2))
        in_view = _share_in_image(boxes, objects.image_size) / _share_in_image(before, old_size).clamp(min=1e-9)
        is_cut = (in_view > _CUT) & (in_view < 1 - _CUT)
        boxes[is_cut] = _trimmed(boxes[is_cut], objects.image_size)
        around = boxes_around(boxes, objects.image_size)
        objects.gt_boxes = Boxes(torch.where(has_obb[:, None], around.tensor, objects.gt_boxes.tensor))
        objects.gt_obb = torch.where(has_obb[:, None], boxes.float(), rotated.from_upright(objects.gt_boxes.tensor))
        return in_view

    def scaled(
        self, name: str, field: object, scale: tuple[float, float], resize: Callable[[Tensor], Tensor]
    ) -> object:
        import torch

        return self.in_image(torch.as_tensor(field), torch.tensor(scale)) if name == self.target else field

    def truth(self, shape: Shape | None, records: Records, row: int) -> Json:
        if not records.is_rotated:
            return {}
        box = self.of_object(records, row)
        return {self.key: box} | ({"area": box[2] * box[3]} if np.isnan(records.objects.area[row]) else {})

    def with_boxes(self, instances: Instances) -> Instances:
        from detectron2.structures import Instances

        from raydet.utils import rotated

        is_ours = instances.has(self.field)
        boxes = instances.pred_obb if is_ours else rotated.from_detectron2(instances.pred_boxes.tensor)
        around = boxes_around(boxes, instances.image_size)
        return Instances(instances.image_size, **instances.get_fields() | {"pred_boxes": around, self.field: boxes})

    def as_label(self, shape: Shape, category: Json) -> Json:
        """As CVAT has it in a COCO file: the box before it is turned, and the degrees by which it is."""
        x, y, width, height, angle = shape
        box = [round(value, 2) for value in (x - width / 2, y - height / 2, width, height)]
        attributes = {"rotation": round(math.degrees(angle), 2) % 360}
        return {"bbox": box, "area": round(width * height, 2), "attributes": attributes}

    def of_target(self, objects: Instances, row: int, size: tuple[int, int]) -> Shape | None:
        return objects.gt_obb[row].tolist()

    def outline(self, shape: Shape) -> np.ndarray | None:
        import torch

        from raydet.utils import rotated

        return rotated.corners(torch.tensor(shape, dtype=torch.float64)).numpy() if np.shape(shape) == (5,) else None

    def in_image(self, output: Tensor, scale: Tensor) -> Tensor:
        from raydet.utils import rotated

        return rotated.scaled(output, scale)


def as_detectron2_has_it(box: Sequence[float]) -> list[float]:
    """As `XYWHA_ABS`, whose angle is in degrees, anticlockwise."""
    return [*box[:4], -math.degrees(box[4])]


def boxes_around(boxes: Tensor, size: tuple[int, int]) -> Boxes:
    """The upright boxes around rotated ones, within an image of this height and width."""
    from detectron2.structures import Boxes

    from raydet.utils import rotated

    around = Boxes(rotated.upright(boxes))
    around.clip(size)
    return around


def has_detectron2_form(instances: Instances, field: str) -> bool:
    """Whether the field holds detectron2's `RotatedBoxes`, as that of its own rotated models does."""
    from detectron2.structures import RotatedBoxes

    return isinstance(instances.get_fields().get(field), RotatedBoxes)


def _image_as_box(size: tuple[int, int]) -> Tensor:
    import torch

    height, width = size
    return torch.tensor([width / 2, height / 2, width, height, 0], dtype=torch.float64)


def _share_in_image(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    from raydet.utils import rotated

    return rotated.intersection_area(boxes, _image_as_box(size)) / rotated.area(boxes).clamp(min=1e-9)


def _trimmed(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """At the same angles, around the parts that are in an image of this size."""
    import shapely
    import torch

    from raydet.utils import rotated

    image = torch.stack(rotated.in_frame_of(boxes[:, None], *rotated.corners(_image_as_box(size)).unbind(-1)), -1)
    reach_x, reach_y = boxes[:, 2:4].numpy().T / 2
    parts = shapely.intersection(shapely.polygons(image.numpy()), shapely.box(-reach_x, -reach_y, reach_x, reach_y))
    return rotated.with_extent(boxes, torch.from_numpy(shapely.bounds(parts)))
