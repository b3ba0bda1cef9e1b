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
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach()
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
    """The value that `as_plain` was given. What is `present` is filled in place, since others may hold it too.

    A tensor that is not present goes to `device`.
    """
    if isinstance(saved, torch.Tensor):
        if not isinstance(present, torch.Tensor):
            return saved.to(device)
        return present.copy_(saved) if present.shape == saved.shape else saved.to(present.device)
    if isinstance(saved, list | tuple):
        by_place = dict(enumerate(present)) if isinstance(present, list | tuple) else {}
        items = type(saved)(restored(item, by_place.get(place), device) for place, item in enumerate(saved))
        return _filled(present, items)
    if not isinstance(saved, dict):
        return saved
    if saved.get(_KIND) == "array":
        return _filled(present, saved["items"].numpy())
    if saved.get(_KIND) == "deque":
        return _filled(present, deque(restored(saved["items"], None, device), saved["most"]))
    if saved.get(_KIND) == "set":
        return _filled(present, set(saved["items"]))
    there = present if isinstance(present, dict) else {}
    return _filled(present, type(saved)({key: restored(item, there.get(key), device) for key, item in saved.items()}))


def _filled(present: Any, value: Any) -> Any:
    """`present` with the content of `value`, or `value` itself if `present` cannot take that."""
    if isinstance(value, tuple) or not isinstance(present, type(value)):
        return value
    if isinstance(value, np.ndarray):
        if (present.shape, present.dtype) != (value.shape, value.dtype) or not present.flags.writeable:
            return value
        present[...] = value
    elif isinstance(value, dict | set):
        present.clear()
        present.update(value)
    else:
        present.clear()
        present.extend(value)
    return present


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The value itself, or those in its lists and dicts."""
    if isinstance(value, torch.Tensor):
        return [value]
    if type(value) in MAPPINGS:
        return tensors_in(list(value.values()))
    if type(value) in (list, tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return []
