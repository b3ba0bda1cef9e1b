"""Every use of a private name of detectron2 or torch, so that an upgrade has one place to look."""

from typing import Any

import torch
from detectron2.utils import comm
from detectron2.utils.events import EventStorage


def set_local_process_group(group: Any) -> None:
    """`comm.get_local_rank()` needs this. The git main's public way assumes equally many workers on each node."""
    comm._LOCAL_PROCESS_GROUP = group


def take_images(storage: EventStorage) -> list[tuple[str, Any, int]]:
    """The (name, RGB image with channels first, iteration) of each `put_image` since the last call."""
    images = list(storage._vis_data)
    storage.clear_images()
    return images


def cpu_has_bf16() -> bool:
    """In hardware: torch also emulates bf16, many times slower than fp32."""
    return bool(torch.cpu._is_avx512_bf16_supported())
