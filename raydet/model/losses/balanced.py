"""`training.class_loss: balanced`: a further loss that asks only which class an object has, and weighs rare ones more.

A detector's own class loss mostly tells objects from the background, and hardly punishes a rare object for a frequent
look-alike's name. This one is the cross-entropy among the classes, without the background, on the positives alone.
"""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

NAME = "loss_cls_balanced"
_POWER = -0.25


def class_weights(boxes_per_class: Sequence[int]) -> torch.Tensor:
    """The count to the power -1/4, scaled so that the mean over all boxes is 1."""
    counts = torch.tensor(boxes_per_class, dtype=torch.float32).clamp(min=1)
    weights = counts**_POWER
    return weights * counts.sum() / (weights * counts).sum()


def add_to(model: nn.Module, boxes_per_class: Sequence[int]) -> None:
    """The batched losses look for this buffer. It is no part of the weights."""
    device = next(model.parameters()).device
    model.register_buffer("balanced_class_weights", class_weights(boxes_per_class).to(device), persistent=False)


def weights_of(model: nn.Module) -> torch.Tensor | None:
    """None unless the model has this loss."""
    return getattr(model, "balanced_class_weights", None)


def balanced_loss(
    logits: torch.Tensor, labels: torch.Tensor, shares: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """The sum over the rows of `logits`, which are (..., class). `shares` is how much each row counts, or 0."""
    labels = labels.clamp(0, len(weights) - 1).flatten()
    losses = functional.cross_entropy(logits.flatten(0, -2).float(), labels, weights, reduction="none")
    return (losses * shares.flatten()).sum()
