"""Large images with small objects: train on tiles, predict on overlapping tiles and the whole image, and merge."""

import math
from itertools import batched, product
from typing import Any

import numpy as np
import torch
from detectron2.data import transforms
from detectron2.layers import batched_nms
from detectron2.structures import Boxes, BoxMode, Instances
from torch import nn

from raydet.data.geometry import LEAST_VISIBLE, Sample, pixels_of
from raydet.job.schema import Tiling
from raydet.model.batched.boxes import iou
from raydet.model.outputs import completed

Window = tuple[int, int, int, int]  # left, top, right, bottom
_WHOLE_IMAGE_CHANCE = 0.1  # in training, so that the model also knows the scale of the whole image
_AROUND_AN_OBJECT_CHANCE = 0.8  # or most tiles of a sparse image would be empty
_SAME_OBJECT_IOU = 0.5
_DUPLICATE_IOU = 0.7
_EDGE = 0.015  # a box within this share of a tile's side from a seam counts as cut by it


def random_tile(tiling: Tiling, record: Sample) -> Any:
    """The crop to train on. Objects of which it shows too little are taken out of the record."""
    sides = np.array([record["width"], record["height"]])
    if tiling.whole_image and np.random.random() < _WHOLE_IMAGE_CHANCE:
        return transforms.NoOpTransform()
    annotations, extent = record.get("annotations", []), np.minimum(sides, tiling.size)
    boxes = np.array([BoxMode.convert(own["bbox"], own["bbox_mode"], BoxMode.XYXY_ABS) for own in annotations])
    start = np.random.random(2) * (sides - extent + 1)
    if len(boxes) and np.random.random() < _AROUND_AN_OBJECT_CHANCE:
        start = boxes[np.random.randint(len(boxes))].reshape(2, 2).mean(0) - np.random.random(2) * extent
    start = start.clip(0, sides - extent).astype(int)
    corners = boxes.reshape(-1, 2, 2)
    shown, whole = (np.diff(own, axis=1).prod((1, 2)) for own in (corners.clip(start, start + extent), corners))
    record["annotations"] = [
        own for own, is_so in zip(annotations, shown >= LEAST_VISIBLE * whole, strict=True) if is_so
    ]
    return transforms.CropTransform(*start.tolist(), *extent.tolist())


def windows(tiling: Tiling, height: int, width: int) -> list[Window]:
    """The fewest evenly spread tiles that overlap by at least `overlap`."""

    def spans(side: int) -> list[tuple[int, int]]:
        size = min(tiling.size, side)
        count = math.ceil((side - size) / (size * (1 - tiling.overlap))) + 1
        return [(start, start + size) for start in np.linspace(0, side - size, count).round().astype(int).tolist()]

    return [(left, top, right, bottom) for (top, bottom), (left, right) in product(spans(height), spans(width))]


class Tiled(nn.Module):
    """A detector for images at their full size. `resize` brings each tile to the inner model's input size."""

    def __init__(self, model: nn.Module, tiling: Tiling, resize: list[Any], most: int, batch_size: int) -> None:
        super().__init__()
        self.model, self._tiling, self._most, self._batch_size = model, tiling, most, batch_size
        self._resize = transforms.AugmentationList(resize)

    def forward(self, samples: list[Sample]) -> list[dict[str, Instances]]:
        return [{"instances": self._detect(pixels_of(sample))} for sample in samples]

    def _detect(self, pixels: np.ndarray) -> Instances:
        height, width = pixels.shape[:2]
        views = windows(self._tiling, height, width)
        found = [own for some in batched(views, self._batch_size) for own in self._look(pixels, some)]
        if len(views) == 1:
            return found[0]
        if self._tiling.whole_image:
            views.append((0, 0, width, height))
            found += self._look(pixels, views[-1:])
        return merge(found, views, (height, width), self._most)

    def _look(self, pixels: np.ndarray, views: Any) -> list[Instances]:
        inputs = []
        for left, top, right, bottom in views:
            tile = transforms.AugInput(np.ascontiguousarray(pixels[top:bottom, left:right]))
            self._resize(tile)
            image = torch.from_numpy(tile.image.transpose(2, 0, 1).copy())
            inputs.append({"image": image, "height": bottom - top, "width": right - left})
        return [completed(output["instances"]).to("cpu") for output in self.model(inputs)]


def merge(found: list[Instances], views: list[Window], size: tuple[int, int], most: int) -> Instances:
    """One detection for each object, from those that each view gave in its own pixels.

    Detections in two views are one object if they agree within what both views show. Its box is that of a tile which
    shows it whole, or else the hull of its pieces. The whole image counts only for objects that no tile holds.
    """
    image = torch.tensor([0, 0, size[1], size[0]])
    origins = [(view, row) for view, own in enumerate(found) for row in range(len(own))]
    all_frames = torch.tensor(views).float()
    frames = all_frames[[view for view, _ in origins]]
    boxes = torch.cat([own.pred_boxes.tensor for own in found]) + frames[:, :2].repeat(1, 2)
    scores, classes = (torch.cat([own.get(name) for own in found]) for name in ("scores", "pred_classes"))
    margins = _EDGE * (frames[:, 2:] - frames[:, :2]).repeat(1, 2)
    is_cut = (((boxes - frames).abs() < margins) & (frames != image)).any(1)
    tiles, is_from_whole = all_frames[(all_frames != image).any(1)], (frames == image).all(1)
    fits_a_tile = ((boxes[:, None, :2] >= tiles[:, :2]) & (boxes[:, None, 2:] <= tiles[:, 2:])).all(2).any(1)
    is_free = ~(is_from_whole & fits_a_tile)

    groups: list[tuple[float, torch.Tensor, list[int]]] = []
    for leader in scores.argsort(descending=True, stable=True).tolist():
        if not is_free[leader] or len(groups) == 2 * most:
            continue
        is_free[leader] = False
        members = [leader]
        for member in members:  # it grows, as one piece leads to the next
            others = (is_free & (classes == classes[leader]) & (frames != frames[member]).any(1)).nonzero()[:, 0]
            same = others[_agreement(boxes, frames, member, others) > _SAME_OBJECT_IOU]
            is_free[same] = False
            members += same[scores[same].argsort(descending=True, stable=True)].tolist()
        sure = [member for member in members if scores[member] >= scores[leader] / 2]
        whole = [member for member in sure if not is_cut[member]]
        pieces = [member for member in sure if is_cut[member]]
        parts = [member for member in whole if not is_from_whole[member]][:1] or (
            pieces if pieces[1:] else whole[:1] or pieces
        )
        groups.append((float(scores[leader]), torch.cat([boxes[parts, :2].amin(0), boxes[parts, 2:].amax(0)]), parts))

    merged = Instances(
        size,
        pred_boxes=Boxes(torch.stack([box for _, box, _ in groups]) if groups else torch.zeros(0, 4)),
        scores=torch.tensor([score for score, _, _ in groups]),
        pred_classes=classes[[parts[0] for _, _, parts in groups]],
    )
    kept = batched_nms(merged.pred_boxes.tensor, merged.scores, merged.pred_classes, _DUPLICATE_IOU)[:most]
    sources = [[origins[part] for part in groups[number][2]] for number in kept.tolist()]
    return _with_shapes(merged[kept], sources, found, views)


def _agreement(boxes: torch.Tensor, frames: torch.Tensor, one: int, others: torch.Tensor) -> torch.Tensor:
    """The IoU of one box with each of the others, within the region that both of their views show."""
    low = frames[others, :2].maximum(frames[one, :2]).repeat(1, 2)
    high = frames[others, 2:].minimum(frames[one, 2:]).repeat(1, 2).maximum(low)
    return iou(boxes[one].clamp(low, high), boxes[others].clamp(low, high))


def _with_shapes(
    merged: Instances, sources: list[list[tuple[int, int]]], found: list[Instances], views: list[Window]
) -> Instances:
    """A mask is the union of its pieces. Keypoints are those of the first piece."""
    if any(own.has("pred_masks") for own in found):
        merged.pred_masks = torch.zeros(len(merged), *merged.image_size, dtype=torch.bool)
        for mask, parts in zip(merged.pred_masks, sources, strict=True):
            for view, row in parts:
                left, top, right, bottom = views[view]
                mask[top:bottom, left:right] |= found[view].pred_masks[row] > 0.5
    if sources and found[sources[0][0][0]].has("pred_keypoints"):
        firsts = (parts[0] for parts in sources)
        merged.pred_keypoints = torch.stack(
            [found[view].pred_keypoints[row] + torch.tensor([*views[view][:2], 0]) for view, row in firsts]
        )
    return merged
