"""The image index: what has been found out about each image file, so that no file is read for it twice.

It is kept in this machine's cache, and in the job's `storage` for drivers on other machines. Losing it costs only time.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import msgspec
from more_itertools import batched, flatten

from raydet.utils import paths
from raydet.utils.errors import InputError
from raydet.utils.secrets import redact

NAME = "image-index-3"  # the number rises when the files' format changes, or any answer would
_SAVE_SECONDS = 120  # between saves, unless saving would then take over a tenth of the time
_LOCAL_THREADS = 4
_REMOTE_THREADS = 16  # enough to hide a bucket's latency

Arguments = tuple[Any, ...]  # of one look. Its strings are image files, and it starts with one.
Answer = bytes | None  # None is not kept, as for a file that cannot be opened
Look = Callable[..., Answer]  # a function at the top of a module, so that another process can import it
Runner = Callable[[Look, Sequence[Arguments]], Iterator[tuple[slice, list[Answer]]]]  # its batches come in any order


def look_at(look: Look, batch: Sequence[Arguments]) -> list[Answer]:
    """The answers for one batch, from threads of this process."""
    with ThreadPoolExecutor(_REMOTE_THREADS if paths.is_remote(batch[0][0]) else _LOCAL_THREADS) as pool:
        return list(pool.map(lambda arguments: look(*arguments), batch))


def _run_here(look: Look, work: Sequence[Arguments]) -> Iterator[tuple[slice, list[Answer]]]:
    for start in range(0, len(work), 256):
        batch = slice(start, start + 256)
        yield batch, look_at(look, work[batch])


class _IndexFolder:
    """A folder of the index's files. Once it has failed, as a bucket that is away does slowly, it is left alone."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._has_failed = False

    def read(self, name: str) -> dict[bytes, bytes]:
        with self._unless_it_fails(), suppress(FileNotFoundError, msgspec.DecodeError):
            if not self._has_failed:
                return msgspec.msgpack.decode(paths.read_bytes(paths.join(self._folder, name)), type=dict[bytes, bytes])
        return {}

    def write(self, name: str, answers: dict[bytes, bytes]) -> None:
        with self._unless_it_fails():
            if not self._has_failed:
                paths.write_bytes(paths.join(self._folder, name), msgspec.msgpack.encode(answers))

    @contextmanager
    def _unless_it_fails(self) -> Iterator[None]:
        try:
            yield
        except (OSError, InputError):
            self._has_failed = True


class _Table:
    """One kind of answers, for the images of one folder. Each place has it as one file."""

    def __init__(self, name: str, places: Sequence[_IndexFolder]) -> None:
        self._name = name
        self.answers: dict[bytes, bytes] = {}
        self._counts: dict[_IndexFolder, int] = {}  # how many of them each place has
        for place in places:
            stored = place.read(name)
            self.answers |= stored
            self._counts[place] = len(stored)

    def save(self, places: Sequence[_IndexFolder]) -> None:
        """To those that lack an answer. What another driver has written there meanwhile is kept."""
        for place in places:
            if self._counts[place] < len(self.answers):
                place.write(self._name, place.read(self._name) | self.answers)
                self._counts[place] = len(self.answers)


class ImageIndex:
    """Answers from its files where it can, and has `run` look at the rest."""

    def __init__(self, storage: str | None = None, run: Runner = _run_here) -> None:
        self._cache = _IndexFolder(os.path.join(paths.cache_root(), NAME))
        self._places = [self._cache, _IndexFolder(folder_in(storage))] if storage else [self._cache]
        self._run = run
        self._tables: dict[tuple[str, str], _Table] = {}
        self._listings: dict[str, dict[str, tuple[int, int]]] = {}  # of remote folders
        self._next_save = time.monotonic() + _SAVE_SECONDS
        self.was_saved_midway = False

    def of_files(self, kind: str, look: Look, files: Sequence[str]) -> list[Answer]:
        """`look(file)` for each file. A file that has changed is looked at again, and a missing one gives None."""
        return self.answers(kind, look, [(file,) for file in files], self._stamps(files))

    def answers(self, kind: str, look: Look, work: Sequence[Arguments], keys: Sequence[bytes | None]) -> list[Answer]:
        """`look(*arguments)` for each item of `work`. It is kept under the item's key, and is None without one."""
        tables = self._tables_for(kind, [_folder_of(arguments[0]) for arguments in work])
        unknown = [(key, row) for row, key in enumerate(keys) if key and key not in tables[row].answers]
        if unknown:
            try:
                for batch, answers in self._run(look, [work[row] for _, row in unknown]):
                    for (key, row), answer in zip(unknown[batch], answers, strict=True):
                        if answer is not None:
                            tables[row].answers[key] = answer
                    if time.monotonic() > self._next_save:
                        self.was_saved_midway = True
                        self.save()
            finally:
                self._save_to([self._cache])
        return [table.answers.get(key) if key else None for table, key in zip(tables, keys, strict=True)]

    def _stamps(self, files: Sequence[str]) -> list[bytes | None]:
        """For each file, a key that changes when the file does. None for one that is not there."""

        def stamp(file: str) -> bytes | None:
            is_remote = paths.is_remote(file)
            state = self._listings[_folder_of(file)].get(paths.name(file)) if is_remote else paths.state_of(file)
            return hashlib.blake2b(os.fsencode(f"{redact(file)}{state}"), digest_size=12).digest() if state else None

        unlisted = list({_folder_of(file) for file in files if paths.is_remote(file)} - self._listings.keys())
        with ThreadPoolExecutor(_REMOTE_THREADS) as pool:  # a shared disk has latency too
            self._listings.update(zip(unlisted, pool.map(paths.sizes_and_times, unlisted), strict=True))
            return list(flatten(pool.map(lambda batch: list(map(stamp, batch)), batched(files, 1000))))

    def _tables_for(self, kind: str, folders: Sequence[str]) -> list[_Table]:
        def read(folder: str) -> None:
            name = hashlib.sha256(os.fsencode(redact(folder))).hexdigest()[:24]
            self._tables[folder, kind] = _Table(f"{name}.{kind}", self._places)

        with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
            list(pool.map(read, [folder for folder in set(folders) if (folder, kind) not in self._tables]))
        return [self._tables[folder, kind] for folder in folders]

    def save(self) -> None:
        """Writes all that is known to every place that lacks some of it."""
        started = time.monotonic()
        self._save_to(self._places)
        self._next_save = time.monotonic() + max(_SAVE_SECONDS, 10 * (time.monotonic() - started))

    def _save_to(self, places: Sequence[_IndexFolder]) -> None:
        with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
            list(pool.map(lambda table: table.save(places), self._tables.values()))


_in_use: ContextVar[ImageIndex | None] = ContextVar("image index", default=None)


def current() -> ImageIndex:
    """The index of the enclosing `using`, or else one that needs only this process and this machine's cache."""
    return _in_use.get() or ImageIndex()


@contextmanager
def using(index: ImageIndex) -> Iterator[None]:
    """Makes it the index of all data that the block reads. A job that is soon refused leaves nothing in `storage`."""
    token = _in_use.set(index)
    try:
        yield
    except BaseException:
        if index.was_saved_midway:
            index.save()
        raise
    finally:
        _in_use.reset(token)
    index.save()


def folder_in(storage: str) -> str:
    """The index's folder. It is hidden, so that `runs/*` lists only runs."""
    return paths.join(storage, f".{NAME}")


def _folder_of(file: str) -> str:
    """As `paths.parent`, but quick enough for millions of files."""
    return paths.parent(file) if paths.is_remote(file) else os.path.dirname(file)
