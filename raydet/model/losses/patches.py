"""Finds changes that a user's code has made to the parts of detectron2 that the batched losses stand in for."""

import inspect
import sys
import sysconfig
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import detectron2
import fvcore
import torch
import torchvision
from detectron2.modeling import GeneralizedRCNN
from torch import nn

from raydet.utils.private import has_forward_hooks

_EVERY_MODEL = ("box_regression", "matcher")
_DENSE = ("meta_arch.dense_detector", "meta_arch.retinanet", "meta_arch.fcos")
_TWO_STAGE = (
    *("meta_arch.rcnn", "proposal_generator.rpn", "proposal_generator.proposal_utils", "sampling", "poolers"),
    *("roi_heads.roi_heads", "roi_heads.fast_rcnn", "roi_heads.mask_head"),
)
_LIBRARIES = tuple(f"{Path(str(library.__file__)).parent}/" for library in (detectron2, fvcore, torch, torchvision))
_RAYDET = f"{Path(__file__).parents[2]}/"


def patches(model: nn.Module) -> list[str]:
    """The names of the functions that have been replaced, on a module, a class or an object, and of forward hooks."""
    family = _TWO_STAGE if isinstance(model, GeneralizedRCNN) else _DENSE
    modules = [sys.modules[f"detectron2.modeling.{name}"] for name in (*_EVERY_MODEL, *family)]
    found = [name for module in modules for name in _replaced_in_module(module)]
    heads = [getattr(model, name, None) for name in ("proposal_generator", "roi_heads")]
    parts = [model, *(part for head in heads if head is not None for part in head.modules())]
    for part in parts:
        # Its other attributes are settings, of which some are functions.
        methods = {name: value for name, value in vars(part).items() if hasattr(type(part), name)}
        found += [f"{type(part).__name__}.{name}" for name, value in methods.items() if _is_foreign(value)]
    found += [f"a forward hook on {type(head).__name__}" for head in heads if head and has_forward_hooks(head)]
    return list(dict.fromkeys(found))


def _replaced_in_module(module: Any) -> Iterator[str]:
    for name, value in vars(module).items():
        if inspect.isclass(value) and value.__module__ == module.__name__:
            yield from (f"{name}.{method}" for method, function in vars(value).items() if _is_foreign(function))
        elif not name.startswith("__") and _is_foreign(value):
            yield f"{module.__name__}.{name}"


def _is_foreign(value: Any) -> bool:
    """By where its code is, since `functools.wraps` copies the name and the module of what it replaces."""
    if isinstance(value, partial):
        return _is_foreign(value.func)
    function = getattr(value, "__func__", value)
    if not inspect.isfunction(function):
        return False
    file = function.__code__.co_filename
    is_standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "site-packages" not in file
    if not (is_standard or file.startswith((*_LIBRARIES, _RAYDET))):
        return True
    return _is_foreign(getattr(function, "__wrapped__", None))
