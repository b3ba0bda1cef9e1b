"""sweep.json, the state of a sweep, and trials.csv, its table."""

import csv
import io
import json
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean, stdev
from typing import Any, Literal, Self

from raydet.job.keys import only_watches
from raydet.job.metrics import parts_of
from raydet.store import documents
from raydet.store.history import read_history
from raydet.store.metrics import Row, read_metrics
from raydet.store.migrations import migrate_sweep
from raydet.store.result import BestScore, RunResult
from raydet.utils import paths
from raydet.utils.secrets import redact

FORMAT_VERSION = 4
_COLUMNS = ("status", "score", "best_step", "step", "evaluations", "evaluation_seconds", "fair_score", "trained_with")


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
    seconds: float = 0  # in the loop, as if it had trained alone
    fair_score: float | None = None  # `score`, less the luck of being the best of several evaluations
    parts: dict[str, float] = field(default_factory=dict)  # AP for rare classes, by source and so on, at `best_step`
    trained_with: str | None = None  # the trial whose training it shared
    is_own: bool = False  # whether it comes to the job's own values, but for the seed
    training: str | None = None  # the same for trials that differ only in how they are watched

    @property
    def setting(self) -> dict[str, Any]:
        """Its values less the seed, which only repeats them."""
        return {key: value for key, value in self.values.items() if key != "seed"}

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
    is_shared: bool = False  # the decision was on the trial whose training this one shares


@dataclass(frozen=True)
class Setting:
    """The trials that differ in their seed alone. Their mean is of those that are complete, if any is."""

    values: dict[str, Any]
    trials: list[Trial]
    scores: list[float]

    @property
    def is_complete(self) -> bool:
        return any(trial.is_complete for trial in self.trials)

    @property
    def mean(self) -> float | None:
        return fmean(self.scores) if self.scores else None

    @property
    def spread(self) -> float | None:
        """The standard deviation between the seeds."""
        return stdev(self.scores) if len(self.scores) > 1 else None


@dataclass(frozen=True)
class Verdict:
    """What a sweep has shown. `gain` is over the job's own values, and positive where a loss falls."""

    outcome: Literal["better", "no_difference", "unconfirmed"]
    values: dict[str, Any]  # of the winner, or of the unconfirmed leader, or else the job's own
    text: str
    gain: float | None = None
    low: float | None = None  # the ends of its 95% interval
    high: float | None = None


@dataclass
class SweepResult:
    folder: str = field(repr=False)  # a URI may hold a password
    metric: str
    mode: str
    identity: dict[str, Any] = field(repr=False)  # the swept keys and the rungs; each trial's run.json has the rest
    status: str = "running"
    seconds: float = 0
    trials: list[Trial] = field(default_factory=list)
    rungs: list[Rung] = field(default_factory=list)  # in the order in which they were decided
    confirmation: list[Trial] = field(default_factory=list)  # the runs with fresh seeds
    own_values: dict[str, Any] = field(default_factory=dict)  # the job's, for the swept keys
    verdict: Verdict | None = None  # once it has ended
    ray_results: Any = field(default=None, compare=False, repr=False)  # Tune's, for the trials that this call ran

    @property
    def has_begun(self) -> bool:
        return bool(self.rungs) or any(trial.step for trial in self.trials)

    @property
    def sign(self) -> int:
        """Times this, a higher score is a better one."""
        return 1 if self.mode == "max" else -1

    @property
    def compares_fairly(self) -> bool:
        """Whether trials are watched differently, so that one may have had more tries at a high score."""
        return any(map(only_watches, self.swept_keys))

    def folder_of(self, trial: Trial) -> str:
        """The trial's run folder."""
        return paths.join(self.folder, trial.name)

    def settings_of(self, trials: list[Trial]) -> list[Setting]:
        """Best first. One that was cut short comes after those that were not, and the cheaper wins a tie."""
        groups: dict[str, list[Trial]] = {}
        for trial in trials:
            groups.setdefault(json.dumps(trial.setting, sort_keys=True, default=str), []).append(trial)
        settings, is_fair = [], self.compares_fairly
        for group in groups.values():
            counted = [trial for trial in group if trial.is_complete] or group
            scores = [
                trial.fair_score if is_fair and trial.fair_score is not None else trial.score for trial in counted
            ]
            settings.append(Setting(group[0].setting, group, [score for score in scores if score is not None]))

        def place(setting: Setting) -> tuple[bool, bool, float, int]:
            mean = self.sign * (setting.mean or 0)
            return not setting.is_complete, setting.mean is None, -mean, setting.trials[0].evaluations

        return sorted(settings, key=place)

    @property
    def settings(self) -> list[Setting]:
        return self.settings_of(self.trials)

    @property
    def ranked(self) -> list[Trial]:
        """By their settings, best first. A trial that was cut short comes after those that were not."""
        in_order = [trial for setting in self.settings for trial in setting.trials]
        return sorted(in_order, key=lambda trial: not trial.is_complete)

    @property
    def steps_trained(self) -> int:
        """A training that several trials shared counts once."""
        longest: dict[str, int] = {}
        for trial in (*self.trials, *self.confirmation):
            name = trial.trained_with or trial.name
            longest[name] = max(longest.get(name, 0), trial.step)
        return sum(longest.values())

    @property
    def best(self) -> Trial | None:
        return next((trial for trial in self.ranked if trial.is_complete), None)

    @classmethod
    def read(cls, folder: str) -> Self | None:
        content = documents.read(paths.join(folder, "sweep.json"), FORMAT_VERSION, migrate_sweep)
        if content is None:
            return None
        for key in ("trials", "confirmation"):
            content[key] = [Trial(**trial) for trial in content.get(key, ())]
        content["verdict"] = Verdict(**content["verdict"]) if content.get("verdict") else None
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
        parts = list(dict.fromkeys(name for trial in self.trials for name in trial.parts))
        of_setting = {trial.name: setting for setting in self.settings for trial in setting.trials}
        header = ["trial", *keys, "metric", *_COLUMNS, "setting_mean", "setting_spread", *parts]
        rows: list[list[Any]] = [[*header, *(f"rung_{step}" for step in steps), "reason"]]
        for trial in self.ranked:
            row = [trial.name, *map(trial.values.get, keys), self.metric, *(getattr(trial, name) for name in _COLUMNS)]
            row += [of_setting[trial.name].mean, of_setting[trial.name].spread, *map(trial.parts.get, parts)]
            rows.append([*row, *(scores.get((trial.name, step)) for step in steps), trial.reason])
        text = io.StringIO()
        csv.writer(text).writerows([map(_cell, row) for row in rows])
        return text.getvalue()


def read_scores(trial: Trial, sweep: SweepResult) -> None:
    """Fills the trial's scores and costs in from its run folder."""
    folder, metric = sweep.folder_of(trial), sweep.metric
    result = RunResult.read(folder)
    if result is None:
        return
    trial.step, trial.evaluations = result.step, result.evaluations
    trial.evaluation_seconds, trial.seconds = result.seconds.get("evaluation", 0), sum(result.seconds.values())
    if not result.best:
        return
    rows = read_metrics(folder)
    best = _best_with_last_values(result.best, rows, read_history(folder), sweep.sign)
    if best is None:
        trial.score = trial.best_step = None
        return
    trial.score, trial.best_step = best.value, best.step
    # Where a metric has no matches to split, the last value is the one that no choice has flattered.
    trial.fair_score = result.metrics.get(metric) if result.fair_score is None else result.fair_score
    at_best = next((row for row in rows if row["step"] == best.step), {})
    trial.parts = parts_of(at_best, metric) or parts_of(result.metrics, metric)


def _best_with_last_values(
    best: BestScore, rows: list[Row], takeovers: list[dict[str, Any]], sign: int
) -> BestScore | None:
    """A trial stands for its last values, so a score from before it took over another's checkpoint does not count."""
    if not takeovers or best.step > takeovers[-1]["reached"]:
        return best
    since = [
        BestScore(row["step"], best.metric, row[best.metric])
        for row in rows
        if row["step"] > takeovers[-1]["step"] and row.get(best.metric) is not None
    ]
    return max(since, key=lambda score: sign * score.value, default=None)


def as_text(value: Any) -> str:
    """A swept value, as a job file could hold it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return "" if value is None else as_text(value)
