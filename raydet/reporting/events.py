"""What a run tells whoever shows its progress. Plain values, so that any process can hold them."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Event:
    kind: Literal["start", "progress", "row", "evaluation", "rung", "note"]
    step: int = 0
    data: dict[str, Any] = field(default_factory=dict)
    is_standing: bool = False  # for a note about the job, which every start of the run would repeat

    @staticmethod
    def note(text: str, is_standing: bool = False) -> "Event":
        return Event("note", data={"text": text}, is_standing=is_standing)
