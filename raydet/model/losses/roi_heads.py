"""The losses of the standard box and mask heads.

The sampled proposals are read back in one wait. The host then knows each one's pyramid level, and draws the polygons.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.modeling.poolers import assign_boxes_to_levels
from detectron2.structures import Boxes, PolygonMasks, polygons_to_bitmask
from torch.nn import functional

from raydet.data.loader import Sample
from raydet.model.losses import balanced, matching, unlabelled
from raydet.model.losses.batch import Batch, to_device
from raydet.model.losses.boxes import box_loss, pick
from raydet.model.losses.rpn import Proposals
from raydet.model.losses.scalars import put_later
from raydet.tasks.masks import HAS_MASK, has_mask

# The columns of a sampled proposal's row.
_ROI = slice(5)
_IMAGE = 0
_BOX = slice(1, 5)
_TARGET = slice(5, 9)
_LABEL = 9
_OBJECT = 10
_BOX_LEVEL = 11
_MASK_LEVEL = 12


@dataclass(frozen=True)
class _Rows:
    """Sampled proposals, on the host and on the device."""

    host: np.ndarray
    device: torch.Tensor


def roi_losses(
    heads: Any, features: dict[str, torch.Tensor], proposals: Proposals, batch: Batch, samples: list[Sample]
) -> dict[str, torch.Tensor]:
    table = _sample(heads, proposals, batch).cpu().numpy()
    table = table[table[:, _LABEL] >= 0]
    rows, pooled = _pool(heads.box_pooler, [features[name] for name in heads.box_in_features], table, _BOX_LEVEL)
    losses = _box_losses(heads.box_predictor, heads.box_head(pooled), rows, batch)
    if heads.mask_on:
        table = table[table[:, _LABEL] < heads.num_classes]
        if any(sample["instances"].has(HAS_MASK) for sample in samples):
            outlined = [has_mask(sample["instances"]).tolist() for sample in samples]
            table = table[np.array([outlined[int(row[_IMAGE])][int(row[_OBJECT])] for row in table], bool)]
        rows, pooled = _pool(heads.mask_pooler, [features[name] for name in heads.mask_in_features], table, _MASK_LEVEL)
        loss = _mask_loss(heads.mask_head.layers(pooled), rows, samples)
        losses["loss_mask"] = loss * heads.mask_head.loss_weight
    return losses


@torch.no_grad()
def _sample(heads: Any, proposals: Proposals, batch: Batch) -> torch.Tensor:
    boxes, is_real = proposals.boxes, proposals.logits > -torch.inf
    if heads.proposal_append_gt:
        boxes, is_real = torch.cat([boxes, batch.boxes], 1), torch.cat([is_real, batch.classes >= 0], 1)
    matched, match_labels = matching.match_by_iou(heads.proposal_matcher, boxes, batch)
    match_labels.masked_fill_(~is_real, -1)
    chosen, match_labels = matching.sample(match_labels, heads.batch_size_per_image, heads.positive_fraction)
    boxes, matched, count = pick(boxes, chosen), pick(matched, chosen), len(boxes)
    put_later(
        {
            "roi_head/num_fg_samples": (match_labels == 1).sum() / count,
            "roi_head/num_bg_samples": (match_labels == 0).sum() / count,
        }
    )
    images = torch.arange(count, device=boxes.device)[:, None].expand_as(matched)
    columns = [images, boxes, pick(batch.boxes, matched)]
    columns += [matching.class_labels(batch, matched, match_labels, heads.num_classes), matched]
    for pooler in [heads.box_pooler, heads.mask_pooler] if heads.mask_on else [heads.box_pooler]:
        pyramid = (pooler.min_level, pooler.max_level, pooler.canonical_box_size, pooler.canonical_level)
        columns.append(assign_boxes_to_levels([Boxes(boxes.flatten(0, 1))], *pyramid))
    return torch.cat([column.reshape(matched.numel(), -1).float() for column in columns], 1)


def _pool(pooler: Any, features: list[torch.Tensor], table: np.ndarray, level: int) -> tuple[_Rows, torch.Tensor]:
    """The rows in the order of their levels, and their pooled features."""
    table = table[np.argsort(table[:, level], kind="stable")]
    rows = _Rows(table, to_device(table, features[0].device))
    counts = np.bincount(table[:, level].astype(int), minlength=len(features)).tolist()
    by_level = zip(pooler.level_poolers, features, rows.device[:, _ROI].contiguous().split(counts), strict=True)
    return rows, torch.cat([pool(feature, rois) for pool, feature, rois in by_level])


def _box_losses(predictor: Any, features: torch.Tensor, rows: _Rows, batch: Batch) -> dict[str, torch.Tensor]:
    scores, deltas = predictor(features)
    table, classes, count = rows.device, predictor.num_classes, max(len(rows.host), 1)
    labels = table[:, _LABEL].long()
    is_positive = labels < classes
    if batch.unlabelled is not None:
        scores = unlabelled.with_merged_background(scores, batch.unlabelled[table[:, _IMAGE].long()], ~is_positive)
    if deltas.shape[1] > 4:  # a box for each class
        deltas = pick(deltas.view(len(labels), classes, 4), labels.clamp(max=classes - 1)[:, None])[:, 0]
    predicted, positives = scores.argmax(1), is_positive.sum()
    put_later(
        {
            "fast_rcnn/cls_accuracy": (predicted == labels).sum() / count,
            "fast_rcnn/fg_cls_accuracy": ((predicted == labels) & is_positive).sum() / positives,
            "fast_rcnn/false_negative": ((predicted == classes) & is_positive).sum() / positives,
        }
    )
    losses = {
        "loss_cls": functional.cross_entropy(scores.float(), labels, reduction="sum"),
        "loss_box_reg": box_loss(predictor, deltas, table[:, _BOX], table[:, _TARGET], is_positive),
    }
    if batch.class_weights is not None:
        losses[balanced.NAME] = balanced.balanced_loss(scores[:, :-1], labels, is_positive, batch.class_weights)
    return {name: loss / count * predictor.loss_weight.get(name, 1.0) for name, loss in losses.items()}


def _mask_loss(logits: torch.Tensor, rows: _Rows, samples: list[Sample]) -> torch.Tensor:
    if not len(logits):
        return logits.sum() * 0
    wanted = _mask_targets(rows, [sample["instances"].get_fields().get("gt_masks") for sample in samples], logits)
    labels = rows.device[:, _LABEL].long().clamp(max=logits.shape[1] - 1)  # one mask may serve all classes
    logits = pick(logits.flatten(2), labels[:, None]).view(wanted.shape)
    is_wrong = (logits > 0) != wanted
    put_later(
        {
            "mask_rcnn/accuracy": 1 - is_wrong.float().mean(),
            "mask_rcnn/false_positive": (is_wrong & ~wanted).sum() / (~wanted).sum().clamp(min=1),
            "mask_rcnn/false_negative": (is_wrong & wanted).sum() / wanted.sum().clamp(min=1),
        }
    )
    return functional.binary_cross_entropy_with_logits(logits.float(), wanted.float())


def _mask_targets(rows: _Rows, masks: list[Any], logits: torch.Tensor) -> torch.Tensor:
    """Each row's mask within its box. Polygons are drawn on the host, and bit masks are cropped on the device."""
    side, device = logits.shape[-1], logits.device
    images, objects = rows.host[:, [_IMAGE, _OBJECT]].astype(int).T
    drawn = np.zeros((len(images), side, side), bool)
    for row, (image, number) in enumerate(zip(images, objects, strict=True)):
        if isinstance(masks[image], PolygonMasks):
            box = rows.host[row, _BOX]
            scale = side / np.maximum(box[2:] - box[:2], 0.1)
            parts = [((part.reshape(-1, 2) - box[:2]) * scale).ravel() for part in masks[image].polygons[number]]
            drawn[row] = polygons_to_bitmask(parts, side, side)
    targets = to_device(drawn, device)
    for image in np.unique(images):
        if not isinstance(masks[image], PolygonMasks):
            own = to_device(np.flatnonzero(images == image), device)
            chosen = masks[image].to(device, non_blocking=True)[rows.device[own, _OBJECT].long()]
            targets[own] = chosen.crop_and_resize(rows.device[own, _BOX], side)
    return targets
