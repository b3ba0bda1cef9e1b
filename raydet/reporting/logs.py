"""Sends Ray's and detectron2's chatter to log.txt, and leaves the terminal to the display."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

from raydet.utils import paths
from raydet.utils.secrets import redact

# With the dashboard off, Ray Train says this every second. Trials stop themselves, so we do not need its cleaner.
_NOISE = "State API may be temporarily unavailable"


class _Diversion(io.TextIOBase):
    """Libraries keep the stream that they first see, so this one outlives the file: afterwards it is stderr."""

    def __init__(self) -> None:
        self.file: Any = None
        self._after_noise = False
        self.held: list[str] | None = None

    def write(self, text: str) -> int:
        if _NOISE in text or (self._after_noise and text == "\n"):
            self._after_noise = text != "\n"
        elif self.held is not None:
            self.held.append(redact(text))
        else:
            with suppress(OSError, ValueError):  # a full disk must not hide the message that says so
                (self.file or sys.__stderr__).write(redact(text))  # type: ignore[union-attr]
        return len(text)

    def fileno(self) -> int:
        return 2

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return "utf-8"


_diversion = _Diversion()


@contextmanager
def library_logs() -> Iterator[None]:
    """Prints what detectron2 logs to the stderr of this moment."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
    loggers = [logging.getLogger(name) for name in ("detectron2", "fvcore", "raydet")]
    before = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        yield
    finally:
        for logger, (level, propagate) in zip(loggers, before, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate


@contextmanager
def quiet(keep_stdout: bool = False) -> Iterator[None]:
    """Holds back all output, for `log_to` to write. A debugger needs `keep_stdout`."""
    with ExitStack() as stack:
        stack.enter_context(redirect_stderr(_diversion))  # type: ignore[type-var]
        if not keep_stdout:
            stack.enter_context(redirect_stdout(_diversion))  # type: ignore[type-var]
        stack.enter_context(library_logs())
        _diversion.held = []
        try:
            yield
        finally:
            _diversion.held = None


@contextmanager
def log_to(folder: str) -> Iterator[None]:
    """Inside `quiet`. On remote storage the log is uploaded at the end."""
    path = paths.join(folder, "log.txt")
    local = paths.cache_path(path)
    if local != path:
        paths.write_bytes(local, paths.read_bytes(path) if paths.is_file(path) else b"")
    os.makedirs(paths.parent(local), exist_ok=True)
    _diversion.file = file = open(local, "a", buffering=1, encoding="utf-8", errors="replace")  # noqa: SIM115
    held, _diversion.held = _diversion.held or [], None
    _diversion.write("".join(held))
    try:
        yield
    finally:
        _diversion.file, _diversion.held = None, []
        with suppress(OSError):
            file.close()
            if local != path:
                paths.write_bytes(path, paths.read_bytes(local))
