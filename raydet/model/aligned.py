"""An anchor-free one-stage detector whose scores predict how good its boxes are.

Points are assigned to objects by task alignment (Feng et al., "TOOD", 2021), and scores are trained by the quality
focal loss (Li et al., "Generalized Focal Loss", 2020). It is set through the keys under MODEL.RETINANET.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, get_norm
from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet, build_backbone
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from torch import nn
from torch.nn import functional

from raydet.data.loader import Sample
from raydet.model.batched import matching
from raydet.model.batched.batch import Batch
from raydet.model.batched.boxes import centres, decode, giou_loss, iou
from raydet.model.batched.dense import Assignment, DenseDetector, class_loss

_POINTS_PER_OBJECT = 10
_SCORE_POWER, _IOU_POWER = 0.5, 3  # the paper has 1 and 6, which leaves a small object one point to learn from
_BOX_WEIGHT = 2.0
_FIRST_SCORE = 0.01
_FIRST_REACH = 1.5  # strides from a point to each side of its box, before training


class Distances:
    """Box deltas as the logarithms of a point's distances to the four sides."""

    def apply_deltas(self, deltas: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor:
        points, stride = (anchors[:, :2] + anchors[:, 2:]) / 2, anchors[:, 2:3] - anchors[:, :1]
        reach = deltas.float().clamp(max=5).exp() * stride * _FIRST_REACH
        return torch.cat([points - reach[:, :2], points + reach[:, 2:]], 1)


class AlignedHead(nn.Module):
    """A tower for classes and one for boxes. The levels share the last layer of each."""

    def __init__(self, levels: int, channels: int, classes: int, depth: int, norm: Any) -> None:
        super().__init__()

        def tower() -> nn.Module:
            layers = (
                Conv2d(
                    channels, channels, 3, padding=1, bias=not norm, norm=get_norm(norm, channels), activation=nn.SiLU()
                )
                for _ in range(depth)
            )
            return nn.Sequential(*layers)

        self.class_towers, self.box_towers = (nn.ModuleList(tower() for _ in range(levels)) for _ in range(2))
        self.cls_score, self.bbox_pred = nn.Conv2d(channels, classes, 1), nn.Conv2d(channels, 4, 1)
        for layer, bias in ((self.cls_score, math.log(_FIRST_SCORE / (1 - _FIRST_SCORE))), (self.bbox_pred, 0)):
            assert layer.bias is not None
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.constant_(layer.bias, bias)

    def forward(self, features: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        logits = [self.cls_score(tower(level)) for tower, level in zip(self.class_towers, features, strict=True)]
        deltas = [self.bbox_pred(tower(level)) for tower, level in zip(self.box_towers, features, strict=True)]
        return logits, deltas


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
            head=AlignedHead(len(shapes), shapes[0].channels, settings.NUM_CLASSES, settings.NUM_CONVS, settings.NORM),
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

    def batch_losses(self, batch: Batch, outputs: Any, samples: list[Sample]) -> dict[str, torch.Tensor]:
        features, (logits, deltas) = outputs
        anchors = torch.cat([level.tensor for level in self.anchor_generator(features)])
        boxes = decode(self.box2box_transform, deltas, anchors)
        assigned, weights = assign(batch, anchors, logits.detach().float().sigmoid(), boxes.detach())
        assert assigned.quality is not None
        normalizer = self.normalizer(assigned.quality.sum(), len(samples), at_first=0, momentum=0)
        return {
            "loss_cls": class_loss(quality_focal_loss, logits, assigned, batch.unlabelled) / normalizer,
            "loss_box_reg": _BOX_WEIGHT
            * (giou_loss(boxes, assigned.boxes) * weights).sum()
            / weights.sum().clamp(min=1),
        }


def quality_focal_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Cross-entropy towards targets between 0 and 1, weighted by the square of the miss."""
    return (
        functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        * (logits.sigmoid() - targets) ** 2
    )


@torch.no_grad()
def assign(
    batch: Batch, anchors: torch.Tensor, scores: torch.Tensor, boxes: torch.Tensor
) -> tuple[Assignment, torch.Tensor]:
    """Each object takes the points inside it where a high score and a good box go together.

    A point that several objects take goes to the one that its box fits best. An object's best point should score the
    best IoU among its points, and the others less, by their alignment. Also returns the weights of the box losses.
    Each object's add up to 1, or a small object, which has few points and fits badly, would hardly be trained.
    """
    (x, y), images = centres(anchors).T.contiguous(), len(boxes)
    near = (anchors[:, 2] - anchors[:, 0]).min() * 0.51  # an object between the finest points still has one
    labels, by_class = batch.classes.clamp(min=0), scores.transpose(1, 2)

    def overlap_where_taken(objects: slice) -> torch.Tensor:
        true = batch.boxes[:, objects, None]
        (middle_x, middle_y), reach = centres(true).unbind(-1), ((true[..., 2:] - true[..., :2]) / 2).maximum(near)
        is_inside = ((x - middle_x).abs_() < reach[..., 0]) & ((y - middle_y).abs_() < reach[..., 1])
        overlap = iou(true, boxes[:, None]).clamp_(min=1e-3).mul_(is_inside)
        own_scores = by_class.gather(1, labels[:, objects, None].expand(-1, -1, len(anchors)))
        best = _alignment(own_scores, overlap).topk(min(_POINTS_PER_OBJECT, len(anchors))).indices
        return torch.zeros_like(overlap).scatter_(2, best, overlap.gather(2, best))

    overlap, matched = matching.best_objects(batch, len(anchors), overlap_where_taken)
    overlap = overlap.clamp(min=0)
    assigned = Assignment.of(batch, matched, (overlap > 0).long(), scores.shape[2])
    alignment = _alignment(scores.gather(2, labels.gather(1, matched)[..., None])[..., 0], overlap)

    def highest_of_its_object(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(images, labels.shape[1]).scatter_reduce_(1, matched, values, "amax").gather(1, matched)

    weights = alignment / highest_of_its_object(alignment).clamp(min=1e-30)
    totals = weights.new_zeros(images, labels.shape[1]).scatter_add_(1, matched, weights).gather(1, matched)
    return replace(assigned, quality=weights * highest_of_its_object(overlap)), weights / totals.clamp(min=1)


def _alignment(scores: torch.Tensor, overlaps: torch.Tensor) -> torch.Tensor:
    return scores.clamp(min=1e-8) ** _SCORE_POWER * overlaps**_IOU_POWER
