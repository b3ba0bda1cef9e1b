"""Self-distillation: the backbone also learns to give the features of its own moving average."""

import copy

import torch
from torch.nn import functional

import raydet


class Distil(raydet.Step):
    def __init__(self, weight=0.1, decay=0.99):
        self.weight = weight
        self.decay = decay

    def setup(self, model):
        self.teacher = copy.deepcopy(model.backbone).requires_grad_(False).eval()

    def forward(self, model, batch):
        calls = []
        with model.backbone.register_forward_hook(lambda _, inputs, features: calls.append((inputs, features))):
            losses = super().forward(model, batch)
        ((inputs, features),) = calls
        with torch.no_grad():
            student = model.backbone.state_dict()
            for name, value in self.teacher.state_dict().items():
                if value.is_floating_point():
                    value.lerp_(student[name], 1 - self.decay)
            targets = self.teacher(*inputs)
        distance = sum(functional.mse_loss(features[level], targets[level]) for level in targets)
        return losses | {"loss_distil": self.weight * distance}

    def state_dict(self):
        return {"teacher": self.teacher.state_dict()}

    def load_state_dict(self, saved):
        self.teacher.load_state_dict(saved["teacher"])
