"""Finds which objects have the masks and keypoints that the model trains on. The others keep their boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from raydet.data.checks.label_maps import Side
from raydet.data.checks.problems import Problems
from raydet.data.needs import Needs
from raydet.data.records import Records
from raydet.utils import paths
from raydet.utils.errors import InputError, some


@dataclass(frozen=True)
class Shapes:
    """What a pass over the masks and keypoints of a set found."""

    lacks: dict[str, np.ndarray] = field(default_factory=dict)  # by `mask` and `keypoints`, for each object
    has_rle: bool = False
    keypoints_per_class: tuple[int, ...] = ()
    visible_keypoints: np.ndarray = field(default_factory=lambda: np.zeros(0))  # for each image


def inspect_shapes(records: Records, name: str, needs: Needs, problems: Problems) -> Shapes:
    """A class has as many keypoints as its longest list. An object whose list is shorter counts as having none."""
    if not needs.masks and not needs.keypoints:
        return Shapes()
    objects, is_single = records.objects, records.objects.is_single()
    has_mask, has_rle = np.zeros(len(is_single), bool), False
    lengths, visible = np.zeros((2, len(is_single)), int)
    for row in range(len(is_single)):
        try:
            annotation = records.annotation(row)
            mask = annotation.get("segmentation")
            if isinstance(mask, dict) and needs.masks:
                mask["counts"]
                if list(mask["size"]) != (size := records.images.size[objects.image[row]].tolist()):
                    raise ValueError(f"its size is {mask['size']} and the image's is {size}")
                has_rle |= bool(is_single[row])
        except (ValueError, TypeError, KeyError) as error:
            file = records.file(objects.image[row])
            raise InputError(f"{name}: a mask or keypoint list of {file} is malformed ({error}). Correct it.") from None
        points = annotation.get("keypoints")
        has_mask[row] = mask is not None
        if points is not None and len(points) % 3 == 0:
            lengths[row], visible[row] = len(points) // 3, np.count_nonzero(points[2::3])

    per_class = np.zeros(len(records.classes) + 1, int)  # the last is for IGNORED
    np.maximum.at(per_class, objects.label[is_single], lengths[is_single])
    has_keypoints = (lengths > 0) & (lengths == per_class[objects.label])
    wanted = [("mask", needs.masks, has_mask), ("keypoints", needs.keypoints, has_keypoints)]
    lacks = {shape: is_single & ~has_it for shape, is_needed, has_it in wanted if is_needed}
    for shape, lacking in lacks.items():
        message = f"{{n}} [object has|objects have] no usable {shape}, so only [its box counts|their boxes count]"
        files = [paths.name(records.file(image)) for image in objects.image[lacking]]
        problems.add(f"no_{shape}", name, message, files)
    per_image = np.bincount(objects.image, visible * has_keypoints, len(records))
    return Shapes(lacks, has_rle, tuple(per_class[:-1].tolist()) if needs.keypoints else (), per_image)


def require_some(side: Side, found: Sequence[Shapes], problems: Problems) -> None:
    """Refuses sets that have objects, and among them all not one with a shape that the model needs."""
    objects = sum(int(own.objects.is_single().sum()) for _, own in side)
    for shape in found[0].lacks if objects else ():
        if sum(int(own.lacks[shape].sum()) for own in found) == objects:
            message = f"the model needs {shape} labels, and no object has any. Use a model for boxes"
            origins = some([item.origin for item, _ in side])
            problems.add(f"no_{shape}", origins, message, side[0][1].classes, fatal=True)
