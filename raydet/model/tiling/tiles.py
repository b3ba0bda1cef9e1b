"""Large images with small objects: train on tiles, and predict on overlapping tiles and the whole image."""

import math
from itertools import product
from typing import Any

import numpy as np
import torch
from detectron2.data import transforms
from detectron2.structures import Instances
from more_itertools import batched
from torch import nn

from raydet.data.transforms.geometry import Sample, pixels_of
from raydet.job.schema import Tiling
from raydet.model.outputs import completed
from raydet.model.tiling.tile_merge import Window, merge

_THINNEST = 64  # as an aspect ratio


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
        self.least_score = 0.0  # of the objects that are worth a mask of the whole image's size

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
        return merge(found, views, (height, width), self._most, self.least_score)

    def _look(self, pixels: np.ndarray, views: Any) -> list[Instances]:
        inputs = []
        for left, top, right, bottom in views:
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
