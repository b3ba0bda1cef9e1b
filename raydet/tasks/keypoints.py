"""Keypoints, as x, y and a visibility or a score for each."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from raydet.tasks.base import Json, Shape, ShapeTask

if TYPE_CHECKING:
    from detectron2.config import CfgNode
    from detectron2.data.transforms import Transform
    from detectron2.modeling import ROIHeads
    from detectron2.structures import Instances
    from PIL.ImageDraw import ImageDraw
    from torch import Tensor

    from raydet.config.builder import Builder
    from raydet.data.checks.shapes import Shapes
    from raydet.data.records import Records
    from raydet.data.requirements import DataRequirements
    from raydet.data.transforms.mirror import Flip
    from raydet.evaluation.scoring import Detections


class KeypointTask(ShapeTask):
    name = "keypoints"
    part = "keypoint_head"
    field = "pred_keypoints"
    key = "keypoints"
    noun = "keypoints"
    target = "gt_keypoints"
    output = "keypoints"
    rcnn_switch = "keypoint_on"
    mapper_switch = "use_keypoint"
    max_detections = 20
    region_margin = 1  # COCO lets the points of an ignored object lie one box's side away

    def fit_config(self, cfg: CfgNode, builder: Builder) -> None:
        cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS = builder.data_metadata.keypoints
        cfg.TEST.KEYPOINT_OKS_SIGMAS = list(builder.oks_sigmas)

    def read(self, annotation: Json, records: Records, row: int) -> None:
        points = annotation.get(self.key)
        if points is not None and "bbox_mode" not in annotation:
            del annotation[self.key]
            with suppress(TypeError, ValueError):
                # COCO counts pixels, and detectron2 measures to their centres.
                annotation[self.key] = [float(value) + 0.5 * (place % 3 != 2) for place, value in enumerate(points)]
        if records.keypoint_count and records.objects.is_single(row):
            points = annotation.pop(self.key, None)
            count = records.keypoints_per_class[records.objects.label[row]]
            if count and points is not None and len(points) >= 3 * count and len(points) % 3 == 0:
                annotation[self.key] = [*points[: 3 * count], *[0.0] * (3 * (records.keypoint_count - count))]

    def survey(
        self, shapes: Iterable[Shape | None], records: Records, needs: DataRequirements, found: Shapes
    ) -> np.ndarray:
        """A class has as many keypoints as its longest list. An object whose list is shorter counts as having none."""
        objects = records.objects
        is_single = objects.is_single()
        lengths, visible = np.zeros((2, len(is_single)), int)
        for row, points in enumerate(shapes):
            if points is not None and len(points) % 3 == 0:
                lengths[row] = len(points) // 3
                visible[row] = np.count_nonzero(points[2::3])
        per_class = np.zeros(len(records.classes) + 1, int)  # the last is for IGNORED
        np.maximum.at(per_class, objects.label[is_single], lengths[is_single])
        found.keypoints_per_class = tuple(per_class[:-1].tolist())
        is_whole: np.ndarray = (lengths > 0) & (lengths == per_class[objects.label])
        has_too_few = np.bincount(objects.image, visible * is_whole, len(records)) < needs.min_keypoints
        has_too_few[objects.image[is_single & ~is_whole]] = False  # such an image is there for its boxes
        found.unfit.append((f"under {needs.min_keypoints} keypoints", has_too_few, ", as MIN_KEYPOINTS_PER_IMAGE asks"))
        return is_whole

    def as_stored(self, shape: Shape, is_from_catalog: bool) -> Shape:
        return _counting_pixels(shape) if is_from_catalog else shape

    def move(self, objects: Instances, moves: Transform, old_size: tuple[int, int]) -> None:
        from detectron2.data.detection_utils import transform_keypoint_annotations
        from detectron2.structures import Keypoints

        points = objects.gt_keypoints.tensor.numpy()
        rows = [transform_keypoint_annotations(row, moves, objects.image_size, range(len(row))) for row in points]
        objects.gt_keypoints = Keypoints(np.array(rows).reshape(points.shape))

    def scaled(
        self, name: str, field: object, scale: tuple[float, float], resize: Callable[[Tensor], Tensor]
    ) -> object:
        from detectron2.structures import Keypoints

        return Keypoints(field.tensor * field.tensor.new_tensor([*scale, 1])) if isinstance(field, Keypoints) else field

    def swap_sides(self, objects: Instances, flip: Flip) -> None:
        before = objects.gt_keypoints.tensor
        objects.gt_keypoints = objects.gt_keypoints.to(before.device, copy=True)
        for label, swaps in flip.keypoints:
            is_its = objects.gt_classes == label
            for one, other in swaps:
                objects.gt_keypoints.tensor[is_its, one] = before[is_its, other]
                objects.gt_keypoints.tensor[is_its, other] = before[is_its, one]

    def hide(self, objects: Instances, covered: Tensor) -> None:
        points = objects.gt_keypoints.tensor.clone()
        columns = points[..., 0].long().clamp(0, covered.shape[1] - 1)
        rows = points[..., 1].long().clamp(0, covered.shape[0] - 1)
        points[covered[rows, columns]] = 0  # detectron2 trains on any point whose visibility is not 0
        objects.gt_keypoints = type(objects.gt_keypoints)(points)

    def truth(self, shape: Shape | None, records: Records, row: int) -> Json:
        length = 3 * records.keypoint_count
        if length and (shape is None or len(shape) != length):
            shape = [0] * length
        if shape is None:
            return {}
        points = _counting_pixels(shape)
        return {self.key: points, "num_keypoints": int(np.count_nonzero(points[2::3]))}

    def results(self, detections: Detections) -> list[Json]:
        pairs = zip(super().results(detections), detections.rows[:, 1:5].tolist(), strict=True)
        return [result | {"bbox": box} for result, box in pairs]

    def encode(self, predicted: Tensor) -> list[Shape]:
        return [_counting_pixels(points) for points in predicted.numpy()]

    def as_label(self, shape: Shape, category: Json) -> Json:
        """A score becomes COCO's flag for "visible". The head may have more keypoints than this class."""
        length = 3 * len(category.get(self.key, ()))
        return {self.key: [2 if place % 3 == 2 else round(value, 2) for place, value in enumerate(shape[:length])]}

    def draw(self, pen: ImageDraw, shape: Shape, scale: float, colour: tuple[int, int, int], width: int) -> None:
        for x, y, visibility in np.reshape(shape, (-1, 3)):
            if visibility > 0:
                pen.circle((x * scale, y * scale), width + 2, "black", "white")  # one shows on any background
                pen.circle((x * scale, y * scale), width, colour)

    def traced_head(self, heads: ROIHeads, features: dict[str, Tensor], boxes: Tensor, labels: Tensor) -> Tensor:
        import torch
        from detectron2.structures import Boxes
        from torchvision.models.detection.roi_heads import heatmaps_to_keypoints

        pooled = heads.keypoint_pooler([features[name] for name in heads.keypoint_in_features], [Boxes(boxes)])
        maps = heads.keypoint_head.layers(pooled)
        points, peaks = heatmaps_to_keypoints(maps, boxes)
        chances = 1 / (maps - peaks[:, :, None, None]).exp().sum((2, 3))
        return torch.cat([points[:, :, :2], chances[:, :, None]], 2)

    def in_image(self, output: Tensor, scale: Tensor) -> Tensor:
        import torch

        return output * torch.cat([scale, torch.ones(1)])


def _counting_pixels(points: Shape) -> list[float]:
    """COCO's flat list, from points that are measured to the pixels' centres."""
    return (np.reshape(points, (-1, 3)) - (0.5, 0.5, 0)).ravel().tolist()  # type: ignore[no-any-return]
