"""The focal losses of a dense detector, in little more memory than the logits and their gradient take.

Nearly every (anchor, class) pair has the target 0, for which the loss and its gradient have a short closed form. Those
pairs are worked through a piece at a time. The one pair of each positive anchor goes through the ordinary loss.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional

_MOST_PIECES = 16
SMALLEST_PIECE = 2**20  # logits
IMPOSSIBLE = -1e4  # a logit whose probability, loss and gradient are exactly 0, also in fp16


@dataclass(frozen=True)
class FocalLoss:
    """Towards 0 it must be `negative_weight * sigmoid(x) ** gamma * softplus(x)`."""

    elementwise: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # of logits and targets
    negative_weight: float
    gamma: float


def class_loss(
    loss: FocalLoss,
    logits: torch.Tensor,
    labels: torch.Tensor,
    quality: torch.Tensor | None = None,
    unlabelled: torch.Tensor | None = None,
) -> torch.Tensor:
    """The sum over `logits`, which are (image, anchor, class).

    `labels` has each anchor's class, the number of classes for the background, or -1 to ignore it. `quality` is a
    positive's target, if not 1. A background anchor says nothing about a class that is `unlabelled` in its image.
    """
    targets = torch.ones_like(labels, dtype=torch.float32) if quality is None else quality
    return _ClassLoss.apply(logits, labels, targets, unlabelled, loss)  # type: ignore[no-any-return,no-untyped-call]


class _Anchors:
    """What each anchor is trained towards, as (image, anchor, 1)."""

    def __init__(self, logits: torch.Tensor, labels: torch.Tensor, unlabelled: torch.Tensor | None) -> None:
        self._logits, self._unlabelled = logits, unlabelled
        labels, classes = labels[..., None], logits.shape[2]
        self.counts, self._is_background = labels >= 0, labels == classes
        self.is_positive = self.counts & ~self._is_background
        self.classes = labels.clamp(0, classes - 1)
        self.own_logits = logits.gather(2, self.classes).float()

    def negatives(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Slices of the logits, as new fp32 tensors, in which the pairs whose target is not 0 are impossible."""
        count = self._logits.shape[1]
        pieces = min(math.ceil(self._logits.numel() / SMALLEST_PIECE), _MOST_PIECES)
        replacement = self.own_logits.masked_fill(self.is_positive, IMPOSSIBLE)
        for start in range(0, count, step := math.ceil(count / pieces)):
            rows = slice(start, start + step)
            piece = self._logits[:, rows].to(torch.float32, copy=True)
            piece.scatter_(2, self.classes[:, rows], replacement[:, rows])
            if self._unlabelled is not None:
                piece.masked_fill_(self._is_background[:, rows] & self._unlabelled[:, None], IMPOSSIBLE)
            yield rows, piece


class _ClassLoss(torch.autograd.Function):
    """The gradient is worked out in the backward pass, where fp16's loss scale is known."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, labels: Any, targets: Any, unlabelled: Any, loss: FocalLoss) -> Any:
        ctx.save_for_backward(logits, labels, targets, unlabelled)
        ctx.loss = loss
        with torch.autocast(logits.device.type, enabled=False):
            anchors = _Anchors(logits, labels, unlabelled)
            total = (loss.elementwise(anchors.own_logits, targets[..., None]) * anchors.is_positive).sum()
            for rows, piece in anchors.negatives():
                values = functional.softplus(piece).mul_(piece.sigmoid_().pow_(loss.gamma))
                total += loss.negative_weight * (values.sum(2, keepdim=True) * anchors.counts[:, rows]).sum()
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: torch.Tensor) -> Any:
        logits, labels, targets, unlabelled = ctx.saved_tensors
        loss, gradient = ctx.loss, torch.empty_like(logits)
        anchors = _Anchors(logits, labels, unlabelled)
        with torch.enable_grad():
            own = anchors.own_logits.detach().requires_grad_()
            positive_loss = (loss.elementwise(own, targets[..., None]) * anchors.is_positive).sum()
        (of_positives,) = torch.autograd.grad(positive_loss, own, outer)
        scale = anchors.counts * (loss.negative_weight * outer)
        for rows, piece in anchors.negatives():
            # With p = sigmoid(x): p ** gamma * (gamma * (1 - p) * softplus(x) + p).
            slopes = functional.softplus(piece).mul_(loss.gamma)
            scores = piece.sigmoid_()
            slopes.addcmul_(slopes, scores, value=-1).add_(scores).mul_(scores.pow_(loss.gamma)).mul_(scale[:, rows])
            gradient[:, rows] = slopes.scatter_add_(2, anchors.classes[:, rows], of_positives[:, rows])
        return gradient, None, None, None, None
