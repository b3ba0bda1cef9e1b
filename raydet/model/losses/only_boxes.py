"""Keeps the objects that have only a box out of the loss of detectron2's mask head. The batched losses do it alone."""

from typing import Any

import torch
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead
from torch import nn

from raydet.tasks.masks import HAS_MASK, has_mask

_ROI_HEADS = ("StandardROIHeads", "CascadeROIHeads", "Res5ROIHeads")


def supports_heads(roi_heads: str, mask_head: str) -> bool:
    """By the names of a model's classes. A project's own heads may use the masks in any way."""
    return roi_heads in _ROI_HEADS and mask_head == MaskRCNNConvUpsampleHead.__name__


def skip_in_mask_loss(model: nn.Module) -> None:
    """Changes none of the model's weights or names."""
    for module in model.modules():
        if type(module) is MaskRCNNConvUpsampleHead:
            module.register_forward_pre_hook(_outlined_only)


def _outlined_only(head: nn.Module, inputs: Any) -> Any:
    features, proposals = inputs
    if not any(own.has(HAS_MASK) for own in proposals):
        return None
    wanted = [has_mask(own).to(features.device) for own in proposals]
    return features[torch.cat(wanted)], [own[kept] for own, kept in zip(proposals, wanted, strict=True)]
