"""seen.json: the images that a run's weights have seen, also through the weights that they started from."""

from typing import Any

from raydet.store import documents
from raydet.utils import paths

FORMAT_VERSION = 1
NAME = "seen.json"


def read_seen(folder: str) -> dict[str, Any] | None:
    """None for a run of an earlier release."""
    return documents.read(paths.join(folder, NAME), FORMAT_VERSION)


def write_seen(folder: str, content: dict[str, Any]) -> None:
    """`content` is the document without its version."""
    documents.write(paths.join(folder, NAME), FORMAT_VERSION, content)
