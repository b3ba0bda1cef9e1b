"""Counts the bytes of the tensors that are alive, as a GPU's allocator would. A kernel's own workspace is not seen."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes:
    """`now` and `peak` are of the storages that it has been told about."""

    def __init__(self):
        self.now = self.peak = 0
        self._known = weakref.WeakSet()

    def add(self, storage):
        if storage not in self._known:
            self._known.add(storage)
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size):
        self.now -= size


class NewTensors(TorchDispatchMode):
    """Counts those that operators make inside the block."""

    def __init__(self):
        super().__init__()
        self.bytes = LiveBytes()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in given:
                self.bytes.add(storage)
        return result


def _storages(tree):
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
