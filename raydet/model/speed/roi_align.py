"""RoIAlign with its boxes in fp32, and on a CPU as weighted sums of whole pixels.

torchvision's CPU kernel works its weights out again for each channel in the backward pass.
"""

from typing import NamedTuple

import torch
from detectron2.layers import ROIAlign
from torch.nn import functional


class _Bands(NamedTuple):
    """Along one axis, the neighbouring pixels that each bin of each box draws on."""

    first: torch.Tensor  # (box, bin)
    length: torch.Tensor  # (box, bin)
    weights: torch.Tensor  # (box, bin, pixel after the first)


class TunedRoiAlign(ROIAlign):
    def forward(self, features: torch.Tensor, rois: torch.Tensor) -> torch.Tensor:
        # The parent would round the boxes to the features' type, and bf16 is not exact to the pixel above 256.
        if features.is_cpu and not torch.jit.is_tracing() and len(rois) and rois.isfinite().all():
            with torch.autocast("cpu", enabled=False):
                pooled = self._weighted_sums(features.float(), rois.detach().float())
        else:
            pooled = super().forward(features.float(), rois)
        return (pooled.contiguous() if features.is_contiguous() else pooled).to(features.dtype)

    def _weighted_sums(self, features: torch.Tensor, rois: torch.Tensor) -> torch.Tensor:
        _, channels, height, width = features.shape
        rows, columns = (self.output_size,) * 2 if isinstance(self.output_size, int) else self.output_size
        left, top, right, bottom = (rois[:, 1:] * self.spatial_scale - 0.5 * self.aligned).T
        down, across = self._bands(top, bottom, rows, height), self._bands(left, right, columns, width)

        # Each cell of the output is a bag of pixels: its band of rows times its band of columns.
        sizes = (down.length[:, :, None] * across.length[:, None, :]).flatten()
        starts, cell = sizes.cumsum(0) - sizes, torch.repeat_interleave(sizes)
        row = cell // columns
        column = row // rows * columns + cell % columns
        place, span = torch.arange(len(cell)) - starts[cell], across.length.flatten()[column]
        y, x = place // span, place % span
        first_row = (down.first + rois[:, :1].long() * height).flatten()
        pixels = (first_row[row] + y) * width + across.first.flatten()[column] + x
        weights = down.weights.flatten(0, 1)[row, y] * across.weights.flatten(0, 1)[column, x]

        table = features.permute(0, 2, 3, 1).reshape(-1, channels).contiguous()
        pooled = functional.embedding_bag(pixels, table, starts, mode="sum", per_sample_weights=weights)
        return pooled.view(len(rois), rows, columns, channels).permute(0, 3, 1, 2)

    def _bands(self, start: torch.Tensor, end: torch.Tensor, bins: int, side: int) -> _Bands:
        step = ((end - start if self.aligned else (end - start).clamp(min=1)) / bins)[:, None, None]
        samples = torch.full_like(step, self.sampling_ratio) if self.sampling_ratio > 0 else step.ceil()
        sample = torch.arange(max(int(samples.max()), 1))
        is_used, samples = sample < samples, samples.clamp(min=1)
        within = (torch.minimum(sample, samples - 1) + 0.5) * step / samples
        at = start[:, None, None] + torch.arange(bins)[:, None] * step + within
        share = (is_used & (at >= -1) & (at <= side)) / samples

        at = at.clamp(0, side - 1)
        before, after, fraction = at.floor().long(), at.ceil().long(), at.frac()
        first = before.amin(2, keepdim=True)
        length = (after - first).amax(2) + 1
        weights = at.new_zeros(*length.shape, int(length.max()))
        weights.scatter_add_(2, before - first, share * (1 - fraction)).scatter_add_(2, after - first, share * fraction)
        return _Bands(first[..., 0], length, weights)
