"""detectron2's DatasetMapper, but it reads any image correctly and decodes no more pixels than it needs."""

import copy
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetMapper, transforms
from detectron2.data import detection_utils as utils
from detectron2.structures import Boxes, BoxMode, Instances
from PIL import Image

from raydet.data.images.deep_images import PixelScaling
from raydet.data.images.label_maps import read_label_map
from raydet.data.images.reading import read_image
from raydet.data.records import LABEL_VALUES
from raydet.data.transforms.geometry import IGNORED_REGIONS, join_objects, movable_labels, moved_objects, moved_regions
from raydet.data.transforms.mirror import Mirror
from raydet.data.transforms.random_tile import random_tile
from raydet.data.transforms.resize import fit_inside
from raydet.job.schema import Tiling
from raydet.tasks import BoxTask, ObjectTask, ShapeTask
from raydet.tasks.masks import HAS_MASK, MaskTask


class FastMapper(DatasetMapper):
    """Unlike its parent it changes the record that it is given, which the loader builds anew for each call."""

    scaling = PixelScaling()
    tiling: Tiling | None = None
    mirror: Mirror | None = None
    fills_in_masks = True  # an object with only a box gets that as its mask, which only some models know to pass over
    box_task: ObjectTask = BoxTask()

    def swap_labels_by(self, mirror: Mirror, keypoints: int) -> None:
        """In place of its parent's own swap, which knows only keypoints and horizontal flips."""
        self.mirror, self.keypoint_hflip_indices = mirror, np.arange(keypoints)

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        return self.at_size(record, None)

    def at_size(self, record: dict[str, Any], size: tuple[int, int] | None) -> dict[str, Any]:
        """With `size`, the image is resized to fit inside it, in place of the config's own resize."""
        recorded = (record["height"], record["width"])
        augmentations = list(self.augmentations.augs)
        if self.tiling:  # scoring takes the image as it is, and cuts it up itself
            augmentations = [random_tile(self.tiling, record), *augmentations] if self.is_train else []
        resize = self._take_leading_resize(augmentations, recorded, size)
        image = read_image(
            record["file_name"], recorded, (resize.new_h, resize.new_w) if resize else None, self.scaling
        )
        labels = None
        if label_file := record.pop("sem_seg_file_name", None):
            labels = movable_labels(read_label_map(label_file, record.get(LABEL_VALUES)))
            labels = resize.apply_segmentation(labels) if resize else labels

        augmented = transforms.AugInput(utils.convert_PIL_to_numpy(image, self.image_format), sem_seg=labels)
        mirror = self.mirror or Mirror()
        applied = mirror.apply(augmentations, augmented)
        record["image"] = torch.from_numpy(augmented.image.transpose(2, 0, 1).copy())
        if labels is not None:
            record["sem_seg"] = torch.from_numpy(augmented.sem_seg.astype(np.int64))
        if self.is_train and "annotations" in record:
            self._add_targets(record, resize + applied if resize else applied, augmented.image.shape[:2])
        mirror.relabel(record, applied)
        record.pop("annotations", None)
        return record

    def _add_targets(self, record: dict[str, Any], applied: Any, size: tuple[int, int]) -> None:
        """Its parent would drop the crowds, which would then be background, and fail on an object with only a box."""

        def instances_of(annotations: list[dict[str, Any]]) -> Instances:
            if isinstance(self.box_task, ShapeTask):
                return moved_objects(
                    _objects_of(self.box_task, annotations, (record["height"], record["width"])), applied, size
                )
            if not annotations:  # it has no masks to recompute the boxes from
                return utils.annotations_to_instances([], size)
            part: dict[str, Any] = {"annotations": annotations}
            mapper._transform_annotations(part, applied, size)
            return part["instances"]

        mapper = self
        is_outlined = all(item.get("iscrowd") or "segmentation" in item for item in record["annotations"])
        if self.use_instance_mask and not (is_outlined or self.fills_in_masks):
            mapper = copy.copy(self)  # its parent, too, gives no masks for an image that lacks them
            mapper.use_instance_mask = mapper.recompute_boxes = False
        regions, whole, only_boxes = [], [], []
        for item in record["annotations"]:
            if item.get("iscrowd"):
                regions.append(corners_of(item))
            elif mapper.use_instance_mask and "segmentation" not in item:
                only_boxes.append(item | {"segmentation": MaskTask().of_box(corners_of(item))})
            else:
                whole.append(item)
        record["instances"] = instances_of(whole)
        if only_boxes and len(boxed := instances_of(only_boxes)):
            boxed.set(HAS_MASK, torch.zeros(len(boxed), dtype=torch.bool))
            record["instances"] = join_objects([record["instances"], boxed])
        if regions:
            record[IGNORED_REGIONS] = moved_regions(Boxes(regions), applied, size)

    def _take_leading_resize(
        self, augmentations: list[Any], recorded: tuple[int, int], size: tuple[int, int] | None
    ) -> Any:
        """The first augmentation, removed from the list, if the decoder can do it. Scoring uses the exact resize."""
        if not (self.is_train and augmentations and type(augmentations[0]) is transforms.ResizeShortestEdge):
            return None
        resize = augmentations[0]
        if resize.interp != Image.Resampling.BILINEAR:
            return None
        del augmentations[0]
        if size:
            return transforms.ResizeTransform(*recorded, *fit_inside(*recorded, size))
        transform = resize.get_transform(np.broadcast_to(0, recorded))
        return transform if isinstance(transform, transforms.ResizeTransform) else None


def _objects_of(task: ShapeTask, annotations: list[dict[str, Any]], size: tuple[int, int]) -> Instances:
    """Before any transform, for a task whose shapes replace the boxes. detectron2's mapper knows none of those."""
    corners = [corners_of(item) for item in annotations]
    classes = torch.tensor([item["category_id"] for item in annotations], dtype=torch.long)
    boxes = Boxes(torch.tensor(corners))
    return Instances(size, gt_boxes=boxes, gt_classes=classes, **task.targets(annotations, corners))


def corners_of(annotation: dict[str, Any]) -> list[float]:
    """Left, top, right and bottom."""
    return list(BoxMode.convert(list(map(float, annotation["bbox"])), annotation["bbox_mode"], BoxMode.XYXY_ABS))
