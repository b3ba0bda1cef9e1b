"""Files named by a local path or by the URI of any pyarrow file system."""

import ctypes
import hashlib
import io
import math
import os
import posixpath
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, BinaryIO, Concatenate, ParamSpec, TypeVar

import platformdirs
import tenacity

from raydet.utils.errors import InputError
from raydet.utils.secrets import redact, with_escaped_login

T = TypeVar("T")
P = ParamSpec("P")
MAX_ANNOTATION_BYTES = 8 * 2**30
MAX_SMALL_FILE_BYTES = 16 * 2**20
_OBJECT_STORES = ("s3", "gcs", "abfs")
_LOST_CONNECTION = (ConnectionError, TimeoutError)
_S3_FIRST_PAUSE = 0.025  # in seconds. pyarrow doubles it with each attempt.
_MOST_LOOKUP_SECONDS = 15  # for a bucket's region. A mistyped bucket fails in the same way, and must not take minutes.

# Imported first, PyPI's pyarrow would load the system's C++ library, which may be too old for conda's torch.
if (_conda_cpp := Path(sys.base_prefix, "lib", "libstdc++.so.6")).exists():
    ctypes.CDLL(str(_conda_cpp))


class StorageError(OSError):
    """Remote storage that has gone on failing. It is no fault of the user's files."""


def with_retries(path: str, action: Callable[[], T]) -> T:
    """Runs an action on a path. On remote storage, a lost connection is tried again for `retry_seconds()`.

    pyarrow does that itself for S3 and GCS, and gives all their faults one type. So there, a long wait tells an outage.
    """
    if not is_remote(path):
        return action()
    start = time.monotonic()
    try:
        return _retrying(_LOST_CONNECTION, retry_seconds())(action)
    except (StorageError, FileNotFoundError):
        raise
    except OSError as error:
        has_waited = time.monotonic() - start > max(retry_seconds() / 2, 0.5)
        if has_waited or isinstance(error, _LOST_CONNECTION):
            raise StorageError(redact(f"{path} has not answered for {retry_seconds():g} s: {error}")) from error
        raise


def _retrying(faults: tuple[type[Exception], ...], seconds: float) -> tenacity.Retrying:
    """Calls a function again after any of `faults`, with ever longer pauses, for at most `seconds`."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(faults),
        stop=tenacity.stop_before_delay(seconds),
        wait=tenacity.wait_exponential(multiplier=0.5, max=10),
        reraise=True,
    )


def retry_seconds() -> float:
    return float(os.environ.get("RAYDET_RETRY_SECONDS", 300))


def _retried(function: Callable[Concatenate[str, P], T]) -> Callable[Concatenate[str, P], T]:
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
            place, mark, options = with_escaped_login(base).partition("?")
            scheme, _, path = place.partition("://")
            base = f"{scheme}://{posixpath.normpath(posixpath.join(path, part))}{mark}{options}"
        else:
            base = os.path.normpath(os.path.join(base, part))
    return base


def parent(path: str) -> str:
    return join(path, "..")


def name(path: str) -> str:
    return address(path).rstrip("/").rpartition("/")[2]  # `basename` is too slow for millions of files


def address(path: str) -> str:
    """Without the login and the options that a URI may have."""
    return redact(path).partition("?")[0] if is_remote(path) else path


def stem(path: str) -> str:
    return posixpath.splitext(name(path))[0]


def suffix(path: str) -> str:
    return posixpath.splitext(name(path))[1].lower()


def locate(path: str) -> tuple[Any, str]:
    """The pyarrow file system that holds `path`, and the path within it."""
    from pyarrow import fs

    if not is_remote(path):
        return fs.LocalFileSystem(), os.path.abspath(path)
    place, mark, options = with_escaped_login(path).partition("?")
    scheme, _, rest = place.partition("://")
    bucket, _, key = rest.partition("/")
    system, root = _connect(f"{scheme}://{bucket}/{mark}{options}")
    return system, posixpath.join(root, key).rstrip("/")


@lru_cache
def _connect(uri: str) -> tuple[Any, str]:
    from pyarrow import fs

    try:
        lookup_seconds = min(retry_seconds(), _MOST_LOOKUP_SECONDS)
        system, root = _retrying((OSError,), lookup_seconds)(fs.FileSystem.from_uri, uri)
    except (ValueError, OSError) as error:
        raise InputError(f"{uri} cannot be opened: {error}") from None
    if system.type_name == "s3":  # a URI cannot say how long to keep trying
        _, (settings,) = system.__reduce__()
        attempts = math.ceil(math.log2(2 + retry_seconds() / _S3_FIRST_PAUSE))
        system = fs.S3FileSystem(**settings | {"retry_strategy": fs.AwsDefaultS3RetryStrategy(attempts)})
    return system, root


def is_file(path: str) -> bool:
    return bool(_info(path).is_file) if is_remote(path) else os.path.isfile(path)


def exists(path: str) -> bool:
    """Whether anything has this name, even a link that leads nowhere."""
    return _info(path).type.name != "NotFound" if is_remote(path) else os.path.lexists(path)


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
    files = []
    seen = set()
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


def state_of(path: str) -> tuple[int, ...]:
    """Numbers that change when the file does. They are none for a file that is not there."""
    if is_remote(path):
        return size_and_time(path)
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns  # a copy may keep the first two


@_retried
def sizes_and_times(folder: str) -> dict[str, tuple[int, int]]:
    """`size_and_time` of each file in a folder, by name, from one listing."""
    from pyarrow import fs

    system, inner = locate(folder)
    found = system.get_file_info(fs.FileSelector(inner, allow_not_found=True))
    return {entry.base_name: (entry.size, entry.mtime_ns) for entry in found if entry.is_file}


def open_input(path: str) -> BinaryIO:
    """For reading a part of a file, without downloading a remote one whole."""
    return io.BufferedReader(_open(path), 2**15) if is_remote(path) else open(path, "rb")


@_retried
def read_bytes(path: str, limit: int | None = None) -> bytes:
    with _open(path) as file:
        length = file.seek(0, os.SEEK_END)
        if limit is not None and length > limit:
            raise InputError(f"{path} is {length >> 20} MiB; the limit for such a file is {limit >> 20} MiB.")
        file.seek(0)
        return bytes(file.read())


def _open(path: str) -> Any:
    if not is_remote(path):
        return open(path, "rb")  # pyarrow cannot name a local file whose name is not UTF-8
    system, inner = locate(path)
    return system.open_input_file(inner)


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
        _write_remote(path, lambda file: file.write(content))
        return
    with writing(path) as file:
        file.write(content)


@contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """As `write_bytes`, for content that is too large for memory. `path` is replaced when the block ends well."""
    if is_remote(path):
        with tempfile.TemporaryFile() as spool:
            yield spool

            def upload(file: BinaryIO) -> None:
                spool.seek(0)
                shutil.copyfileobj(spool, file)

            _write_remote(path, upload)
        return
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex[:12]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_fault(folder: str) -> str | None:
    """Why no file can be written into a folder, which need not exist yet. None if one can.

    It tries, since permissions say nothing of a read-only mount or of a bucket's policy.
    """
    try:
        if is_remote(folder):
            probe = join(folder, f".{uuid.uuid4().hex[:12]}.partial")
            write_bytes(probe, b"")
            with suppress(OSError):  # a policy may allow writing alone
                remove(probe)
            return None
        while not os.path.lexists(folder):
            folder = parent(folder)
        tempfile.TemporaryFile(dir=folder).close()
    except StorageError:
        raise
    except OSError as error:
        return error.strerror or str(error)
    return None


@_retried
def _write_remote(path: str, write: Callable[[BinaryIO], object]) -> None:
    system, inner = locate(path)
    # An object store shows an upload only once it is complete; anything else needs the rename.
    atomic = system.type_name in _OBJECT_STORES
    if not atomic:
        system.create_dir(posixpath.dirname(inner))
    with system.open_output_stream(inner if atomic else f"{inner}.partial", compression=None) as file:
        write(file)
    if not atomic:
        system.move(f"{inner}.partial", inner)


@_retried
def remove(path: str) -> None:
    """Deletes a file or a folder, if it is there."""
    if not is_remote(path) and os.path.isfile(path):
        return os.remove(path)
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
        _copy_remote(join(source, relative), join(target, relative))
    remove(source)  # only now, so that a move that is cut off loses nothing


@_retried
def _copy_remote(source: str, target: str) -> None:
    system, inner = locate(target)
    if system.type_name not in _OBJECT_STORES:
        system.create_dir(posixpath.dirname(inner))
    system.copy_file(locate(source)[1], inner)


def cache_root() -> str:
    return os.environ.get("RAYDET_CACHE") or platformdirs.user_cache_dir("raydet")


def cache_path(path: str, section: str = "") -> str:
    """The place on this node's disk that stands for a remote path. A local path stands for itself."""
    if not is_remote(path):
        return path
    digest = hashlib.sha256(os.fsencode(redact(parent(path)))).hexdigest()[:24]
    return os.path.join(cache_root(), section, digest, name(path))
