"""Lets one command at a time write to a folder."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import filelock

from raydet.utils import paths
from raydet.utils.errors import InputError, TrainingError

RENEW_SECONDS = 4.0
_MISSED_RENEWALS = 5


@contextmanager
def exclusive(folder: str, is_inside_a_lock: bool = False) -> Iterator[Callable[[], None]]:
    """Yields a check that raises if the folder has been lost. The lock is beside it, as --fresh moves the folder.

    A remote trial of a sweep whose own lease is held needs none: all its writers are on one node.
    """
    path = paths.join(paths.parent(folder), f".{paths.name(folder)}.lock")
    if is_inside_a_lock:
        folder = path = paths.cache_path(path, "locks")
    lock: Lease | filelock.BaseFileLock = Lease(path) if paths.is_remote(folder) else filelock.FileLock(path, timeout=0)
    try:
        if not paths.is_remote(folder):
            os.makedirs(paths.parent(folder), exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another command is writing to {folder}. Wait for it, or use another `name`.") from None
    except OSError as error:
        raise InputError(f"storage: {paths.parent(folder)} cannot be written to: {error}") from None
    try:
        yield lock.check if isinstance(lock, Lease) else lambda: None
    finally:
        lock.release()


class Lease:
    """A lock for stores that have none. Its holder keeps rewriting a file; no two clocks are ever compared."""

    def __init__(self, path: str, renew_seconds: float = RENEW_SECONDS) -> None:
        self._path = path
        self._period = renew_seconds
        self._owner = f"{socket.gethostname()} {uuid.uuid4().hex}".encode()
        self._released = threading.Event()
        self._lost = False
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def _read(self) -> bytes:
        try:
            return paths.read_bytes(self._path)
        except FileNotFoundError:
            return b""

    def _write(self) -> None:
        paths.write_bytes(self._path, b"%s %d" % (self._owner, time.time_ns()))

    def acquire(self) -> None:
        first = self._read()
        deadline = time.monotonic() + self._period * _MISSED_RENEWALS
        while first and time.monotonic() < deadline and (now := self._read()):
            if now != first:
                raise filelock.Timeout(self._path)
            time.sleep(self._period / 8)
        self._write()
        # Of two commands that both found it free, the later write stands, and the other sees that here.
        time.sleep(self._period / 4)
        if not self._read().startswith(self._owner):
            raise filelock.Timeout(self._path)
        self._renewer.start()

    def _renew(self) -> None:
        while not self._lost and not self._released.wait(self._period):
            with suppress(OSError):  # an outage; the next round tells whether anyone took over meanwhile
                holder = self._read()
                self._lost = bool(holder) and not holder.startswith(self._owner)
                if not self._lost:
                    self._write()

    def check(self) -> None:
        if self._lost:
            raise LeaseLost(f"Another command has taken over {self._path}, so this one stops without writing more.")

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(OSError):
            if self._read().startswith(self._owner):
                paths.remove(self._path)


class LeaseLost(TrainingError):
    """The folder is now another command's."""
