"""`evaluation.class_prior`: raises the scores of rare classes, by adding to the biases of the class layers.

This is logit adjustment (Menon et al., arXiv 2007.07314). It comes before the model's score floor and its limit on an
image's detections, so a rare class keeps detections that it would have lost to those.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from detectron2.modeling.meta_arch.fcos import FCOSHead
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from torch import nn

from raydet.model.architectures.aligned_head import AlignedHead
from raydet.utils.errors import InputError

T = TypeVar("T")
_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
_HEADS = (RetinaNetHead, FCOSHead, AlignedHead, FastRCNNOutputLayers)


def logit_shifts(images_per_class: Sequence[int], strength: float) -> torch.Tensor:
    """`strength * log(most / count)` for each class. One that was never trained on stays as it is."""
    counts = torch.tensor(images_per_class, dtype=torch.float32)
    return torch.where(counts > 0, strength * (counts.max() / counts).log(), 0)


def class_layers(model: nn.Module) -> list[nn.Conv2d | nn.Linear]:
    """The layers that give the classes' logits. Refuses a model in which they cannot be found."""
    layers = [getattr(head, "cls_score", None) for head in model.modules() if isinstance(head, _HEADS)]
    usable = [layer for layer in layers if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None]
    if not usable or len(usable) < len(layers):
        raise InputError(
            "evaluation.class_prior works on the heads of RetinaNet, FCOS, the R-CNNs and raydet's aligned detector, "
            f"and this {type(model).__name__} has another. Set it to 0."
        )
    return usable


@torch.no_grad()
def correct(model: nn.Module, images_per_class: Sequence[int], strength: float) -> None:
    """Changes the model for good."""
    if not strength:
        return
    shifts = logit_shifts(images_per_class, strength)
    for layer in class_layers(model):
        assert layer.bias is not None
        if isinstance(layer, nn.Linear):  # the background comes last, and is not shifted
            layer.bias[: len(shifts)] += shifts.to(layer.bias.device)
        else:  # all the classes for one anchor, then for the next
            layer.bias += shifts.repeat(len(layer.bias) // len(shifts)).to(layer.bias.device)


@contextmanager
def corrected(model: nn.Module, images_per_class: Sequence[int], strength: float) -> Iterator[None]:
    """As `correct`, for a block. Afterwards the biases are exactly as they were."""
    biases = [layer.bias for layer in class_layers(model) if layer.bias is not None] if strength else []
    trained = [bias.detach().clone() for bias in biases]
    correct(model, images_per_class, strength)
    try:
        yield
    finally:
        for bias, values in zip(biases, trained, strict=True):
            bias.detach().copy_(values)


def search(evaluate: Callable[[float], T], ap_of: Callable[[T], float]) -> T:
    """For `auto`: calls `evaluate` with ever higher strengths until AP falls, and returns the first of the best."""
    best = evaluate(_STRENGTHS[0])
    for found in map(evaluate, _STRENGTHS[1:]):
        gain = ap_of(found) - ap_of(best)
        if gain < 0:
            break
        if gain > 0:
            best = found
    return best
