"""From a detectron2 config to a model. Importing this package registers the timm backbones."""

from raydet.model import timm_backbone

__all__ = ["timm_backbone"]
