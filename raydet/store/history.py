"""history.json: each time that a trial took over another's checkpoint, and the settings that it went on with."""

from typing import Any

from raydet.store import documents
from raydet.utils import paths

FORMAT_VERSION = 1


def read_history(folder: str) -> list[dict[str, Any]]:
    """Oldest first.

    Each entry has the step that the trial had `reached`, the trial that it `took_over` and the `step` of that
    checkpoint, and its swept values `before` and after.
    """
    return list((documents.read(paths.join(folder, "history.json"), FORMAT_VERSION) or {}).get("takeovers", []))


def add_takeover(
    folder: str, reached: int, step: int, source: str, before: dict[str, Any] | None, values: dict[str, Any]
) -> None:
    entry = {"reached": reached, "step": step, "took_over": source, "before": before, "values": values}
    documents.write(paths.join(folder, "history.json"), FORMAT_VERSION, {"takeovers": [*read_history(folder), entry]})
