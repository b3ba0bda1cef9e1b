"""Box arithmetic on any leading dimensions, with no assertion that would wait for the device."""

from typing import Any

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from fvcore.nn import smooth_l1_loss

BOX_LOSSES = ("smooth_l1", "giou")
_EPSILON = 1e-7


def area(boxes: torch.Tensor) -> torch.Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def centres(boxes: torch.Tensor) -> torch.Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def pick(values: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """For each image, the rows of `values` (image, row, ...) at its own `indices` (image, index)."""
    if values.ndim == 2:
        return values.gather(1, indices)
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))


@torch.no_grad()
def iou(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Of boxes that broadcast against each other. It works in place, as the result can be large."""
    left, top, right, bottom = first.movedim(-1, 0).contiguous()
    other_left, other_top, other_right, other_bottom = second.movedim(-1, 0).contiguous()
    shared = torch.minimum(right, other_right).sub_(torch.maximum(left, other_left)).clamp_(min=0)
    shared *= torch.minimum(bottom, other_bottom).sub_(torch.maximum(top, other_top)).clamp_(min=0)
    return shared.div_((area(first) + area(second)).sub_(shared).clamp_(min=1e-30))


def giou_loss(predicted: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
    """One minus the generalised IoU, for each pair."""
    (low, high), (true_low, true_high) = (boxes.movedim(-1, 0).contiguous().split(2) for boxes in (predicted, true))

    def between(start: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
        width, height = (end - start).relu()
        return width * height

    shared = between(torch.maximum(low, true_low), torch.minimum(high, true_high))
    hull = between(torch.minimum(low, true_low), torch.maximum(high, true_high))
    union = between(low, high) + between(true_low, true_high) - shared
    return 1 - shared / (union + _EPSILON) + (hull - union) / (hull + _EPSILON)


def decode(transform: Any, deltas: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    """The boxes that `deltas` make of anchors or proposals."""
    boxes: torch.Tensor = transform.apply_deltas(deltas.reshape(-1, 4), sources.expand_as(deltas).reshape(-1, 4))
    return boxes.view(deltas.shape)


def _encode(transform: Box2BoxTransform, sources: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    size, target_size = sources[..., 2:] - sources[..., :2], targets[..., 2:] - targets[..., :2]
    shift = (targets[..., :2] + 0.5 * target_size) - (sources[..., :2] + 0.5 * size)
    parts = torch.cat([shift / size, (target_size / size).log()], -1).unbind(-1)
    return torch.stack([part * weight for part, weight in zip(parts, transform.weights, strict=True)], -1)


def box_loss(
    head: Any, deltas: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor, is_positive: torch.Tensor
) -> torch.Tensor:
    """The sum over the positives of the box loss that `head` is set to. FCOS has no setting, and uses GIoU."""
    # The others get values whose loss is finite, since a NaN would survive being multiplied by 0.
    targets = torch.where(is_positive[..., None], targets, sources)
    deltas = torch.where(is_positive[..., None], deltas.float(), 0)
    if getattr(head, "box_reg_loss_type", "giou") == "giou":
        losses = giou_loss(decode(head.box2box_transform, deltas, sources), targets)
    else:
        losses = smooth_l1_loss(deltas, _encode(head.box2box_transform, sources, targets), head.smooth_l1_beta).sum(-1)
    return (losses * is_positive).sum()
