"""Which object each anchor or proposal is trained on, and which of them are sampled."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from raydet.model.losses.batch import Batch
from raydet.model.losses.boxes import centres, iou, pick

# Of objects and anchors, for each image. More objects than that allows are taken in turns, which bounds the memory.
MOST_PAIRS = 2**23
FEWEST_PAIRS = 2**20  # for the whole batch; smaller turns would save little, and cost more operators


def in_turns(batch: Batch, anchors: int) -> Iterator[slice]:
    """The objects, a few of each image at a time. A turn has about the pairs of the two most crowded images."""
    images, objects = batch.classes.shape
    most = max(min(2 * objects // images, MOST_PAIRS // anchors), FEWEST_PAIRS // (images * anchors), 1)
    return (slice(start, start + most) for start in range(0, objects, most))


def best_objects(
    batch: Batch, anchors: int, quality_of: Callable[[slice], torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each anchor, the highest quality and the first object that has it. An image without objects gives -1.

    `quality_of` gives a new (image, object, anchor) tensor for some of the objects.
    """
    best = batch.boxes.new_full((len(batch.boxes), anchors), -1)
    matched = torch.zeros_like(best, dtype=torch.long)
    for objects in in_turns(batch, anchors):
        quality, index = quality_of(objects).masked_fill_(batch.classes[:, objects, None] < 0, -1).max(1)
        matched = torch.where(quality > best, index + objects.start, matched)
        best = torch.maximum(quality, best)
    return best, matched


@torch.no_grad()
def match_by_iou(matcher: Any, candidates: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """As a detectron2 `Matcher`: each candidate's object, and 1 for a positive, 0 for a negative or -1 to ignore.

    The candidates are anchors (anchor, 4), or each image's own proposals (image, proposal, 4).
    """
    count = candidates.shape[-2]
    is_closest = torch.zeros((len(batch.boxes), count), dtype=torch.bool, device=candidates.device)

    def overlaps(objects: slice) -> torch.Tensor:
        quality = iou(batch.boxes[:, objects, None], candidates.unsqueeze(-3))
        if matcher.allow_low_quality_matches:
            highest = quality.amax(2, keepdim=True).masked_fill_(batch.classes[:, objects, None] < 0, 2)
            is_closest.logical_or_((quality == highest).any(1))
        return quality

    best, matched = best_objects(batch, count, overlaps)
    match_labels = torch.full_like(matched, matcher.labels[0])
    for threshold, label in zip(matcher.thresholds[1:-1], matcher.labels[1:], strict=True):
        match_labels.masked_fill_(best >= threshold, label)
    return matched, match_labels.masked_fill_(is_closest, 1)


@torch.no_grad()
def outside_ignored_regions(batch: Batch, candidates: torch.Tensor, match_labels: torch.Tensor) -> torch.Tensor:
    """The match labels, with -1 for each negative that has its centre in an ignored region, or fits one best.

    Those include all that would be positives if the region were an object.
    """
    if batch.ignored is None:
        return match_labels
    x, y = centres(candidates).unsqueeze(-3).unbind(-1)
    is_on_one = torch.zeros_like(match_labels, dtype=torch.bool)
    for regions in batch.ignored.split(max(FEWEST_PAIRS // match_labels.numel(), 1), 1):
        left, top, right, bottom = regions[:, :, None].unbind(-1)
        is_inside = (x >= left) & (x <= right) & (y >= top) & (y <= bottom)
        overlap = iou(regions[:, :, None], candidates.unsqueeze(-3))
        is_on_one |= ((is_inside | (overlap == overlap.amax(2, keepdim=True))) & (overlap > 0)).any(1)
    return match_labels.masked_fill(is_on_one & (match_labels == 0), -1)


def class_labels(batch: Batch, matched: torch.Tensor, match_labels: torch.Tensor, classes: int) -> torch.Tensor:
    """A positive's class, `classes` for the background, and -1 to ignore."""
    return pick(batch.classes, matched).masked_fill_(match_labels == 0, classes).masked_fill_(match_labels < 0, -1)


def draw_priorities(like: torch.Tensor) -> torch.Tensor:
    """All the randomness of sampling: the candidates with the highest draws are taken."""
    return torch.rand(like.shape, device=like.device)


def sample(match_labels: torch.Tensor, count: int, positive_fraction: float) -> tuple[torch.Tensor, torch.Tensor]:
    """As `subsample_labels`: the indices of each image's sample, and their match labels. -1 marks a slot left empty."""
    priorities, available = draw_priorities(match_labels), match_labels.shape[1]
    most_positives = min(int(count * positive_fraction), available)
    drawn, positives = priorities.masked_fill(match_labels != 1, -1).topk(most_positives)
    is_positive = drawn >= 0
    drawn, negatives = priorities.masked_fill(match_labels != 0, -1).topk(min(count, available))
    has_room = torch.arange(drawn.shape[1], device=drawn.device) < count - is_positive.sum(1, keepdim=True)
    is_negative = (drawn >= 0) & has_room
    return torch.cat([positives, negatives], 1), torch.cat([2 * is_positive - 1, is_negative.long() - 1], 1)
