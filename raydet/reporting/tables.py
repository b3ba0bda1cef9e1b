"""The terminal's tables. Nothing in them is read as markup."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from raydet.reporting.text import printable, short_text
from raydet.store.sweep import Setting, SweepResult, Trial

_ROWS = 40


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> Table:
    """The columns after the first `text_columns` are numbers."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for position, header in enumerate(headers):
        side: Any = "left" if position < text_columns else "right"
        grid.add_column(Text(printable(header)), justify=side, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(_cell(value)) for value in row))
    return grid


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if isinstance(value, float) else printable(value)


def trial_table(sweep: SweepResult, trials: Sequence[Trial]) -> Table:
    """A row for each trial."""
    keys = list(dict.fromkeys(key for trial in trials for key in trial.values))
    rare = [name for name in dict.fromkeys(name for trial in trials for name in trial.parts) if name.endswith("/APr")]
    fair_scores = sweep.fair_scores(list(trials))
    fair = [] if sweep.is_ranked_by_score() else ["fair"]
    rows = []
    for trial, fair_score in zip(trials[:_ROWS], fair_scores, strict=False):
        scores = [trial.score, *(fair_score for _ in fair), *map(trial.parts.get, rare)]
        costs = [trial.best_step, trial.evaluations, round(trial.evaluation_seconds)]
        rows.append([trial.name, *_values(trial.values, keys), trial.status, trial.step, *scores, *costs])
    headers = ["trial", *map(_short, keys), "status", "step", sweep.metric, *fair, *("rare" for _ in rare)]
    return table([*headers, "best at", "evals", "eval s"], rows, len(keys) + 2)


def setting_table(sweep: SweepResult, settings: Sequence[Setting]) -> Table:
    """A row for each setting, over its seeds."""
    keys = [key for key in sweep.swept_keys if key != "seed"]
    rows = [
        [*_values(sweep.own_values | setting.values, keys), seeds_text(setting), setting.mean, setting.spread]
        for setting in settings[:_ROWS]
    ]
    return table([*map(_short, keys), "seeds", f"mean {sweep.metric}", "spread"], rows, len(keys))


def seeds_text(setting: Setting) -> str:
    """How many seeds its mean is of, such as `1 of 3` where two were stopped or have failed."""
    counted, tried = len(setting.scores), len(setting.trials)
    return str(counted) if counted == tried else f"{counted} of {tried}"


def _short(key: str) -> str:
    return key.rpartition(".")[2]


def _values(values: dict[str, Any], keys: Sequence[str]) -> list[str]:
    return [short_text(values.get(key, "-")) for key in keys]


def ends(rows: Sequence[Sequence[object]]) -> Sequence[Sequence[object]]:
    """The first and the last rows of a long table."""
    if len(rows) <= _ROWS:
        return rows
    return [*rows[: _ROWS // 2], (f"({len(rows) - _ROWS:,} more)", *[""] * (len(rows[0]) - 1)), *rows[-_ROWS // 2 :]]
