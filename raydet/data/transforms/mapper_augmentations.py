"""Finds and replaces the augmentations in any mapper, under whichever attribute it keeps them."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from detectron2.data import transforms
from torch import nn

from raydet.data.loader import Mapper

# These may be empty. DatasetMapper and the mappers of detectron2's projects use them.
_USUAL_NAMES = ("augmentations", "augmentation", "tfm_gens")
_DEEPEST = 4
Replace = Callable[[str, Any], Any]  # from an attribute's name and value, to its new value


def with_augmentations(mapper: Mapper, change: Callable[[list[Any]], list[Any]]) -> Mapper:
    """A copy, with each of its lists changed. Mappers that it wraps are changed too."""

    def changed(name: str, value: Any) -> Any:
        if isinstance(value, transforms.AugmentationList) or (name in _USUAL_NAMES and _is_augmentation(value)):
            return transforms.AugmentationList(change([value]))
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            is_list = all(map(_is_augmentation, value)) if len(value) else False
            if is_list or (name in _USUAL_NAMES and not any(isinstance(item, str | dict) for item in value)):
                return change(list(value))
        return value

    return _replaced(mapper, changed)  # type: ignore[no-any-return]


def without_crops(mapper: Mapper) -> Mapper:
    """A copy in which a crop that is kept by itself, and not in a list, takes the whole image."""

    def changed(name: str, value: Any) -> Any:
        is_crop = isinstance(value, transforms.Augmentation) and "Crop" in type(value).__name__
        return transforms.RandomCrop("relative", (1.0, 1.0)) if is_crop else value

    return _replaced(mapper, changed)  # type: ignore[no-any-return]


def augmentations_of(mapper: Mapper) -> list[Any]:
    """Those of all its lists."""
    found: list[Any] = []

    def note(listed: list[Any]) -> list[Any]:
        found.extend(listed)
        return listed

    with_augmentations(mapper, note)
    return found


def _is_augmentation(value: Any) -> bool:
    return isinstance(value, transforms.Augmentation | transforms.Transform)


def _replaced(holder: Any, replace: Replace, depth: int = 0) -> Any:
    """The holder itself where nothing in it is replaced, and otherwise a copy."""

    def inside(name: str, value: Any) -> Any:
        new = replace(name, value)
        return _replaced(value, replace, depth + 1) if new is value else new

    if depth > _DEEPEST or _is_augmentation(holder):
        return holder
    if type(holder) in (list, tuple) and holder and all(map(callable, holder)):
        return type(holder)(inside("", item) for item in holder)
    if isinstance(holder, partial):
        arguments = [inside("", value) for value in holder.args]
        return partial(
            holder.func, *arguments, **{name: inside(name, value) for name, value in holder.keywords.items()}
        )
    is_mapper = callable(holder) and not inspect.isroutine(holder) and not isinstance(holder, type | nn.Module)
    if type(holder) is not dict and not (is_mapper and hasattr(holder, "__dict__")):
        return holder
    fields = holder if isinstance(holder, dict) else vars(holder)
    changes = {name: new for name, value in fields.items() if (new := inside(str(name), value)) is not value}
    if not changes:
        return holder
    changed = copy.copy(holder)
    (changed if isinstance(changed, dict) else vars(changed)).update(changes)
    return changed
