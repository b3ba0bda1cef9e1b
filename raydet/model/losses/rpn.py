"""The region proposal network's losses and proposals."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torchvision.ops import nms

from raydet.model.losses import matching, unlabelled
from raydet.model.losses.batch import Batch, to_device
from raydet.model.losses.boxes import box_loss, decode, iou, pick
from raydet.model.losses.scalars import put_later

_ON_AN_OBJECT = 0.5  # from this IoU, a proposal is about a labelled object, whatever else lies around it


@dataclass(frozen=True)
class Proposals:
    """Each image's proposals, best first. An image that has fewer is filled up with a logit of minus infinity."""

    boxes: torch.Tensor
    logits: torch.Tensor


def rpn_losses(
    rpn: Any, anchors: torch.Tensor, logits: torch.Tensor, deltas: torch.Tensor, batch: Batch
) -> dict[str, torch.Tensor]:
    """`logits` and `deltas` cover the anchors of all levels."""
    matched, match_labels = matching.match_by_iou(rpn.anchor_matcher, anchors, batch)
    match_labels = matching.outside_ignored_regions(batch, anchors, match_labels)
    if (margin := rpn.anchor_boundary_thresh) >= 0:
        is_inside = (anchors[:, :2] >= -margin) & (anchors[:, 2:] < batch.sizes.flip(1)[:, None] + margin)
        match_labels.masked_fill_(~is_inside.all(2), -1)
    chosen, match_labels = matching.sample(match_labels, rpn.batch_size_per_image, rpn.positive_fraction)
    is_finite = logits.isfinite().all() & deltas.isfinite().all()
    anchors, boxes, logits = anchors[chosen], pick(batch.boxes, pick(matched, chosen)), pick(logits, chosen).float()
    if batch.unlabelled is not None:
        is_doubtful = unlabelled.doubtful_negatives(logits, match_labels, iou(anchors, boxes))
        match_labels = match_labels.masked_fill(is_doubtful & batch.unlabelled.any(1, keepdim=True), -1)

    images, is_positive = len(logits), match_labels == 1
    put_later(
        {"rpn/num_pos_anchors": is_positive.sum() / images, "rpn/num_neg_anchors": (match_labels == 0).sum() / images}
    )
    objectness = functional.binary_cross_entropy_with_logits(logits, is_positive.float(), reduction="none")
    losses = {
        # detectron2 raises on a prediction that is not finite. Here the loss says so, and stops the run.
        "loss_rpn_cls": torch.where(is_finite, (objectness * (match_labels >= 0)).sum(), torch.nan),
        "loss_rpn_loc": box_loss(rpn, pick(deltas, chosen), anchors, boxes, is_positive),
    }
    count = rpn.batch_size_per_image * images
    return {name: loss / count * rpn.loss_weight.get(name, 1.0) for name, loss in losses.items()}


@torch.no_grad()
def propose(
    rpn: Any, anchors: list[torch.Tensor], logits: torch.Tensor, deltas: torch.Tensor, batch: Batch
) -> Proposals:
    """The best boxes of each level, clipped, and thinned out by NMS within their level."""
    best, start = [], 0
    for level in logits.split([len(own) for own in anchors], 1):
        best.append(start + level.argsort(dim=1, descending=True, stable=True)[:, : rpn.pre_nms_topk[True]])
        start += level.shape[1]
    chosen = torch.cat(best, 1)
    boxes, scores = (
        decode(rpn.box2box_transform, pick(deltas, chosen), torch.cat(anchors)[chosen]),
        pick(logits, chosen),
    )
    boxes = boxes.clamp(min=0).minimum(batch.sizes.flip(1).repeat(1, 2)[:, None])
    is_usable = (boxes[..., 2:] - boxes[..., :2] > rpn.min_box_size).all(2) & scores.isfinite()
    boxes, scores = torch.where(is_usable[..., None], boxes, 0), torch.where(is_usable, scores.float(), -torch.inf)
    survives = surviving(boxes, scores, [own.shape[1] for own in best], rpn.nms_thresh, by_level=boxes.is_cpu)
    if batch.ignored is not None:  # so that no ROI head is taught that they are background
        overlap, _ = matching.best_objects(
            batch, boxes.shape[1], lambda some: iou(batch.boxes[:, some, None], boxes[:, None])
        )
        survives &= matching.outside_ignored_regions(batch, boxes, (overlap >= _ON_AN_OBJECT).long()) >= 0
    scores, order = scores.masked_fill(~survives, -torch.inf).sort(dim=1, descending=True, stable=True)
    most = rpn.post_nms_topk[True]
    return Proposals(pick(boxes, order[:, :most]), scores[:, :most])


def surviving(
    boxes: torch.Tensor, scores: torch.Tensor, levels: list[int], threshold: float, by_level: bool
) -> torch.Tensor:
    """Which boxes NMS keeps. A CPU is quickest with a call for each level, and a GPU with one for each image."""
    sizes = (levels if by_level else [sum(levels)]) * len(boxes)
    if not by_level:  # levels are moved apart, so that their boxes cannot overlap
        numbers = to_device(np.repeat(np.arange(len(levels), dtype=np.float32), levels), boxes.device)
        boxes = boxes + numbers[:, None] * (boxes.max() + 1)
    groups = zip(boxes.flatten(0, 1).split(sizes), scores.flatten().split(sizes), strict=True)
    kept = [nms(own_boxes, own_scores, threshold) for own_boxes, own_scores in groups]
    starts = to_device(np.repeat(np.cumsum(sizes) - sizes, [len(own) for own in kept]), boxes.device)
    survives = torch.zeros(scores.numel(), dtype=torch.bool, device=boxes.device)
    return survives.index_fill_(0, torch.cat(kept) + starts, True).view(scores.shape)
