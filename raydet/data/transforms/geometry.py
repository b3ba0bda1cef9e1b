"""Moves a mapper's output by a detectron2 transform. Its boxes, masks, keypoints and label map follow."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.data import transforms
from detectron2.structures import Boxes, Instances

from raydet.tasks import label_maps_in, shape_tasks

Sample = dict[str, Any]
LEAST_VISIBLE = 0.25  # of an object's box, or it is no longer a training target
_GREY = 114
IGNORED_REGIONS = "ignored_regions"  # in a sample that has any: the `Boxes` of its crowds and regions to ignore


def pixels_of(sample: Sample) -> np.ndarray:
    """As (height, width, channel)."""
    return np.ascontiguousarray(sample["image"].numpy().transpose(1, 2, 0))


def movable_labels(labels: np.ndarray) -> np.ndarray:
    """A label map in a type that detectron2's transforms take, and that holds all of its values."""
    fits_a_byte = labels.min(initial=0) >= 0 and labels.max(initial=0) < 256
    return labels.astype(np.uint8 if fits_a_byte else np.float32)


def transformed(sample: Sample, transform: Any) -> Sample:
    """A new sample. If the transform flips, `Mirror.relabel` has yet to swap its labels."""
    moves = transforms.TransformList([transform])
    pixels = moves.apply_image(pixels_of(sample))
    moved = sample | {"image": torch.from_numpy(pixels.transpose(2, 0, 1).copy())}
    for key in label_maps_in(sample):
        labels = moves.apply_segmentation(movable_labels(sample[key].numpy()))
        moved[key] = torch.from_numpy(labels.astype(np.int64))
    if "instances" in sample:
        moved["instances"] = moved_objects(sample["instances"], moves, pixels.shape[:2])
    if IGNORED_REGIONS in sample:
        moved[IGNORED_REGIONS] = moved_regions(sample[IGNORED_REGIONS], moves, pixels.shape[:2])
    return moved


def moved_regions(regions: Boxes, moves: Any, size: tuple[int, int]) -> Boxes:
    """All that is left of them in an image of this size."""
    moved = Boxes(torch.as_tensor(moves.apply_box(regions.tensor.numpy().copy())))
    moved.clip(size)
    return moved[moved.nonempty()]


def moved_objects(objects: Instances, moves: Any, size: tuple[int, int]) -> Instances:
    """Those of which enough is left in an image of this size."""
    boxes = Boxes(torch.as_tensor(moves.apply_box(objects.gt_boxes.tensor.numpy().copy())))
    whole = boxes.area()
    boxes.clip(size)
    is_visible = boxes.area() >= LEAST_VISIBLE * whole
    moved = Instances(size, **objects.get_fields() | {"gt_boxes": boxes})
    for task in shape_tasks():
        if moved.has(task.target) and (in_view := task.move(moved, moves, objects.image_size)) is not None:
            is_visible = in_view >= LEAST_VISIBLE
    return moved[is_visible & moved.gt_boxes.nonempty(1)]


def filled_in(moved: Sample, transform: Any, old_size: tuple[int, int], ignore_label: int) -> Sample:
    """What the transform has brought in from outside the image is grey, as padding is, and has no class."""
    is_inside = torch.from_numpy(transform.apply_segmentation(np.ones(old_size, np.uint8)) > 0)
    fills = {"image": _GREY} | dict.fromkeys(label_maps_in(moved), ignore_label)
    return moved | {key: moved[key].where(is_inside, fill) for key, fill in fills.items()}


def window(sample: Sample, size: tuple[int, int], ignore_label: int = 255) -> Sample:
    """A random part of the image of exactly this size. A smaller image is padded below and to the right."""
    height, width = sample["image"].shape[-2:]
    inner = min(height, size[0]), min(width, size[1])
    top, left = np.random.randint(height - inner[0] + 1), np.random.randint(width - inner[1] + 1)
    cropped = transformed(sample, transforms.CropTransform(left, top, inner[1], inner[0]))
    return cropped if inner == size else side_by_side([(cropped, 0, 0)], size, ignore_label)


def side_by_side(parts: Sequence[tuple[Sample, int, int]], size: tuple[int, int], ignore_label: int) -> Sample:
    """One sample from several, each given with the top and left of its place. The first lends its other fields."""
    first = parts[0][0]
    joined = first | {"image": first["image"].new_full((len(first["image"]), *size), _GREY)}
    for key in label_maps_in(first):
        joined[key] = first[key].new_full(size, ignore_label)
    objects, regions = [], []
    for part, top, left in parts:
        height, width = part["image"].shape[-2:]
        for key in ("image", *label_maps_in(part)):
            joined[key][..., top : top + height, left : left + width] = part[key]
        shift = transforms.PadTransform(left, top, size[1] - left - width, size[0] - top - height)
        if IGNORED_REGIONS in part:
            regions.append(moved_regions(part[IGNORED_REGIONS], shift, size))
        if "instances" in part:
            objects.append(moved_objects(part["instances"], transforms.TransformList([shift]), size))
        if "unlabelled_classes" in part:
            joined["unlabelled_classes"] = joined["unlabelled_classes"] | part["unlabelled_classes"]
    if regions:
        joined[IGNORED_REGIONS] = Boxes.cat(regions)
    return joined | ({"instances": join_objects(objects)} if objects else {})


def join_objects(parts: Sequence[Instances]) -> Instances:
    """An image without objects may lack the masks and keypoints that the others have."""
    parts = [part for part in parts if len(part)] or parts[:1]
    for task in shape_tasks():
        parts = task.joinable(parts)
    return Instances.cat(parts)
