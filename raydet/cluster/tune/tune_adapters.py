"""`Trials` in the forms that Tune asks for: a source of trials, and a stopper."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray import tune
from ray.tune.schedulers import HyperBandScheduler
from ray.tune.search import SearchAlgorithm

from raydet.cluster import private
from raydet.cluster.tune.searcher import Proposer, TuneProposer, Values
from raydet.cluster.tune.trainable import run_name
from raydet.cluster.tune.trials import Trials

_MOST_PAUSED = 200  # as many as Tune's own grid search lets wait


class TrialQueue(SearchAlgorithm):
    """`Trials`, as Tune's source of trials. It opens the next once fewer than `concurrency` are open.

    A scheduler that pauses trials needs them all to exist. They then start paused, and wait for `taking_turns`.
    """

    def __init__(
        self, trials: Trials, concurrency: int, starts_paused: bool = False, proposer: Proposer | None = None
    ) -> None:
        self._trials, self._starts_paused = trials, starts_paused
        self._most_open = max(concurrency, _MOST_PAUSED) if starts_paused else concurrency
        self._newest: Any = None  # of Tune's trials
        # HyperBandForBOHB looks for it under this name.
        self.searcher = proposer or Proposer()

    def __reduce__(self) -> Any:
        return SearchAlgorithm, ()

    def add_configurations(self, experiments: Any) -> None:
        self._experiment = experiments[0] if isinstance(experiments, list) else experiments

    def next_trial(self) -> Any:
        # A searcher is asked only one trial ahead, or it would propose them all before it had heard a score.
        is_early = isinstance(self.searcher, TuneProposer) and self._newest and _awaits_first_turn(self._newest)
        has_room = self._trials.has_more and len(self._trials.open) < self._most_open
        if is_early or not has_room or not (trial := self._trials.open_next()):
            return None
        trial_id = trial.name.removeprefix("trial-")
        self.searcher.follow(trial_id, trial.values)
        self._newest = private.new_trial(self._experiment, trial_id, trial.values, self._starts_paused)
        return self._newest

    def on_trial_result(self, trial_id: str, result: Values) -> None:
        self.searcher.on_result(trial_id, result)

    def on_trial_complete(self, trial_id: str, result: Values | None = None, error: bool = False) -> None:
        """`Trials` is about to tell the searcher the score, by the values that the trial has ended with."""
        self.searcher.follow(trial_id, self._trials.open[run_name(trial_id)][0].values)

    def is_finished(self) -> bool:
        # Tune reuses no actor once its source has finished, so this lasts for as long as a trial may be paused.
        return self._finished or not (self._trials.has_more or (self._trials.open and self._starts_paused))


def _awaits_first_turn(trial: Any) -> bool:
    return trial.status == "PAUSED" and not private.has_run(trial)


@contextmanager
def taking_turns(scheduler: Any, concurrency: int) -> Iterator[None]:
    """Lets the scheduler resume a trial only while fewer than `concurrency` run. Those that never ran go first.

    Tune itself limits trials only by the cluster's resources, and reserving those would keep other sweeps out.
    """
    own_choice = scheduler.choose_trial_to_run

    def choose(controller: Any, **options: Any) -> Any:  # HyperBandForBOHB calls it too, with options
        trials = controller.get_trials()
        running = sum(trial.status in ("PENDING", "RUNNING") for trial in trials)
        if running >= concurrency:
            return None
        chosen = next(filter(_awaits_first_turn, trials), None) or own_choice(controller, **options)
        if not chosen and not running and isinstance(scheduler, HyperBandScheduler):
            # It decides at a result, and none will come: the last trial has failed, or is past the next halving too.
            private.end_hyperband_round(scheduler, controller)
        return chosen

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
