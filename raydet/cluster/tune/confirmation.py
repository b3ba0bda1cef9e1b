"""Proposes the runs with fresh seeds that follow a sweep's search."""

from collections.abc import Callable, Iterator
from itertools import count

from raydet.cluster.tune.searcher import Proposer, Values
from raydet.evaluation.race import next_in_the_race, next_to_confirm
from raydet.evaluation.standings import Entrant, Standings
from raydet.store.sweep import SweepResult


def fresh_seeds(sweep: SweepResult, own_seed: int) -> Iterator[int]:
    """Those after the job's own that no trial has had, since the search's order rests on those."""
    used = {trial.values.get("seed") for trial in sweep.trials}
    following = (seed % 2**32 for seed in count(own_seed + 1))
    return (seed for seed in following if seed not in used)


class Confirmer(Proposer):
    """Races the settings, or gives the leaders so many `seeds`. It reads the sweep, and so needs no state to resume."""

    def __init__(self, sweep: SweepResult, own_seed: int, seeds: int = 0) -> None:
        self._sweep, self._own_seed, self._seeds = sweep, own_seed, seeds

    def propose(self) -> Values | None:
        standings = Standings.of(self._sweep)
        chosen = next_to_confirm(standings, self._seeds) if self._seeds else next_in_the_race(standings)
        self.is_exhausted = not chosen and not any(trial.is_under_way for trial in self._sweep.confirmation)
        return self._next_run(chosen) if chosen else None

    def take_early(self, is_wanted: Callable[[Values], bool], within: int) -> list[Values]:
        """The next run of each setting that can share the training which is about to start, and so costs nothing."""
        standings = Standings.of(self._sweep)
        return list(filter(is_wanted, map(self._next_run, [standings.own, *standings.contenders])))

    def _next_run(self, entrant: Entrant) -> Values:
        had = {trial.values["seed"] for trial in entrant.fresh}
        seed = next(seed for seed in fresh_seeds(self._sweep, self._own_seed) if seed not in had)
        return entrant.values | {"seed": seed}
