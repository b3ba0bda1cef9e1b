"""The hooks that also work in a plain detectron2 trainer. docs/guides/plain-detectron2.md shows how."""

from raydet.engine.hooks.base import StopTraining
from raydet.engine.hooks.best import BestHook
from raydet.engine.hooks.evaluation import EvaluationHook
from raydet.engine.hooks.random_size import RandomSizeHook
from raydet.engine.hooks.validation_loss import ValidationLossHook
from raydet.engine.hooks.wandb import WandbHook, put_images

__all__ = [
    "BestHook",
    "EvaluationHook",
    "RandomSizeHook",
    "StopTraining",
    "ValidationLossHook",
    "WandbHook",
    "put_images",
]
