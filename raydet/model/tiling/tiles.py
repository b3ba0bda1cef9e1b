"""Large images with small objects: train on tiles, and predict on overlapping tiles and the whole image."""

import math

import numpy as np
import torch
from detectron2.data import transforms
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from raydet.data.transforms.geometry import Sample, pixels_of
from raydet.job.schema import Tiling
from raydet.model.outputs import completed
from raydet.model.tiling.tile_merge import boxes_in_image, keypoints_in_image, merge_boxes, rotated_in_image

_THINNEST = 64  # as an aspect ratio


def views_of(tiling: Tiling, height: Tensor, width: Tensor) -> Tensor:
    """The fewest evenly spread tiles that overlap by at least `overlap`, and then the whole image if that is wanted.

    Each row is left, top, right and bottom. The sides are tensors, so that a trace does not take them for constants.
    """
    rows = _spans(tiling, height)
    columns = _spans(tiling, width)
    across = columns[None].expand(rows.shape[0], -1, -1)
    down = rows[:, None].expand(-1, columns.shape[0], -1)
    tiles = torch.stack([across[..., 0], down[..., 0], across[..., 1], down[..., 1]], 2).reshape(-1, 4)
    if not tiling.whole_image:
        return tiles
    views = torch.cat([tiles, torch.stack([width * 0, height * 0, width, height])[None]])
    count = torch.as_tensor(0).add(tiles.shape[0])
    return views[torch.arange(count + (count > 1).long())]  # type: ignore[call-overload]


def _spans(tiling: Tiling, side: Tensor) -> Tensor:
    size = side.clamp(max=tiling.size)
    spare = side - size
    # No rounding error may decide a whole number here, since each runtime of an export has its own.
    gaps = (spare.double() / (size.double() * (1 - tiling.overlap)) - 1e-4).ceil().long()
    divisor = gaps.clamp(min=1)
    starts = (2 * torch.arange(gaps + 1) * spare + divisor).div(2 * divisor, rounding_mode="trunc")  # type: ignore[call-overload]
    return torch.stack([starts, starts + size], 1)


def merge(found: list[Instances], views: Tensor, most: int, least_score: float = 0) -> Instances:
    """One detection for each object, from what was `found` in each of the `views`, in the view's own pixels.

    `most` and `least_score` limit the objects. A mask is the union of its parts, and keypoints are the first part's.
    """
    width, height = views[:, 2:].amax(0).tolist()
    sources = [(view, row) for view, instances in enumerate(found) for row in range(len(instances))]
    view_of = torch.tensor([view for view, _ in sources], dtype=torch.long)
    boxes = boxes_in_image(torch.cat([instances.pred_boxes.tensor for instances in found]), views[view_of])
    scores = torch.cat([instances.scores for instances in found]).float()
    labels = torch.cat([instances.pred_classes for instances in found]).long()
    in_views = [instances.pred_obb for instances in found if instances.has("pred_obb")]
    rotated_boxes = rotated_in_image(torch.cat(in_views), views[view_of]) if in_views else None
    merged = merge_boxes(views, view_of, boxes, scores, labels, most, least_score, rotated_boxes)
    objects = Instances(
        (height, width), pred_boxes=Boxes(merged.boxes), scores=merged.scores, pred_classes=merged.labels
    )
    if merged.rotated_boxes is not None:
        objects.pred_obb = merged.rotated_boxes
    if any(instances.has("pred_masks") for instances in found):
        objects.pred_masks = torch.zeros(len(objects), height, width, dtype=torch.bool)
        for part, number in zip(merged.parts.tolist(), merged.object_of_part.tolist(), strict=True):
            view, row = sources[part]
            left, top, right, bottom = views[view].tolist()
            objects.pred_masks[number, top:bottom, left:right] |= found[view].pred_masks[row] > 0.5
        for mask, box in zip(objects.pred_masks, merged.boxes.round().long().tolist(), strict=True):
            _clear_outside(mask, box)
    if keypoints := [instances.pred_keypoints for instances in found if instances.has("pred_keypoints")]:
        objects.pred_keypoints = keypoints_in_image(torch.cat(keypoints), views[view_of])[merged.first_part]
    return objects


def _clear_outside(mask: Tensor, box: list[int]) -> None:
    """A part can reach past the mean of the boxes. In detectron2 and in an export, no mask leaves its box."""
    left, top, right, bottom = box
    mask[:top] = False
    mask[bottom:] = False
    mask[:, :left] = False
    mask[:, right:] = False


class Tiled(nn.Module):
    """A detector for images at their full size. `resize` brings each tile to the inner model's input size."""

    def __init__(
        self, model: nn.Module, tiling: Tiling, resize: list[transforms.Augmentation], most: int, batch_size: int
    ) -> None:
        super().__init__()
        self.model = model
        self._tiling = tiling
        self._most = most
        self._batch_size = batch_size
        self._resize = transforms.AugmentationList(resize)
        self.least_score = 0.0  # of the objects that are worth a mask of the whole image's size

    def forward(self, samples: list[Sample]) -> list[dict[str, Instances]]:
        return [{"instances": self._detect(pixels_of(sample))} for sample in samples]

    def _detect(self, pixels: np.ndarray) -> Instances:
        height, width = pixels.shape[:2]
        views = views_of(self._tiling, torch.tensor(height), torch.tensor(width))
        if len(views) == 1:
            return self._look(pixels, views)[0]
        tile_count = len(views) - int(self._tiling.whole_image)
        batches = list(views[:tile_count].split(self._batch_size))
        if self._tiling.whole_image:
            batches.append(views[tile_count:])  # by itself, since it has another shape
        found = [instances for batch in batches for instances in self._look(pixels, batch)]
        return merge(found, views, self._most, self.least_score)

    def _look(self, pixels: np.ndarray, views: Tensor) -> list[Instances]:
        inputs = []
        for left, top, right, bottom in views.tolist():
            tile = transforms.AugInput(_thick_enough(np.ascontiguousarray(pixels[top:bottom, left:right])))
            self._resize(tile)
            image = torch.from_numpy(tile.image.transpose(2, 0, 1).copy())
            inputs.append({"image": image, "height": bottom - top, "width": right - left})
        return [completed(output["instances"]).to("cpu") for output in self.model(inputs)]


def _thick_enough(pixels: np.ndarray) -> np.ndarray:
    """Resizing would leave a very thin strip no pixel, so its rows or columns are repeated."""
    for axis in (0, 1):
        if pixels.shape[axis] * _THINNEST < pixels.shape[1 - axis]:
            pixels = pixels.repeat(math.ceil(pixels.shape[1 - axis] / pixels.shape[axis] / _THINNEST), axis)
    return pixels
