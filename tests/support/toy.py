"""A model whose loss is a plain mean over its images, and which always predicts one box."""

import torch
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, Instances
from torch import nn


@META_ARCH_REGISTRY.register()
class Toy(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, samples):
        if not self.training:
            found = {
                "pred_boxes": Boxes(torch.tensor([[0.0, 0, 60, 60]])),
                "scores": torch.ones(1),
                "pred_classes": torch.zeros(1),
            }
            return [{"instances": Instances((128, 128), **found)} for _ in samples]
        colours = torch.stack([sample["image"].float().mean((1, 2)) for sample in samples]) / 255
        return {"loss": (self.scale * colours).square().mean()}


@META_ARCH_REGISTRY.register()
class ToyWithOddLoss(Toy):
    """Nothing in its loss's name says that it is one."""

    def forward(self, samples):
        outputs = super().forward(samples)
        return {"colour": outputs["loss"]} if self.training else outputs
