"""Values as text that is safe to show."""

import re
from collections.abc import Sequence
from typing import Any

from raydet.store.sweep import as_text
from raydet.utils.secrets import redact


def printable(text: object) -> str:
    """Control characters, which a terminal would obey, are spelled out, and passwords are left out."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], redact(str(text)))


def duration(seconds: float) -> str:
    """Such as `1:05`, or `2:01:05`."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def steps_text(steps: Sequence[int]) -> str:
    """Such as `steps 100, 200`. The middle of a long list is left out."""
    shown = [*map(str, steps)] if len(steps) <= 12 else [*map(str, steps[:6]), "...", *map(str, steps[-3:])]
    return f"{'step' if len(steps) == 1 else 'steps'} {', '.join(shown)}"


def short_text(value: Any) -> str:
    """A swept value for people: a number has four digits, and an entry with only a `target` is that name."""
    if isinstance(value, list):
        value = [item["target"] if isinstance(item, dict) and list(item) == ["target"] else item for item in value]
        return f"[{', '.join(map(short_text, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else as_text(value)
