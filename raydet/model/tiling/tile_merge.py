"""Merges what overlapping tiles and the whole image found into one detection for each object."""

from dataclasses import dataclass
from itertools import combinations

import torch
from detectron2.layers import batched_nms
from detectron2.structures import Boxes, Instances, pairwise_iou

Window = tuple[int, int, int, int]  # left, top, right, bottom
SAME_OBJECT_IOU = 0.5
DUPLICATE_IOU = 0.7
EDGE = 0.015  # a box within this share of a tile's side from a seam counts as cut by it


@dataclass(frozen=True, eq=False)
class _Sighting:
    """One view's detection."""

    view: int
    row: int  # among that view's detections
    box: list[float]  # in the image's pixels
    score: float
    label: int
    is_cut: bool  # by a seam
    is_in_tile: bool


_Matches = dict[_Sighting, list[tuple[_Sighting, float]]]  # each with the IoU by which it agrees


def merge(
    found: list[Instances], views: list[Window], size: tuple[int, int], most: int, least_score: float = 0
) -> Instances:
    """One detection for each object, from those that each view gave in its own pixels.

    Detections in two views are one object if they agree within what both views show. Its box is the mean of the tiles
    that show it whole, or else the hull of its pieces. The whole image counts only for objects that no tile holds.
    """
    by_view = [_sightings(own, view, views, size) for view, own in enumerate(found)]
    objects = [_chosen(group) for group in _groups(_matches(by_view, views))]
    merged = Instances(
        size,
        pred_boxes=Boxes(torch.tensor([_box(parts) for parts in objects])),
        scores=torch.tensor([sum(part.score for part in parts) / len(parts) for parts in objects]),
        pred_classes=torch.tensor([parts[0].label for parts in objects], dtype=torch.long),
    )
    kept = batched_nms(merged.pred_boxes.tensor, merged.scores, merged.pred_classes, DUPLICATE_IOU)[:most]
    kept = kept[merged.scores[kept] >= least_score]
    return _with_shapes(merged[kept], [objects[number] for number in kept.tolist()], found, views)


def _sightings(found: Instances, view: int, views: list[Window], size: tuple[int, int]) -> list[_Sighting]:
    """A view's detections. Of the whole image's, those that fit inside a tile are left to the tiles."""
    image, frames = torch.tensor([0, 0, size[1], size[0]]), torch.tensor(views)
    frame = frames[view]
    boxes, is_tile = found.pred_boxes.tensor + frame[:2].repeat(2), bool((frame != image).any())
    is_cut = (((boxes - frame).abs() < EDGE * (frame[2:] - frame[:2]).repeat(2)) & (frame != image)).any(1)
    columns = (column.tolist() for column in (boxes, found.scores, found.pred_classes, is_cut))
    sightings = [
        _Sighting(view, row, box, score, label, cut, is_tile)
        for row, (box, score, label, cut) in enumerate(zip(*columns, strict=True))
    ]
    if is_tile:
        return sightings
    tiles = frames[(frames != image).any(1)]
    fits_a_tile = ((boxes[:, None, :2] >= tiles[:, :2]) & (boxes[:, None, 2:] <= tiles[:, 2:])).all(2).any(1)
    return [own for own in sightings if not fits_a_tile[own.row]]


def _matches(by_view: list[list[_Sighting]], views: list[Window]) -> _Matches:
    """For each sighting, those of its class in other views that agree with it within the region that both show."""
    matches: _Matches = {own: [] for sightings in by_view for own in sightings}
    boxes = [torch.tensor([own.box for own in sightings]).view(-1, 4) for sightings in by_view]

    def within(view: int, region: list[int]) -> tuple[list[_Sighting], Boxes]:
        clipped = Boxes(boxes[view].clamp(torch.tensor(region[:2] * 2), torch.tensor(region[2:] * 2)))
        rows = clipped.nonempty().nonzero()[:, 0]
        return [by_view[view][row] for row in rows.tolist()], clipped[rows]

    for one, other in combinations(range(len(views)), 2):
        region = [*map(max, views[one][:2], views[other][:2]), *map(min, views[one][2:], views[other][2:])]
        if region[0] >= region[2] or region[1] >= region[3]:
            continue
        (firsts, first_boxes), (seconds, second_boxes) = within(one, region), within(other, region)
        overlaps = pairwise_iou(first_boxes, second_boxes)
        agrees = overlaps > SAME_OBJECT_IOU
        for (row, column), overlap in zip(agrees.nonzero().tolist(), overlaps[agrees].tolist(), strict=True):
            if firsts[row].label == seconds[column].label:
                matches[firsts[row]].append((seconds[column], overlap))
                matches[seconds[column]].append((firsts[row], overlap))
    return matches


def _groups(matches: _Matches) -> list[list[_Sighting]]:
    """Each object's sightings, led by the best.

    A group has at most one sighting from each view, and grows from piece to piece only until a tile shows the object
    whole. Without those two limits, a row of touching objects would become one.
    """
    groups, taken = [], set()
    for leader in sorted(matches, key=lambda own: -own.score):
        if leader in taken:
            continue
        group, followed = [leader], set()
        while waiting := [own for own in _whole_in_tiles(group)[:1] or group if own not in followed]:
            followed.add(waiting[0])
            for match, _ in sorted(matches[waiting[0]], key=lambda pair: -pair[0].score * pair[1] ** 2):
                if match not in taken and all(match.view != own.view for own in group):
                    group.append(match)
        taken.update(group)
        groups.append(group)
    return groups


def _whole_in_tiles(sightings: list[_Sighting]) -> list[_Sighting]:
    return [own for own in sightings if own.is_in_tile and not own.is_cut]


def _chosen(group: list[_Sighting]) -> list[_Sighting]:
    """The sightings that give the object its box and score: either all whole, or all pieces."""
    sure = [own for own in group if own.score >= group[0].score / 2]
    whole, pieces = [own for own in sure if not own.is_cut], [own for own in sure if own.is_cut]
    return _whole_in_tiles(sure) or (pieces if len(pieces) > 1 or not whole else whole)


def _box(parts: list[_Sighting]) -> list[float]:
    lefts, tops, rights, bottoms = sides = list(zip(*(part.box for part in parts), strict=True))
    if parts[0].is_cut:
        return [min(lefts), min(tops), max(rights), max(bottoms)]
    return [sum(side) / len(parts) for side in sides]


def _with_shapes(
    merged: Instances, objects: list[list[_Sighting]], found: list[Instances], views: list[Window]
) -> Instances:
    """A mask is the union of its parts, within the merged box. Keypoints are those of the first part."""
    if any(own.has("pred_masks") for own in found):
        merged.pred_masks = torch.zeros(len(merged), *merged.image_size, dtype=torch.bool)
        boxes = merged.pred_boxes.tensor.round().long().tolist()
        for mask, box, parts in zip(merged.pred_masks, boxes, objects, strict=True):
            for part in parts:
                left, top, right, bottom = views[part.view]
                mask[top:bottom, left:right] |= found[part.view].pred_masks[part.row] > 0.5
            _clear_outside(mask, box)
    firsts = [parts[0] for parts in objects]
    if firsts and found[firsts[0].view].has("pred_keypoints"):
        merged.pred_keypoints = torch.stack(
            [found[own.view].pred_keypoints[own.row] + torch.tensor([*views[own.view][:2], 0]) for own in firsts]
        )
    return merged


def _clear_outside(mask: torch.Tensor, box: list[int]) -> None:
    """A part can reach past the mean of the boxes. In detectron2 and in an export, no mask leaves its box."""
    left, top, right, bottom = box
    mask[:top] = False
    mask[bottom:] = False
    mask[:, :left] = False
    mask[:, right:] = False
