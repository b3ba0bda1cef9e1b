"""What `tile_merge.py` needs to compare and join rotated boxes. An export traces it too."""

import torch
from torch import Tensor
from torch.nn import functional

from raydet.utils import rotated


def agreeing(frames: Tensor, boxes: Tensor, matches: Tensor, ends: Tensor, least_iou: float) -> tuple[Tensor, Tensor]:
    """Of each detection's `matches`, those whose rotated box agrees with its own within what both views show.

    `frames` has each detection's view. The lists of matches come and go as one, with the place at which each ends.
    """
    lists_ending_at = functional.pad(torch.zeros_like(matches), (0, 1)).scatter_add(0, ends, torch.ones_like(ends))
    owners = lists_ending_at.cumsum(0)[:-1]
    own, other = boxes.index_select(0, owners), boxes.index_select(0, matches)
    own_frame, other_frame = frames.index_select(0, owners), frames.index_select(0, matches)
    start = torch.maximum(own_frame, other_frame)[:, :2]
    end = torch.minimum(own_frame, other_frame)[:, 2:]
    in_both = rotated.from_upright(torch.cat([start, end], 1))
    shared = rotated.intersection_area(own, other)
    union = rotated.intersection_area(own, in_both) + rotated.intersection_area(other, in_both) - shared
    agrees = (shared > least_iou * union) & (shared > 0)
    return matches[agrees.nonzero()[:, 0]], functional.pad(agrees.long().cumsum(0), (1, 0))[ends]


def extents(parts: Tensor, leaders: Tensor) -> Tensor:
    """The upright box around each part, in the frame of the rotated box that leads its object."""
    along, across = rotated.in_frame_of(leaders, parts[:, 0], parts[:, 1])
    return rotated.upright(torch.stack([along, across, parts[:, 2], parts[:, 3], parts[:, 4] - leaders[:, 4]], 1))
