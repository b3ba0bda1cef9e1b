"""metrics.jsonl: one object for each logged step."""

import json
from typing import Any

from raydet.job.metrics import ON_TRAINING_IMAGES, is_score
from raydet.store import documents
from raydet.utils import paths

Row = dict[str, Any]


def read_metrics(folder: str) -> list[Row]:
    path = paths.join(folder, "metrics.jsonl")
    if not paths.is_file(path):
        return []
    try:
        return [json.loads(line) for line in paths.read_bytes(path).splitlines() if line.strip()]
    except ValueError:
        raise documents.Damaged(f"{path} is damaged. Remove the line that is not JSON.") from None


def _is_score(name: str) -> bool:
    return is_score(name) or name.endswith(ON_TRAINING_IMAGES)


class MetricsLog:
    """Object stores cannot append, so the file is written whole. Rows after `step` belong to a lost attempt."""

    def __init__(self, folder: str, step: int) -> None:
        self.path = paths.join(folder, "metrics.jsonl")
        self._lines: dict[int, bytes] = {}
        self.latest: Row = {}
        for row in read_metrics(folder):
            if row["step"] <= step:
                self.add(row)

    def add(self, row: Row) -> None:
        earlier = json.loads(self._lines.get(row["step"], b"{}"))
        self._lines[row["step"]] = documents.encode(earlier | row) + b"\n"
        if any(map(_is_score, row)):  # an evaluation replaces the last one whole, as its data may have changed
            self.latest = {name: value for name, value in self.latest.items() if not _is_score(name)}
        self.latest |= row

    def content(self) -> bytes:
        return b"".join(self._lines[step] for step in sorted(self._lines))
