"""Keeps a model's losses from punishing a class in the images where it is unlabelled.

detectron2's own loss code runs, on logits that are rewritten so that it computes the wanted loss. The batched losses
apply the same rules themselves.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN, RetinaNet
from detectron2.modeling.meta_arch.fcos import FCOS
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes
from detectron2.structures.boxes import matched_pairwise_iou
from torch import nn

from raydet.model.losses.class_loss import IMPOSSIBLE
from raydet.model.speed.gpu import has_rotated_layers
from raydet.utils.errors import InputError

KEY = "unlabelled_classes"  # in each sample: a bool for each class
_NEAR_IOU = 0.1


class _Marks:
    """Of the batch that is in the model: (image, class), or None if nothing in it is unlabelled."""

    def __init__(self) -> None:
        self.current: torch.Tensor | None = None

    def note(self, model: nn.Module, inputs: Any) -> None:
        marks = [sample.get(KEY) for sample in inputs[0]] if model.training else []
        has_any = all(own is not None for own in marks) and any(own.any() for own in marks)
        self.current = torch.stack(marks).to(next(model.parameters()).device, non_blocking=True) if has_any else None


def mask_losses(model: nn.Module) -> None:
    """Changes the model's losses, and none of its weights or names. Refuses a model whose losses it cannot reach."""
    if getattr(model, "handles_unlabelled", False):
        return
    marks = _Marks()
    for module, loss in _losses_of(model):
        module.losses = partial(loss, module, marks, module.losses)
    model.register_forward_pre_hook(marks.note)


def _losses_of(model: Any) -> list[tuple[Any, Callable[..., Any]]]:
    def is_stock(module: Any, *kinds: Any) -> bool:
        return any(getattr(type(module), "losses", None) is kind.losses for kind in kinds)

    if is_stock(model, RetinaNet, FCOS):
        return [(model, _dense_losses)]
    if isinstance(model, GeneralizedRCNN) and is_stock(model.proposal_generator, RPN) and not has_rotated_layers(model):
        predictors = [module for module in model.roi_heads.modules() if isinstance(module, FastRCNNOutputLayers)]
        if predictors and all(is_stock(predictor, FastRCNNOutputLayers) for predictor in predictors):
            return [(model.proposal_generator, _rpn_losses), *((predictor, _box_losses) for predictor in predictors)]
    raise InputError(
        "A dataset has classes that are `unlabelled`, by that key or because its file does not declare them.\n"
        f"raydet cannot reach the losses of this {type(model).__name__}, to leave those classes out.\n"
        "If its images never show those classes, set `unlabelled: []` on each set.\n"
        f"Or use each sample's '{KEY}' in your own loss, and set `handles_unlabelled = True` on the model's class."
    )


def _dense_losses(model: Any, marks: _Marks, stock: Any, anchors: Any, logits: Any, labels: Any, *rest: Any) -> Any:
    """A background anchor says nothing about an unlabelled class. An anchor on a labelled object still does."""
    if marks.current is not None:
        is_background = torch.stack(labels) == model.num_classes
        by_level = is_background.split([level.shape[1] for level in logits], 1)
        logits = [
            level.masked_fill(background[:, :, None] & marks.current[:, None, :], IMPOSSIBLE)
            for level, background in zip(logits, by_level, strict=True)
        ]
    return stock(anchors, logits, labels, *rest)


def _box_losses(predictor: Any, marks: _Marks, stock: Any, predictions: Any, proposals: Any) -> Any:
    if marks.current is None:
        return stock(predictions, proposals)
    scores, deltas = predictions
    is_background = torch.cat([own.gt_classes for own in proposals]) == scores.shape[1] - 1
    by_proposal = torch.cat([marks.current[image].expand(len(own), -1) for image, own in enumerate(proposals)])
    if getattr(predictor, "use_sigmoid_ce", False):
        classes = scores[:, :-1].masked_fill(by_proposal & is_background[:, None], IMPOSSIBLE)
        return stock((torch.cat([classes, scores[:, -1:]], 1), deltas), proposals)
    return stock((with_merged_background(scores, by_proposal, is_background), deltas), proposals)


def with_merged_background(scores: torch.Tensor, unlabelled: torch.Tensor, is_background: torch.Tensor) -> torch.Tensor:
    """A background proposal may be background or any unlabelled class, so their probabilities count together."""
    allowed, classes, background = unlabelled & is_background[:, None], scores[:, :-1], scores[:, -1:]
    background = torch.cat([classes.masked_fill(~allowed, IMPOSSIBLE), background], 1).logsumexp(1, keepdim=True)
    return torch.cat([classes.masked_fill(allowed, IMPOSSIBLE), background], 1)


def _rpn_losses(
    rpn: Any, marks: _Marks, stock: Any, anchors: Any, logits: Any, labels: Any, deltas: Any, boxes: Any
) -> Any:
    if marks.current is None:
        return stock(anchors, logits, labels, deltas, boxes)
    match_labels = torch.stack(labels)
    overlaps = torch.stack([matched_pairwise_iou(Boxes.cat(anchors), Boxes(own)) for own in boxes])
    is_doubtful = doubtful_negatives(torch.cat(logits, 1), match_labels, overlaps) & marks.current.any(1, keepdim=True)
    return stock(anchors, logits, list(match_labels.masked_fill(is_doubtful, -1)), deltas, boxes)


def doubtful_negatives(logits: torch.Tensor, match_labels: torch.Tensor, overlaps: torch.Tensor) -> torch.Tensor:
    """Any of the RPN's negatives may be on an unlabelled object, so only two kinds are kept.

    Those that partly cover a labelled object teach what a bad fit is, and the least object-like half teach background.
    """
    is_negative, objectness = match_labels == 0, logits.detach().float()
    median = objectness.masked_fill(~is_negative, torch.nan).nanmedian(1, keepdim=True).values
    return is_negative & ~(overlaps >= _NEAR_IOU) & (objectness > median)
