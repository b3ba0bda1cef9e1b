"""A sweep's verdict, from its standings, in plain sentences."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

from raydet.evaluation.intervals import Interval
from raydet.evaluation.race import FAILURES_IN_A_ROW, job_cannot_train
from raydet.evaluation.standings import Entrant, Standings
from raydet.job.metrics import is_score
from raydet.reporting.text import duration, short_text
from raydet.store.sweep import Outcome, SweepResult, Trial, Verdict
from raydet.utils import paths
from raydet.utils.errors import counted

_SUGGESTED_RUNS = 16  # on top of those so far. It is about what the race needs for a gain of two standard deviations.


def verdict_of(
    sweep: SweepResult, confirm: int = 0, command: str | None = None, minutes: float | None = None
) -> Verdict:
    """The outcome of a sweep that has a complete trial, the values to go on with, and a text for the user.

    Args:
        sweep: Its state.
        confirm: Its `sweep.confirm`.
        command: The command that runs it, for the advice on how to go on.
        minutes: Its `sweep.time_budget_minutes`, if that is the limit which it has come to.
    """
    standings = Standings.of(sweep)
    own = standings.own
    if winner := standings.winner:
        assert winner.gain
        text = f"{describe(sweep, winner.values)} beats your job by {_gain(sweep, winner)}.{_cost(winner, own)}"
        return _verdict(sweep, "better", _first_run(winner), text, winner.gain)
    if own.scores and (why := _why_nothing_can_win(sweep, standings)):
        return _verdict(sweep, "no_difference", _first_run(own), f"No setting was shown to beat your job: {why}.")
    if measured := [item for item in standings.contenders if item.gain]:
        leader = max(measured, key=lambda item: item.estimate)
        text = f"No setting was shown to beat your job.\nThe best other setting, {describe(sweep, leader.values)}, "
        text += f"differs from it by {_gain(sweep, leader)}."
        if len(standings.challengers) > 1:
            text += " That interval is for that setting only."
        return _verdict(sweep, "no_difference", _first_run(own), text, leader.gain)
    return _unconfirmed(sweep, standings, _how_to_go_on(sweep, confirm, command, minutes))


def _verdict(sweep: SweepResult, outcome: Outcome, run: Trial, text: str, gain: Interval | None = None) -> Verdict:
    """`run` has the weights of the setting that the verdict names."""
    whose = "Your job's" if outcome == "no_difference" else "Its"
    text += f"\n{_counts(sweep)}\n{whose} weights are {paths.name(sweep.folder)}/{run.name}/model_best.pth."
    values = sweep.own_values if run.is_own or not run.setting else run.setting
    weights = paths.join(sweep.folder_of(run), "model_best.pth")
    if gain is None:
        return Verdict(outcome, values, text, weights=weights)
    return Verdict(outcome, values, text, gain.value, gain.low, gain.high, weights)


def _first_run(entrant: Entrant) -> Trial:
    """The run whose weights the verdict names. It is the first complete one, since the best would be a lucky one."""
    return next(trial for trial in (*entrant.trained.values(), *entrant.searched) if trial.is_complete)


def _why_nothing_can_win(sweep: SweepResult, standings: Standings) -> str | None:
    scores = [trial.score for trial in sweep.runs if trial.is_complete]
    if len(scores) > 1 and len(set(scores)) == 1:
        return f"every run scored {amount(sweep, scores[0] or 0)}, so the settings cannot be ranked"
    if standings.contenders or sweep.untried or any(trial.is_under_way for trial in sweep.trials):
        return None
    if all(setting.is_own for setting in sweep.settings):
        return "every setting is the same as your job"
    return "each of the others has failed with some seed"


def _unconfirmed(sweep: SweepResult, standings: Standings, advice: str) -> Verdict:
    was_any_retried = any(item.fresh for item in standings.challengers)
    if sweep.best and was_any_retried and all(trial.has_failed for trial in sweep.confirmation):
        # Then the failures do not tell the settings apart, and one that was never retried must not lead by default.
        text = f"{describe(sweep, sweep.best.setting)} leads the search, but every run with a new seed has failed.\n"
        return _verdict(sweep, "unconfirmed", sweep.best, text + "Fix what failed, and run the same command.")
    own = standings.own
    complete = [item for item in (own, *standings.contenders) if item.scores or item.has_complete_trial]
    leader = max(complete, key=lambda item: item.estimate, default=None)
    if leader is None:
        assert sweep.best
        text = f"{describe(sweep, sweep.best.setting)} leads, but it has failed with some seed, as have all the others."
        return _verdict(sweep, "unconfirmed", sweep.best, text)
    name = "Your job's own setting" if leader is own else describe(sweep, leader.values)
    text = f"{name} leads with {amount(sweep, sweep.sign * leader.estimate)}"
    if own.scores and leader is not own:
        text += f", against {_number(sweep, sweep.sign * own.estimate)} for your job"
    text += ". That is unconfirmed, and may be seed variance.\n"
    if job_cannot_train(standings):
        advice = f"Your job has failed with its last {FAILURES_IN_A_ROW} seeds. Fix that, or sweep from best.yaml."
    text += advice
    found = _verdict(sweep, "unconfirmed", _first_run(leader), text)
    return replace(found, gain=leader.estimate - own.estimate) if own.scores else found


def _how_to_go_on(sweep: SweepResult, confirm: int, command: str | None, minutes: float | None) -> str:
    assert sweep.best
    if confirm and not minutes:
        return "Its confirmation is not complete. Fix what failed, or raise the budget, and run the same command."
    runs, length = _SUGGESTED_RUNS, sweep.length or sweep.best.step
    if minutes:
        key = "sweep.time_budget_minutes"
        value = math.ceil(minutes + runs * sweep.best.seconds / 60)
    else:
        key = "sweep.budget"
        value = math.ceil(sweep.steps_trained / max(length, 1)) + runs
    how = f"run `{command} {key}={value}`" if command else f"set {key} to {value}"
    time = f", about {duration(runs * sweep.best.seconds)} one after another" if sweep.best.seconds else ""
    return f"To find out, {how}: about {runs} more trainings of {length:,} steps{time}."


def _gain(sweep: SweepResult, entrant: Entrant) -> str:
    gain = entrant.gain
    assert gain
    where = "" if entrant.image_margin is not None else " on these validation images"
    return f"{amount(sweep, gain.value)} ({_number(sweep, gain.low)} to {_number(sweep, gain.high)}){where}"


def _cost(winner: Entrant, own: Entrant) -> str:
    theirs, ours = ([trial.seconds for trial in item.trained.values()] for item in (winner, own))
    if not min(ours):
        return ""
    both = f"{duration(fmean(theirs))} against {duration(fmean(ours))}"
    overlap = min(theirs) <= max(ours) and min(ours) <= max(theirs)
    if overlap or abs(fmean(theirs) - fmean(ours)) < 1:  # the machine's speed varies as much
        return f"\nA training takes about as long: {both}."
    return f"\nA training takes {fmean(theirs) / fmean(ours):.2f} times as long: {both}."


def _counts(sweep: SweepResult) -> str:
    """What became of the settings. One that has failed with any seed counts as failed."""
    failed = [trial.setting for trial in sweep.runs if trial.has_failed]
    fates = Counter({"trained to the end": 0, "stopped early": 0, "failed": 0, "untried": sweep.untried})
    for setting in sweep.settings:
        if setting.values in failed or (setting.is_own and {} in failed):
            fates["failed"] += 1
        else:
            fates["trained to the end" if setting.complete_share == 1 else "stopped early"] += 1
    listed = ", ".join(f"{count} {fate}" for fate, count in fates.items() if count)
    return f"Of {counted(fates.total(), 'setting')}: {listed}."


def describe(sweep: SweepResult, values: Mapping[str, Any]) -> str:
    """Those of the values that are not the job's own, such as `repeat_threshold 0.1`."""
    changed = {key: value for key, value in values.items() if sweep.own_values.get(key, ...) != value} or values
    return (
        " with ".join(f"{key.rpartition('.')[2]} {short_text(value)}" for key, value in changed.items()) or "Your job"
    )


def _number(sweep: SweepResult, value: float) -> str:
    if abs(value) < 1e-9:
        return "0"
    if abs(value) < 0.1:
        return f"{value:.2g}"
    return f"{value:.1f}" if is_score(sweep.metric) else f"{value:.3g}"


def amount(sweep: SweepResult, value: float) -> str:
    """A value of the sweep's metric, such as `1.5 AP`."""
    unit = sweep.metric.rpartition("/")[2] if is_score(sweep.metric) else f"in {sweep.metric}"
    return f"{_number(sweep, value)} {unit}"
