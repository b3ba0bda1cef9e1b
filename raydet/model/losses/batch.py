"""A list of samples as a few padded tensors, copied to the device together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from raydet.data.loader import Sample
from raydet.data.transforms.geometry import IGNORED_REGIONS
from raydet.model.losses import balanced
from raydet.model.losses.unlabelled import KEY


@dataclass(frozen=True)
class Batch:
    """Every tensor is on the model's device."""

    images: torch.Tensor  # (image, channel, height, width), normalised, and 0 in the padding
    sizes: torch.Tensor  # (image, 2): height and width without the padding
    boxes: torch.Tensor  # (image, object, 4)
    classes: torch.Tensor  # (image, object), and -1 where an image has fewer objects
    unlabelled: torch.Tensor | None  # (image, class); None if every class is labelled in every image
    class_weights: torch.Tensor | None = None  # with `training.class_loss: balanced`
    ignored: torch.Tensor | None = None  # (image, region, 4), filled up with empty boxes; None if no image has any


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """From pinned memory, so that the host does not wait for the copy."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def collate(samples: Sequence[Sample], model: Any, few_sizes: bool = False) -> Batch:
    """Normalises and pads as the model's `preprocess_image` does. `few_sizes` pads further, for a compiled model."""
    device = model.device
    pixels = [on_host(sample["image"]) for sample in samples]
    sizes = np.array([image.shape[-2:] for image in pixels])
    height, width = _padded_size(sizes.max(0).tolist(), model.backbone, few_sizes)
    shape = (len(pixels), len(pixels[0]), height, width)
    canvas = torch.zeros(shape, dtype=samples[0]["image"].dtype, pin_memory=device.type == "cuda")
    for slot, image in zip(on_host(canvas), pixels, strict=True):
        slot[:, : image.shape[1], : image.shape[2]] = image

    instances = [sample["instances"] for sample in samples]
    objects = np.zeros((len(samples), max(1, *map(len, instances)), 5), np.float32)
    objects[..., 4] = -1
    for slot, own in zip(objects, instances, strict=True):
        slot[: len(own)] = np.column_stack([on_host(own.gt_boxes.tensor), on_host(own.gt_classes)])
    marks = np.stack([on_host(sample[KEY]) for sample in samples]) if KEY in samples[0] else np.zeros(0, bool)

    targets, extents = to_device(objects, device), to_device(sizes, device)
    is_below = torch.arange(height, device=device) >= extents[:, :1]
    is_beside = torch.arange(width, device=device) >= extents[:, 1:]
    images = (canvas.to(device, non_blocking=True) - model.pixel_mean).div_(model.pixel_std)
    images.masked_fill_(is_below[:, None, :, None] | is_beside[:, None, None, :], 0)
    unlabelled = to_device(marks, device) if marks.any() else None
    boxes, classes, ignored = targets[..., :4], targets[..., 4].long(), _ignored_regions(samples, device)
    return Batch(images, extents, boxes, classes, unlabelled, balanced.weights_of(model), ignored)


def _ignored_regions(samples: Sequence[Sample], device: torch.device) -> torch.Tensor | None:
    regions = [sample.get(IGNORED_REGIONS, ()) for sample in samples]
    padded = np.zeros((len(samples), max(map(len, regions)), 4), np.float32)
    for slot, own in zip(padded, regions, strict=True):
        if len(own):
            slot[: len(own)] = on_host(own.tensor)
    return to_device(padded, device) if padded.size else None


def on_host(tensor: torch.Tensor) -> np.ndarray:
    """As an array, which shares the memory of a tensor that is on the CPU."""
    return np.from_dlpack(tensor if tensor.is_cpu else tensor.cpu())


def _padded_size(size: list[int], backbone: Any, few_sizes: bool) -> list[int]:
    constraints = getattr(backbone, "padding_constraints", None) or {}  # ViTDet's, on detectron2's main
    if square := constraints.get("square_size"):
        size = [square, square]
    multiple = max(constraints.get("size_divisibility", backbone.size_divisibility), 1)
    if few_sizes and not square:
        multiple = math.lcm(multiple, 128 if max(size) > 512 else 64)
    return [math.ceil(side / multiple) * multiple for side in size]
