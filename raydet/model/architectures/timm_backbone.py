"""Any timm model under an FPN, as the detectron2 backbone `timm/<architecture>`.

It is set through detectron2's own keys alone, so that a stock `get_cfg()` reads our configs:
`MODEL.FPN.*`, `MODEL.BACKBONE.FREEZE_AT`, `MODEL.RESNETS.NORM` for the BatchNorm layers, and
`MODEL.RESNETS.OUT_FEATURES` for the blocks of a plain transformer.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import timm
import torch
from detectron2.config import CfgNode
from detectron2.layers import FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from timm.layers import convert_sync_batchnorm, freeze_batch_norm_2d
from torch import nn
from torch.nn import functional

from raydet.model.architectures.patch_pyramid import CHANNELS, PatchPyramid
from raydet.model.architectures.timm_models import PREFIX, blocks_in, create_features, takes_any_size
from raydet.utils.errors import InputError, is_out_of_memory

STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}


class TimmBackbone(Backbone):
    """Gives `res2` to `res5` at strides 4 to 32, resampling where the model has no such stride.

    With `blocks`, the numbers of some blocks of a plain transformer, a `PatchPyramid` makes the maps from those.
    """

    def __init__(
        self, name: str, out_features: list[str], norm: str, freeze_at: int, blocks: Sequence[int] = ()
    ) -> None:
        super().__init__()
        if not out_features or not set(out_features) <= set(STRIDES):
            raise InputError(f"MODEL.FPN.IN_FEATURES must be some of {list(STRIDES)} for a timm backbone.")
        self.architecture = name
        self.blocks = blocks
        self.body = create_features(name, blocks)
        info = self.body.feature_info
        self._channels_last = str(getattr(self.body, "output_fmt", "")).endswith("NHWC")
        self._levels = {feature: _nearest(info.reduction(), STRIDES[feature]) for feature in out_features}
        self._out_features = out_features
        self._out_feature_strides = {feature: STRIDES[feature] for feature in out_features}
        self._out_feature_channels = {
            feature: CHANNELS[STRIDES[feature]] if blocks else info.channels(level)
            for feature, level in self._levels.items()
        }
        self.pyramid = PatchPyramid(info.channels(), list(self._out_feature_strides.values())) if blocks else None
        self._freeze(freeze_at)
        if norm == "FrozenBN":
            freeze_batch_norm_2d(self.body)
        elif norm == "SyncBN":
            convert_sync_batchnorm(self)

    def _freeze(self, freeze_at: int) -> None:
        """As in detectron2's ResNet: 1 freezes the stem, 2 everything up to stride 4, and so on.

        A plain transformer's stages end at its chosen blocks, so there 2 freezes everything up to the first of those.
        """
        info = self.body.feature_info
        if self.blocks:
            frozen = [f"model.{module}" for module in ["patch_embed", *info.module_name()][:freeze_at]]
        else:
            stages = zip(info.module_name(), info.reduction(), strict=True)
            frozen = [module for module, stride in stages if stride <= 2**freeze_at]
        if not frozen:
            return
        names = [name for name, _ in self.body.named_modules()]
        last = frozen[-1] if frozen[-1] in names else frozen[-1].replace(".", "_")
        inside = [position for position, name in enumerate(names) if f"{name}.".startswith(f"{last}.")]
        for name in names[1 : max(inside, default=0) + 1]:
            module = self.body.get_submodule(name)
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
            if type(module) is nn.BatchNorm2d:
                self.body.set_submodule(name, FrozenBatchNorm2d.convert_frozen_batchnorm(module))
            elif isinstance(module, nn.BatchNorm2d):  # timm's norm with its activation built in
                self.body.set_submodule(name, freeze_batch_norm_2d(module))

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        maps = self._maps(images)
        if self.pyramid:
            by_stride = self.pyramid(images, maps)
            return {name: by_stride[STRIDES[name]] for name in self._out_features}
        features = {}
        for name, level in self._levels.items():
            feature = maps[level].permute(0, 3, 1, 2) if self._channels_last else maps[level]
            size = tuple((side + STRIDES[name] - 1) // STRIDES[name] for side in images.shape[-2:])
            if feature.shape[-2:] != size:
                feature = functional.interpolate(feature, size, mode="bilinear")
            features[name] = feature
        return features

    def _maps(self, images: torch.Tensor) -> Any:
        try:
            return self.body(images)
        except (AssertionError, RuntimeError) as error:
            pretraining = self.body.pretrained_cfg
            _, height, width = pretraining["input_size"]
            is_other_size = pretraining.get("fixed_input_size") and images.shape[-2:] != (height, width)
            if not is_other_size or takes_any_size(self.architecture) or is_out_of_memory(error):
                raise
            raise InputError(
                f"MODEL.BACKBONE.NAME: {self.architecture} is built for images of {width}x{height} pixels, and fails "
                f"on one of {images.shape[-1]}x{images.shape[-2]}.\nUse a ViT, a Swin or a convolutional network."
            ) from None


def _nearest(strides: list[int], wanted: int) -> int:
    """The deepest level whose stride is nearest to `wanted`."""
    return min(range(len(strides)), key=lambda level: (abs(math.log2(strides[level] / wanted)), -level))


def _builder(architecture: str) -> Callable[[CfgNode, ShapeSpec], FPN]:
    def build(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
        fpn = cfg.MODEL.FPN
        blocks = blocks_in(cfg.MODEL.RESNETS.OUT_FEATURES)
        bottom_up = TimmBackbone(
            architecture, list(fpn.IN_FEATURES), cfg.MODEL.RESNETS.NORM, cfg.MODEL.BACKBONE.FREEZE_AT, blocks
        )
        dense = cfg.MODEL.META_ARCHITECTURE in ("RetinaNet", "AlignedDetector", "RotatedDetector")
        wanted = cfg.MODEL.RETINANET.IN_FEATURES if dense else cfg.MODEL.RPN.IN_FEATURES
        top_block = None
        if "p7" in wanted:
            top_block = LastLevelP6P7(fpn.OUT_CHANNELS, fpn.OUT_CHANNELS, in_feature="p5")
        elif "p6" in wanted:
            top_block = LastLevelMaxPool()
        return FPN(bottom_up, fpn.IN_FEATURES, fpn.OUT_CHANNELS, fpn.NORM, top_block, fpn.FUSE_TYPE)

    build.__name__ = PREFIX + architecture
    return build


for _architecture in timm.list_models():
    BACKBONE_REGISTRY.register(_builder(_architecture))
