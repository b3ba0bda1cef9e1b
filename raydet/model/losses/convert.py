"""Gives a model the batched training step, if it is one whose losses are known."""

from typing import Any

from detectron2.modeling import GeneralizedRCNN, RetinaNet
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.meta_arch.fcos import FCOS
from detectron2.modeling.proposal_generator import RPN

from raydet.model.losses import balanced
from raydet.model.losses.boxes import BOX_LOSSES
from raydet.model.losses.dense import BatchedFCOS, BatchedRetinaNet
from raydet.model.losses.detector import BatchedDetector
from raydet.model.losses.patches import patches
from raydet.model.losses.rcnn import BatchedRCNN, are_standard
from raydet.model.speed import tuning
from raydet.utils.errors import InputError, some

_STOCK_CLASSES: dict[type, type] = {BatchedFCOS: FCOS, BatchedRetinaNet: RetinaNet, BatchedRCNN: GeneralizedRCNN}


def use_batched_losses(model: Any, wanted: bool | str) -> list[str]:
    """`wanted` is `training.batched_losses`. Returns the user's patches, for whose sake `auto` has stood down.

    It can be called again, once more of the user's code has run.
    """
    patched = _choose_class(model, wanted)
    if balanced.weights_of(model) is not None and not has_batched_class_loss(model):
        raise InputError(
            "training.class_loss: balanced is part of the batched losses of RetinaNet, FCOS, the aligned preset, and "
            f"Faster and Mask R-CNN, and this {type(model).__name__} does not train with those.\nRemove the key."
        )
    return patched


def has_batched_class_loss(model: Any) -> bool:
    """Of a model that `use_batched_losses` has seen."""
    if isinstance(model, BatchedRCNN):
        return are_standard(model.roi_heads)
    return isinstance(model, BatchedDetector)


def _choose_class(model: Any, wanted: bool | str) -> list[str]:
    model.__class__ = _STOCK_CLASSES.get(type(model), type(model))
    if not wanted or isinstance(model, BatchedDetector):  # our own detector has no other losses
        return []
    batched = batched_class(model)
    patched = patches(model) if batched else []
    if wanted is True and (patched or not batched):
        cause = f"your code replaces {some(patched)}" if patched else f"they do not cover this {type(model).__name__}"
        raise InputError(
            f"training.batched_losses is true, but {cause}.\nRemove the key, to use the model's own losses."
        )
    # By default a project's model keeps the random draws of its own script.
    is_project = bool(tuning.foreign_layers(model))
    if batched and not patched and (wanted is True or not is_project):
        model.__class__ = batched
    return patched


def batched_class(model: Any) -> type | None:
    """None for a subclass, or for settings that the batched losses do not cover."""
    if getattr(model, "vis_period", 0):
        return None
    if type(model) is FCOS:
        return BatchedFCOS
    if type(model) is RetinaNet and _has_plain_anchors(model):
        return BatchedRetinaNet
    if type(model) is GeneralizedRCNN and type(model.proposal_generator) is RPN:
        return BatchedRCNN if _has_plain_anchors(model.proposal_generator) else None
    return None


def _has_plain_anchors(head: Any) -> bool:
    is_stock = type(head.anchor_matcher) is Matcher and type(head.box2box_transform) is Box2BoxTransform
    return is_stock and head.box_reg_loss_type in BOX_LOSSES
