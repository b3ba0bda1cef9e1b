"""The geometry of rotated boxes, in plain torch: it runs on any device, has gradients, and can be exported.

A rotated box is its centre's x and y, its width and height, and its angle in radians, clockwise as seen in the image.
An upright box is left, top, right and bottom. The functions take any leading dimensions, which broadcast.
"""

import math

import torch
from torch import Tensor

_TINY = 1e-9
_ROWS_AT_ONCE = 512  # in the search for close pairs, which bounds its memory


def from_upright(boxes: Tensor) -> Tensor:
    """The same boxes, with an angle of 0."""
    start, end = boxes[..., :2], boxes[..., 2:]
    return torch.cat([(start + end) / 2, end - start, torch.zeros_like(start[..., :1])], -1)


def upright(boxes: Tensor) -> Tensor:
    """The upright box around each."""
    x, y, width, height, angle = boxes.unbind(-1)
    cos, sin = angle.cos().abs(), angle.sin().abs()
    reach_x = (width * cos + height * sin) / 2
    reach_y = (width * sin + height * cos) / 2
    return torch.stack([x - reach_x, y - reach_y, x + reach_x, y + reach_y], -1)


def area(boxes: Tensor) -> Tensor:
    """Width times height."""
    return boxes[..., 2] * boxes[..., 3]


def turned(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Points, turned clockwise about the origin."""
    cos, sin = angle.cos(), angle.sin()
    return x * cos - y * sin, x * sin + y * cos


def in_frame_of(boxes: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """How far points are from a box's centre, along its width and along its height."""
    return turned(x - boxes[..., 0], y - boxes[..., 1], -boxes[..., 4])


def corners(boxes: Tensor) -> Tensor:
    """As (..., 4, 2), clockwise from the one that is at the top left at an angle of 0."""
    x, y, width, height, angle = (column.unsqueeze(-1) for column in boxes.unbind(-1))
    along = torch.cat([-width, width, width, -width], -1) / 2
    across = torch.cat([-height, -height, height, height], -1) / 2
    right, down = turned(along, across, angle)
    return torch.stack([x + right, y + down], -1)


def from_corners(points: Tensor) -> Tensor:
    """The box for the corners of a parallelogram, which is what an uneven resize makes of a box.

    It keeps the centre, the area and the longer side. Its angle is within 45 degrees of upright.
    """
    first, second, third, _ = points.unbind(-2)
    one, other = second - first, third - second
    is_longer = (one * one).sum(-1, keepdim=True) >= (other * other).sum(-1, keepdim=True)
    right, down = torch.where(is_longer, one, other).unbind(-1)
    length = (right * right + down * down).sqrt().clamp(min=_TINY)
    breadth = (one[..., 0] * other[..., 1] - one[..., 1] * other[..., 0]).abs() / length
    is_flat = right.abs() >= down.abs()
    rise, run = torch.where(is_flat, down, -right), torch.where(is_flat, right, down)
    x, y = ((first + third) / 2).unbind(-1)
    width, height = torch.where(is_flat, length, breadth), torch.where(is_flat, breadth, length)
    return torch.stack([x, y, width, height, (rise / _not_zero(run)).atan()], -1)


def scaled(boxes: Tensor, scale: Tensor) -> Tensor:
    """In an image that was resized by `scale` in x and y."""
    return from_corners(corners(boxes) * scale)


def with_extent(boxes: Tensor, extent: Tensor) -> Tensor:
    """Boxes at the same angles, each given as an upright box in the frame of the old one."""
    along, across, width, height, _ = from_upright(extent).unbind(-1)
    right, down = turned(along, across, boxes[..., 4])
    return torch.stack([boxes[..., 0] + right, boxes[..., 1] + down, width, height, boxes[..., 4]], -1)


def from_detectron2(boxes: Tensor) -> Tensor:
    """From `XYWHA_ABS`, whose angle is in degrees, anticlockwise."""
    return torch.cat([boxes[..., :4], boxes[..., 4:] * (-math.pi / 180)], -1)


def to_detectron2(boxes: Tensor) -> Tensor:
    """The reverse of `from_detectron2`."""
    return torch.cat([boxes[..., :4], boxes[..., 4:] * (-180 / math.pi)], -1)


def intersection_area(first: Tensor, second: Tensor) -> Tensor:
    """The exact area of each pair's intersection.

    In a frame where the second box is the square from -1 to 1, clamping the first one's outline to that square gives
    the intersection's outline. The area within an outline is the integral of x dy along it.
    """
    along, across = in_frame_of(second, first[..., 0], first[..., 1])
    angle = first[..., 4] - second[..., 4]
    relative = torch.stack([along, across, first[..., 2].expand_as(angle), first[..., 3].expand_as(angle), angle], -1)
    x, y = (2 * corners(relative) / second[..., 2:4].unsqueeze(-2).clamp(min=_TINY)).unbind(-1)
    next_x, next_y = (torch.cat([values[..., 1:], values[..., :1]], -1) for values in (x, y))

    # Only the part of an edge that is level with the square has any dy.
    start_y, end_y = y.clamp(-1, 1), next_y.clamp(-1, 1)
    rise = _not_zero(next_y - y)
    start_x = x + (next_x - x) * ((start_y - y) / rise).clamp(0, 1)
    end_x = x + (next_x - x) * ((end_y - y) / rise).clamp(0, 1)
    in_square = (_mean_clamped(start_x, end_x) * (end_y - start_y)).sum(-1)
    return in_square.clamp(min=0) * area(second) / 4


def iou(first: Tensor, second: Tensor) -> Tensor:
    """The exact intersection over union of each pair."""
    shared = intersection_area(first, second)
    return shared / (area(first) + area(second) - shared).clamp(min=_TINY)


def _not_zero(values: Tensor) -> Tensor:
    return torch.where(values.abs() < _TINY, torch.full_like(values, _TINY), values)


def _mean_clamped(start: Tensor, end: Tensor) -> Tensor:
    """The mean of a value that runs evenly from `start` to `end`, and is clamped to between -1 and 1."""
    low, high = torch.minimum(start, end), torch.maximum(start, end)
    clamped_low, clamped_high = low.clamp(-1, 1), high.clamp(-1, 1)
    length = (high - low).clamp(min=_TINY)
    share_below = ((clamped_low - low) / length).clamp(0, 1)
    share_above = ((high - clamped_high) / length).clamp(0, 1)
    return (clamped_low + clamped_high + (share_above - share_below) * (clamped_high - clamped_low)) / 2


def nms(boxes: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """The rows that greedy NMS keeps of each class, best first. Of equal scores, the earlier wins."""
    earlier, later = _close_pairs(upright(boxes), area(boxes), labels, threshold / (1 + threshold))
    duplicates = (iou(boxes.index_select(0, earlier), boxes.index_select(0, later)) > threshold).nonzero()[:, 0]
    earlier, later = earlier[duplicates], later[duplicates]
    earlier_wins = scores[earlier] >= scores[later]
    better, worse = torch.where(earlier_wins, earlier, later), torch.where(earlier_wins, later, earlier)
    kept = _survivors(better, worse, torch.ones_like(labels).long()).nonzero()[:, 0]
    return kept[untied(scores[kept]).argsort(descending=True)]


def untied(scores: Tensor) -> Tensor:
    """Of equal scores, the earlier becomes a trifle higher. A stable sort cannot be exported."""
    return scores.double() * (1 - torch.arange(scores.shape[0], device=scores.device).double() * 2.0**-50)


@torch.jit.script_if_tracing
def _close_pairs(
    around: Tensor, areas: Tensor, labels: Tensor, least_share: float, at_once: int = _ROWS_AT_ONCE
) -> tuple[Tensor, Tensor]:
    """The pairs of one class whose upright boxes share at least so much of both areas together, earlier row first."""
    rows = torch.arange(labels.shape[0], device=labels.device)
    earlier, later = rows[:0], rows[:0]
    for turn in range((labels.shape[0] + at_once - 1) // at_once):
        start = turn * at_once
        some, rest = around[start : start + at_once], around[start:]
        width = torch.minimum(some[:, 2:3], rest[:, 2]) - torch.maximum(some[:, 0:1], rest[:, 0])
        height = torch.minimum(some[:, 3:4], rest[:, 3]) - torch.maximum(some[:, 1:2], rest[:, 1])
        needed = least_share * (areas[start : start + at_once].unsqueeze(1) + areas[start:])
        is_close = width.clamp(min=0.0) * height >= needed
        is_close = is_close & (labels[start : start + at_once].unsqueeze(1) == labels[start:])
        is_close = is_close & (rows[start : start + at_once].unsqueeze(1) < rows[start:])
        pairs = is_close.nonzero() + start
        earlier, later = torch.cat([earlier, pairs[:, 0]]), torch.cat([later, pairs[:, 1]])
    return earlier, later


@torch.jit.script_if_tracing
def _survivors(better: Tensor, worse: Tensor, is_kept: Tensor) -> Tensor:
    """A box is kept unless a kept one is its better duplicate. Repeating that until nothing changes is greedy NMS."""
    changes = 1
    while changes > 0:
        is_kept_now = (torch.zeros_like(is_kept).scatter_add(0, worse, is_kept[better]) == 0).long()
        changes = (is_kept_now != is_kept).nonzero().shape[0]
        is_kept = is_kept_now
    return is_kept
