"""The losses of one-stage detectors. They differ in how they assign anchors, and share the rest."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from detectron2.modeling import RetinaNet
from detectron2.modeling.meta_arch.fcos import FCOS
from fvcore.nn import sigmoid_focal_loss
from torch.nn import functional

from raydet.data.loader import Sample
from raydet.model.losses import balanced, matching
from raydet.model.losses.batch import Batch
from raydet.model.losses.boxes import area, box_loss, centres, pick
from raydet.model.losses.class_loss import FocalLoss, class_loss
from raydet.model.losses.detector import BatchedDetector
from raydet.model.losses.scalars import put_later
from raydet.utils import private

_MOST_POSITIVES_PER_OBJECT = 64  # on average, in the balanced loss


@dataclass(frozen=True)
class Assignment:
    """What each anchor of each image is trained towards."""

    labels: torch.Tensor  # its class; the number of classes for the background; -1 to ignore it
    objects: torch.Tensor  # its place among its image's objects
    is_positive: torch.Tensor
    quality: torch.Tensor | None = None  # the score that a positive should have, if not 1

    @classmethod
    def of(
        cls, batch: Batch, anchors: torch.Tensor, matched: torch.Tensor, match_labels: torch.Tensor, classes: int
    ) -> "Assignment":
        """From each anchor's object and match label. A negative on an ignored region gets no label."""
        match_labels = matching.outside_ignored_regions(batch, anchors, match_labels)
        labels = matching.class_labels(batch, matched, match_labels, classes)
        return cls(labels, matched, match_labels == 1)


class DenseDetector(BatchedDetector):
    """For a detectron2 `DenseDetector` whose head gives logits and box deltas, and perhaps more."""

    def network(self: Any, images: torch.Tensor) -> Any:
        """The features, and each of the head's outputs as (image, anchor, value) over all levels."""
        by_name = self.backbone(images)
        features = [by_name[name] for name in self.head_in_features]
        return features, [
            torch.cat([level.permute(0, 2, 3, 1).reshape(len(images), -1, values) for level in levels], 1)
            for levels, values in self.head_outputs(features)
        ]

    def head_outputs(self: Any, features: list[torch.Tensor]) -> list[tuple[list[torch.Tensor], int]]:
        """Each output by level, with the number of values that it has for one anchor."""
        return list(zip(self.head(features), (self.num_classes, 4, 1), strict=False))

    def focal_loss(self: Any, logits: torch.Tensor, assigned: Assignment, batch: Batch) -> torch.Tensor:
        alpha, gamma = self.focal_loss_alpha, self.focal_loss_gamma
        focal = FocalLoss(partial(sigmoid_focal_loss, alpha=alpha, gamma=gamma), 1 - max(alpha, 0), gamma)
        return class_loss(focal, logits, assigned.labels, unlabelled=batch.unlabelled)

    def balanced_losses(
        self, logits: torch.Tensor, assigned: Assignment, batch: Batch, normalizer: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """Empty, unless the job asks for that loss."""
        if batch.class_weights is None:
            return {}
        shares = assigned.is_positive.float() if assigned.quality is None else assigned.quality
        # Counting the positives would make the host wait, so it takes as many anchors as they may need.
        shares, taken = shares.topk(min(_MOST_POSITIVES_PER_OBJECT * batch.classes.shape[1], shares.shape[1]))
        total = balanced.balanced_loss(pick(logits, taken), pick(assigned.labels, taken), shares, batch.class_weights)
        return {balanced.NAME: total / normalizer}

    def normalizer(self, positives: torch.Tensor, images: int, at_first: float, momentum: float = 0.9) -> torch.Tensor:
        """The moving average of the batches' positives."""
        put_later({"num_pos_anchors": positives / images})
        return private.running_count(self, positives.double().clamp(min=1), at_first, momentum).float()


class BatchedRetinaNet(DenseDetector, RetinaNet):
    def batch_losses(self, batch: Batch, outputs: Any, samples: list[Sample]) -> dict[str, torch.Tensor]:
        features, (logits, deltas) = outputs
        anchors = torch.cat([level.tensor for level in self.anchor_generator(features)])
        matched, match_labels = matching.match_by_iou(self.anchor_matcher, anchors, batch)
        assigned = Assignment.of(batch, anchors, matched, match_labels, self.num_classes)
        normalizer = self.normalizer(assigned.is_positive.sum(), len(samples), 100)
        boxes = pick(batch.boxes, assigned.objects)
        return {
            "loss_cls": self.focal_loss(logits, assigned, batch) / normalizer,
            "loss_box_reg": box_loss(self, deltas, anchors, boxes, assigned.is_positive) / normalizer,
            **self.balanced_losses(logits, assigned, batch, normalizer),
        }


class BatchedFCOS(DenseDetector, FCOS):
    def batch_losses(self, batch: Batch, outputs: Any, samples: list[Sample]) -> dict[str, torch.Tensor]:
        features, (logits, deltas, centredness) = outputs
        levels = [level.tensor for level in self.anchor_generator(features)]
        anchors, assigned = torch.cat(levels), self._assign(levels, batch)
        normalizer = self.normalizer(assigned.is_positive.sum(), len(samples), 300)
        boxes = torch.where(assigned.is_positive[..., None], pick(batch.boxes, assigned.objects), anchors)
        before, after = centres(anchors) - boxes[..., :2], boxes[..., 2:] - centres(anchors)
        wanted = (torch.minimum(before, after) / torch.maximum(before, after)).prod(-1).sqrt()
        off_centre = functional.binary_cross_entropy_with_logits(centredness[..., 0].float(), wanted, reduction="none")
        return {
            "loss_fcos_cls": self.focal_loss(logits, assigned, batch) / normalizer,
            "loss_fcos_loc": box_loss(self, deltas, anchors, boxes, assigned.is_positive) / normalizer,
            "loss_fcos_ctr": (off_centre * assigned.is_positive).sum() / normalizer,
            **self.balanced_losses(logits, assigned, batch, normalizer),
        }

    @torch.no_grad()
    def _assign(self, levels: list[torch.Tensor], batch: Batch) -> Assignment:
        """A point takes the smallest object that it is near the centre of, and whose size suits its level."""
        anchors = torch.cat(levels)
        (x, y), stride = centres(anchors).T.contiguous(), anchors[:, 2] - anchors[:, 0]
        least, most = stride * 4, stride * 8
        least[: len(levels[0])].fill_(0)
        most[-len(levels[-1]) :].fill_(torch.inf)

        def quality(objects: slice) -> torch.Tensor:
            boxes = batch.boxes[:, objects, None]
            left, top, right, bottom = boxes.unbind(-1)
            radius = self.center_sampling_radius * stride
            suits = ((x - (left + right) / 2).abs_() < radius) & ((y - (top + bottom) / 2).abs_() < radius)
            suits &= (x > left) & (x < right) & (y > top) & (y < bottom)
            reach = torch.maximum((x - left).maximum(right - x), (y - top).maximum(bottom - y))
            return (suits & (reach > least) & (reach < most)) * (1e8 - area(boxes))

        best, matched = matching.best_objects(batch, len(anchors), quality)
        return Assignment.of(batch, anchors, matched, (best > 0).long(), self.num_classes)
