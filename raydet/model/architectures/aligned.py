"""An anchor-free one-stage detector whose scores predict how good its boxes are.

Points are assigned to objects by task alignment (Feng et al., "TOOD", 2021), and scores are trained by the quality
focal loss (Li et al., "Generalized Focal Loss", 2020). It is set through the keys under MODEL.RETINANET.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet, build_backbone
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from torch.nn import functional

from raydet.data.loader import Sample
from raydet.model.architectures.aligned_head import AlignedHead, Distances
from raydet.model.losses import matching
from raydet.model.losses.batch import Batch
from raydet.model.losses.boxes import centres, decode, giou_loss, iou, pick
from raydet.model.losses.class_loss import FocalLoss, class_loss
from raydet.model.losses.dense import Assignment, DenseDetector

_POINTS_PER_OBJECT = 10
_SCORE_POWER, _IOU_POWER = 0.5, 3  # the paper has 1 and 6, which leaves a small object one point to learn from
BOX_WEIGHT, _DISTRIBUTION_WEIGHT = 6.0, 1.0


@META_ARCH_REGISTRY.register()
class AlignedDetector(DenseDetector, RetinaNet):
    """It decodes and thins out its predictions as RetinaNet does, with one square anchor at each point."""

    handles_unlabelled = True
    head_class = AlignedHead

    def __init__(self, cfg: CfgNode) -> None:
        settings, backbone = cfg.MODEL.RETINANET, build_backbone(cfg)
        shapes = [backbone.output_shape()[name] for name in settings.IN_FEATURES]
        strides = [shape.stride for shape in shapes]
        super().__init__(
            backbone=backbone,
            head=self.head_class(strides, shapes[0].channels, settings.NUM_CLASSES, settings.NUM_CONVS, settings.NORM),
            head_in_features=settings.IN_FEATURES,
            anchor_generator=DefaultAnchorGenerator(
                sizes=[[own] for own in strides], aspect_ratios=[1.0], strides=strides
            ),
            box2box_transform=Distances(),
            anchor_matcher=None,
            num_classes=settings.NUM_CLASSES,
            test_score_thresh=settings.SCORE_THRESH_TEST,
            test_topk_candidates=settings.TOPK_CANDIDATES_TEST,
            test_nms_thresh=settings.NMS_THRESH_TEST,
            max_detections_per_image=cfg.TEST.DETECTIONS_PER_IMAGE,
            pixel_mean=cfg.MODEL.PIXEL_MEAN,
            pixel_std=cfg.MODEL.PIXEL_STD,
            input_format=cfg.INPUT.FORMAT,
        )

    def head_outputs(self, features: list[torch.Tensor]) -> list[tuple[list[torch.Tensor], int]]:
        """As for RetinaNet, but with the logits of the sides' bins in place of box deltas."""
        return [(levels, levels[0].shape[1]) for levels in self.head.logits(features)]

    def batch_losses(self, batch: Batch, outputs: Any, samples: list[Sample]) -> dict[str, torch.Tensor]:
        features, (logits, box_outputs) = outputs
        anchors = torch.cat([level.tensor for level in self.anchor_generator(features)])
        assigned, weights = self.assign(batch, anchors, logits.detach(), box_outputs.detach())
        assert assigned.quality is not None
        normalizer = self.normalizer(assigned.quality.sum(), len(samples), at_first=0, momentum=0)
        # Few points have a box loss. The most that there can be is known without waiting for the device.
        weights, taken = weights.topk(min(_POINTS_PER_OBJECT * batch.classes.shape[1], len(anchors)))
        box_losses = self.box_losses(batch, pick(assigned.objects, taken), anchors[taken], pick(box_outputs, taken))
        weights = weights / weights.sum().clamp(min=1)
        focal = FocalLoss(quality_focal_loss, negative_weight=1, gamma=2)
        return {
            "loss_cls": class_loss(focal, logits, assigned.labels, assigned.quality, batch.unlabelled) / normalizer,
            **{name: (losses * weights).sum() for name, losses in box_losses.items()},
            **self.balanced_losses(logits, assigned, batch, normalizer),
        }

    def upright_boxes(self, sides: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor:
        """From the logits of the sides' bins at these anchors."""
        return decode(self.box2box_transform, self.head.distances(sides), anchors)

    def assign(
        self, batch: Batch, anchors: torch.Tensor, logits: torch.Tensor, outputs: torch.Tensor
    ) -> tuple[Assignment, torch.Tensor]:
        """See `assign_points`. `outputs` are the head's for the boxes."""
        return assign(batch, anchors, logits, self.upright_boxes(outputs, anchors))

    def box_losses(
        self, batch: Batch, objects: torch.Tensor, anchors: torch.Tensor, outputs: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """For some points with their `objects`: each one's GIoU loss, and the loss of its sides' distributions."""
        true = pick(batch.boxes, objects)
        points, strides = centres(anchors), anchors[..., 2:3] - anchors[..., :1]
        distances = torch.cat([points - true[..., :2], true[..., 2:] - points], -1) / strides
        return {
            "loss_box_reg": BOX_WEIGHT * giou_loss(self.upright_boxes(outputs, anchors), true),
            "loss_box_bins": _DISTRIBUTION_WEIGHT * self.head.distribution_loss(outputs, distances),
        }


def quality_focal_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Cross-entropy towards targets between 0 and 1, weighted by the square of the miss."""
    return (
        functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        * (logits.sigmoid() - targets) ** 2
    )


class Candidates(NamedTuple):
    """Some points for each object, as (image, object, candidate)."""

    points: torch.Tensor
    logits: torch.Tensor  # of the object's class
    overlaps: torch.Tensor  # the IoU of the point's box with the object's, and 0 for a point outside it

    @classmethod
    def everywhere(cls, logits: torch.Tensor, overlaps: torch.Tensor) -> "Candidates":
        """All the points, in their order."""
        return cls(torch.arange(logits.shape[2], device=logits.device).expand_as(logits), logits, overlaps)

    def best(self, count: int) -> "Candidates":
        """Those where a high score and a good box go together most."""
        best = _alignment(self.logits, self.overlaps).topk(min(count, self.points.shape[2])).indices
        return Candidates(*(values.gather(2, best) for values in self))


@torch.no_grad()
def assign(
    batch: Batch, anchors: torch.Tensor, logits: torch.Tensor, boxes: torch.Tensor
) -> tuple[Assignment, torch.Tensor]:
    """`assign_points`, among the points inside an object's box. `boxes` are the predicted ones."""
    x, y = centres(anchors).T.contiguous()
    near = least_reach(anchors)

    def candidates_of(objects: slice, own_logits: torch.Tensor) -> Candidates:
        true = batch.boxes[:, objects, None]
        (middle_x, middle_y), reach = centres(true).unbind(-1), ((true[..., 2:] - true[..., :2]) / 2).maximum(near)
        is_inside = ((x - middle_x).abs_() < reach[..., 0]) & ((y - middle_y).abs_() < reach[..., 1])
        return Candidates.everywhere(own_logits, iou(true, boxes[:, None]).clamp_(min=1e-3).mul_(is_inside))

    return assign_points(batch, anchors, logits, candidates_of)


def least_reach(anchors: torch.Tensor) -> torch.Tensor:
    """From an object's centre in x and y, so that an object between the finest points still has one."""
    return (anchors[:, 2] - anchors[:, 0]).min() * 0.51


def assign_points(
    batch: Batch,
    anchors: torch.Tensor,
    logits: torch.Tensor,
    candidates_of: Callable[[slice, torch.Tensor], Candidates],
) -> tuple[Assignment, torch.Tensor]:
    """Each object takes its best candidates. `candidates_of` gets some objects, and each one's class's logits.

    A point that several objects take goes to the one that its box fits best. An object's best point should score the
    best IoU among its points, and the others less, by their alignment. Also returns the weights of the box losses.
    Each object's add up to 1, or a small object, which has few points and fits badly, would hardly be trained.
    """
    images, labels, by_class = len(logits), batch.classes.clamp(min=0), logits.transpose(1, 2)

    def overlap_where_taken(objects: slice) -> torch.Tensor:
        own_logits = by_class.gather(1, labels[:, objects, None].expand(-1, -1, len(anchors)))
        taken = candidates_of(objects, own_logits).best(_POINTS_PER_OBJECT)
        return taken.overlaps.new_zeros(own_logits.shape).scatter_(2, taken.points, taken.overlaps)

    overlap, matched = matching.best_objects(batch, len(anchors), overlap_where_taken)
    overlap = overlap.clamp(min=0)
    assigned = Assignment.of(batch, anchors, matched, (overlap > 0).long(), logits.shape[2])
    alignment = _alignment(logits.gather(2, labels.gather(1, matched)[..., None])[..., 0], overlap)

    def highest_of_its_object(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(images, labels.shape[1]).scatter_reduce_(1, matched, values, "amax").gather(1, matched)

    weights = alignment / highest_of_its_object(alignment).clamp(min=1e-30)
    totals = weights.new_zeros(images, labels.shape[1]).scatter_add_(1, matched, weights).gather(1, matched)
    return replace(assigned, quality=weights * highest_of_its_object(overlap)), weights / totals.clamp(min=1)


def _alignment(logits: torch.Tensor, overlaps: torch.Tensor) -> torch.Tensor:
    return logits.float().sigmoid().clamp(min=1e-8) ** _SCORE_POWER * overlaps**_IOU_POWER
