"""Errors that are shown as one message, with no traceback, and are never retried."""

import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from raydet.utils.secrets import redact

_OUT_OF_MEMORY = (
    "out of memory",
    "ALLOC_FAILED",  # cuBLAS's and cuDNN's status
    "ALLOCATION_FAILED",
    "_STATUS_NOT_INITIALIZED",  # there was no room for the library's handle
    "unable to find an engine to execute this computation",  # cuDNN has none whose workspace fits
    "Unable to find a valid cuDNN algorithm",
)
_NEEDS_WORKERS = re.compile(
    r"cuda|\bgpus?\b|\bcpus?\b|nvidia|process group|not implemented|allocate memory", re.IGNORECASE
)


class RaydetError(Exception):
    """The base of raydet's errors. The message says what happened and what to do."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redact(message))


class InputError(RaydetError, ValueError):
    """A mistake in a job file, a dataset or a command line. It is a `RaydetError` and a `ValueError`."""


class TrainingError(RaydetError):
    """A `RaydetError` of a run that has started and cannot continue."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, raised once the work so far is saved."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or lists them when none is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = get_close_matches(word.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Known: {some(by_lower_case.values(), 20) or 'none'}."


def needs_workers(error: InputError) -> bool:
    """Whether the user's code has failed on the driver for lack of what only the workers have, such as a GPU."""
    cause = error.__cause__
    return isinstance(cause, NotImplementedError) or bool(cause and _NEEDS_WORKERS.search(str(cause)))


def some(items: Iterable[object], most: int = 3) -> str:
    """The first few items as text, with a count of the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(count: int, noun: str) -> str:
    """Such as `1 image` or `1,200 images`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def one_line(error: BaseException) -> str:
    return redact(" ".join(f"{type(error).__name__}: {error}".split()))


def is_about_nan(error: BaseException) -> bool:
    """How detectron2's RPN and fvcore's GIoU loss fail on boxes that are not finite."""
    return isinstance(error, FloatingPointError) or "bad box" in str(error)


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's own allocator raises `OutOfMemoryError`. The libraries that allocate beside it have other words."""
    is_torchs = type(error).__name__ == "OutOfMemoryError"
    return is_torchs or (isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY))


def would_repeat(error: BaseException, rank: int) -> RaydetError | None:
    """The error for the user, if another attempt would only repeat it. A lost peer or a network fault may not."""
    if isinstance(error, RaydetError):
        return error
    if is_out_of_memory(error):
        return TrainingError(
            f"Rank {rank} ran out of memory ({one_line(error):.120}). "
            "Use smaller images, or a higher training.accumulate."
        )
    if isinstance(error, RuntimeError | OSError) and not isinstance(error, NotImplementedError):
        return None
    place = traceback.extract_tb(error.__traceback__)[-1]
    what = one_line(error) if len(str(error)) < 300 else redact(str(error)).strip().splitlines()[-1]
    return TrainingError(
        f"Rank {rank} failed: {what} ({place.filename}, line {place.lineno}). log.txt has the traceback."
    )


def missing_detectron2() -> InputError:
    """The error for an environment that has none."""
    return InputError("detectron2 is not installed. Run `raydet setup`, which installs it in a few seconds.")


@contextmanager
def needing_detectron2() -> Iterator[None]:
    """For a block that may be the first to import it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] == "detectron2" and not getattr(
            sys.modules.get("detectron2"), "__file__", None
        ):
            raise missing_detectron2() from None
        raise


@contextmanager
def private_names_of(library: str) -> Iterator[None]:
    """For a block, or as a decorator, around the use of names that the library does not promise to keep."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise RaydetError(
            f"This version of {library} lacks a name that raydet uses ({one_line(error):.200}).\n"
            f"Install an earlier {library}, or a newer raydet."
        ) from error
