"""`Trials` in the forms that Tune asks for: a source of trials, and a stopper."""

import math
from typing import Any

from ray import tune
from ray.tune.search import ConcurrencyLimiter, SearchAlgorithm, Searcher

from raydet.cluster import private
from raydet.cluster.tune.searcher import Values
from raydet.cluster.tune.trials import Trials

_MOST_WAITING = 200  # as for Tune's own grid search


class TrialQueue(SearchAlgorithm):
    """`Trials`, as Tune's source of trials. At most `most_open` are open at once."""

    def __init__(self, trials: Trials, most_open: float) -> None:
        self._trials, self._most_open = trials, most_open
        if most_open == math.inf:
            # Tune reads from this how many trials may wait. With its default of one, HyperBand's brackets never fill.
            self.searcher = ConcurrencyLimiter(Searcher(), _MOST_WAITING)

    def __reduce__(self) -> Any:
        return SearchAlgorithm, ()

    def add_configurations(self, experiments: Any) -> None:
        self._experiment = experiments[0] if isinstance(experiments, list) else experiments

    def next_trial(self) -> Any:
        has_room = self._trials.has_more and len(self._trials.open) < self._most_open
        if not has_room or not (trial := self._trials.open_next()):
            return None
        return private.new_trial(self._experiment, trial.name.removeprefix("trial-"), trial.values)

    def is_finished(self) -> bool:
        # Tune reuses no actor once its source has finished, so this lasts for as long as a trial may be paused.
        return self._finished or not (self._trials.has_more or (self._trials.open and self._most_open == math.inf))


class StopWhenSaved(tune.Stopper):
    """Ends the experiment once no trial runs, so that paused and waiting ones are not started only to be stopped."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials

    def __reduce__(self) -> Any:
        return tune.Stopper, ()

    def __call__(self, trial_id: str, result: Values) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._trials.is_stopping and not self._trials.running
