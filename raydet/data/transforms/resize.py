"""Brings a mapper's output to an exact input size, whichever mapper made it."""

from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torch.nn import functional

from raydet.data.transforms.geometry import IGNORED_REGIONS
from raydet.tasks import label_maps_in, shape_tasks

_PADDING_GREY = 114


def fit_inside(height: int, width: int, size: tuple[int, int]) -> tuple[int, int]:
    """The largest size with the same aspect ratio that fits in `size`."""
    scale = min(size[0] / height, size[1] / width)
    return max(min(round(height * scale), size[0]), 1), max(min(round(width * scale), size[1]), 1)


def letterbox(sample: dict[str, Any], size: tuple[int, int], ignore_label: int = 255) -> dict[str, Any]:
    """Scales the image to fit inside `size` and pads it below and to the right; its labels follow."""
    image = sample["image"]
    height, width = image.shape[-2:]
    inner = fit_inside(height, width, size)
    scale = (inner[1] / width, inner[0] / height)
    padding = (0, size[1] - inner[1], 0, size[0] - inner[0])

    def label_maps(maps: torch.Tensor, fill: int = 0) -> torch.Tensor:
        if not len(maps):
            return maps.new_zeros((0, *size))
        scaled = functional.interpolate(maps[None].float(), inner, mode="nearest-exact")[0]
        return functional.pad(scaled, padding, value=fill).to(maps.dtype)

    def follow(name: str, field: Any) -> Any:
        if isinstance(field, Boxes):
            return Boxes(field.tensor * torch.tensor(scale * 2))
        for task in shape_tasks():
            field = task.scaled(name, field, scale, label_maps)
        return field

    if inner != (height, width):
        image = functional.interpolate(image[None], inner, mode="bilinear", antialias=True)[0]
    resized = sample | {"image": functional.pad(image, padding, value=_PADDING_GREY)}
    for key in label_maps_in(sample):
        resized[key] = label_maps(sample[key][None], ignore_label)[0]
    for key, value in sample.items():
        if isinstance(value, Instances):
            resized[key] = Instances(size, **{name: follow(name, field) for name, field in value.get_fields().items()})
    if IGNORED_REGIONS in sample:
        resized[IGNORED_REGIONS] = follow(IGNORED_REGIONS, sample[IGNORED_REGIONS])
    return resized
