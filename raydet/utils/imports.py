"""Helps the import of large libraries along."""

import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """For work that makes many objects and almost no garbage, where looking for it takes a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def allow_a_read_only_disk() -> None:
    """Where no temporary folder can be written to, lets the libraries that prediction needs be imported anyway."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        tempfile.tempdir = os.getcwd()  # portalocker, which detectron2 imports, asks for its name
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", os.getcwd())  # torch makes it, unless it is there
        sys.modules.setdefault("wandb", None)  # type: ignore[arg-type]  # it makes a folder, and timm can do without it
