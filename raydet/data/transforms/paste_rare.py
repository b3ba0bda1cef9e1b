"""`paste_rare`: shows the objects of rare classes more often, without the frequent ones that stand beside them."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np
import torch
from detectron2.data import transforms
from detectron2.structures import Boxes, pairwise_iou

from raydet.data.records import Records
from raydet.data.transforms import geometry
from raydet.data.transforms.built_in import BuiltIn, Context
from raydet.data.transforms.geometry import Sample

_MARGIN = 0.15  # of an object's side, on average. It varies, so that the seam does not give the box away.
_SCALE = (0.8, 1.25)
_PLACES_TRIED = 30


def object_weights(boxes_per_class: Sequence[int] | np.ndarray) -> np.ndarray:
    """By class, how likely one of its objects is to be pasted: the boxes that it lacks, shared among those it has.

    A class lacks what it has less than the mean class.
    """
    counts = np.asarray(boxes_per_class, float)
    if not counts.any():
        return counts
    lacking = np.maximum(counts[counts > 0].mean() - counts, 0)
    return np.where(counts > 0, lacking / np.maximum(counts, 1), 0)


class PasteRare(BuiltIn):
    """Cuts rare objects out of other `images` by their boxes, and pastes up to `objects` where they cover no other."""

    def __init__(self, objects: int = 4, images: int = 4) -> None:
        if not all(type(count) is int and count > 0 for count in (objects, images)):
            raise ValueError("objects and images must be whole numbers from 1")
        self._objects, self.other_images = objects, min(images, objects)  # loading an image costs more than a paste

    def weights_of_others(self, records: Records, sampled: np.ndarray) -> np.ndarray:
        objects = records.objects
        is_object = objects.is_single()
        by_object = object_weights(records.boxes_per_class())[objects.label[is_object]]
        weights = np.bincount(objects.image[is_object], by_object, len(records)) * (sampled > 0)
        return weights if weights.any() else sampled

    def __call__(self, sample: Sample, others: list[Sample], context: Context) -> Sample:
        if "instances" not in sample:
            return sample
        height, width = sample["image"].shape[-2:]
        weights = object_weights(context.boxes_per_class)
        taken: Boxes = sample["instances"].gt_boxes
        parts = [(sample, 0, 0)]
        for donor in islice(cycle(others), self._objects):
            patch = _cut_out(donor, weights)
            place = _free_place(patch["image"].shape[-2:], (height, width), taken) if patch else None
            if patch and place:
                parts.append((patch, int(place.tensor[0, 1]), int(place.tensor[0, 0])))
                taken = Boxes.cat([taken, place])
        return geometry.side_by_side(parts, (height, width), context.ignore_label)


def _cut_out(donor: Sample, weights: np.ndarray) -> Sample | None:
    """One of the donor's rare objects with a margin, at a slightly other scale. Any neighbour in it keeps its label."""
    objects = donor["instances"]
    chances = weights[objects.gt_classes.numpy()]
    if not chances.any():
        return None
    corners = objects.gt_boxes.tensor[np.random.choice(len(chances), p=chances / chances.sum())].numpy().reshape(2, 2)
    margins = np.random.uniform(0, 2 * _MARGIN, (2, 2)) * (corners[1] - corners[0])
    start = np.floor(corners[0] - margins[0]).clip(min=0).astype(int)
    end = np.minimum(np.ceil(corners[1] + margins[1]), objects.image_size[::-1]).astype(int)
    width, height = (end - start).tolist()
    factor = np.exp(np.random.uniform(*np.log(_SCALE)))
    crop = transforms.CropTransform(*start.tolist(), width, height)
    resize = transforms.ResizeTransform(height, width, max(round(height * factor), 1), max(round(width * factor), 1))
    return geometry.transformed(donor, transforms.TransformList([crop, resize]))


def _free_place(size: Sequence[int], within: Sequence[int], taken: Boxes) -> Boxes | None:
    """A random box of this height and width that touches none of `taken`, if one is found."""
    extent = np.array([size[1], size[0]])
    room = np.array([within[1], within[0]]) - extent
    if (room < 0).any():
        return None
    starts = np.random.randint(room + 1, size=(_PLACES_TRIED, 2))
    places = Boxes(torch.from_numpy(np.hstack([starts, starts + extent])))
    free = places[~pairwise_iou(places, taken).bool().any(1)]
    return free[:1] if len(free) else None
