"""`Trials` in the forms that Tune asks for: a source of trials, and a stopper."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray import tune
from ray.tune.search import SearchAlgorithm

from raydet.cluster import private
from raydet.cluster.tune.searcher import Values
from raydet.cluster.tune.trials import Trials

_MOST_PAUSED = 200  # as many as Tune's own grid search lets wait


class TrialQueue(SearchAlgorithm):
    """`Trials`, as Tune's source of trials. It opens the next once fewer than `concurrency` are open.

    A scheduler that pauses trials needs them all to exist. They then start paused, and wait for `taking_turns`.
    """

    def __init__(self, trials: Trials, concurrency: int, starts_paused: bool) -> None:
        self._trials, self._starts_paused = trials, starts_paused
        self._most_open = max(concurrency, _MOST_PAUSED) if starts_paused else concurrency

    def __reduce__(self) -> Any:
        return SearchAlgorithm, ()

    def add_configurations(self, experiments: Any) -> None:
        self._experiment = experiments[0] if isinstance(experiments, list) else experiments

    def next_trial(self) -> Any:
        has_room = self._trials.has_more and len(self._trials.open) < self._most_open
        if not has_room or not (trial := self._trials.open_next()):
            return None
        trial_id = trial.name.removeprefix("trial-")
        return private.new_trial(self._experiment, trial_id, trial.values, self._starts_paused)

    def is_finished(self) -> bool:
        # Tune reuses no actor once its source has finished, so this lasts for as long as a trial may be paused.
        return self._finished or not (self._trials.has_more or (self._trials.open and self._starts_paused))


@contextmanager
def taking_turns(scheduler: Any, concurrency: int) -> Iterator[None]:
    """Lets the scheduler resume a trial only while fewer than `concurrency` run. Those that never ran go first.

    Tune itself limits trials only by the cluster's resources, and reserving those would keep other sweeps out.
    """
    own_choice = scheduler.choose_trial_to_run

    def choose(controller: Any) -> Any:
        trials = controller.get_trials()
        if sum(trial.status in ("PENDING", "RUNNING") for trial in trials) >= concurrency:
            return None
        new = [trial for trial in trials if trial.status == "PAUSED" and not private.has_run(trial)]
        return new[0] if new else own_choice(controller)

    scheduler.choose_trial_to_run = choose
    try:
        yield
    finally:
        del scheduler.choose_trial_to_run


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
