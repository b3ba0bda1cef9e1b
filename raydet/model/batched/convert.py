"""Gives a model the batched training step, if it is one whose losses are known."""

from typing import Any

from detectron2.modeling import GeneralizedRCNN, RetinaNet
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.meta_arch.fcos import FCOS
from detectron2.modeling.proposal_generator import RPN

from raydet.model import tuning
from raydet.model.batched.boxes import BOX_LOSSES
from raydet.model.batched.dense import BatchedFCOS, BatchedRetinaNet
from raydet.model.batched.rcnn import BatchedRCNN
from raydet.model.recipe import Recipe
from raydet.utils import revisions


def use_batched_losses(model: Any, recipe: Recipe) -> None:
    """As `training.batched_losses` says. By default a project's model keeps the random draws of its own script."""
    wanted = recipe.job.training.batched_losses
    if wanted == "auto":
        is_bundled_project = any(type(own).__module__.startswith("detectron2.projects") for own in model.modules())
        wanted = recipe.revision > revisions.FIRST and not tuning.foreign_layers(model) and not is_bundled_project
    if wanted and (batched := batched_class(model)):
        model.__class__ = batched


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
