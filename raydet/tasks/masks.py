"""Instance masks, as polygons or RLE."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from raydet.tasks.base import Json, Shape, ShapeTask

if TYPE_CHECKING:
    import pyarrow
    from detectron2.data.transforms import Transform
    from detectron2.modeling import ROIHeads
    from detectron2.structures import BitMasks, Instances
    from torch import Tensor

    from raydet.data.checks.shapes import Shapes
    from raydet.data.records import Records
    from raydet.data.requirements import DataRequirements
    from raydet.evaluation.scoring import Scorer

HAS_MASK = "gt_has_mask"  # a field of `instances`, where some have only a box. Such an object's mask is its box.
_EXPORTED_SIDE = 56  # for a model that predicts masks over the whole image


class MaskTask(ShapeTask):
    name = "segm"
    part = "mask_head"
    field = "pred_masks"
    key = "segmentation"
    noun = "mask"
    target = "gt_masks"
    output = "masks"
    rcnn_switch = "mask_on"
    mapper_switch = "use_instance_mask"
    covers_pixels = True
    is_required_by_projects = True
    lenient_model = "Mask R-CNN"

    def of_box(self, corners: Sequence[float]) -> Shape:
        left, top, right, bottom = corners
        return [[left, top, right, top, right, bottom, left, bottom]]

    def read(self, annotation: Json, records: Records, row: int) -> None:
        stored = annotation.pop(self.key, None)
        with suppress(TypeError, ValueError):  # a shape that has a null or a word in it is no shape
            if mask := _usable(stored):
                annotation[self.key] = mask

    def check(self, shape: Shape, size: list[int]) -> None:
        if isinstance(shape, dict):
            shape["counts"]
            if list(shape["size"]) != size:
                raise ValueError(f"its size is {shape['size']} and the image's is {size}")

    def survey(
        self, shapes: Iterable[Shape | None], records: Records, needs: DataRequirements, found: Shapes
    ) -> np.ndarray:
        kinds = np.array([(shape is not None, isinstance(shape, dict)) for shape in shapes], bool)
        is_present, is_rle = kinds.reshape(-1, 2).T
        found.has_rle = bool(is_rle[records.objects.is_single()].any())
        return is_present  # type: ignore[no-any-return]

    def as_stored(self, shape: Shape, is_from_catalog: bool) -> Shape:
        return as_text(shape)

    def move(self, objects: Instances, moves: Transform, old_size: tuple[int, int]) -> None:
        import torch
        from detectron2.structures import BitMasks, Boxes, PolygonMasks

        masks = objects.gt_masks
        if isinstance(masks, PolygonMasks):
            polygons = (moves.apply_polygons([part.reshape(-1, 2).copy() for part in mask]) for mask in masks.polygons)
            objects.gt_masks = PolygonMasks([[part.ravel() for part in mask] for mask in polygons])
        else:
            planes = [moves.apply_segmentation(plane) for plane in masks.tensor.numpy().astype(np.uint8)]
            objects.gt_masks = BitMasks(np.array(planes, bool).reshape(-1, *objects.image_size))
        # After a crop or a rotation, the mask shows the object's extent better than its moved box.
        boxes = objects.gt_boxes.tensor
        around = objects.gt_masks.get_bounding_boxes().tensor
        objects.gt_boxes = Boxes(torch.hstack([boxes.maximum(around)[:, :2], boxes.minimum(around)[:, 2:]]))

    def scaled(
        self, name: str, field: object, scale: tuple[float, float], resize: Callable[[Tensor], Tensor]
    ) -> object:
        from detectron2.structures import BitMasks, PolygonMasks

        if isinstance(field, PolygonMasks):
            return PolygonMasks([[(part.reshape(-1, 2) * scale).ravel() for part in mask] for mask in field.polygons])
        return BitMasks(resize(field.tensor)) if isinstance(field, BitMasks) else field

    def hide(self, objects: Instances, covered: Tensor) -> None:
        """The masks must be `BitMasks`."""
        objects.gt_masks = type(objects.gt_masks)(objects.gt_masks.tensor & ~covered)
        objects.gt_boxes = objects.gt_masks.get_bounding_boxes()

    def joinable(self, parts: Sequence[Instances]) -> Sequence[Instances]:
        from detectron2.structures import BitMasks, Instances

        if any(isinstance(part.get_fields().get(self.target), BitMasks) for part in parts):
            parts = [Instances(part.image_size, **part.get_fields() | {self.target: bit_masks(part)}) for part in parts]
        if any(part.has(HAS_MASK) for part in parts):
            parts = [Instances(part.image_size, **part.get_fields() | {HAS_MASK: has_mask(part)}) for part in parts]
        return parts

    def truth(self, shape: Shape | None, records: Records, row: int) -> Json:
        objects = records.objects
        if shape is None:  # a crowd without a mask covers its box
            left, top, width, height = objects.box[row].tolist()
            return {self.key: self.of_box((left, top, left + width, top + height))}
        fields = {self.key: as_text(shape)}
        if np.isnan(objects.area[row]):
            fields["area"] = float(rle.area(_as_rle(shape, *records.images.size[objects.image[row]].tolist())))
        return fields

    def misleads_other_evaluators(self, scorer: Scorer) -> bool:
        """They would take the box of an object that has no mask for its mask."""
        return self in scorer.tasks and bool(scorer.only_boxes[self].lacks.any())

    def with_boxes(self, instances: Instances) -> Instances:
        from detectron2.structures import BitMasks, Instances

        masks = getattr(instances.pred_masks, "tensor", instances.pred_masks) > 0.5
        boxes = BitMasks(masks).get_bounding_boxes().to(masks.device)
        return Instances(instances.image_size, **instances.get_fields() | {"pred_boxes": boxes, self.field: masks})

    def encode(self, predicted: Tensor) -> list[Shape]:
        return [as_text(rle.encode(np.asfortranarray(mask, np.uint8))) for mask in (predicted > 0.5).numpy()]

    def column_type(self) -> pyarrow.DataType:
        import pyarrow

        return pyarrow.struct({"size": pyarrow.list_(pyarrow.int64()), "counts": pyarrow.string()})

    def of_target(self, objects: Instances, row: int, size: tuple[int, int]) -> Shape | None:
        masks = objects.gt_masks
        if not has_mask(objects)[row]:
            return None
        if hasattr(masks, "polygons"):
            return [polygon.tolist() for polygon in masks.polygons[row]]
        plane = np.asarray(getattr(masks, "tensor", masks)[row]) > 0.5
        if plane.shape != size:  # some mappers give them at the stride of the model's output
            plane = np.asarray(Image.fromarray(plane).resize(size[::-1]))
        return rle.encode(np.asfortranarray(plane, np.uint8))

    def pixels(self, shape: Shape, size: tuple[int, int]) -> np.ndarray:
        return rle.decode(_as_rle(shape, *size)) > 0

    def traced(self, instances: Instances) -> Tensor:
        """Each mask within its box."""
        import torch
        from torchvision.ops import roi_align

        masks: Tensor = instances.pred_masks
        if masks.ndim != 4:  # they are over the whole image
            boxes = instances.pred_boxes.tensor
            rois = torch.cat([torch.arange(boxes.shape[0])[:, None].float(), boxes], 1)
            masks = roi_align(masks[:, None].float(), rois, _EXPORTED_SIDE, 1.0, 2, True)
        return masks[:, 0]

    def traced_head(self, heads: ROIHeads, features: dict[str, Tensor], boxes: Tensor, labels: Tensor) -> Tensor:
        import torch
        from detectron2.structures import Boxes

        pooled = heads.mask_pooler([features[name] for name in heads.mask_in_features], [Boxes(boxes)])
        logits: Tensor = heads.mask_head.layers(pooled)
        channels = labels * int(heads.mask_head.predictor.out_channels > 1)
        return logits[torch.arange(boxes.shape[0]), channels].sigmoid()

    def from_export(self, output: Tensor, found: Instances) -> Tensor:
        from detectron2.layers import paste_masks_in_image

        return paste_masks_in_image(output, found.pred_boxes, found.image_size)  # type: ignore[no-any-return]


def as_text(mask: Shape) -> Shape:
    """RLE or polygons, as JSON can hold them."""
    if not isinstance(mask, dict):
        return mask
    counts = mask["counts"]
    return {"size": list(mask["size"]), "counts": counts.decode() if isinstance(counts, bytes) else counts}


def has_mask(objects: Instances) -> Tensor:
    """For each of a mapper's objects, whether its mask is a real one."""
    import torch

    return objects.get(HAS_MASK) if objects.has(HAS_MASK) else torch.ones(len(objects), dtype=torch.bool)  # type: ignore[no-any-return]


def bit_masks(objects: Instances) -> BitMasks:
    """The masks of a mapper's objects, which may be polygons."""
    from detectron2.structures import BitMasks

    masks = objects.gt_masks
    return masks if isinstance(masks, BitMasks) else BitMasks.from_polygon_masks(masks, *objects.image_size)


def _as_rle(mask: Shape, height: int, width: int) -> Shape:
    return mask if isinstance(mask, dict) else rle.merge(rle.frPyObjects(mask, height, width))


def _usable(mask: Shape) -> Shape:
    """Compressed RLE, or the polygons that have three points or more."""
    if isinstance(mask, dict):
        is_compressed = not isinstance(mask.get("counts"), list)
        return mask if is_compressed else rle.frPyObjects(mask, *mask["size"])  # type: ignore[call-overload]
    if not isinstance(mask, list) or not mask:
        return None
    polygons = [mask] if np.isscalar(mask[0]) else mask
    return [list(map(float, polygon)) for polygon in polygons if len(polygon) >= 6 and len(polygon) % 2 == 0]
