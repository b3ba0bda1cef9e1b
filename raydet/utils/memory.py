"""Work that may not fit into the GPU's memory."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from raydet.utils.errors import is_out_of_memory

Item = TypeVar("Item")
Result = TypeVar("Result")


def release() -> None:
    """After running out: frees what the failed pass has left."""
    gc.collect()
    torch.cuda.empty_cache()


def in_batches_that_fit(work: Callable[[list[Item]], list[Result]], items: list[Item]) -> list[Result]:
    """The results for all the items at once, or else for one half after the other."""
    try:
        return work(items)
    except RuntimeError as error:
        if len(items) == 1 or not is_out_of_memory(error):
            raise
    release()  # here, the error no longer holds on to the tensors
    middle = len(items) // 2
    return in_batches_that_fit(work, items[:middle]) + in_batches_that_fit(work, items[middle:])
