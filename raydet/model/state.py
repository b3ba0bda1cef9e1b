"""The part of a model that differs between ranks: buffers such as BatchNorm's, and plain attributes.

RetinaNet's loss normaliser is such an attribute. No `state_dict` holds it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raydet.utils import distributed, private
from raydet.utils.errors import InputError, some

RankState = dict[str, dict[str, Any]]  # by module, then by attribute


def unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, DistributedDataParallel) else model


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def is_finite(model: nn.Module) -> bool:
    return bool(nn.utils.get_total_norm([parameter.data for parameter in model.parameters()], 1).isfinite())


def cpu_copy(value: Any) -> Any:
    """A snapshot that training cannot change while it is being written."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if isinstance(value, dict):
        return {key: cpu_copy(item) for key, item in value.items()}
    return type(value)(map(cpu_copy, value)) if type(value) in (list, tuple) else value


def portable_weights(model: nn.Module) -> dict[str, Any]:
    """A copy of the `state_dict` on the CPU. It keeps the layers' versions, which some projects' loaders ask for."""
    weights = model.state_dict()
    weights.update(cpu_copy(weights))
    return weights


def _own_state(module: nn.Module) -> dict[str, Any]:
    if type(module).__name__.startswith("FrozenBatchNorm"):
        return {}
    plain = {name: value for name, value in vars(module).items() if type(value) in (int, float, torch.Tensor)}
    return plain | dict(module.named_buffers(recurse=False))


def rank_state(model: nn.Module) -> RankState:
    return {path: cpu_copy(state) for path, module in model.named_modules() if (state := _own_state(module))}


def attributes(model: nn.Module) -> RankState:
    """The part of `rank_state` that no `state_dict` holds: what the model's code set, until training changes it."""
    saved = model.state_dict().keys()
    return {
        path: {name: value for name, value in own.items() if f"{path}.{name}".lstrip(".") not in saved}
        for path, own in rank_state(model).items()
    }


def changed_since(built: RankState, model: nn.Module) -> RankState:
    """`rank_state`, less the `attributes` that still have their first value, so that new code may give them another."""

    def is_unchanged(first: Any, now: Any) -> bool:
        if isinstance(first, torch.Tensor) and isinstance(now, torch.Tensor):
            return torch.equal(first, now)
        return type(first) is type(now) and bool(first == now)

    return {
        path: {name: value for name, value in own.items() if not is_unchanged(built.get(path, {}).get(name), value)}
        for path, own in rank_state(model).items()
    }


@torch.no_grad()
def load_rank_state(model: nn.Module, state: RankState, exactly: bool = False) -> None:
    """With `exactly`, attributes that the model has gained since are removed."""
    device = device_of(model)
    for path, module in model.named_modules():
        current, wanted = _own_state(module), state.get(path, {})
        for name, value in wanted.items():
            if not isinstance(value, torch.Tensor):
                setattr(module, name, value)
            elif isinstance(present := current.get(name), torch.Tensor) and present.shape == value.shape:
                present.copy_(value)
            else:
                setattr(module, name, value.to(device, copy=True))
        for name in current.keys() - wanted.keys() if exactly else ():
            delattr(module, name)


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """After the block, each layer is in train or eval mode as it was before."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def as_on_rank_zero(model: nn.Module) -> Iterator[RankState]:
    """For the block, every rank has rank 0's model. Then each gets its own back, with its train and eval modes."""
    own = rank_state(model)
    shared = distributed.from_rank_zero(own)
    load_rank_state(model, shared, exactly=True)
    with keeping_modes(model):
        try:
            yield shared
        finally:
            load_rank_state(model, own, exactly=True)


def load_weights(model: nn.Module, weights: dict[str, torch.Tensor]) -> None:
    """Weights that this same model gave, so none of `load_state_dict`'s upgrades of old formats may apply."""
    own = model.state_dict()
    if own.keys() != weights.keys() or any(own[name].shape != weights[name].shape for name in own):
        changed = sorted(own.keys() ^ weights.keys()) or [
            name for name in own if own[name].shape != weights[name].shape
        ]
        raise InputError(f"The model's code has changed since its weights were saved: {some(changed)} differ.")
    copy_weights(weights, model)


@torch.no_grad()
def copy_weights(weights: dict[str, torch.Tensor], model: nn.Module) -> None:
    """Some or all of the model's own, as they are."""
    own = model.state_dict()
    for name, value in weights.items():
        own[name].copy_(value)


class Undo:
    """Puts the buffers and the plain attributes back if a block, such as a forward and backward pass, fails."""

    def __init__(self, model: nn.Module) -> None:
        live = [module for module in model.modules() if _own_state(module) or any(module.children())]
        self._normalising = [module for module in live if hasattr(module, "running_mean")]
        self._others = [module for module in live if not type(module).__module__.startswith("torch.")]

    def __enter__(self) -> None:
        self._buffers = [buffer for module in self._normalising for buffer in module.buffers(recurse=False)]
        self._copies = private.copies_of(self._buffers)
        self._attributes = [vars(module).copy() for module in self._others]

    @torch.no_grad()
    def __exit__(self, kind: type | None, error: BaseException | None, trace: object) -> None:
        if error:
            for buffer, copy in zip(self._buffers, self._copies, strict=True):
                buffer.copy_(copy)
            for module, attributes in zip(self._others, self._attributes, strict=True):
                vars(module).clear()
                vars(module).update(attributes)
