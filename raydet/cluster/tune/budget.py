"""What a sweep may still spend, on its search and on its fresh seeds."""

import math
from dataclasses import dataclass
from statistics import fmean

from raydet.evaluation.race import next_in_the_race
from raydet.evaluation.standings import Standings
from raydet.store.sweep import SweepResult, Trial, steps_of

SEARCH_SHARE = 0.5  # of a budget, where fresh seeds follow the search
_KEPT_FOR_A_NEW_LEADER = 8  # trainings, when the search goes on with what a race has left


@dataclass(frozen=True)
class Budget:
    """Limits over all the commands that have run the sweep.

    Args:
        length: The steps of one whole training.
        trainings: How many of those the sweep may take.
        seconds: How long it may take.
        search_share: The most that the search may have of each. Fresh seeds get all that it leaves.
        takes_leftovers: Whether the search goes beyond that share while the race needs no more runs.
    """

    length: int
    trainings: float = math.inf
    seconds: float = math.inf
    search_share: float = 1
    takes_leftovers: bool = False

    @property
    def search_steps(self) -> float:
        """The most that the search may train."""
        return self.search_share * self.trainings * self.length

    def can_search(self, sweep: SweepResult, trial: Trial) -> bool:
        """Whether that trial can start. A search always has one."""
        if not sweep.trials:
            return True
        has_steps = steps_of([*sweep.trials, trial], to_their_ends=True) <= self.search_steps
        has_time = sweep.search_seconds < self.search_share * self.seconds
        if has_steps and has_time:
            return self.can_pay(sweep, trial)
        return self.has_leftovers(sweep, trial.length)

    def has_leftovers(self, sweep: SweepResult, steps: int) -> bool:
        """Whether the race is over, and has left enough for a trial of so many steps and for racing that one too."""
        has_steps = self.has_steps_for(sweep, steps + _KEPT_FOR_A_NEW_LEADER * self.length)
        has_time = (1 + _KEPT_FOR_A_NEW_LEADER) * _seconds_of_a_run(sweep) <= self.seconds - sweep.seconds
        if not (self.takes_leftovers and has_steps and has_time):
            return False
        is_racing = any(trial.is_under_way for trial in sweep.confirmation)
        return not is_racing and next_in_the_race(Standings.of(sweep)) is None

    def can_pay(self, sweep: SweepResult, trial: Trial) -> bool:
        """Whether that run can start, and can be expected to end in time."""
        return self.has_steps_for(sweep, trial.length) and _seconds_of_a_run(sweep) <= self.seconds - sweep.seconds

    def runs_left(self, sweep: SweepResult, concurrency: int) -> float:
        """About how many whole trainings can still end, with those under way."""
        by_steps = self.trainings - sweep.steps_trained / self.length
        return min(by_steps, concurrency * (self.seconds - sweep.seconds) / max(_seconds_of_a_run(sweep), 1))

    def has_steps_for(self, sweep: SweepResult, steps: int) -> bool:
        """Whether so many are left, once the runs under way have ended."""
        return steps_of(sweep.runs, to_their_ends=True) + steps <= self.trainings * self.length


def _seconds_of_a_run(sweep: SweepResult) -> float:
    return fmean([trial.seconds for trial in sweep.runs if trial.is_complete] or [0])
