"""The aligned detector's head. At each point it scores the classes, and says how far the box's four sides are.

A distance is the mean of a distribution over fixed bins (Li et al., "Generalized Focal Loss", 2020), which is learned
faster than a single number.
"""

import math
from itertools import pairwise
from typing import Any

import torch
from detectron2.layers import Conv2d, get_norm
from torch import nn
from torch.nn import functional

BINS = 16
_FIRST_SCORE = 0.01
_FIRST_FALL = 0.35  # from one bin's logit to the next, so that an untrained side is about 1.5 strides away


class Distances:
    """Box deltas as a point's distances to the left, top, right and bottom, in strides."""

    def apply_deltas(self, deltas: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor:
        points, stride = (anchors[:, :2] + anchors[:, 2:]) / 2, anchors[:, 2:3] - anchors[:, :1]
        reach = deltas * stride
        return torch.cat([points - reach[:, :2], points + reach[:, 2:]], 1)


class AlignedHead(nn.Module):
    """A path from fine levels to coarse ones, then a tower for classes and one for boxes on each level.

    The levels share the last layer of each kind of tower.
    """

    bins: torch.Tensor

    def __init__(self, strides: list[int], channels: int, classes: int, depth: int, norm: Any) -> None:
        super().__init__()

        def layer(stride: int = 1) -> nn.Module:
            own_norm = get_norm(norm, channels)
            return Conv2d(channels, channels, 3, stride, padding=1, bias=not norm, norm=own_norm, activation=nn.SiLU())

        def tower(layers: int) -> nn.Module:
            return nn.Sequential(*(layer() for _ in range(layers)))

        self.downsamples = nn.ModuleList(layer(coarse // fine) for fine, coarse in pairwise(strides))
        self.class_towers = nn.ModuleList(tower(depth) for _ in strides)
        # A further layer helps boxes, and is cheap on all but the finest level.
        self.box_towers = nn.ModuleList(tower(depth + (stride > strides[0])) for stride in strides)
        self.cls_score, self.bbox_pred = nn.Conv2d(channels, classes, 1), nn.Conv2d(channels, 4 * BINS, 3, padding=1)
        # Half a stride apart at first and then wider, up to 25 strides: a box of 1,600 pixels at stride 32.
        self.register_buffer("bins", 2.5 * torch.sinh(torch.arange(BINS) / 5), persistent=False)

        first_logit = math.log(_FIRST_SCORE / (1 - _FIRST_SCORE))
        nn.init.normal_(self.cls_score.weight, std=0.01)
        nn.init.normal_(self.bbox_pred.weight, std=0.01)
        self.cls_score.bias = nn.Parameter(torch.full((classes,), first_logit))
        self.bbox_pred.bias = nn.Parameter(-_FIRST_FALL * torch.arange(BINS).repeat(4))

    def forward(self, features: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """For each level, the classes' logits and the four distances, in the layout of RetinaNet's head."""
        logits, sides = self.logits(features)
        return logits, [self.distances(level.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) for level in sides]

    def logits(self, features: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """For each level, the logits of the classes and those of the four sides' bins."""
        levels = [functional.silu(features[0])]
        for downsample, feature in zip(self.downsamples, features[1:], strict=True):
            levels.append(functional.silu(feature) + downsample(levels[-1]))
        classes = [self.cls_score(tower(level)) for tower, level in zip(self.class_towers, levels, strict=True)]
        sides = [self.box_outputs(tower(level)) for tower, level in zip(self.box_towers, levels, strict=True)]
        return classes, sides

    def box_outputs(self, level: torch.Tensor) -> torch.Tensor:
        """The last layer of a box tower."""
        return self.bbox_pred(level)  # type: ignore[no-any-return]

    def distances(self, sides: torch.Tensor) -> torch.Tensor:
        """From the bins' logits (..., 4 * BINS) to the mean of each side's distribution (..., 4)."""
        return torch.stack([(side.float().softmax(-1) * self.bins).sum(-1) for side in sides.split(BINS, -1)], -1)

    def distribution_loss(self, sides: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
        """Cross-entropy towards the two bins around each true distance, shared so that their mean is that distance."""
        distances = distances.clamp(self.bins[0], self.bins[-1])[..., None]
        below = (distances >= self.bins[1:-1]).sum(-1, keepdim=True)
        share = (distances - self.bins[below]) / (self.bins[below + 1] - self.bins[below])
        surprise = -sides.float().unflatten(-1, (4, BINS)).log_softmax(-1)
        return torch.lerp(surprise.gather(-1, below), surprise.gather(-1, below + 1), share).mean((-1, -2))
