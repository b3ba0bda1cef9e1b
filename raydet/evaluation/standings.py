"""Where each setting of a sweep stands against the job's own values, by all the runs so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field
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
    scores: BySeed  # of those runs that trained these values from start to end
    estimate: float = 0  # the mean of its scores, or without any a guess from the search
    gain: Interval | None = None
    luck: float | None = None  # what a lucky fit to the images can add to that, where the runs tell
    failure_share: float = field(init=False)

    def __post_init__(self) -> None:
        self.failure_share = len(self.failures) / max(len(self.failures) + len(self.scores), 1)

    @property
    def failures(self) -> list[Trial]:
        """Its runs that diverged or ended in an error."""
        return [trial for trial in (*self.searched, *self.fresh) if trial.status == "failed"]

    @property
    def trained(self) -> dict[int, Trial]:
        """The runs that its scores are of, by seed."""
        return {_seed(trial): trial for trial in (*self.searched, *self.fresh) if _seed(trial) in self.scores}

    @property
    def fresh_scores(self) -> BySeed:
        """Those that had no part in choosing it."""
        return {_seed(trial): self.scores[_seed(trial)] for trial in self.fresh if _seed(trial) in self.scores}


@dataclass(frozen=True)
class Standings:
    """The `contenders` are in the search's order. One that fails more often than the job does is `lost` instead."""

    own: Entrant
    contenders: list[Entrant]
    lost: list[Entrant]
    noise: Noise  # of one setting's score, from seed to seed
    order: list[Entrant]  # the contenders and the lost

    @classmethod
    def of(cls, sweep: SweepResult) -> Self:
        settings = sweep.settings
        fresh = sweep.settings_of(sweep.confirmation)

        def entrant(values: dict[str, Any], searched: Sequence[Setting]) -> Entrant:
            return _entrant(sweep, values, searched, [setting for setting in fresh if setting.values == values])

        own = entrant({}, [setting for setting in settings if setting.is_own])
        order = [entrant(setting.values, [setting]) for setting in _one_for_each_training(settings)]
        noise = Noise.within(item.scores.values() for item in (own, *order))
        tried = sum(not setting.is_own for setting in settings)
        for item in order:
            item.luck = _luck(item, own, tried)
        gains = verdict.gains(
            own.scores, [item.fresh_scores for item in order], noise, [item.luck or 0 for item in order]
        )
        for item, gain in zip(order, gains, strict=True):
            item.gain = gain
        allowed = own.failure_share if own.scores else 0
        contenders = [item for item in order if item.failure_share <= allowed]
        return cls(own, contenders, [item for item in order if item.failure_share > allowed], noise, order)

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
    return chosen or others[:1]


def _entrant(
    sweep: SweepResult, values: dict[str, Any], searched: Sequence[Setting], fresh: Sequence[Setting]
) -> Entrant:
    # The seeds that a scheduler has let through are not a fair sample of a setting's.
    counted = [setting for setting in searched if not any(trial.is_cut_short for trial in setting.trials)]
    scores = {
        _seed(trial): sweep.sign * score
        for setting in (*counted, *fresh)
        for trial, score in setting.scored
        if trial.is_complete and not trial.has_taken_over
    }
    trials = [trial for setting in searched for trial in setting.trials]
    estimates = list(scores.values()) or [
        sweep.sign * (_score_if_continued(sweep, trial) if trial.is_cut_short else score)
        for setting in searched
        for trial, score in setting.scored
    ]
    runs = [trial for setting in fresh for trial in setting.trials]
    return Entrant(values, trials, runs, scores, fmean(estimates) if estimates else 0)


def _score_if_continued(sweep: SweepResult, stopped: Trial) -> float:
    """A guess: that it would have gained as much after its last rung as the complete trials did."""
    assert stopped.score is not None
    scored = [rung for rung in sweep.rungs if rung.score is not None]
    last = next((rung for rung in reversed(scored) if rung.trial == stopped.name), None)
    then = {rung.trial: rung.score or 0 for rung in scored if last and rung.number == last.number}
    rises = [
        (trial.score or 0) - then[trial.name] for trial in sweep.trials if trial.is_complete and trial.name in then
    ]
    return then[stopped.name] + fmean(rises) if rises else stopped.score


def _luck(entrant: Entrant, own: Entrant, settings: int) -> float | None:
    """From the runs of both that have one seed. None for a metric that cannot be worked out on half of the images."""
    ours = own.trained
    pairs = [(trial, ours[seed]) for seed, trial in entrant.trained.items() if seed in ours] if entrant.fresh else []
    pairs = [(one, other) for one, other in pairs if one.half_gaps and other.half_gaps]
    if not pairs:
        return None
    gaps = [
        [theirs - mine for theirs, mine in zip(one.half_gaps, other.half_gaps, strict=False)] for one, other in pairs
    ]
    return verdict.image_reach(verdict.image_noise(gaps, pairs[0][0].image_groups), settings)
