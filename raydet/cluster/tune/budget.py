"""What a sweep may still spend, on its search and on its fresh seeds."""

import math
from dataclasses import dataclass
from statistics import fmean

from raydet.store.sweep import SweepResult, Trial, steps_of

SEARCH_SHARE = 0.5  # of a budget, where fresh seeds follow the search


@dataclass(frozen=True)
class Budget:
    """Limits over all the commands that have run the sweep.

    Args:
        length: The steps of one whole training.
        trainings: How many of those the sweep may take.
        seconds: How long it may take.
        search_share: The most that the search may have of each. Fresh seeds get all that it leaves.
    """

    length: int
    trainings: float = math.inf
    seconds: float = math.inf
    search_share: float = 1

    @property
    def search_steps(self) -> float:
        """The most that the search may train."""
        return self.search_share * self.trainings * self.length

    def can_search(self, sweep: SweepResult, trial: Trial) -> bool:
        """Whether that trial can start. A search always has one."""
        has_steps = steps_of([*sweep.trials, trial], to_their_ends=True) <= self.search_steps
        has_time = sweep.search_seconds < self.search_share * self.seconds
        return (has_steps and has_time and self.can_pay(sweep, trial)) or not sweep.trials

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
