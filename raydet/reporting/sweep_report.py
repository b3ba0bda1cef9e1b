"""What a sweep's report.html shows."""

from collections import defaultdict
from copy import deepcopy
from dataclasses import replace
from statistics import fmean
from typing import Any

from raydet.evaluation.standings import Standings
from raydet.job.keys import only_watches
from raydet.reporting import charts
from raydet.reporting.conclusion import describe, verdict_of
from raydet.reporting.pages import points_of
from raydet.reporting.tables import seeds_text
from raydet.store.metrics import read_metrics
from raydet.store.result import RunResult
from raydet.store.sweep import SweepResult, Trial, as_text, read_scores

_GROUPS = {"APr": "rare", "APc": "common", "APf": "frequent"}
_MOST_ROWS = 12  # of an axis's table; a range has a value for each trial


def sweep_content(sweep: SweepResult) -> dict[str, Any]:
    """For the template. A sweep of an earlier release gets its parts and its verdict here."""
    sweep = deepcopy(replace(sweep, ray_results=None))
    for trial in sweep.runs:
        if trial.is_over and not trial.tries:
            read_scores(trial, sweep)
    verdict = sweep.verdict
    # An earlier release's verdict names no weights. It need not agree with the intervals that stand below it.
    is_current = verdict is not None and verdict.weights is not None
    if sweep.best and not is_current:
        verdict = verdict_of(sweep)
    parts = list(dict.fromkeys(name for trial in sweep.trials for name in trial.parts))
    fair_scores = dict(zip((trial.name for trial in sweep.runs), sweep.fair_scores(sweep.runs), strict=True))
    at_first_rung, scores = _comparable_scores(sweep)
    axes = [_axis(sweep, key, scores, parts) for key in sweep.swept_keys if key != "seed"]
    curves = {trial.name: _curve(sweep, trial) for trial in sweep.ranked}
    return {
        "sweep": sweep,
        "verdict": verdict,
        "raced": [(describe(sweep, item.values), item) for item in Standings.of(sweep).challengers if item.fresh],
        "fair_scores": {} if sweep.is_ranked_by_score() else fair_scores,
        "seeds_text": seeds_text,
        "parts": {name: _title(name) for name in parts},
        "figures": {"Curves": charts.curves(curves, "step", sweep.metric, height=3.8)} if any(curves.values()) else {},
        "axes": [axis for axis in axes if axis["figure"] is not None],
        "at_first_rung": at_first_rung,
    }


def _title(part: str) -> str:
    if "/APsource-" in part:
        return part.partition("/APsource-")[2]
    return _GROUPS.get(part.rpartition("/")[2]) or part.rsplit("/", 2)[0]


def _curve(sweep: SweepResult, trial: Trial) -> list[tuple[float, float]]:
    points: dict[float, float] = {
        rung.step: rung.score for rung in sweep.rungs if rung.trial == trial.name and rung.score is not None
    }
    points |= dict(points_of(read_metrics(sweep.folder_of(trial)), sweep.metric))
    return sorted(points.items())


def _comparable_scores(sweep: SweepResult) -> tuple[bool, dict[str, float]]:
    """Trials that were stopped score lower only because they are shorter, so all are then taken at the first rung."""
    if sweep.rungs and any(trial.is_cut_short for trial in sweep.trials):
        return True, {rung.trial: rung.score for rung in sweep.rungs if rung.number == 0 and rung.score is not None}
    return False, {
        trial.name: score for setting in sweep.settings for trial, score in setting.scored if trial.is_complete
    }


def _axis(sweep: SweepResult, key: str, scores: dict[str, float], parts: list[str]) -> dict[str, Any]:
    points = [(trial.values.get(key), scores[trial.name]) for trial in sweep.trials if trial.name in scores]
    is_range = all(type(value) in (int, float) for value, _ in points) and len({value for value, _ in points}) > 5
    if not is_range:
        points = sorted((as_text(value), score) for value, score in points)
    by_value = defaultdict(list)
    for trial in sweep.ranked:
        if trial.is_complete:
            by_value[as_text(trial.values.get(key))].append(trial)
    rows = [_row(value, trials, parts, sweep) for value, trials in by_value.items()]
    return {
        "key": key,
        "figure": charts.effect(points, sweep.metric, height=2.4) if points else None,
        "rows": rows[:_MOST_ROWS],
        "only_watches": only_watches(key),
    }


def _row(value: str, trials: list[Trial], parts: list[str], sweep: SweepResult) -> dict[str, Any]:
    def mean(values: list[float | None]) -> float | None:
        known = [item for item in values if item is not None]
        return fmean(known) if known else None

    gains: list[float | None] = []
    for trial in trials:
        result = RunResult.read(sweep.folder_of(trial))
        if result and result.fair_score is not None:
            gains.append(result.fair_score - result.metrics[sweep.metric])
    return {
        "value": value,
        "trials": len(trials),
        "score": mean([trial.score for trial in trials]),
        "parts": [mean([trial.parts.get(name) for trial in trials]) for name in parts],
        "held_out_gain": mean(gains),
        "evaluations": mean([trial.evaluations for trial in trials]),
        "seconds": mean([trial.evaluation_seconds for trial in trials]),
    }
