"""The job's `augment` list. It works on what the mapper returns, so it suits any mapper."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from detectron2.data import transforms
from detectron2.structures import Instances
from torchvision.transforms import v2

from raydet.data.records import Records
from raydet.data.transforms import geometry
from raydet.data.transforms.built_in import BuiltIn, Context
from raydet.data.transforms.geometry import Sample
from raydet.data.transforms.mirror import Axis, axes_flipped_by
from raydet.data.transforms.paste_rare import PasteRare
from raydet.job import targets
from raydet.job.schema import Augmentation, Target
from raydet.tasks import label_maps_in, shape_tasks
from raydet.tasks.masks import bit_masks, has_mask
from raydet.tasks.rotated_boxes import HAS_OBB
from raydet.utils.errors import InputError, suggest


class Mosaic(BuiltIn):
    """Cuts the image in four at a random point, and fills each part with a crop of an image, at its own scale."""

    other_images = 3

    def __call__(self, sample: Sample, others: list[Sample], context: Context) -> Sample:
        height, width = sample["image"].shape[-2:]
        y, x = (max(round(side * np.random.uniform(0.25, 0.75)), 1) for side in (height, width))
        places = [(0, 0, y, x), (0, x, y, width - x), (y, 0, height - y, x), (y, x, height - y, width - x)]
        parts = [
            (geometry.window(part, (rows, columns), context.ignore_label), top, left)
            for part, (top, left, rows, columns) in zip([sample, *others], places, strict=True)
        ]
        return geometry.side_by_side(parts, (height, width), context.ignore_label)


class ScaleJitter(BuiltIn):
    """Scales the image by a factor within `scale`, and crops or pads it back to its size."""

    def __init__(self, scale: Sequence[float] = (0.75, 1.33)) -> None:
        self._low, self._high = scale
        if not 0 < self._low <= self._high:
            raise ValueError("scale must be [low, high], above 0")

    def __call__(self, sample: Sample, others: list[Sample], context: Context) -> Sample:
        height, width = sample["image"].shape[-2:]
        factor = np.exp(np.random.uniform(np.log(self._low), np.log(self._high)))
        resize = transforms.ResizeTransform(height, width, *(max(round(side * factor), 1) for side in (height, width)))
        return geometry.window(geometry.transformed(sample, resize), (height, width), context.ignore_label)


class Rotate(BuiltIn):
    """Turns the image about its centre by any angle up to `degrees` either way. Its corners are cut off."""

    def __init__(self, degrees: float = 180) -> None:
        if not 0 < degrees <= 180:
            raise ValueError("degrees must be above 0, and at most 180")
        self._degrees = degrees

    def __call__(self, sample: Sample, others: list[Sample], context: Context) -> Sample:
        fields = sample["instances"].get_fields() if "instances" in sample else {}
        if HAS_OBB in fields and not fields[HAS_OBB].all():
            return sample  # the box of an object without an angle would grow loose
        height, width = sample["image"].shape[-2:]
        turn = transforms.RotationTransform(
            height, width, np.random.uniform(-self._degrees, self._degrees), expand=False
        )
        return geometry.filled_in(geometry.transformed(sample, turn), turn, (height, width), context.ignore_label)


class ColorJitter(BuiltIn):
    """torchvision's, with its arguments."""

    def __init__(self, brightness: Any = 0.2, contrast: Any = 0.2, saturation: Any = 0.3, hue: Any = 0.015) -> None:
        self._jitter = v2.ColorJitter(brightness, contrast, saturation, hue)

    def __call__(self, sample: Sample, others: list[Sample], context: Context) -> Sample:
        image = sample["image"].flip(0) if context.is_bgr else sample["image"]
        image = self._jitter(image) if image.dtype == torch.uint8 else self._jitter(image / 255) * 255
        return sample | {"image": image.flip(0) if context.is_bgr else image}


class CopyPaste(BuiltIn):
    """Pastes about `share` of another image's objects on top. The masks and keypoints below lose what is covered."""

    other_images = 1

    def __init__(self, share: float = 0.5) -> None:
        if not 0 < share <= 1:
            raise ValueError("share must be above 0, and at most 1")
        self._share = share

    def __call__(self, sample: Sample, others: list[Sample], context: Context) -> Sample:
        height, width = sample["image"].shape[-2:]
        donor = geometry.window(others[0], (height, width), context.ignore_label)
        offered = donor["instances"]
        pasted = offered[(torch.rand(len(offered)) < self._share) & has_mask(offered)]
        if not len(pasted):
            return sample
        pasted.gt_masks = bit_masks(pasted)
        covered = pasted.gt_masks.tensor.any(0)
        changed = {key: torch.where(covered, donor[key], sample[key]) for key in ("image", *label_maps_in(sample))}
        return (
            sample | changed | {"instances": geometry.join_objects([_uncovered(sample["instances"], covered), pasted])}
        )


def _uncovered(objects: Instances, covered: torch.Tensor) -> Instances:
    if not len(objects):
        return objects
    whole = bit_masks(objects)
    left = Instances(objects.image_size, **objects.get_fields() | {"gt_masks": whole})
    for task in shape_tasks():
        if left.has(task.target):
            task.hide(left, covered)
    return left[left.gt_masks.tensor.sum((1, 2)) > geometry.LEAST_VISIBLE * whole.tensor.sum((1, 2))]


class _FromDetectron2(BuiltIn):
    def __init__(self, augmentation: Any) -> None:
        self.augs = [augmentation]

    def __call__(self, sample: Sample, others: list[Sample], context: Context) -> Sample:
        boxes = sample["instances"].gt_boxes.tensor.numpy().copy() if "instances" in sample else None
        labels = {key: geometry.movable_labels(sample[key].numpy()) for key in label_maps_in(sample)}
        image = transforms.AugInput(geometry.pixels_of(sample), boxes=boxes, **labels)
        drawn = context.mirror.apply(self.augs, image)
        moved = geometry.transformed(sample, drawn)
        context.mirror.relabel(moved, drawn)
        return moved


class _FromFunction(BuiltIn):
    def __init__(self, function: Callable[..., Sample], arguments: dict[str, Any]) -> None:
        self._function, self._arguments = function, arguments

    def __call__(self, sample: Sample, others: list[Sample], context: Context) -> Sample:
        changed = self._function(sample, **self._arguments)
        if not isinstance(changed, dict):
            raise InputError(f"augment: {self._function} returned {type(changed).__name__}. Return the sample.")
        return changed


_BUILT_IN = {
    "mosaic": Mosaic,
    "scale_jitter": ScaleJitter,
    "rotate": Rotate,
    "color_jitter": ColorJitter,
    "copy_paste": CopyPaste,
    "paste_rare": PasteRare,
}


def _build(entry: Augmentation) -> BuiltIn:
    name = entry.target
    known = _BUILT_IN | {key: kind for key, kind in vars(transforms).items() if inspect.isclass(kind)}
    if ":" not in name and name not in known:
        raise InputError(
            f"augment: '{name}' is not raydet's or detectron2's, nor a module:name. {suggest(name, known)}"
        )
    maker: Any = known.get(name) or targets.find(Target(target=name))
    if inspect.isfunction(maker):
        return _FromFunction(maker, entry.arguments)
    with targets.blame(f"augment: '{name}' cannot be built"):
        made = maker(**entry.arguments)
    if isinstance(made, transforms.Augmentation | transforms.Transform):
        return _FromDetectron2(made)
    return made if isinstance(made, BuiltIn) else _FromFunction(made, {})


class Augmenter:
    """Applies the entries in order, each with its `chance`, and each `until` its share of the run's `steps`."""

    def __init__(self, entries: Sequence[Augmentation], steps: int, context: Context) -> None:
        self._entries, self._steps, self._context = [(entry, _build(entry)) for entry in entries], steps, context

    def plan(self, step: int, generator: np.random.Generator) -> list[tuple[int, int]]:
        """The entries that apply to one image, by their place in the list, and how many other images each needs."""
        draws = generator.random(len(self._entries))
        return [
            (number, built.other_images)
            for number, (entry, built) in enumerate(self._entries)
            if draws[number] < entry.chance and step <= entry.until * self._steps
        ]

    def weights_of_others(self, entry: int, records: Records, sampled: np.ndarray) -> np.ndarray:
        """How likely each training image is to be mixed in by the entry at this place in the list."""
        return self._entries[entry][1].weights_of_others(records, sampled)

    def flipped_axes(self) -> set[Axis]:
        """Those along which an entry asks for flips."""
        return axes_flipped_by([built for _, built in self._entries])

    def everything(self) -> tuple[Sequence[int], int]:
        """All the entries, and the number of other images that they need."""
        return range(len(self._entries)), sum(built.other_images for _, built in self._entries)

    def apply(self, sample: Sample, chosen: Sequence[int], others: Iterator[Sample]) -> Sample:
        for entry, built in (self._entries[number] for number in chosen):
            with targets.blame(f"augment: '{entry.target}' fails on {sample.get('file_name')}"):
                sample = built(sample, [next(others) for _ in range(built.other_images)], self._context)
        return sample
