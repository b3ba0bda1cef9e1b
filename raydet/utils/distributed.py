"""Small messages between ranks. They travel on gloo, so on a GPU they never wait for the device."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm

_beside: dict[Any, Any] = {}  # by the default group that each accompanies


def cpu_group(timeout: timedelta | None = None) -> Any:
    """Beside NCCL, the first call makes it, and so sets its timeout."""
    world = dist.group.WORLD
    if dist.get_backend() == "gloo":
        return world
    if world not in _beside:
        _beside[world] = dist.new_group(backend="gloo", timeout=timeout)
    return _beside[world]


def from_rank_zero[T](value: T) -> T:
    if comm.get_world_size() == 1:
        return value
    holder = [value]
    dist.broadcast_object_list(holder, src=0, group=cpu_group())
    return holder[0]


def from_all_ranks[T](value: T) -> list[T]:
    return list(comm.all_gather(value, cpu_group())) if comm.get_world_size() > 1 else [value]


def to_rank_zero[T](value: T) -> list[T]:
    """Empty on the other ranks."""
    return list(comm.gather(value, 0, cpu_group())) if comm.get_world_size() > 1 else [value]


def average_gradients(parameters: list[torch.nn.Parameter]) -> None:
    """Over the ranks, in one message. As under DDP, a parameter that no rank used keeps no gradient."""
    parts = [torch.zeros_like(own) if own.grad is None else own.grad for own in parameters]
    used = parts[0].new_tensor([own.grad is not None for own in parameters])
    message = torch.cat([used, *(part.flatten() for part in parts)])
    dist.all_reduce(message)
    used, *means = (message / dist.get_world_size()).split([len(parts), *(part.numel() for part in parts)])
    for own, part, mean, is_used in zip(parameters, parts, means, used.tolist(), strict=True):
        own.grad = part.copy_(mean.view(part.shape)) if is_used else None
