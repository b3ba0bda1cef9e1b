"""Small messages between ranks. They travel on gloo, so on a GPU they never wait for the device."""

from functools import lru_cache
from typing import Any

import torch.distributed as dist
from detectron2.utils import comm


def cpu_group() -> Any:
    return _cpu_group_beside(dist.group.WORLD)


@lru_cache(1)
def _cpu_group_beside(world: Any) -> Any:
    return world if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=_timeout)


_timeout: Any = None


def set_timeout(timeout: Any) -> None:
    """For the group that `cpu_group` makes beside an NCCL one."""
    global _timeout
    _timeout = timeout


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
