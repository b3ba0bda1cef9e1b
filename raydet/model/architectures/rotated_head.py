"""The aligned head, with five more outputs at each point that turn its upright box into the rotated box inside it.

An angle is never regressed as a number, since one box has several angles, and a loss would jump between them. Each
output is the same whichever of its sides a label calls the width:

- The elongation is log(width / height) times the cosine and the sine of twice the angle. It is 0 for a square.
- The tilt is the cosine and the sine of four times the angle, which a square has too.
- The shrinkage is the logarithm of the box's perimeter over that of the upright box around it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from raydet.model.architectures.aligned_head import BINS, AlignedHead
from raydet.utils import rotated

_OUTPUTS = 5
_FIRST_TILT = 0.1  # so that an untrained box is upright


class RotatedHead(AlignedHead):
    """Its box outputs are the bins of the upright box's sides, then the rotation: elongation, tilt and shrinkage."""

    def __init__(self, strides: list[int], channels: int, classes: int, depth: int, norm: Any) -> None:
        super().__init__(strides, channels, classes, depth, norm)
        self.rotation_pred = nn.Conv2d(channels, _OUTPUTS, 3, padding=1)
        nn.init.normal_(self.rotation_pred.weight, std=0.001)
        self.rotation_pred.bias = nn.Parameter(torch.tensor([0, 0, _FIRST_TILT, 0, 0]))

    def box_outputs(self, level: Tensor) -> Tensor:
        return torch.cat([super().box_outputs(level), self.rotation_pred(level)], 1)

    def split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The sides' bins and the rotation, from box outputs (..., value)."""
        return outputs[..., : 4 * BINS], outputs[..., 4 * BINS :].float()


def encode(boxes: Tensor) -> Tensor:
    """What the head should give for these rotated boxes."""
    _, _, width, height, angle = boxes.unbind(-1)
    stretch = (width.clamp(min=1e-3) / height.clamp(min=1e-3)).log()
    elongation = [stretch * (2 * angle).cos(), stretch * (2 * angle).sin()]
    tilt = [(4 * angle).cos(), (4 * angle).sin()]
    return torch.stack([*elongation, *tilt, -(angle.cos().abs() + angle.sin().abs()).log()], -1)


def decode(around: Tensor, rotation: Tensor) -> Tensor:
    """The reverse of `encode`, given the upright box `around` it. Its angle is within 45 degrees of upright."""
    x, y, outer_width, outer_height, _ = rotated.from_upright(around).unbind(-1)
    long_cos, long_sin, tilt_cos, tilt_sin, shrinkage = rotation.unbind(-1)
    # Squared as a complex number, the elongation has four times the angle too. The longer the box, the more it counts.
    cos = tilt_cos + long_cos * long_cos - long_sin * long_sin
    sin = tilt_sin + 2 * long_cos * long_sin
    angle = torch.atan2(sin, torch.where(cos.abs() < 1e-4, torch.full_like(cos, 1e-4), cos)) / 4
    stretch = long_cos * (2 * angle).cos() + long_sin * (2 * angle).sin()
    both_sides = (outer_width + outer_height) * shrinkage.clamp(max=1).exp()
    return torch.stack([x, y, both_sides * stretch.sigmoid(), both_sides * (-stretch).sigmoid(), angle], -1)
