"""Small messages between ranks. They travel on gloo, so on a GPU they never wait for the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from detectron2.utils import comm

from raydet.utils import private
from raydet.utils.errors import one_line, would_repeat

T = TypeVar("T")
_beside: dict[Any, Any] = {}  # by the default group that each accompanies
_for_agreement: dict[Any, Any] = {}
_alone: dict[Any, Any] = {}
_AGREED = "raydet_failed_together"
_FAILURE_WAIT_SECONDS = 60


def cpu_group(timeout: timedelta | None = None) -> Any:
    """Beside NCCL, the first call makes it, and so sets its timeout."""
    world = dist.group.WORLD
    if dist.get_backend() == "gloo":
        return world
    if world not in _beside:
        _beside[world] = dist.new_group(backend="gloo", timeout=timeout)
    return _beside[world]


def from_rank_zero(value: T) -> T:
    if comm.get_world_size() == 1:
        return value
    holder = [value]
    dist.broadcast_object_list(holder, src=0, group=cpu_group())
    return holder[0]


def from_all_ranks(value: T) -> list[T]:
    return list(comm.all_gather(value, cpu_group())) if comm.get_world_size() > 1 else [value]


def to_rank_zero(value: T) -> list[T]:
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


def prepare_ranks_alone() -> None:
    """Every rank calls this together. After that, a rank may enter `each_rank_alone` without the others."""
    if comm.get_world_size() > 1 and dist.group.WORLD not in _alone:
        _alone[dist.group.WORLD] = dist.new_subgroups(1)[0]


@contextmanager
def each_rank_alone() -> Iterator[None]:
    """Every rank enters this together. In the block its collectives reach no other, so it may fail half way."""
    if comm.get_world_size() == 1:
        yield
        return
    prepare_ranks_alone()
    with private.as_the_world(_alone[dist.group.WORLD]):
        yield


def prepare_agreement() -> None:
    """Every rank calls this once, before any `sync_errors`.

    It has its own group, which no other message can be taken for.
    """
    if comm.get_world_size() > 1 and dist.group.WORLD not in _for_agreement:
        _for_agreement[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timedelta(days=1))


@contextmanager
def sync_errors() -> Iterator[None]:
    """If the block fails on any rank, it fails on all of them, which `failed_together` then says.

    A rank that has failed waits a minute for the others, as they may be stuck in a collective that it never reached.
    """
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    group = _for_agreement.get(dist.group.WORLD) if comm.get_world_size() > 1 else None
    if group is None:
        if failure:
            failure.__dict__[_AGREED] = comm.get_world_size() == 1
            raise failure
        return
    failures = torch.tensor([int(failure is not None)])
    try:
        waiting = dist.all_reduce(failures, group=group, async_op=True)
        waiting.wait(timedelta(seconds=_FAILURE_WAIT_SECONDS)) if failure else waiting.wait()
    except RuntimeError as lost:
        raise failure or lost from None
    if failures.item():
        own = failure and (would_repeat(failure, comm.get_rank()) or RuntimeError(one_line(failure)))
        first = next(filter(None, comm.all_gather(own, group)))
        failure = failure or first
        failure.__dict__[_AGREED] = True
        raise failure


def failed_together(error: BaseException) -> bool:
    """Whether every rank is known to be handling this error, so that they can still exchange messages."""
    return bool(error.__dict__.get(_AGREED))
