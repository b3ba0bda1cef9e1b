"""Proposes the runs that confirm a sweep's leaders: those and the job's own values, with one fresh seed at a time."""

from collections.abc import Callable
from itertools import count, islice

from raydet.cluster.tune.searcher import Proposer, Values
from raydet.evaluation.verdict import cannot_win
from raydet.reporting.conclusion import confirmed_gains, leaders
from raydet.store.sweep import SweepResult


def fresh_seeds(sweep: SweepResult, own_seed: int, wanted: int) -> list[int]:
    """The next after the job's own that no trial has had, since the leaders were chosen on those."""
    used = {trial.values.get("seed") for trial in sweep.trials}
    following = (seed % 2**32 for seed in count(own_seed + 1))
    return list(islice((seed for seed in following if seed not in used), wanted))


class Confirmer(Proposer):
    """A leader gets no further seed while it cannot win. If later runs give it a chance again, it catches up."""

    def __init__(self, sweep: SweepResult, seeds: list[int]) -> None:
        super().__init__(iter(()))
        self._sweep, self._seeds = sweep, seeds
        self._proposed: list[Values] = []

    def propose(self) -> Values | None:
        if not self._ahead:
            self._ahead += self._next_runs()
            self._proposed += self._ahead
        return super().propose()

    def _next_runs(self) -> list[Values]:
        """Those that the earliest seed lacks."""
        pairs = zip(leaders(self._sweep), confirmed_gains(self._sweep), strict=True)
        hopeful = [setting.values for setting, gain in pairs if not cannot_win(gain)]
        for seed in self._seeds if hopeful else ():
            runs = [values | {"seed": seed} for values in ({}, *hopeful)]
            if lacking := [values for values in runs if values not in self._proposed]:
                return lacking
        return []

    def take_early(self, is_wanted: Callable[[Values], bool], within: int) -> list[Values]:
        return self._take_from_ahead(is_wanted, within)
