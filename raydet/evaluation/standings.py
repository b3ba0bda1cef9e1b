"""Where each setting of a sweep stands against the job's own values, by all the runs so far."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from raydet.evaluation import verdict
from raydet.evaluation.intervals import Interval
from raydet.evaluation.verdict import BySeed, Noise
from raydet.store.sweep import Setting, SweepResult, Trial

_JOBS_SEED = -1  # stands for the seed of a trial whose values name none


@dataclass
class Entrant:
    """One setting with all its runs. Its scores are turned so that higher is better."""

    values: dict[str, Any]  # none for the job's own
    searched: list[Trial]
    fresh: list[Trial]  # its runs with seeds that the search did not have
    trained: dict[int, Trial]  # by seed: those runs that trained these values from start to end
    scores: BySeed  # of those
    estimate: float  # the mean of its scores, or without any a guess from the search
    gain: Interval | None = None
    image_margin: float | None = None  # what a lucky fit to the images can add to that, where the runs tell

    @property
    def runs(self) -> list[Trial]:
        """In the order in which they began."""
        return [*self.searched, *self.fresh]

    @property
    def has_complete_trial(self) -> bool:
        """Whether the search has trained it to the end."""
        return any(trial.is_complete for trial in self.searched)

    @property
    def failures(self) -> int:
        """How many of its runs have failed."""
        return sum(trial.has_failed for trial in self.runs)

    @property
    def failure_share(self) -> float:
        """The share of its runs that have failed, not counting those that were stopped."""
        return self.failures / max(self.failures + len(self.scores), 1)

    @property
    def fresh_scores(self) -> BySeed:
        """Those that had no part in choosing it."""
        return {_seed(trial): self.scores[_seed(trial)] for trial in self.fresh if _seed(trial) in self.scores}


@dataclass(frozen=True)
class Standings:
    """The job's own values, and the other settings in the order that the search has put them in."""

    own: Entrant
    challengers: list[Entrant]
    noise: Noise  # of one setting's score, from seed to seed

    @classmethod
    def of(cls, sweep: SweepResult) -> Self:
        """By the runs that have ended."""
        settings = sweep.settings
        fresh = sweep.settings_of(sweep.confirmation)

        def entrant(values: dict[str, Any], searched: Sequence[Setting]) -> Entrant:
            return _entrant(sweep, values, searched, [setting for setting in fresh if setting.values == values])

        own = entrant({}, [setting for setting in settings if setting.is_own])
        challengers = [entrant(setting.values, [setting]) for setting in _one_for_each_training(settings)]
        noise = Noise.pooled(item.scores.values() for item in (own, *challengers))
        tried = sum(not setting.is_own for setting in settings)
        margins = [_image_margin(item, own, tried) for item in challengers]
        scores = [item.fresh_scores for item in challengers]
        gains = verdict.gains(own.scores, scores, noise, [margin or 0 for margin in margins])
        for item, margin, gain in zip(challengers, margins, gains, strict=True):
            item.image_margin, item.gain = margin, gain
        return cls(own, challengers, noise)

    @property
    def contenders(self) -> list[Entrant]:
        """The challengers that can still win. One that fails more often than the job does has lost."""
        allowed = self.own.failure_share if self.own.scores else 0
        return [item for item in self.challengers if item.failure_share <= allowed]

    @property
    def winner(self) -> Entrant | None:
        """The best of those that are shown to beat the job."""
        shown = [item for item in self.contenders if verdict.is_shown(item.gain)]
        return max(shown, key=lambda item: item.estimate, default=None)


def _seed(trial: Trial) -> int:
    return int(trial.values.get("seed", _JOBS_SEED))


def _one_for_each_training(settings: Sequence[Setting]) -> list[Setting]:
    """Less the job's own. Of the schedules of one training only the best goes on, or they would crowd out others."""
    others = [setting for setting in settings if setting.scores and not setting.is_own]
    seen: set[str] = set()
    chosen = []
    for setting in settings:
        trainings = {trial.training for trial in setting.trials if trial.training}
        if setting.scores and not setting.is_own and not trainings & seen:
            chosen.append(setting)
        seen |= trainings
    return chosen or others[:1]  # where all are schedules of the job's own training, the best is raced even if behind


def _entrant(
    sweep: SweepResult, values: dict[str, Any], searched: Sequence[Setting], fresh: Sequence[Setting]
) -> Entrant:
    """From the search's trials of these values, and from their runs with fresh seeds."""
    # The seeds that a scheduler has let through are not a fair sample of a setting's.
    unselected = [setting for setting in searched if not any(trial.is_cut_short for trial in setting.trials)]
    counted = [
        (trial, sweep.sign * score)
        for setting in (*unselected, *fresh)
        for trial, score in setting.scored
        if trial.is_complete and not trial.has_taken_over
    ]
    estimates = [score for _, score in counted] or [
        sweep.sign * (_score_if_continued(sweep, trial) if trial.is_cut_short else score)
        for setting in searched
        for trial, score in setting.scored
    ]
    return Entrant(
        values,
        searched=[trial for setting in searched for trial in setting.trials],
        fresh=[trial for setting in fresh for trial in setting.trials],
        trained={_seed(trial): trial for trial, _ in counted},
        scores={_seed(trial): score for trial, score in counted},
        estimate=fmean(estimates) if estimates else 0,
    )


def _score_if_continued(sweep: SweepResult, stopped: Trial) -> float:
    """A guess: that it would have gained as much after its last rung as the complete trials did."""
    assert stopped.score is not None
    scored = [rung for rung in sweep.rungs if rung.score is not None]
    last = next((rung for rung in reversed(scored) if rung.trial == stopped.name), None)
    at_rung = {rung.trial: rung.score or 0 for rung in scored if last and rung.number == last.number}
    complete = [trial for trial in sweep.trials if trial.is_complete and trial.name in at_rung]
    if not complete:
        return stopped.score
    return at_rung[stopped.name] + fmean((trial.score or 0) - at_rung[trial.name] for trial in complete)


def _image_margin(entrant: Entrant, own: Entrant, settings: int) -> float | None:
    """None for a metric that cannot be worked out on half of the images, and until the setting has a fresh seed."""
    shared = entrant.trained.keys() & own.trained.keys()

    def halved(item: Entrant) -> list[Trial]:
        in_order = sorted(item.trained, key=lambda seed: (seed not in shared, seed))
        return [item.trained[seed] for seed in in_order if item.trained[seed].half_gaps]

    # Runs of one seed are paired first. Where either has failed with a seed, another stands in.
    pairs = list(zip(halved(entrant), halved(own), strict=False)) if entrant.fresh else []
    if not pairs:
        return None
    gaps = [list(map(operator.sub, its.half_gaps, jobs.half_gaps)) for its, jobs in pairs]
    return verdict.image_margin(verdict.image_noise(gaps, pairs[0][0].image_groups), settings)
