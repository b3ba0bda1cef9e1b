"""Saves and restores what objects hold, without their help: modules, optimizers, tensors and plain values."""

import copy
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from weakref import ProxyTypes

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from raydet.engine.project.hooks import by_name
from raydet.engine.project.instance import ProjectInstance
from raydet.engine.project.plain_values import MAPPINGS, as_plain, restored, tensors_in
from raydet.job.targets import is_the_users
from raydet.model import state
from raydet.utils import private

Saved = dict[str, dict[str, dict[Any, Any]]]  # by the path of the holder, then by kind, then by name
_SET_BY_THE_LOOP = ("iter", "start_iter", "max_iter")


class Attributes:
    """Those of the `roots`, and of the containers, schedulers, holders of tensors and user's objects among them.

    Args:
        roots: By a name that is the same on every start.
        models: The trained one, bare and as it is wrapped. Its tensors are saved elsewhere.
        others: What else is saved elsewhere.
    """

    def __init__(self, roots: dict[str, Any], models: Sequence[nn.Module], others: Sequence[Any]) -> None:
        self._roots = roots
        self._models = models
        self._others = others
        self._at_the_start: Saved = {}

    def save(self) -> Saved:
        """A plain value that has not changed since `restore` is left out, so that new code may give it another."""
        taken = {tensor.data_ptr() for tensor in self._models[0].state_dict().values()}
        saved: Saved = {}
        for path, holder in self._holders().items():
            first = self._at_the_start.get(path, {}).get("values", {})
            kinds = saved[path] = {"modules": {}, "states": {}, "values": {}}
            for name, value in self._items(holder):
                with suppress(TypeError):
                    if isinstance(value, nn.Module):
                        kinds["modules"][name] = {"weights": _not_yet_taken(value, taken), "training": value.training}
                    elif _has_state(value):
                        kinds["states"][name] = as_plain(value.state_dict())
                    elif _must_be_saved(plain := as_plain(value), first.get(name, ()), taken):
                        kinds["values"][name] = plain
        return saved

    def restore(self, saved: Saved, with_schedulers: bool = True) -> None:
        """Also at the start of a new run, with nothing."""
        self._at_the_start.clear()  # so that `save` leaves nothing out
        self._at_the_start = {path: {"values": kinds["values"]} for path, kinds in self.save().items()}
        for path, holder in self._holders(with_schedulers).items():
            if path not in saved:
                continue
            present = dict(self._items(holder))
            for name, module in saved[path]["modules"].items():
                if not isinstance(present.get(name), nn.Module) and (made := self._like(module["weights"])):
                    present[name] = holder[name] = made.train(module["training"])
                if isinstance(present.get(name), nn.Module):
                    state.copy_weights(module["weights"], present[name])
            for name, own in saved[path]["states"].items():
                if _has_state(present.get(name)):
                    present[name].load_state_dict(restored(own))
            for name, value in saved[path]["values"].items():
                if name in present or isinstance(holder, dict):
                    holder[name] = restored(value, present.get(name), state.device_of(self._models[0]))

    def _like(self, weights: dict[str, torch.Tensor]) -> nn.Module | None:
        """In the place of a copy of the model that was made in the middle of the run."""
        return next((copy.deepcopy(model) for model in self._models if {*model.state_dict()} == {*weights}), None)

    def _holders(self, with_schedulers: bool = True) -> dict[str, Any]:
        """Each is a list or a dict. An object is there as the dict of its attributes."""
        holders: dict[str, Any] = {}
        seen = set(map(id, self._roots.values()))
        pending = deque((name, vars(root)) for name, root in self._roots.items())
        while pending:
            path, holder = pending.popleft()
            holders[path] = holder
            for name, value in self._items(holder):
                is_wanted = with_schedulers or not isinstance(value, LRScheduler)
                if id(value) not in seen and is_wanted and (inner := _inside(value)) is not None:
                    seen.add(id(value))
                    pending.append((f"{path}.{name}", inner))
        return holders

    def _items(self, holder: Any) -> Iterator[tuple[Any, Any]]:
        elsewhere = set(map(id, (*self._others, *self._roots.values())))
        is_a_trainer = any(holder is vars(root) for root in self._roots.values() if hasattr(root, "run_step"))
        for name, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            is_left_out = type(value) in ProxyTypes or id(value) in elsewhere
            is_left_out |= is_a_trainer and name in _SET_BY_THE_LOOP
            if type(name) in (str, int) and not is_left_out:
                yield name, value


def parts_of(instance: ProjectInstance) -> dict[str, Any]:
    """A project's trainers and hooks, by a name that is the same on every start."""
    parts = {"trainer": instance.trainer}
    if (inner := private.inner_trainer(instance.trainer)) is not instance.trainer:
        parts["inner trainer"] = inner
    return parts | by_name(instance.hooks.kept)


def attributes_of(instance: ProjectInstance) -> Attributes:
    """All that those hold, beside the trained model and its optimizer."""
    return Attributes(parts_of(instance), [instance.model, instance.wrapped_model], [instance.optimizer])


def _has_state(value: Any) -> bool:
    """A scheduler's own state holds its settings too, which a longer run changes. So its attributes are saved."""
    methods = all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict"))
    return methods and not isinstance(value, LRScheduler | nn.Module)


def _inside(value: Any) -> Any:
    """The list or dict to look further into, for a value that is not saved whole."""
    if type(value) in (list, tuple, *MAPPINGS):
        with suppress(TypeError):
            as_plain(value)
            return None
        return list(value) if isinstance(value, tuple) else value
    if isinstance(value, nn.Module | torch.Tensor | type) or _has_state(value) or not hasattr(value, "__dict__"):
        return None
    has_tensors = any(isinstance(part, nn.Module) or tensors_in(part) for part in vars(value).values())
    is_data = hasattr(value, "__iter__") or hasattr(value, "__getitem__")  # a loader, a dataset or a config
    is_a_helper = (
        is_the_users(getattr(sys.modules.get(type(value).__module__), "__file__", None) or "<>") and not is_data
    )
    return vars(value) if has_tensors or is_a_helper or isinstance(value, LRScheduler) else None


def _not_yet_taken(module: nn.Module, taken: set[int]) -> dict[str, torch.Tensor]:
    """A teacher may be held under several names, and is saved under the first."""
    weights = {name: value for name, value in module.state_dict().items() if value.data_ptr() not in taken}
    taken.update(value.data_ptr() for value in weights.values())
    return weights


def _must_be_saved(value: Any, first: Any, taken: set[int]) -> bool:
    if tensors := tensors_in(value):
        return not all(tensor.data_ptr() in taken for tensor in tensors)
    return bool(tensors_in(first) or value != first)
