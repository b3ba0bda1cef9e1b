"""sweep.json, the state of a sweep, and trials.csv, its table."""

import csv
import io
import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from raydet.store import documents
from raydet.store.migrations import migrate_sweep
from raydet.utils import paths
from raydet.utils.secrets import redact

FORMAT_VERSION = 3
_COLUMNS = ("status", "score", "best_step", "step", "evaluations", "evaluation_seconds")


@dataclass
class Trial:
    name: str  # of its run folder
    values: dict[str, Any]  # the swept keys
    key: str  # the same for values that resolve to the same job
    status: str = "running"  # as in result.json
    reason: str | None = None
    step: int = 0
    score: float | None = None
    best_step: int | None = None
    evaluations: int = 0
    evaluation_seconds: float = 0

    @property
    def is_over(self) -> bool:
        return self.status in ("finished", "stopped")

    @property
    def is_complete(self) -> bool:
        """Whether training its job alone would end just as it did."""
        return self.score is not None and (self.status == "finished" or self.reason == "patience")


@dataclass(frozen=True)
class Rung:
    """One decision of the scheduler."""

    trial: str
    step: int
    score: float | None
    goes_on: bool
    heard: float | None = None  # the value of the scheduler's own metric, where that is another


@dataclass
class SweepResult:
    folder: str = field(repr=False)  # a URI may hold a password
    metric: str
    mode: str
    identity: dict[str, Any] = field(repr=False)
    status: str = "running"
    seconds: float = 0
    trials: list[Trial] = field(default_factory=list)
    rungs: list[Rung] = field(default_factory=list)  # in the order in which they were decided
    ray_results: Any = field(default=None, compare=False, repr=False)  # Tune's, for the trials that this call ran

    @property
    def has_begun(self) -> bool:
        return bool(self.rungs) or any(trial.step for trial in self.trials)

    @property
    def ranked(self) -> list[Trial]:
        """Best first. A trial that was cut short comes after those that were not."""
        sign = -1 if self.mode == "max" else 1
        return sorted(
            self.trials, key=lambda trial: (not trial.is_complete, trial.score is None, sign * (trial.score or 0))
        )

    @property
    def best(self) -> Trial | None:
        return next((trial for trial in self.ranked if trial.is_complete), None)

    @classmethod
    def read(cls, folder: str) -> Self | None:
        content = documents.read(paths.join(folder, "sweep.json"), FORMAT_VERSION, migrate_sweep)
        if content is None:
            return None
        content["trials"] = [Trial(**trial) for trial in content["trials"]]
        content["rungs"] = [Rung(**rung) for rung in content["rungs"]]
        return cls(folder, **content)

    def write(self) -> None:
        content = asdict(replace(self, ray_results=None))
        del content["ray_results"]
        documents.write(paths.join(content.pop("folder"), "sweep.json"), FORMAT_VERSION, content)
        paths.write_bytes(paths.join(self.folder, "trials.csv"), redact(self._table()).encode())

    @property
    def swept_keys(self) -> list[str]:
        return list(dict.fromkeys(key for trial in self.trials for key in trial.values))

    def _table(self) -> str:
        keys, steps = self.swept_keys, sorted({rung.step for rung in self.rungs})
        scores = {(rung.trial, rung.step): rung.score for rung in self.rungs}
        rows: list[list[Any]] = [["trial", *keys, "metric", *_COLUMNS, *(f"rung_{step}" for step in steps), "reason"]]
        for trial in self.ranked:
            row = [trial.name, *map(trial.values.get, keys), self.metric, *(getattr(trial, name) for name in _COLUMNS)]
            rows.append([*row, *(scores.get((trial.name, step)) for step in steps), trial.reason])
        text = io.StringIO()
        csv.writer(text).writerows([map(_cell, row) for row in rows])
        return text.getvalue()


def as_text(value: Any) -> str:
    """A swept value, as a job file could hold it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return "" if value is None else as_text(value)
