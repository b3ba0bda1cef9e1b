"""The aligned detector for rotated boxes. It is assigned, trained and run through NMS by their exact IoU."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, Instances
from torch import Tensor

from raydet.data.loader import Sample
from raydet.data.transforms.rotated_forms import in_raydets_form
from raydet.model.architectures.aligned import BOX_WEIGHT, AlignedDetector, Candidates, assign_points, least_reach
from raydet.model.architectures.rotated_head import RotatedHead, decode, encode
from raydet.model.candidates import best_candidates
from raydet.model.losses.batch import Batch, on_host, to_device
from raydet.model.losses.boxes import centres, iou, pick
from raydet.model.losses.dense import Assignment
from raydet.tasks.rotated_boxes import HAS_OBB, RotatedBoxTask
from raydet.utils import rotated
from raydet.utils.errors import InputError

_SHORTLIST = 32  # of an object's points, by their upright boxes. Only those are worth the cost of the exact IoU.
_ROTATION_WEIGHT = 1.0


@dataclass(frozen=True, kw_only=True)
class RotatedBatch(Batch):
    """Its `boxes` are those around the rotated ones, also where they pass the image's edge."""

    rotated_boxes: Tensor  # (image, object, 5)
    has_obb: Tensor  # (image, object), and false for an object with only an upright box

    @classmethod
    def of(cls, batch: Batch, samples: list[Sample]) -> "RotatedBatch":
        """`batch` was made of these `samples`."""
        padded = np.zeros((*batch.classes.shape, 6), np.float32)
        for slot, objects in zip(padded, (sample["instances"] for sample in samples), strict=True):
            if len(objects):
                slot[: len(objects)] = np.column_stack([on_host(objects.gt_obb), on_host(objects.get(HAS_OBB))])
        targets = to_device(padded, batch.boxes.device)
        boxes = targets[..., :5]
        return cls(**vars(batch) | {"boxes": rotated.upright(boxes)}, rotated_boxes=boxes, has_obb=targets[..., 5] > 0)


@META_ARCH_REGISTRY.register()
class RotatedDetector(AlignedDetector):
    """Its predictions have `pred_obb`, and the upright boxes around those in `pred_boxes`."""

    head_class = RotatedHead

    def forward(self, samples: list[Sample]) -> Any:
        if self.training:
            return super().forward([_with_rotated_boxes(sample) for sample in samples])
        images = self.preprocess_image(samples)
        by_name = self.backbone(images.tensor)
        logits, outputs = self.head.logits([by_name[name] for name in self.head_in_features])
        # The anchors need only a map's size. Where that is asked of an int8 map, OpenVINO computes the map wrongly.
        levels = list(zip(self.anchor_generator(logits), logits, outputs, strict=True))
        results = []
        for image, (sample, size) in enumerate(zip(samples, images.image_sizes, strict=True)):
            parts = [self._best_of_level(anchors.tensor, own[image], rest[image]) for anchors, own, rest in levels]
            boxes, scores, labels = (torch.cat(column) for column in zip(*parts, strict=True))
            found = self._after_nms(boxes, scores, labels, size)
            results.append({"instances": _in_the_image(found, sample)})
        return results

    def _best_of_level(self, anchors: Tensor, logits: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes, scores and classes, from one image's maps. An export traces this, so no size becomes a number."""
        scores = logits.permute(1, 2, 0).reshape(-1).float().sigmoid()
        points, scores, labels = best_candidates(scores, self.test_topk_candidates, self.num_classes)
        sides, rotation = self.head.split(outputs.flatten(1).transpose(0, 1)[points])
        around = self.box2box_transform.apply_deltas(self.head.distances(sides), anchors[points])
        return decode(around, rotation), scores, labels

    def _after_nms(self, boxes: Tensor, scores: Tensor, labels: Tensor, size: Any) -> Instances:
        sure = (scores > self.test_score_thresh).nonzero()[:, 0]
        kept = sure[rotated.nms(boxes[sure], scores[sure], labels[sure], self.test_nms_thresh)]
        kept = kept[: self.max_detections_per_image]
        return Instances(size, pred_obb=boxes.index_select(0, kept), scores=scores[kept], pred_classes=labels[kept])

    def batch_losses(self, batch: Batch, outputs: Any, samples: list[Sample]) -> dict[str, Tensor]:
        return super().batch_losses(RotatedBatch.of(batch, samples), outputs, samples)

    def assign(self, batch: Any, anchors: Tensor, logits: Tensor, outputs: Tensor) -> tuple[Assignment, Tensor]:
        sides, rotation = self.head.split(outputs)
        return assign(batch, anchors, logits, self.upright_boxes(sides, anchors), rotation)

    def box_losses(self, batch: Any, objects: Tensor, anchors: Tensor, outputs: Tensor) -> dict[str, Tensor]:
        """An object with only an upright box trains only the upright box."""
        sides, rotation = self.head.split(outputs)
        losses = super().box_losses(batch, objects, anchors, sides)
        true, has_obb = pick(batch.rotated_boxes, objects), pick(batch.has_obb, objects)
        misfit = 1 - rotated.iou(decode(self.upright_boxes(sides, anchors), rotation), true)
        return losses | {
            "loss_box_reg": torch.where(has_obb, BOX_WEIGHT * misfit, losses["loss_box_reg"]),
            "loss_rotation": _ROTATION_WEIGHT * (rotation - encode(true)).abs().sum(-1) * has_obb,
        }


@torch.no_grad()
def assign(
    batch: RotatedBatch, anchors: Tensor, logits: Tensor, around: Tensor, rotation: Tensor
) -> tuple[Assignment, Tensor]:
    """As the aligned detector's, among the points inside an object's rotated box and by the rotated boxes' IoU."""
    x, y = centres(anchors).T.contiguous()
    near = least_reach(anchors)

    def candidates_of(objects: slice, own_logits: Tensor) -> Candidates:
        true = batch.rotated_boxes[:, objects, None]
        along, across = rotated.in_frame_of(true, x, y)
        least = near * (true[..., 4:].cos().abs() + true[..., 4:].sin().abs())
        reach = (true[..., 2:4] / 2).maximum(least)
        is_inside = (along.abs_() < reach[..., 0]) & (across.abs_() < reach[..., 1])
        rough = iou(batch.boxes[:, objects, None], around[:, None]).clamp_(min=1e-3).mul_(is_inside)
        shortlist = Candidates.everywhere(own_logits, rough).best(_SHORTLIST)
        points = shortlist.points.flatten(1)
        predicted = decode(pick(around, points), pick(rotation, points)).view(*shortlist.points.shape, 5)
        exact = rotated.iou(predicted, true).clamp_(min=1e-3) * (shortlist.overlaps > 0)
        overlaps = torch.where(batch.has_obb[:, objects, None], exact, shortlist.overlaps)
        return Candidates(shortlist.points, shortlist.logits, overlaps)

    return assign_points(batch, anchors, logits, candidates_of)


def _with_rotated_boxes(sample: Sample) -> Sample:
    sample = in_raydets_form(sample)
    if len(sample["instances"]) and HAS_OBB not in sample["instances"].get_fields():
        raise InputError(
            "This model trains on rotated boxes, and the mapper gives upright ones. Use raydet's own mapper, or make "
            "the instances with detectron2's annotations_to_instances_rotated."
        )
    return sample


def _in_the_image(found: Instances, sample: Sample) -> Instances:
    """In the pixels of the image before it was resized, where the sample gives that size, and with upright boxes."""
    task = RotatedBoxTask()
    if "height" not in sample:  # as in an export, which scales and clips the boxes itself
        found.pred_boxes = Boxes(rotated.upright(found.pred_obb))
        return found
    height, width = found.image_size
    scale = found.pred_obb.new_tensor([sample["width"] / width, sample["height"] / height])
    fields = found.get_fields() | {task.field: task.in_image(found.pred_obb, scale)}
    found = task.with_boxes(Instances((sample["height"], sample["width"]), **fields))
    return found[found.pred_boxes.nonempty()]
