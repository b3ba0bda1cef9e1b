"""A step's statistics stay on the device until a step is logged, since `put_scalar` would wait for each."""

from weakref import WeakKeyDictionary

import torch
from detectron2.utils.events import EventStorage, get_event_storage

_pending: WeakKeyDictionary[EventStorage, dict[str, torch.Tensor]] = WeakKeyDictionary()


def put_later(scalars: dict[str, torch.Tensor]) -> None:
    """Only the latest value of each name is kept."""
    _pending.setdefault(get_event_storage(), {}).update(scalars)


def put_pending(storage: EventStorage) -> None:
    """Puts what is waiting into `storage`. A share of nothing, which is NaN, is left out."""
    scalars = _pending.pop(storage, {})
    values = torch.stack([value.detach().float() for value in scalars.values()]).tolist() if scalars else []
    for name, value in zip(scalars, values, strict=True):
        if value == value:
            storage.put_scalar(name, value)


def pending_in(storage: EventStorage) -> dict[str, torch.Tensor]:
    """A copy of what is waiting."""
    return dict(_pending.get(storage, {}))
