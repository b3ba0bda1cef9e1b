"""Where a tensor is supposed to be, and what the pretend device has been asked to do."""

import sys
from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.live_bytes import LiveBytes

INDEX = 3  # not 0, so that a hard-coded cuda:0 shows


class Copy(NamedTuple):
    to_gpu: bool
    shape: tuple
    dtype: torch.dtype
    site: str


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else None


def place_of(tensor):
    """The GPU's index, or None for the host."""
    return getattr(_storage(tensor), "gpu", None)


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _site():
    """The innermost line of raydet or of a test."""
    frame = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if ("/raydet/" in file or "/tests/" in file) and "pretend_gpu/" not in file and "site-packages" not in file:
            return f"{file.rpartition('/')[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return "?"


class Device:
    def __init__(self, memory):
        self.memory, self.bytes = memory, LiveBytes()
        self.waits = []  # each call for which the host would wait
        self.copies = []
        self.tuned_shapes = defaultdict(set)  # by kernel: the inputs that cuDNN would tune for
        self.new_tensors_go_to = None
        self.is_building_ddp = False  # its buckets are on the device, and its map of used parameters is not

    def wait(self, call):
        self.waits.append(f"{call} at {_site()}")

    def put(self, tensor, place):
        """Marks the tensor as being there."""
        if (storage := _storage(tensor)) is not None:
            storage.gpu = place
            if place is not None:
                before = self.bytes.now
                self.bytes.add(storage)
                if self.memory and self.bytes.now > max(self.memory, before):
                    raise torch.OutOfMemoryError("CUDA out of memory.")
        return tensor

    def note_copy(self, tensor, place, blocks):
        self.copies.append(Copy(place is not None, tuple(tensor.shape), tensor.dtype, _site()))
        if blocks:
            self.wait(f"a copy of {tuple(tensor.shape)}")

    def move(self, tensor, place, blocks=True):
        self.note_copy(tensor, place, blocks)
        return self.put(tensor.clone(), place)

    @contextmanager
    def creating_on(self, place):
        """For the block, an operator with no tensor among its inputs makes its result there."""
        before, self.new_tensors_go_to = self.new_tensors_go_to, place
        try:
            yield
        finally:
            self.new_tensors_go_to = before
