"""Makes sure that a .pkl of weights holds arrays and nothing else, before detectron2 opens it with plain pickle."""

import codecs
import pickle
from collections import OrderedDict
from typing import Any

import numpy as np

from raydet.store.weights import deserialise
from raydet.utils.errors import InputError


class _Array:
    """Stands in for an array or a tensor, so that looking costs no memory."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _NumberType(_Array):
    def __init__(self, code: str, *arguments: Any) -> None:
        if np.dtype(code).kind not in "biufSU":
            raise pickle.UnpicklingError(f"it holds an array of {np.dtype(code)}")


_ALLOWED: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): lambda text, encoding: codecs.encode(text, "latin1"),
    ("numpy", "dtype"): _NumberType,
    ("numpy", "ndarray"): None,  # it is named, and must never be called
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): _Array,
    ("numpy.core.numeric", "_frombuffer"): _Array,
    ("torch._utils", "_rebuild_tensor_v2"): _Array,
    ("torch._utils", "_rebuild_parameter"): _Array,
    ("torch.storage", "_load_from_bytes"): deserialise,  # this is a pickle again
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in _ALLOWED:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return _ALLOWED[key]


def require_only_arrays(file: str) -> None:
    """Runs none of the file's code."""
    try:
        with open(file, "rb") as stream:
            _ArraysOnly(stream, encoding="latin1").load()
    except (pickle.UnpicklingError, TypeError) as error:
        raise InputError(
            f"model.weights: {file} is not a pickle of arrays alone, as {error}. "
            "If you trust it, load it yourself and save only its weights."
        ) from None
