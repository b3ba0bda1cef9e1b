"""Files named by a local path or by the URI of any pyarrow file system."""

import ctypes
import hashlib
import io
import os
import posixpath
import re
import shutil
import sys
import threading
import time
import uuid
from collections.abc import Callable
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, BinaryIO, Concatenate

from raydet.utils.errors import InputError

MAX_ANNOTATION_BYTES = 8 * 2**30
MAX_SMALL_FILE_BYTES = 16 * 2**20
# How pyarrow words a lost connection or an overloaded server, as opposed to a missing file or a refused login.
_PASSING_FAULT = re.compile(
    r"NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|UNAVAILABLE|INTERNAL_FAILURE|InternalError|curlCode|timed? ?out"
    r"|status (429|5\d\d)|connection (re|ab|cl)",
    re.IGNORECASE,
)

# Imported first, PyPI's pyarrow would load the system's C++ library, which may be too old for conda's torch.
if (_conda_cpp := Path(sys.base_prefix, "lib", "libstdc++.so.6")).exists():
    ctypes.CDLL(str(_conda_cpp))


outage = threading.Event()  # set while remote storage is being tried again


class StorageError(OSError):
    """Remote storage that has gone on failing. It is no fault of the user's files."""


def with_retries[T](path: str, action: Callable[[], T]) -> T:
    """Runs an action on a path. On remote storage, a failure that may pass is tried again for `retry_seconds()`."""
    if not is_remote(path):
        return action()
    deadline, pause = time.monotonic() + retry_seconds(), 0.5
    while True:
        try:
            done = action()
            outage.clear()
            return done
        except OSError as error:
            if isinstance(error, StorageError) or not _PASSING_FAULT.search(str(error)):
                raise
            if time.monotonic() + pause > deadline:
                raise StorageError(f"{path} has not answered for {retry_seconds():g} s: {error}") from error
        outage.set()
        time.sleep(pause)
        pause = min(2 * pause, 10)


def retry_seconds() -> float:
    return float(os.environ.get("RAYDET_RETRY_SECONDS", 300))


def _retried[**P, T](function: Callable[Concatenate[str, P], T]) -> Callable[Concatenate[str, P], T]:
    @wraps(function)
    def retrying(path: str, /, *arguments: P.args, **options: P.kwargs) -> T:
        return with_retries(path, lambda: function(path, *arguments, **options))

    return retrying


def is_remote(path: str) -> bool:
    return "://" in path


def join(base: str, *parts: str) -> str:
    """`parts` below `base`. An absolute part starts over, and a URI's `?options` stay at its end."""
    for part in parts:
        if is_remote(part) or part.startswith("/"):
            base = part
        elif is_remote(base):
            address, mark, options = base.partition("?")
            scheme, _, path = address.partition("://")
            base = f"{scheme}://{posixpath.normpath(posixpath.join(path, part))}{mark}{options}"
        else:
            base = os.path.normpath(os.path.join(base, part))
    return base


def parent(path: str) -> str:
    return join(path, "..")


def name(path: str) -> str:
    return posixpath.basename((path.partition("?")[0] if is_remote(path) else path).rstrip("/"))


def stem(path: str) -> str:
    return posixpath.splitext(name(path))[0]


def suffix(path: str) -> str:
    return posixpath.splitext(name(path))[1].lower()


def locate(path: str) -> tuple[Any, str]:
    """The pyarrow file system that holds `path`, and the path within it."""
    from pyarrow import fs

    if not is_remote(path):
        return fs.LocalFileSystem(), os.path.abspath(path)
    address, mark, options = path.partition("?")
    scheme, _, rest = address.partition("://")
    bucket, _, key = rest.partition("/")
    system, root = _connect(f"{scheme}://{bucket}/{mark}{options}")
    return system, posixpath.join(root, key).rstrip("/")


@lru_cache
def _connect(uri: str) -> tuple[Any, str]:
    from pyarrow import fs

    try:
        return fs.FileSystem.from_uri(uri)
    except (ValueError, OSError) as error:
        raise InputError(f"{uri} cannot be opened: {error}") from None


def is_file(path: str) -> bool:
    return bool(_info(path).is_file) if is_remote(path) else os.path.isfile(path)


def is_folder(path: str) -> bool:
    return _info(path).type.name == "Directory" if is_remote(path) else os.path.isdir(path)


@_retried
def _info(path: str) -> Any:
    system, inner = locate(path)
    return system.get_file_info(inner)


@_retried
def listing(folder: str, recursive: bool = False) -> list[str]:
    """The sorted names in `folder`, or with `recursive` the relative paths of its files. Empty if it is absent."""
    from pyarrow import fs

    if not is_folder(folder):
        return []
    if not is_remote(folder) and not recursive:
        return sorted(os.listdir(folder))
    system, inner = locate(folder)
    found = system.get_file_info(fs.FileSelector(inner, recursive=recursive, allow_not_found=True))
    return sorted(posixpath.relpath(entry.path, inner) for entry in found if entry.is_file or not recursive)


def visible_files(folder: str) -> list[str]:
    """The sorted relative paths of the files below `folder`, less hidden ones and those in hidden folders."""
    if is_remote(folder):
        return [file for file in listing(folder, recursive=True) if not any(map(is_hidden, file.split("/")))]
    files, seen = [], set()
    for place, folders, names in os.walk(folder, followlinks=True):
        is_new = (real := os.path.realpath(place)) not in seen or not os.path.realpath(parent(place)).startswith(real)
        seen.add(real)
        folders[:] = [name for name in folders if is_new and not is_hidden(name)]  # a link may lead back up
        prefix = "" if place == folder else f"{os.path.relpath(place, folder)}/"
        files += [prefix + name for name in names if is_new and not is_hidden(name)]
    return sorted(files)


def is_hidden(name: str) -> bool:
    """Such as `.ipynb_checkpoints`, and what macOS and Synology's servers leave in an archive."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")


def size(path: str) -> int:
    return size_and_time(path)[0]


def size_and_time(path: str) -> tuple[int, int]:
    """In bytes, and in nanoseconds since 1970. Both are 0 for a file that is not there."""
    info = _info(path)
    return int(info.size or 0), int(info.mtime_ns or 0)


@_retried
def sizes_and_times(folder: str) -> dict[str, tuple[int, int]]:
    """`size_and_time` of each file in a folder, by name, from one listing."""
    from pyarrow import fs

    system, inner = locate(folder)
    found = system.get_file_info(fs.FileSelector(inner, allow_not_found=True))
    return {entry.base_name: (entry.size, entry.mtime_ns) for entry in found if entry.is_file}


def open_input(path: str) -> BinaryIO:
    """For reading a part of a file, without downloading a remote one whole."""
    if not is_remote(path):
        return open(path, "rb")
    system, inner = locate(path)
    return io.BufferedReader(_Seekable(system.open_input_file(inner)), 2**15)


class _Seekable(io.RawIOBase):
    """A pyarrow file, as Python's buffered reader wants one."""

    def __init__(self, file: Any) -> None:
        self.readinto, self.seek, self.tell = file.readinto, file.seek, file.tell  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


@_retried
def read_bytes(path: str, limit: int | None = None) -> bytes:
    system, inner = locate(path)
    with system.open_input_file(inner) as file:
        if limit is not None and file.size() > limit:
            raise InputError(f"{path} is {file.size() >> 20} MiB; the limit for such a file is {limit >> 20} MiB.")
        return bytes(file.read())


def read_input(path: str, limit: int = MAX_SMALL_FILE_BYTES) -> bytes:
    """The bytes of a user's file."""
    try:
        return read_bytes(path, limit)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except StorageError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def read_text(path: str, limit: int = MAX_SMALL_FILE_BYTES) -> str:
    """The text of a user's file."""
    try:
        text = read_input(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is damaged or in UTF-16. Save it as UTF-8.")
    return text


def write_bytes(path: str, content: bytes | memoryview) -> None:
    """Replaces `path` as a whole: a reader, or a crash, finds the old content or the new."""
    if is_remote(path):
        _write_remote(path, content)
        return
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@_retried
def _write_remote(path: str, content: bytes | memoryview) -> None:
    system, inner = locate(path)
    # An object store shows an upload only once it is complete; anything else needs the rename.
    atomic = system.type_name in ("s3", "gcs", "abfs")
    if not atomic:
        system.create_dir(posixpath.dirname(inner))
    with system.open_output_stream(inner if atomic else f"{inner}.partial", compression=None) as file:
        file.write(content)
    if not atomic:
        system.move(f"{inner}.partial", inner)


@_retried
def remove(path: str) -> None:
    """Deletes a file or a folder, if it is there."""
    system, inner = locate(path)
    if is_file(path):
        system.delete_file(inner)
    elif is_folder(path):
        system.delete_dir(inner)


def move(source: str, target: str) -> None:
    """Moves a file or a folder within one file system."""
    if not is_remote(source):
        os.makedirs(parent(target), exist_ok=True)
        shutil.move(source, target)
        return
    for relative in ["."] if is_file(source) else listing(source, recursive=True):
        write_bytes(join(target, relative), read_bytes(join(source, relative)))
    remove(source)


def cache_root() -> str:
    return os.environ.get("RAYDET_CACHE") or os.path.expanduser("~/.cache/raydet")


def cache_path(path: str, section: str = "") -> str:
    """The place on this node's disk that stands for a remote path. A local path stands for itself."""
    if not is_remote(path):
        return path
    digest = hashlib.sha256(parent(path).encode()).hexdigest()[:24]
    return os.path.join(cache_root(), section, digest, name(path))
