"""Gives Tune the trials of a sweep, and keeps sweep.json from what Tune says of them."""

import math
import threading
import time
from dataclasses import replace
from typing import Any

import ray
from ray import tune
from ray.tune.search import ConcurrencyLimiter, SearchAlgorithm, Searcher

from raydet.cluster import private
from raydet.cluster.mailbox import POLL_SECONDS
from raydet.cluster.sweep.plan import SweepPlan, job_key
from raydet.cluster.sweep.searcher import SCORE, Proposer, Values
from raydet.job import jobfile
from raydet.store.history import read_history
from raydet.store.result import RunResult
from raydet.store.sweep import Rung, SweepResult, Trial
from raydet.tracking.events import Event
from raydet.utils import paths
from raydet.utils.errors import RaydetError

_REPEATS_BEFORE_GIVING_UP = 300  # proposals in a row that have all been tried
_MOST_WAITING = 200  # as for Tune's own grid search
_FINISHING_SECONDS = 300  # for a stopped trial to write its last files


class Trials(tune.Callback):
    """Tune's thread opens and closes trials while the main thread passes on their events, so both take `lock`."""

    def __init__(
        self, plan: SweepPlan, state: SweepResult, proposer: Proposer, mailbox: Any, heard: str | None
    ) -> None:
        self._plan, self.state, self._proposer, self._mailbox, self._heard = plan, state, proposer, mailbox, heard
        self._unfinished = [trial for trial in state.trials if not trial.is_over]
        self._twins: list[tuple[Values, Trial]] = []  # proposals that wait for the score of an equal trial
        self.open: dict[str, Trial] = {}
        self.running: set[str] = set()  # of the open trials, those that are inside a step
        self._clock = time.monotonic()
        self.is_stopping = False
        self.ended: list[Trial] = []
        self.lock = threading.RLock()
        for trial in state.trials:
            began_with = trial.values
            if taken_over := read_history(self._folder(trial)):
                began_with, trial.values = taken_over[0]["before"], taken_over[-1]["values"]
            # It stands for the point that it began at, or that would be proposed again. Releases differ in their keys.
            trial.key = self._key(began_with)
            if trial.is_over:
                proposer.tell(trial.values, self._scores(trial))
        ray.get([mailbox.put.remote("rungs", rung.trial, rung) for rung in state.rungs])

    def __reduce__(self) -> Any:
        return tune.Callback, ()  # Tune pickles its settings. sweep.json is the state.

    def _folder(self, trial: Trial) -> str:
        return paths.join(self.state.folder, trial.name)

    def _scores(self, trial: Trial) -> Values | None:
        result = RunResult.read(self._folder(trial))
        best = dict.fromkeys((SCORE, self.state.metric), trial.score)
        return (result.metrics if result else {}) | best if trial.is_over else None

    @property
    def has_more(self) -> bool:
        """Whether there may be another trial to open."""
        can_propose = not self._proposer.is_exhausted and len(self.state.trials) < self._plan.trials
        return not self.is_stopping and bool(self._unfinished or can_propose)

    def open_next(self) -> Trial | None:
        """None if there are no more, or if the searcher wants results first."""
        trial = self._unfinished.pop(0) if self._unfinished else self._propose()
        if trial:
            with self.lock:
                self.open[trial.name] = trial
                trial.status, trial.reason = "running", None
                self.save()
        return trial

    def _propose(self) -> Trial | None:
        trials, repeats = self.state.trials, 0
        while len(trials) < self._plan.trials and (values := self._proposer.propose()) is not None:
            twin = next((trial for trial in trials if trial.values == values), None)
            key = twin.key if twin else self._key(values)
            if not (twin := next((trial for trial in trials if trial.key == key), None)):
                trials.append(Trial(f"trial-{len(trials):03}", values, key, status="interrupted"))
                return trials[-1]
            if twin.name in self.open:
                self._twins.append((values, twin))
            else:
                self._proposer.tell(values, self._scores(twin))
            repeats += 1
            if self._plan.search != "grid" and repeats > _REPEATS_BEFORE_GIVING_UP + len(trials):
                self._proposer.is_exhausted = True
                break
        return None

    def _key(self, values: Values) -> str:
        try:
            return job_key(self._plan.resolve(values), values)
        except RaydetError:  # it fails again, as a trial, where the table shows why
            return repr(values)

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self.running = {f"trial-{trial.trial_id}" for trial in trials if trial.status == "RUNNING"}

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: Values, **info: Any) -> None:
        name, step = f"trial-{trial.trial_id}", result["step"]
        with self.lock:
            self.open[name].values, self.open[name].step = dict(trial.config), step
            is_at_rung = step in self._plan.rungs and RunResult.read(self._folder(self.open[name])).status == "running"  # type: ignore[union-attr]
            if is_at_rung:
                score = result[self.state.metric] if math.isfinite(result[self.state.metric]) else None
                heard = result.get(self._heard or "") if self._heard != self.state.metric else None
                self.state.rungs.append(Rung(name, step, score, not result["done"], heard))
            self.save()

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        """A trial that the scheduler has stopped is told at once, as Tune may keep its actor idle for a while."""
        name, deadline = f"trial-{trial.trial_id}", time.monotonic() + _FINISHING_SECONDS
        self._mailbox.offer.remote(name, trial.last_result.get("step"), False)
        folder = self._folder(self.open[name])
        while (result := RunResult.read(folder)) and result.status == "running" and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 4)
        with self.lock:
            own = [number for number, rung in enumerate(self.state.rungs) if rung.trial == name]
            if own and result and result.reason == "scheduler":
                self.state.rungs[own[-1]] = replace(self.state.rungs[own[-1]], goes_on=False)
        self.close(name, None)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        name = f"trial-{trial.trial_id}"
        ending = ray.get(self._mailbox.get.remote(name, "ending"))
        self.close(name, *ending or ("Its supervisor died; the sweep's log.txt has more.", False))

    def close(self, name: str, failure: str | None, is_interrupted: bool = False) -> None:
        with self.lock:
            trial = self.open.pop(name)
            result = RunResult.read(self._folder(trial)) or RunResult(self._folder(trial), "failed")
            trial.status, trial.reason = ("failed", failure) if failure else (result.status, result.reason)
            if is_interrupted:
                trial.status, trial.reason = "interrupted", None
            trial.step, trial.evaluations = result.step, result.evaluations
            trial.evaluation_seconds = result.seconds.get("evaluation", 0)
            if result.best:
                trial.score, trial.best_step = result.best.value, result.best.step
            self.ended.append(trial)
            self.save()
        for values in [trial.values, *(values for values, twin in self._twins if twin is trial)]:
            self._proposer.tell(values, self._scores(trial))

    def hear(self, name: str, event: Event) -> None:
        """For the display."""
        with self.lock:
            if (trial := self.open.get(name)) and event.kind not in ("note", "rung"):
                trial.step, score = event.step, event.data.get(self.state.metric)
                if score is not None and (trial.score is None or (score > trial.score) == (self.state.mode == "max")):
                    trial.score, trial.best_step = score, event.step

    def stop(self) -> None:
        """Running trials save and end, and no more are opened."""
        self.is_stopping = True
        ray.get(self._mailbox.stop_all.remote())

    @property
    def seconds(self) -> float:
        """Over all the commands that have run this sweep."""
        return self.state.seconds + time.monotonic() - self._clock

    def save(self) -> None:
        with self.lock:
            self.state.seconds, self._clock = self.seconds, time.monotonic()
            self.state.write()

    def write_best_job(self) -> None:
        if best := self.state.best:
            base = self._plan.job
            job = jobfile.load_job(paths.join(self.state.folder, best.name, "job.yaml"))
            job = jobfile.override(
                job, {"name": f"{base.name}-best", "storage": base.storage, "wandb.group": base.wandb.group}
            )
            paths.write_bytes(paths.join(self.state.folder, "best.yaml"), jobfile.dump_job(job).encode())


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
