"""What a run tells whoever shows its progress. Plain values, so that any process can hold them."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Event:
    kind: Literal["start", "progress", "row", "evaluation", "rung", "note"]
    step: int = 0
    data: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def note(text: str) -> "Event":
        return Event("note", data={"text": text})
