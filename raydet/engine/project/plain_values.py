"""Turns the values that a project keeps into what a checkpoint can hold without pickled code, and back."""

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch

MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
_KIND = "raydet: kind"  # the key that marks a dict as standing for something else


def as_plain(value: Any) -> Any:
    """Raises `TypeError` for anything but tensors, arrays of numbers, scalars and Python's containers of them."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, torch.Tensor) or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray):
        return {_KIND: "array", "items": torch.from_numpy(value.copy())}
    if type(value) is deque:
        return {_KIND: "deque", "items": as_plain(list(value)), "most": value.maxlen}
    if type(value) is set:
        return {_KIND: "set", "items": as_plain(sorted(value, key=repr))}
    if type(value) in (list, tuple):
        return type(value)(map(as_plain, value))
    if type(value) in MAPPINGS:
        kind = dict if type(value) is defaultdict else type(value)
        return kind({as_plain(key): as_plain(item) for key, item in value.items()})
    raise TypeError(type(value).__name__)


@torch.no_grad()
def restored(saved: Any, present: Any = None, device: torch.device | str = "cpu") -> Any:
    """The value that `as_plain` was given. The tensors and dicts that are `present` are filled in place.

    That keeps a tensor in its optimizer, and a `defaultdict` its default. Other tensors go to `device`.
    """
    if isinstance(saved, torch.Tensor):
        if not isinstance(present, torch.Tensor):
            return saved.to(device)
        return present.copy_(saved) if present.shape == saved.shape else saved.to(present.device)
    if isinstance(saved, list | tuple):
        by_place = dict(enumerate(present)) if isinstance(present, list | tuple) else {}
        return type(saved)(restored(item, by_place.get(place), device) for place, item in enumerate(saved))
    if not isinstance(saved, dict):
        return saved
    if saved.get(_KIND) == "array":
        return saved["items"].numpy()
    if saved.get(_KIND) == "deque":
        return deque(restored(saved["items"], None, device), saved["most"])
    if saved.get(_KIND) == "set":
        return set(saved["items"])
    filled = present if isinstance(present, dict) else type(saved)()
    items = {key: restored(item, filled.get(key), device) for key, item in saved.items()}
    filled.clear()
    filled.update(items)
    return filled


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The value itself, or those in its lists and dicts."""
    if isinstance(value, torch.Tensor):
        return [value]
    if type(value) in MAPPINGS:
        return tensors_in(list(value.values()))
    if type(value) in (list, tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return []
