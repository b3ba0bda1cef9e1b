"""A model whose loss is a plain mean over its images."""

import torch
from detectron2.modeling import META_ARCH_REGISTRY
from torch import nn


@META_ARCH_REGISTRY.register()
class Toy(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, samples):
        colours = torch.stack([sample["image"].float().mean((1, 2)) for sample in samples]) / 255
        return {"loss": (self.scale * colours).square().mean()}
