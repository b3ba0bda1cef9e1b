"""A sweep's verdict, from its trials and their confirmation, as a plain sentence."""

from collections.abc import Iterable, Mapping
from typing import Any

from raydet.evaluation import verdict as statistics
from raydet.evaluation.intervals import Interval
from raydet.evaluation.verdict import BySeed
from raydet.job.metrics import is_score
from raydet.reporting.text import duration
from raydet.store.sweep import Setting, SweepResult, Trial, Verdict, as_text
from raydet.utils.errors import counted

SUGGESTED_SEEDS = 3


def leaders(sweep: SweepResult) -> list[Setting]:
    """The best settings other than the job's own, one for each training, so that its schedules do not fill the places.

    One that was cut short, or that is the job's own training watched to no gain, leads only if there is no other.
    """
    scored = [setting for setting in sweep.settings if setting.scores]
    seen: set[str] = set()
    chosen = []
    for setting in scored:
        trainings = _trainings(setting.trials)
        if setting.is_complete and not setting.trials[0].is_own and not trainings & seen:
            chosen.append(setting)
        seen |= trainings
    others = [setting for setting in scored if not setting.trials[0].is_own]
    return chosen[: statistics.LEADERS] or others[:1]


def _trainings(trials: Iterable[Trial]) -> set[str]:
    return {trial.training for trial in trials if trial.training}


def confirmed_scores(sweep: SweepResult, values: Mapping[str, Any]) -> BySeed:
    """Of a setting's complete confirmation runs, turned so that higher is better. No values are the job's own."""
    runs = [trial for trial in sweep.confirmation if trial.setting == values and trial.is_complete]
    scores = {trial.values["seed"]: sweep.settings_of([trial])[0].scores[0] for trial in runs}
    return {seed: sweep.sign * score for seed, score in scores.items()}


def confirmed_gains(sweep: SweepResult) -> list[Interval | None]:
    """For each of the `leaders`."""
    contenders = [setting.values for setting in leaders(sweep)]
    compared = [trial for trial in sweep.confirmation if trial.training and trial.setting in ({}, *contenders)]
    are_independent = len(_trainings(compared)) == len(compared)
    by_leader = [confirmed_scores(sweep, values) for values in contenders]
    return statistics.gains(confirmed_scores(sweep, {}), by_leader, are_independent)


def verdict_of(sweep: SweepResult, seeds: int = 0, command: str | None = None) -> Verdict:
    """`seeds` is `sweep.confirm`, and `command` the one that runs this sweep. It must have a complete trial."""
    contenders = leaders(sweep)
    if not contenders and all(trial.is_over for trial in sweep.trials):
        text = "No setting was shown to beat your job: all of them come to the same job as yours."
        return Verdict("no_difference", sweep.own_values, text)
    gains = confirmed_gains(sweep)
    paired = [confirmed_scores(sweep, {}).keys() & confirmed_scores(sweep, item.values).keys() for item in contenders]
    is_settled = [len(both) >= seeds or statistics.cannot_win(gain) for both, gain in zip(paired, gains, strict=True)]
    known = [gain for gain in gains if gain]
    if not (seeds and contenders and all(is_settled) and len(known) == len(gains)):
        return _unconfirmed(sweep, seeds, command)
    place = statistics.winner(gains)
    if place is None:
        best, most = max(known, key=lambda gain: gain.value), max(gain.high for gain in known)
        ruled_out = f"a gain above {_amount(sweep, most)} is ruled out" if most >= 0 else "the leaders are worse"
        text = f"No setting was shown to beat your job; {ruled_out}."
        return Verdict("no_difference", sweep.own_values, text, best.value, best.low, best.high)
    gain, values = known[place], contenders[place].values
    ends = f"{_number(sweep, gain.low)} to {_number(sweep, gain.high)}"
    text = f"{describe(sweep, values)} beats your job by {_amount(sweep, gain.value)} ({ends})."
    return Verdict("better", values, text, gain.value, gain.low, gain.high)


def _unconfirmed(sweep: SweepResult, seeds: int, command: str | None) -> Verdict:
    leader = sweep.settings[0]
    assert leader.mean is not None
    own = next((item.mean for item in sweep.settings if item.trials[0].is_own and item.is_complete), None)
    name = "Your job's own setting" if leader.trials[0].is_own else describe(sweep, leader.values)
    against = "" if own is None or leader.trials[0].is_own else f", against {_number(sweep, own)} for your job"
    text = f"{name} leads with {_amount(sweep, leader.mean)}{against}. That is unconfirmed, and may be luck."
    if seeds:
        text += " Its confirmation is not complete, and the same command goes on with it."
    else:
        runs, example = SUGGESTED_SEEDS * (len(leaders(sweep)) + 1), leader.trials[0]
        how = (
            f"run `{command} sweep.confirm={SUGGESTED_SEEDS}`" if command else f"set sweep.confirm to {SUGGESTED_SEEDS}"
        )
        time = f", about {duration(runs * example.seconds)} one after another" if example.seconds else ""
        text += f" To find out, {how}: at most {counted(runs, 'more run')} of {example.step:,} steps{time}."
    return Verdict("unconfirmed", leader.values, text, None if own is None else sweep.sign * (leader.mean - own))


def describe(sweep: SweepResult, values: Mapping[str, Any]) -> str:
    """Those of the values that are not the job's own, such as `repeat_threshold 0.1`."""
    changed = {key: value for key, value in values.items() if sweep.own_values.get(key, ...) != value} or values
    shown = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in changed.items()}
    return " with ".join(f"{key.rpartition('.')[2]} {as_text(value)}" for key, value in shown.items()) or "Your job"


def _number(sweep: SweepResult, value: float) -> str:
    if abs(value) < 1e-9:
        return "0"
    if abs(value) < 0.1:
        return f"{value:.2g}"
    return f"{value:.1f}" if is_score(sweep.metric) else f"{value:.3g}"


def _amount(sweep: SweepResult, value: float) -> str:
    unit = sweep.metric.rpartition("/")[2] if is_score(sweep.metric) else f"in {sweep.metric}"
    return f"{_number(sweep, value)} {unit}"
