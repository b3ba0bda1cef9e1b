"""This node's copies of remote files. A replaced object is fetched again, and the least recently used make room.

A mapper opens a record's `file_name` itself, so a copy must be a plain file whose name is known before it is fetched.
diskcache names its files at random, and fsspec's cache has no limit on its size.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from raydet.utils import paths

_IN_USE_SECONDS = 60  # a file that was asked for so recently may be waiting in a loader's queue
_checked: set[str] = set()  # the files that this process has compared with their remote object
_bytes_until_trim = 0.0


def _limit() -> float:
    return float(os.environ.get("RAYDET_CACHE_GB", 50)) * 10**9


def path_of(path: str) -> str:
    """Where the copy is, or will be. A local path is its own copy."""
    return paths.cache_path(path, "downloads")


def local_copy(path: str) -> str:
    """`path` on this node's disk. Each process asks once whether the object has changed since it was copied."""
    local = path_of(path)
    if local == path:
        return path
    with suppress(FileNotFoundError):
        stored = os.stat(local)
        if path in _checked or (stored.st_size, stored.st_mtime_ns) == paths.size_and_time(path):
            _checked.add(path)
            os.utime(local, ns=(time.time_ns(), stored.st_mtime_ns))
            return local
    _, modified = paths.size_and_time(path)
    content = paths.read_bytes(path, paths.MAX_ANNOTATION_BYTES)
    _make_room(len(content))
    paths.write_bytes(local, content)
    os.utime(local, ns=(time.time_ns(), modified))
    _checked.add(path)
    return local


def fresh_copy(path: str) -> str:
    """Like `local_copy`, for a file that may have changed while this process ran."""
    if paths.is_remote(path):
        Path(path_of(path)).unlink(missing_ok=True)
    return local_copy(path)


def forget_checks() -> None:
    """For a process that starts on another run."""
    _checked.clear()


def _make_room(size: int) -> None:
    """Looks at the whole cache only after a twentieth of its limit has been added."""
    global _bytes_until_trim
    _bytes_until_trim = min(_bytes_until_trim, _limit() / 20) - size
    if _bytes_until_trim > 0:
        return
    _bytes_until_trim = _limit() / 20
    files = []
    for file in Path(paths.cache_root(), "downloads").glob("*/*"):
        with suppress(FileNotFoundError):  # other workers trim too
            files.append((file.stat().st_atime, file.stat().st_size, file))
    excess = sum(length for _, length, _ in files) + size + _bytes_until_trim - _limit()
    for used, length, file in sorted(files):
        if excess <= 0 or time.time() - used < _IN_USE_SECONDS:
            break
        file.unlink(missing_ok=True)
        excess -= length
