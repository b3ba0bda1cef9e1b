"""The tile of a large image to train on."""

from typing import Any

import numpy as np
import torch
from detectron2.data import transforms
from detectron2.structures import BoxMode

from raydet.data.transforms.geometry import LEAST_VISIBLE, Sample
from raydet.job.schema import Tiling
from raydet.utils import rotated

_WHOLE_IMAGE_CHANCE = 0.1  # in training, so that the model also knows the scale of the whole image
_AROUND_AN_OBJECT_CHANCE = 0.8  # or most tiles of a sparse image would be empty


def random_tile(tiling: Tiling, record: Sample) -> Any:
    """The crop to train on. Objects of which it shows too little are taken out of the record, or become crowds."""
    sides = np.array([record["width"], record["height"]])
    if tiling.whole_image and np.random.random() < _WHOLE_IMAGE_CHANCE:
        return transforms.NoOpTransform()
    annotations, extent = record.get("annotations", []), np.minimum(sides, tiling.size)
    boxes = np.array([BoxMode.convert(item["bbox"], item["bbox_mode"], BoxMode.XYXY_ABS) for item in annotations])
    start = np.random.random(2) * (sides - extent + 1)
    if len(boxes) and np.random.random() < _AROUND_AN_OBJECT_CHANCE:
        start = boxes[np.random.randint(len(boxes))].reshape(2, 2).mean(0) - np.random.random(2) * extent
    start = start.clip(0, sides - extent).astype(int)
    corners = boxes.reshape(-1, 2, 2)
    shown, whole = (np.diff(ends, axis=1).prod((1, 2)) for ends in (corners.clip(start, start + extent), corners))
    if rows := [row for row, item in enumerate(annotations) if item["bbox_mode"] == BoxMode.XYWHA_ABS]:
        turned = rotated.from_detectron2(torch.from_numpy(np.array([annotations[row]["bbox"] for row in rows], float)))
        tile = rotated.from_upright(torch.tensor([*start, *(start + extent)], dtype=torch.float64))
        shown[rows], whole[rows] = rotated.intersection_area(turned, tile), rotated.area(turned)
    record["annotations"] = []
    for item, in_tile, in_all in zip(annotations, shown, whole, strict=True):
        if in_tile >= LEAST_VISIBLE * in_all or item.get("iscrowd"):
            record["annotations"].append(item)
        elif in_tile >= LEAST_VISIBLE * extent.prod():  # too little of a large object to learn it, but no sliver
            record["annotations"].append(item | {"iscrowd": 1})
    return transforms.CropTransform(*start.tolist(), *extent.tolist())
