"""sweep.json, the state of a sweep, and trials.csv, its table."""

import csv
import io
import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean, stdev
from typing import Any, Literal, Self

from raydet.job.metrics import parts_of
from raydet.store import documents
from raydet.store.history import read_history
from raydet.store.metrics import read_metrics
from raydet.store.migrations import migrate_sweep
from raydet.store.result import RunResult
from raydet.utils import paths
from raydet.utils.secrets import redact

FORMAT_VERSION = 6  # 6 added `recipes`
Outcome = Literal["better", "no_difference", "unconfirmed"]
_COLUMNS = ("status", "score", "best_step", "step", "evaluations", "evaluation_seconds", "fair_score", "trained_with")


@dataclass
class Trial:
    """One run of a sweep.

    Attributes:
        name: The name of its run folder.
        values: Its values of the swept keys.
        status: As for a run.
        reason: As for a run.
        step: The number of steps that it has taken.
        score: Its best score.
        best_step: The step of that score.
        evaluations: How often it was evaluated.
        evaluation_seconds: The time that those evaluations took.
    """

    name: str
    values: dict[str, Any]
    key: str  # the same for values that resolve to the same job
    status: str = "running"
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
    length: int = 0  # the steps of its whole training
    has_taken_over: bool = False  # another trial's weights, so that its values alone would not give its score
    tries: list[float] = field(default_factory=list, repr=False)  # all the scores that `score` is the best of
    half_gaps: list[float] = field(default_factory=list, repr=False)  # as in result.json
    image_groups: int = 0

    @property
    def setting(self) -> dict[str, Any]:
        """Its values less the seed, which only repeats them."""
        return without_seed(self.values)

    @property
    def is_over(self) -> bool:
        return self.status in ("finished", "stopped")

    @property
    def is_under_way(self) -> bool:
        """Whether it runs, or waits to go on."""
        return self.status in ("running", "interrupted")

    @property
    def is_complete(self) -> bool:
        """Whether training its job alone would end just as it did."""
        return self.score is not None and self.is_over and not self.is_cut_short

    @property
    def is_cut_short(self) -> bool:
        """Whether the scheduler has stopped it."""
        return self.is_over and self.reason == "scheduler"

    @property
    def has_failed(self) -> bool:
        """Whether it has diverged, or ended in an error or without a finite score."""
        return self.status == "failed" or (self.is_over and self.score is None)


@dataclass(frozen=True)
class Rung:
    """One decision of the scheduler."""

    trial: str
    number: int  # of the rung, from 0. It lies at the same share of each trial's steps.
    step: int
    score: float | None
    goes_on: bool
    heard: float | None = None  # what the scheduler heard, where that is another metric or another trial's score
    is_shared: bool = False  # the decision was on the trial whose training this one shares


@dataclass(frozen=True)
class Setting:
    """The trials that differ in their seed alone."""

    values: dict[str, Any]
    trials: list[Trial]
    scored: list[tuple[Trial, float]]  # those that have a score, each with the one that it is ranked by

    @property
    def is_own(self) -> bool:
        """Whether it comes to the job's own values."""
        return any(trial.is_own for trial in self.trials)

    @property
    def complete_share(self) -> float:
        """Of its trials that have ended. The others were stopped, or have failed."""
        ended = [trial.is_complete for trial in self.trials if not trial.is_under_way]
        return sum(ended) / max(len(ended), 1)

    @property
    def scores(self) -> list[float]:
        """Of the complete trials, if any is."""
        return [score for trial, score in self.scored if trial.is_complete] or [score for _, score in self.scored]

    @property
    def mean(self) -> float | None:
        return fmean(scores) if (scores := self.scores) else None

    @property
    def spread(self) -> float | None:
        """The standard deviation between the seeds."""
        return stdev(self.scores) if len(self.scores) > 1 else None


@dataclass(frozen=True)
class Verdict:
    """What a sweep has shown.

    Attributes:
        outcome: `better`, `no_difference` or `unconfirmed`.
        values: The winner's values, or the unconfirmed leader's, or else the job's own.
        text: The verdict in words.
        gain: The gain over the job's own values. It is positive where a loss falls.
        low: The lower end of the gain's 95% confidence interval.
        high: Its upper end.
        weights: The weights file of a run with those values.
    """

    outcome: Outcome
    values: dict[str, Any]
    text: str
    gain: float | None = None
    low: float | None = None
    high: float | None = None
    weights: str | None = field(default=None, repr=False)


@dataclass
class SweepResult:
    """What `sweep` returns: the trials, and the verdict.

    Attributes:
        folder: The sweep's folder.
        metric: What the trials are ranked by.
        status: As for a run.
        seconds: The time that it has run, over all calls.
        trials: The search's trials, in the order in which they began.
        ranked: The same, with the best first.
        best: The best trial.
        confirmation: The runs with new seeds.
        verdict: What the sweep has shown, once it has ended.
        ray_results: Tune's `ResultGrid` for the trials that this call ran.
    """

    folder: str = field(repr=False)  # a URI may hold a password
    metric: str
    mode: str
    identity: dict[str, Any] = field(repr=False)  # the swept keys and the rungs; each trial's run.json has the rest
    status: str = "running"
    seconds: float = 0
    trials: list[Trial] = field(default_factory=list)
    rungs: list[Rung] = field(default_factory=list)  # in the order in which they were decided
    confirmation: list[Trial] = field(default_factory=list)
    own_values: dict[str, Any] = field(default_factory=dict)  # the job's, for the swept keys
    verdict: Verdict | None = None
    search_seconds: float = 0  # the part of `seconds` that the search has had
    length: int = 0  # the steps of one whole training, which a budget counts in
    untried: int = 0  # settings of a grid that the search has not come to
    recipes: list[dict[str, Any]] = field(default_factory=list, repr=False)  # one for each preset and backbone
    ray_results: Any = field(default=None, compare=False, repr=False)

    @property
    def has_begun(self) -> bool:
        return bool(self.rungs) or any(trial.step for trial in self.trials)

    @property
    def sign(self) -> int:
        """Times this, a higher score is a better one."""
        return 1 if self.mode == "max" else -1

    @property
    def runs(self) -> list[Trial]:
        """The search's trials, and then the runs with fresh seeds."""
        return [*self.trials, *self.confirmation]

    def folder_of(self, trial: Trial) -> str:
        """The trial's run folder."""
        return paths.join(self.folder, trial.name)

    def fair_scores(self, trials: list[Trial]) -> list[float | None]:
        """What the trials are ranked by, in which more evaluations are not more luck.

        That is `fair_score`. For a metric that cannot be worked out on halves of the images, it is the best of as many
        evaluations as every trial had.
        """
        complete = [trial for trial in self.runs if trial.is_complete]
        if all(trial.half_gaps for trial in complete):
            return [trial.fair_score if trial.is_complete else trial.score for trial in trials]
        fewest = min((len(trial.tries) for trial in complete if trial.tries), default=0)
        return [self._best_of(fewest, trial) if trial.is_complete else trial.score for trial in trials]

    def is_ranked_by_score(self) -> bool:
        """Whether no trial's `score` has any luck to take out."""
        return self.fair_scores(self.runs) == [trial.score for trial in self.runs]

    def _best_of(self, count: int, trial: Trial) -> float | None:
        if len(trial.tries) <= count:
            return trial.score
        evenly = [trial.tries[math.ceil(len(trial.tries) * part / count) - 1] for part in range(1, count + 1)]
        return max(evenly, key=lambda score: self.sign * score)

    def settings_of(self, trials: list[Trial]) -> list[Setting]:
        """Best first. One with seeds that were stopped or have failed comes later, and the cheaper wins a tie."""
        settings: dict[str, Setting] = {}
        for trial, score in zip(trials, self.fair_scores(trials), strict=True):
            setting = settings.setdefault(setting_key(trial.values), Setting(trial.setting, [], []))
            setting.trials.append(trial)
            if score is not None:
                setting.scored.append((trial, score))

        def place(setting: Setting) -> tuple[float, bool, float, int]:
            mean = setting.mean
            return -setting.complete_share, mean is None, -self.sign * (mean or 0), setting.trials[0].evaluations

        return sorted(settings.values(), key=place)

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
        return steps_of(self.runs)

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
        if verdict := content.pop("verdict", None):
            weights = verdict.get("weights") and paths.join(folder, verdict["weights"])
            content["verdict"] = Verdict(**verdict | {"weights": weights})
        content["rungs"] = [Rung(**rung) for rung in content["rungs"]]
        return cls(folder, **content)

    def write(self) -> None:
        content = asdict(replace(self, ray_results=None))
        del content["ray_results"]
        if self.verdict and self.verdict.weights:  # the folder may move
            content["verdict"]["weights"] = "/".join(self.verdict.weights.split("/")[-2:])
        documents.write(paths.join(content.pop("folder"), "sweep.json"), FORMAT_VERSION, content)
        paths.write_bytes(paths.join(self.folder, "trials.csv"), redact(self._table()).encode())

    @property
    def swept_keys(self) -> list[str]:
        return list(dict.fromkeys(key for trial in self.trials for key in trial.values))

    def _table(self) -> str:
        keys, numbers = self.swept_keys, sorted({rung.number for rung in self.rungs})
        scores = {(rung.trial, rung.number): rung.score for rung in self.rungs}
        steps = [min(rung.step for rung in self.rungs if rung.number == number) for number in numbers]
        parts = list(dict.fromkeys(name for trial in self.trials for name in trial.parts))
        of_setting = {trial.name: setting for setting in self.settings for trial in setting.trials}
        header = ["trial", *keys, "metric", *_COLUMNS, "setting_mean", "setting_spread", *parts]
        rows: list[list[Any]] = [[*header, *(f"rung_{step}" for step in steps), "reason"]]
        ranked = self.ranked
        for trial, fair_score in zip(ranked, self.fair_scores(ranked), strict=True):
            own = vars(trial) | {"fair_score": fair_score}
            row = [trial.name, *map(trial.values.get, keys), self.metric, *(own[name] for name in _COLUMNS)]
            row += [of_setting[trial.name].mean, of_setting[trial.name].spread, *map(trial.parts.get, parts)]
            rows.append([*row, *(scores.get((trial.name, number)) for number in numbers), trial.reason])
        text = io.StringIO()
        csv.writer(text).writerows([map(_cell, row) for row in rows])
        return text.getvalue()


def without_seed(by_key: dict[str, Any]) -> dict[str, Any]:
    """The seed only repeats a setting, and is no part of it."""
    return {key: value for key, value in by_key.items() if key != "seed"}


def setting_key(values: dict[str, Any]) -> str:
    """The same for values that differ in their seed alone."""
    return json.dumps(without_seed(values), sort_keys=True, default=str)


def steps_of(trials: Iterable[Trial], to_their_ends: bool = False) -> int:
    """A training that several trials shared counts once.

    `to_their_ends` adds what they have yet to take. That includes one that has failed, since a resume tries it again.
    """
    longest: dict[str, int] = {}
    for trial in trials:
        name = trial.trained_with or trial.name
        longest[name] = max(longest.get(name, 0), trial.length if to_their_ends and not trial.is_over else trial.step)
    return sum(longest.values())


def read_scores(trial: Trial, sweep: SweepResult) -> None:
    """Fills the trial's scores and costs in from its run folder."""
    folder, metric = sweep.folder_of(trial), sweep.metric
    result = RunResult.read(folder)
    if result is None:
        return
    takeovers = read_history(folder)
    trial.step, trial.evaluations, trial.has_taken_over = result.step, result.evaluations, bool(takeovers)
    trial.evaluation_seconds = result.seconds.get("evaluation", 0)
    trial.seconds = sum(seconds for activity, seconds in result.seconds.items() if activity != "rungs")
    if not result.best:
        return
    # A trial stands for its last values, so a score from before it took over another's checkpoint does not count.
    since = takeovers[-1]["step"] if takeovers else -1
    rows = [row for row in read_metrics(folder) if row["step"] > since and row.get(metric) is not None]
    trial.tries = [row[metric] for row in rows]
    trial.score, trial.best_step, trial.fair_score = result.best.value, result.best.step, result.fair_score
    trial.half_gaps, trial.image_groups = result.half_gaps, result.image_groups
    if takeovers and result.best.step <= takeovers[-1]["reached"]:
        best = max(rows, key=lambda row: sweep.sign * row[metric], default={})
        trial.score, trial.best_step, trial.fair_score = best.get(metric), best.get("step"), result.metrics.get(metric)
    at_best = next((row for row in rows if row["step"] == trial.best_step), {})
    trial.parts = parts_of(at_best, metric) or parts_of(result.metrics, metric)


def as_text(value: Any) -> str:
    """A swept value, as a job file could hold it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return "" if value is None else as_text(value)
