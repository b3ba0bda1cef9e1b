"""An anchor-free one-stage detector whose scores predict how good its boxes are.

Points are assigned to objects by task alignment (Feng et al., "TOOD", 2021), and scores are trained by the quality
focal loss (Li et al., "Generalized Focal Loss", 2020). It is set through the keys under MODEL.RETINANET.
"""

from dataclasses import replace
from typing import Any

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
_BOX_WEIGHT, _DISTRIBUTION_WEIGHT = 6.0, 1.0


@META_ARCH_REGISTRY.register()
class AlignedDetector(DenseDetector, RetinaNet):
    """It decodes and thins out its predictions as RetinaNet does, with one square anchor at each point."""

    handles_unlabelled = True

    def __init__(self, cfg: CfgNode) -> None:
        settings, backbone = cfg.MODEL.RETINANET, build_backbone(cfg)
        shapes = [backbone.output_shape()[name] for name in settings.IN_FEATURES]
        strides = [shape.stride for shape in shapes]
        super().__init__(
            backbone=backbone,
            head=AlignedHead(strides, shapes[0].channels, settings.NUM_CLASSES, settings.NUM_CONVS, settings.NORM),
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
        features, (logits, sides) = outputs
        anchors = torch.cat([level.tensor for level in self.anchor_generator(features)])
        boxes = decode(self.box2box_transform, self.head.distances(sides.detach()), anchors)
        assigned, weights = assign(batch, anchors, logits.detach(), boxes)
        assert assigned.quality is not None
        normalizer = self.normalizer(assigned.quality.sum(), len(samples), at_first=0, momentum=0)
        # Few points have a box loss. The most that there can be is known without waiting for the device.
        weights, taken = weights.topk(min(_POINTS_PER_OBJECT * batch.classes.shape[1], len(anchors)))
        overlap, distribution = self._box_losses(pick(sides, taken), anchors[taken], pick(assigned.boxes, taken))
        weights = weights / weights.sum().clamp(min=1)
        focal = FocalLoss(quality_focal_loss, negative_weight=1, gamma=2)
        return {
            "loss_cls": class_loss(focal, logits, assigned.labels, assigned.quality, batch.unlabelled) / normalizer,
            "loss_box_reg": _BOX_WEIGHT * (overlap * weights).sum(),
            "loss_box_bins": _DISTRIBUTION_WEIGHT * (distribution * weights).sum(),
            **self.balanced_losses(logits, assigned, batch, normalizer),
        }

    def _box_losses(
        self, sides: torch.Tensor, anchors: torch.Tensor, true: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For each point, the GIoU loss of its box and the loss of its sides' distributions."""
        boxes = decode(self.box2box_transform, self.head.distances(sides), anchors)
        points, strides = centres(anchors), anchors[..., 2:3] - anchors[..., :1]
        distances = torch.cat([points - true[..., :2], true[..., 2:] - points], -1) / strides
        return giou_loss(boxes, true), self.head.distribution_loss(sides, distances)


def quality_focal_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Cross-entropy towards targets between 0 and 1, weighted by the square of the miss."""
    return (
        functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        * (logits.sigmoid() - targets) ** 2
    )


@torch.no_grad()
def assign(
    batch: Batch, anchors: torch.Tensor, logits: torch.Tensor, boxes: torch.Tensor
) -> tuple[Assignment, torch.Tensor]:
    """Each object takes the points inside it where a high score and a good box go together.

    A point that several objects take goes to the one that its box fits best. An object's best point should score the
    best IoU among its points, and the others less, by their alignment. Also returns the weights of the box losses.
    Each object's add up to 1, or a small object, which has few points and fits badly, would hardly be trained.
    """
    (x, y), images = centres(anchors).T.contiguous(), len(boxes)
    near = (anchors[:, 2] - anchors[:, 0]).min() * 0.51  # an object between the finest points still has one
    labels, by_class = batch.classes.clamp(min=0), logits.transpose(1, 2)

    def overlap_where_taken(objects: slice) -> torch.Tensor:
        true = batch.boxes[:, objects, None]
        (middle_x, middle_y), reach = centres(true).unbind(-1), ((true[..., 2:] - true[..., :2]) / 2).maximum(near)
        is_inside = ((x - middle_x).abs_() < reach[..., 0]) & ((y - middle_y).abs_() < reach[..., 1])
        overlap = iou(true, boxes[:, None]).clamp_(min=1e-3).mul_(is_inside)
        own_logits = by_class.gather(1, labels[:, objects, None].expand(-1, -1, len(anchors)))
        best = _alignment(own_logits, overlap).topk(min(_POINTS_PER_OBJECT, len(anchors))).indices
        return torch.zeros_like(overlap).scatter_(2, best, overlap.gather(2, best))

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
