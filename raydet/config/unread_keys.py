"""The warning about config keys that have no effect, with the job's key for the same thing."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from raydet.utils.errors import some

_MOST_KEYS = 8
_SWITCHES = ("enabled", "enable", "ENABLED", "ENABLE")
# By a word in the config's key.
_JOB_KEYS = {
    "ema|moving_average": "training.ema",
    "wandb": "wandb",
    "tracker|tensorboard|mlflow": "loggers",
    r"accum\w*": "training.accumulate",
    r"clip\w*_grad\w*|grad\w*_clip\w*": "training.clip_norm",
    "amp|fp16|bf16": "training.precision",
    r"epochs?": "training.epochs",
    r"patience|early_stop\w*": "evaluation.best.patience",
    "mosaic|copy_?paste": "augment",
    "compile": "training.compile",
}


def unread_note(unread: Iterable[str], settings: Mapping[str, Any]) -> list[str]:
    """At most one sentence. `settings` is the whole config by dotted key, to tell the sections that are off."""
    keys = [key for key in unread if not _is_switched_off(key, settings)]
    if not keys:
        return []
    note = f"The config sets keys that nothing reads, so they have no effect: {some(keys, _MOST_KEYS)}."
    first_for: dict[str, str] = {}
    for key in keys:
        for words, job_key in _JOB_KEYS.items():
            if found := re.search(rf"(?<![a-z])({words})(?![a-z])[^.]*", key, re.IGNORECASE):
                first_for.setdefault(job_key, key[: found.end()])
                break
    return [note + "".join(f" For {section}, set the job's {job_key}." for job_key, section in first_for.items())]


def _is_switched_off(key: str, settings: Mapping[str, Any]) -> bool:
    parts = key.split(".")
    sections = [".".join(parts[:depth]) for depth in range(1, len(parts))]
    return any(not settings.get(f"{section}.{switch}", True) for section in sections for switch in _SWITCHES)
