"""BatchNorm whose statistics are those of all ranks' images.

torch's `SyncBatchNorm` refuses CPU tensors and waits for the GPU in every layer. detectron2's naive form keeps three
more copies of each activation. Neither fits timm's layers that have their activation built in.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

FEWEST_IMAGES = 4  # in one forward pass, for BatchNorm's statistics to be good enough


def live_norms(model: nn.Module) -> list[Any]:
    """torch's and timm's own BatchNorm layers."""
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.BatchNorm2d) and type(module).__module__.startswith(("torch.", "timm."))
        if module.affine and module.track_running_stats
    ]


def share_statistics(model: nn.Module, shared: bool) -> None:
    """Turns it on or off. Every rank must then make the same forward passes. No weight changes its name."""
    for norm in live_norms(model):
        if shared:
            norm.forward = partial(_forward, norm)
        elif getattr(norm.forward, "func", None) is _forward:
            del norm.forward


def _forward(norm: Any, features: torch.Tensor) -> torch.Tensor:
    if not norm.training:
        return type(norm).forward(norm, features)  # type: ignore[no-any-return]
    with torch.no_grad():
        mean, variance, count = _statistics(features)
        norm.num_batches_tracked += 1
        momentum = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
        norm.running_mean.lerp_(mean, momentum)
        norm.running_var.lerp_(variance * count / (count - 1).clamp(min=1), momentum)
    normalised: torch.Tensor = _Normalise.apply(features, norm.weight, norm.bias, mean, variance, count, norm.eps)  # type: ignore[no-untyped-call]
    return norm.act(norm.drop(normalised)) if hasattr(norm, "act") else normalised


def _statistics(features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each channel's mean and variance over all ranks, and the number of values that they are of."""
    channels = features.shape[1]
    unused = features.new_zeros(2, channels, dtype=torch.float32)  # given these, it also answers in fp32 for bf16
    mean, variance = (part.double() for part in torch.batch_norm_update_stats(features, unused[0], unused[1], 0.0))
    sums = torch.cat([mean, variance + mean**2, mean.new_ones(1)]) * (features.numel() // channels)
    dist.all_reduce(sums)
    mean, square = (sums[:-1] / sums[-1]).chunk(2)
    return mean.float(), (square - mean**2).clamp(min=0).float(), sums[-1].float()


class _Normalise(torch.autograd.Function):
    """torch's kernels for fixed statistics, plus the gradient that flows through the statistics."""

    @staticmethod
    def forward(
        ctx: Any, features: Any, weight: Any, bias: Any, mean: Any, variance: Any, count: Any, eps: float
    ) -> Any:
        ctx.save_for_backward(features, weight, mean, variance, count)
        ctx.eps = eps
        return functional.batch_norm(features, mean, variance, weight, bias, training=False, eps=eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: torch.Tensor) -> Any:
        features, weight, mean, variance, count = ctx.saved_tensors
        inverse = (variance + ctx.eps).rsqrt()
        of_features, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            outer, features, weight, mean, variance, mean, inverse, False, ctx.eps, [True] * 3
        )
        totals = torch.stack([of_weight, of_bias]).float()
        dist.all_reduce(totals)
        slope = totals[0] * weight * inverse**2 / count
        offset = totals[1] * weight * inverse / count - slope * mean
        of_features.sub_(torch.addcmul(offset[:, None, None], features, slope[:, None, None]))
        return of_features, of_weight, of_bias, None, None, None, None
