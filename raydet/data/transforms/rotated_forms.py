"""detectron2's rotated mappers and models hold `RotatedBoxes` in `gt_boxes`, where our transforms want upright ones.

So a sample from such a mapper has our form only while it is augmented, and one from our mapper changes its form before
such a model.
"""

from typing import Any

import torch
from detectron2.structures import Instances, RotatedBoxes

from raydet.data.transforms.geometry import Sample
from raydet.tasks.rotated_boxes import HAS_OBB, RotatedBoxTask, boxes_around, has_detectron2_form
from raydet.utils import rotated

_TARGET = RotatedBoxTask.target


def is_in_detectron2s_form(sample: Sample) -> bool:
    """Whether its `gt_boxes` are `RotatedBoxes`. A project's mapper may return anything."""
    objects = sample.get("instances") if isinstance(sample, dict) else None
    return isinstance(objects, Instances) and has_detectron2_form(objects, "gt_boxes")


def in_raydets_form(sample: Sample) -> Sample:
    """With `gt_obb`, and the upright boxes around those in `gt_boxes`."""
    if not is_in_detectron2s_form(sample):
        return sample
    objects = sample["instances"]
    boxes = rotated.from_detectron2(objects.gt_boxes.tensor)
    around = boxes_around(boxes, objects.image_size)
    fields = {"gt_boxes": around, _TARGET: boxes, HAS_OBB: torch.ones(len(boxes), dtype=torch.bool)}
    return sample | {"instances": Instances(objects.image_size, **objects.get_fields() | fields)}


def feed_detectron2s_form(model: torch.nn.Module) -> None:
    """Makes the model get its samples with `RotatedBoxes`. It changes none of the model's weights or names."""
    model.register_forward_pre_hook(_with_converted_samples)


def _with_converted_samples(model: torch.nn.Module, inputs: Any) -> Any:
    if not inputs or not isinstance(inputs[0], list):
        return None
    return ([in_detectron2s_form(sample) for sample in inputs[0]], *inputs[1:])


def in_detectron2s_form(sample: Sample) -> Sample:
    """The reverse of `in_raydets_form`."""
    objects = sample.get("instances") if isinstance(sample, dict) else None
    if objects is None or _TARGET not in objects.get_fields():
        return sample
    boxes = RotatedBoxes(rotated.to_detectron2(objects.get(_TARGET)))
    boxes.normalize_angles()
    others = {name: field for name, field in objects.get_fields().items() if name not in (_TARGET, HAS_OBB)}
    return sample | {"instances": Instances(objects.image_size, **others | {"gt_boxes": boxes})}
