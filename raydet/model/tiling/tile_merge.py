"""Merges what overlapping tiles and the whole image found into one detection for each object.

Prediction calls `merge_boxes`, and an export traces it. So it takes no size or value out of a tensor, except in the two
loops, which TorchScript compiles. A view is a tile or the whole image, as left, top, right and bottom.
"""

from typing import NamedTuple

import torch
from detectron2.layers import batched_nms
from torch import Tensor
from torch.nn import functional

from raydet.model.tiling import rotated_merge
from raydet.utils import rotated
from raydet.utils.rotated import untied

_SAME_OBJECT_IOU = 0.5
_DUPLICATE_IOU = 0.7
_EDGE = 0.015  # a box within this share of a tile's side from a seam counts as cut by it


class Merged(NamedTuple):
    """The objects, best first, and the detections that they were made from, which are called their parts."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    first_part: Tensor  # of each object, as a row among the detections
    parts: Tensor  # the rows of all parts
    object_of_part: Tensor
    rotated_boxes: Tensor | None


def merge_boxes(
    views: Tensor,
    view_of: Tensor,
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor,
    most: int,
    least_score: float,
    rotated_boxes: Tensor | None = None,
) -> Merged:
    """Detections in two views are one object if they agree within what both views show.

    Its box is the mean of the tiles that show it whole, or else the hull of its pieces. The whole image counts only
    for objects that no tile holds.

    Args:
        views: The tiles, and then the whole image if it was looked at.
        view_of: The view of each detection, in rising order.
        boxes: The detections' boxes, in the image's pixels.
        scores: Their scores.
        labels: Their classes.
        most: How many objects to keep.
        least_score: The lowest score of an object that is kept.
        rotated_boxes: Theirs, if they have any. Those then decide what agrees, and an object gets its best part's, or
            else the one at that angle around its pieces.
    """
    frames = views.float()
    is_seam = frames != torch.cat([torch.zeros(2), frames[:, 2:].amax(0)])
    is_tile = is_seam.any(1)
    is_inside = (boxes[:, None, :2] >= frames[:, :2]) & (boxes[:, None, 2:] <= frames[:, 2:])
    is_left_to_tiles = (is_inside.all(2) & is_tile).any(1) & ~is_tile[view_of]
    rows = _where(~is_left_to_tiles)
    view_of, boxes, scores, labels = (column[rows] for column in (view_of, boxes, scores, labels))

    frame = frames[view_of]
    is_near_an_edge = (boxes - frame).abs() < _EDGE * (frame[:, 2:] - frame[:, :2]).repeat(1, 2)
    is_cut = (is_near_an_edge & is_seam[view_of]).any(1)
    is_whole_in_tile = is_tile[view_of] & ~is_cut
    if rotated_boxes is None:
        matches = _matches(frames, view_of, boxes, scores, labels, _SAME_OBJECT_IOU)
    else:
        rotated_boxes = rotated_boxes.index_select(0, rows)
        touching, ends = _matches(frames, view_of, boxes, scores, labels, 0.0)
        matches = rotated_merge.agreeing(frame, rotated_boxes, touching, ends, _SAME_OBJECT_IOU)
    members, group = _group(scores, view_of, is_whole_in_tile, *matches)
    chosen = _where(_is_chosen(group, scores[members], is_cut[members], is_whole_in_tile[members]))
    parts = members[chosen]
    group = group[chosen]

    firsts = parts[_where(_starts_a_group(group))]
    terms = torch.cat([boxes, scores[:, None], torch.ones_like(scores)[:, None]], 1).double()
    sums = reduce_rows(terms[parts], group, torch.zeros_like(terms[firsts]), "sum")
    means = (sums[:, :5] / sums[:, 5:]).float()
    merged_scores, is_in_pieces = means[:, 4], is_cut[firsts][:, None]
    if rotated_boxes is None:
        merged_boxes = torch.where(is_in_pieces, _hulls(boxes[parts], group), means[:, :4])
        kept = batched_nms(merged_boxes, merged_scores, labels[firsts], _DUPLICATE_IOU)[:most]
    else:
        leaders = rotated_boxes[firsts]
        extents = _hulls(rotated_merge.extents(rotated_boxes[parts], leaders[group]), group)
        rotated_boxes = torch.where(is_in_pieces, rotated.with_extent(leaders, extents), leaders)
        merged_boxes = torch.minimum(rotated.upright(rotated_boxes).clamp(min=0), frames[:, 2:].amax(0).repeat(2))
        kept = rotated.nms(rotated_boxes, merged_scores, labels[firsts], _DUPLICATE_IOU)[:most]
    kept = kept[_where(merged_scores[kept] >= least_score)]
    object_of = torch.full_like(firsts, -1).scatter(0, kept, torch.arange(kept.shape[0]))[group]
    of_kept = _where(object_of >= 0)
    return Merged(
        boxes=merged_boxes.index_select(0, kept),
        scores=merged_scores[kept],
        labels=labels[firsts][kept],
        first_part=rows[firsts][kept],
        parts=rows[parts][of_kept],
        object_of_part=object_of[of_kept],
        rotated_boxes=None if rotated_boxes is None else rotated_boxes.index_select(0, kept),
    )


def _hulls(boxes: Tensor, group: Tensor) -> Tensor:
    """The box around those of each group."""
    firsts = boxes[_where(_starts_a_group(group))]
    starts = reduce_rows(boxes[:, :2], group, firsts[:, :2], "amin")
    return torch.cat([starts, reduce_rows(boxes[:, 2:], group, firsts[:, 2:], "amax")], 1)


def boxes_in_image(boxes: Tensor, views: Tensor) -> Tensor:
    """Moves each box from the pixels of its view, in the same row of `views`, to those of the image."""
    return boxes + views[:, :2].float().repeat(1, 2)


def keypoints_in_image(keypoints: Tensor, views: Tensor) -> Tensor:
    """As `boxes_in_image`, for keypoints of shape (detections, keypoints, 3)."""
    return keypoints + functional.pad(views[:, :2].float(), (0, 1))[:, None]


def rotated_in_image(boxes: Tensor, views: Tensor) -> Tensor:
    """As `boxes_in_image`, for rotated ones."""
    return boxes + functional.pad(views[:, :2].float(), (0, 3))


def _where(condition: Tensor) -> Tensor:
    return condition.nonzero()[:, 0]


def reduce_rows(values: Tensor, group: Tensor, start: Tensor, how: str) -> Tensor:
    """Reduces each row of `values` into the row of `start` that `group` names. `how` is as for `scatter_reduce`."""
    width = int(values.shape[1])
    places = group[:, None] * width + torch.arange(width)  # flat, or onnxruntime warns at each call
    return start.flatten().scatter_reduce(0, places.flatten(), values.flatten(), how).reshape(-1, width)


def _shared_area(boxes: Tensor, others: Tensor) -> Tensor:
    starts = torch.maximum(boxes[:, None, :2], others[None, :, :2])
    ends = torch.minimum(boxes[:, None, 2:], others[None, :, 2:])
    sides = (ends - starts).clamp(min=0.0)
    return sides[:, :, 0] * sides[:, :, 1]


@torch.jit.script_if_tracing
def _matches(
    frames: Tensor, view_of: Tensor, boxes: Tensor, scores: Tensor, labels: Tensor, least_iou: float
) -> tuple[Tensor, Tensor]:
    """For each detection, those of its class in other views that agree with it within the region that both show.

    Returns all these lists in one, each with its best fit first, and the place at which each ends.
    """
    shown = torch.cat([torch.maximum(boxes, frames[view_of])[:, :2], torch.minimum(boxes, frames[view_of])[:, 2:]], 1)
    matches = view_of[:0]
    counts = view_of[:0]
    for view in range(frames.shape[0]):
        own = _where(view_of == view)
        area_here = _shared_area(shown, frames[view : view + 1])[:, 0]
        others = _where((view_of != view) & (area_here > 0))
        if own.shape[0] * others.shape[0] == 0:  # a runtime cannot reduce over nothing
            counts = torch.cat([counts, torch.zeros_like(own)])
        else:
            shared = _shared_area(shown[own], shown[others])
            iou = shared / (_shared_area(shown[own], frames[view_of[others]]) + area_here[others] - shared)
            agrees = (iou > least_iou) & (labels[own][:, None] == labels[others])
            fit = untied(scores[others]) * (iou.double() * iou.double())
            fit, order = torch.where(agrees, fit, -torch.ones_like(fit)).sort(dim=1, descending=True)
            matches = torch.cat([matches, others[order.flatten()[_where(fit.flatten() >= 0)]]])
            counts = torch.cat([counts, agrees.long().sum(1)])
    return matches, counts.cumsum(0)


def _group(
    scores: Tensor, view_of: Tensor, is_whole_in_tile: Tensor, matches: Tensor, ends: Tensor
) -> tuple[Tensor, Tensor]:
    """All detections, group by group with each group's best first, and the number of each one's group."""
    columns = (
        untied(scores).argsort(descending=True),
        view_of,
        is_whole_in_tile.long(),
        matches,
        functional.pad(ends, (1, 0)),
        torch.zeros_like(view_of),
        torch.full_like(view_of, -1),
    )
    if torch.jit.is_tracing():
        members, group_of = _grow_groups(*columns)
    else:  # lists are indexed alike, and many times faster
        lists = _grow_groups(*(column.tolist() for column in columns))
        members, group_of = torch.tensor(lists, dtype=torch.long)
    return members, group_of[members]


@torch.jit.script_if_tracing
def _grow_groups(
    best_first: Tensor,
    view_of: Tensor,
    is_whole_in_tile: Tensor,
    matches: Tensor,
    bounds: Tensor,
    members: Tensor,
    group_of: Tensor,
) -> tuple[Tensor, Tensor]:
    """Fills in `members` and `group_of`. The best detection that is left leads a group, which takes its matches.

    A group has at most one detection from each view, and grows from piece to piece only until a tile shows the object
    whole. Without those two limits, a row of touching objects would become one.
    """
    group = 0
    end = 0  # among `members`, as are the other places
    for rank in range(len(best_first)):
        leader = int(best_first[rank])
        if int(group_of[leader]) < 0:
            start = end
            members[end] = leader
            group_of[leader] = group
            end += 1
            place = start
            while place < end:
                followed = int(members[place])
                is_last = False
                for other in range(place, end):
                    if not is_last and int(is_whole_in_tile[int(members[other])]) == 1:
                        followed = int(members[other])
                        is_last = True
                for entry in range(int(bounds[followed]), int(bounds[followed + 1])):
                    match = int(matches[entry])
                    is_free = int(group_of[match]) < 0
                    for other in range(start, end):
                        is_free = is_free and int(view_of[int(members[other])]) != int(view_of[match])
                    if is_free:
                        members[end] = match
                        group_of[match] = group
                        end += 1
                place = end if is_last else place + 1
            group += 1
    return members, group_of


def _starts_a_group(group: Tensor) -> Tensor:
    return group != functional.pad(group, (1, 0), value=-1)[:-1]


def _is_chosen(group: Tensor, scores: Tensor, is_cut: Tensor, is_whole_in_tile: Tensor) -> Tensor:
    """Whether each member gives its object the box and the score. Those that do are all whole, or all pieces."""

    def count_in_group(condition: Tensor) -> Tensor:
        return torch.zeros_like(group).scatter_add(0, group, condition.long())[group]

    is_sure = scores >= scores[_where(_starts_a_group(group))][group] / 2
    is_whole = is_sure & ~is_cut
    is_piece = is_sure & is_cut
    has_tile = count_in_group(is_sure & is_whole_in_tile) > 0
    takes_pieces = ~has_tile & ((count_in_group(is_piece) > 1) | (count_in_group(is_whole) == 0))
    return (is_sure & is_whole_in_tile) | (is_piece & takes_pieces) | (is_whole & ~has_tile & ~takes_pieces)
