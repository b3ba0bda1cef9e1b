"""Gives Tune the trials of a sweep, and keeps sweep.json from what Tune says of them."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray import tune

from raydet.cluster.mailbox import POLL_SECONDS, Briefing, Ending
from raydet.cluster.tune.plan import SweepPlan
from raydet.cluster.tune.searcher import SCORE, Proposer, Values
from raydet.cluster.tune.trainable import AT_RUNG, BY_RUN, run_name
from raydet.job.roles import changes_training, changes_trial
from raydet.reporting.events import Event
from raydet.store.history import read_history
from raydet.store.result import RunResult
from raydet.store.sweep import Rung, SweepResult, Trial, read_scores
from raydet.utils.errors import RaydetError

_REPEATS_BEFORE_GIVING_UP = 300  # proposals in a row that have all been tried
_LOOKAHEAD = 100  # proposals of a search without an end, among which a training's companions are looked for
_FINISHING_SECONDS = 300  # for a stopped trial to write its last files


@dataclass(frozen=True)
class Stage:
    """A sweep's search, or the confirmation of its leaders."""

    prefix: str  # of its runs' names
    listed: list[Trial]  # its part of the sweep's state, which grows
    proposer: Proposer
    most: int
    can_start: Callable[[SweepResult, Trial], bool]  # whether the budget has room for it
    shares_trainings: bool
    scheduler_metric: str | None = None
    passed_rungs: int = 0  # at which the scheduler is not asked


class Trials(tune.Callback):
    """One of Tune's trials is a training, for one or more of ours. It is known by the name of the first.

    Tune's thread opens and closes trials while the main thread passes on their events, so both take `lock`.
    """

    def __init__(self, plan: SweepPlan, state: SweepResult, stage: Stage, mailbox: Any) -> None:
        self._plan, self.state, self._stage, self._mailbox = plan, state, stage, mailbox
        self.proposer = stage.proposer
        self._unfinished = [trial for trial in stage.listed if trial.is_under_way]
        self._is_search = stage.listed is state.trials
        self._twins: list[tuple[Values, Trial]] = []  # proposals that wait for the score of an equal trial
        self._unpaid: Trial | None = None  # the next, if the budget had no room for it. A stopped trial makes some.
        self.open: dict[str, list[Trial]] = {}
        self.running: set[str] = set()  # of the open trials, those that are inside a step
        self._clock = time.monotonic()
        self.is_stopping = False
        self.ended: list[Trial] = []
        self.lock = threading.RLock()
        for trial in stage.listed:
            began_with = trial.values
            if taken_over := read_history(self.state.folder_of(trial)):
                began_with, trial.values = taken_over[0]["before"], taken_over[-1]["values"]
            # It stands for the point that it began at, or that would be proposed again. Releases differ in their keys.
            trial.key, trial.training, trial.length = self._facts(began_with)
            if trial.is_over:
                self._read_scores(trial)
                self.proposer.tell(trial.values, self._scores(trial))

    def __reduce__(self) -> Any:
        return tune.Callback, ()  # Tune pickles its settings. sweep.json is the state.

    def _scores(self, trial: Trial) -> Values | None:
        if not trial.is_over:
            return None
        result = RunResult.read(self.state.folder_of(trial))
        (fair_score,) = self.state.fair_scores([trial])
        best = dict.fromkeys((SCORE, self.state.metric), fair_score)
        return (result.metrics if result else {}) | best

    def _read_scores(self, trial: Trial) -> None:
        read_scores(trial, self.state)
        with suppress(RaydetError):
            trial.is_own = self._plan.is_own(trial.values) and not read_history(self.state.folder_of(trial))

    @property
    def has_more(self) -> bool:
        """Whether there may be another trial to open."""
        can_propose = not self.proposer.is_exhausted and len(self._stage.listed) < self._stage.most
        if self._unpaid:
            can_propose = bool(self.open) or self._stage.can_start(self.state, self._unpaid)
        return not self.is_stopping and bool(self._unfinished or can_propose)

    def open_next(self) -> Trial | None:
        """None if there are no more, or if the searcher wants results first."""
        first = self._unfinished.pop(0) if self._unfinished else self._next_within_the_budget()
        if first is None:
            return None
        companions = self._companions_of(first) if self._stage.shares_trainings else []
        last_rung = next((rung for rung in reversed(self.state.rungs) if rung.trial == first.name), None)
        briefing = Briefing({trial.name: trial.values for trial in companions}, last_rung, self._stage.passed_rungs)
        ray.get(self._mailbox.brief.remote(first.name, briefing))
        with self.lock:
            self.open[first.name] = [first, *companions]
            for trial in self.open[first.name]:
                trial.status, trial.reason = "running", None
            for trial in companions:
                trial.trained_with = first.trained_with or first.name
            self.save()
        return first

    def _companions_of(self, first: Trial) -> list[Trial]:
        """The trials that can share its training: unfinished ones, and those that would be proposed later."""
        can_share = partial(self._plan.share_a_training, first.values)
        companions = [trial for trial in self._unfinished if can_share(trial.values)]
        self._unfinished = [trial for trial in self._unfinished if trial not in companions]
        within = self._stage.most - len(self._stage.listed)
        later = self.proposer.take_early(can_share, within if self._plan.search == "grid" else min(within, _LOOKAHEAD))
        return [*companions, *(self._listed(trial) for trial in map(self._new_trial, later) if trial)]

    def _next_within_the_budget(self) -> Trial | None:
        self._unpaid = self._unpaid or self._propose()
        if not self._unpaid or not self._stage.can_start(self.state, self._unpaid):
            return None
        trial, self._unpaid = self._unpaid, None
        return self._listed(trial)

    def _listed(self, trial: Trial) -> Trial:
        self._stage.listed.append(trial)
        return trial

    def _propose(self) -> Trial | None:
        listed, repeats = self._stage.listed, 0
        while len(listed) < self._stage.most and (values := self.proposer.propose()) is not None:
            if trial := self._new_trial(values):
                return trial
            repeats += 1
            if self._plan.search != "grid" and repeats > _REPEATS_BEFORE_GIVING_UP + len(listed):
                self.proposer.is_exhausted = True
                break
        return None

    def _new_trial(self, values: Values) -> Trial | None:
        """None if the values come to the same job as those of an earlier trial, whose score they then get."""
        listed = self._stage.listed
        twin = next((trial for trial in listed if trial.values == values), None)
        key, training, length = (twin.key, twin.training, twin.length) if twin else self._facts(values)
        if self._is_search:  # with a fresh seed, a setting needs a run under its own values
            twin = next((trial for trial in listed if trial.key == key), None)
        if twin is None:
            name = f"{self._stage.prefix}-{len(listed):03}"
            return Trial(name, values, key, status="interrupted", training=training, length=length)
        if twin.status == "running":
            self._twins.append((values, twin))
        else:
            self.proposer.tell(values, self._scores(twin))
        return None

    def _facts(self, values: Values) -> tuple[str, str | None, int]:
        """A trial's `key`, `training` and `length`."""
        try:
            resolved = self._plan.resolve(values)
        except RaydetError:  # it fails again, as a trial, where the table shows why
            return repr(values), None, self._plan.length
        return resolved.run.key(changes_trial), resolved.run.key(changes_training), resolved.steps

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self.running = {run_name(trial.trial_id) for trial in trials if trial.status == "RUNNING"}

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: Values, **info: Any) -> None:
        with self.lock:
            group = self.open[run_name(trial.trial_id)]
            group[0].values = dict(trial.config)
            if result[AT_RUNG]:
                scores = {name: score for name, score in result[BY_RUN] if math.isfinite(score)}
                heard = result.get(self._stage.scheduler_metric or self.state.metric)
                for member in group:
                    member.step, score = result["step"], scores.get(member.name)
                    rung = Rung(member.name, result["training_iteration"] - 1, member.step, score, not result["done"])
                    is_shared = member is not group[0]
                    self.state.rungs.append(replace(rung, heard=None if heard == score else heard, is_shared=is_shared))
            self.save()

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        """A trial that the scheduler has stopped is told at once, as Tune may keep its actor idle for a while."""
        name, deadline = run_name(trial.trial_id), time.monotonic() + _FINISHING_SECONDS
        self._mailbox.decide.remote(name, trial.last_result.get("step"), False)
        for member in self.open[name]:
            folder = self.state.folder_of(member)
            while (result := RunResult.read(folder)) and result.status == "running" and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS / 4)
            with self.lock:
                its_rungs = [number for number, rung in enumerate(self.state.rungs) if rung.trial == member.name]
                if its_rungs and result and result.reason == "scheduler":
                    self.state.rungs[its_rungs[-1]] = replace(self.state.rungs[its_rungs[-1]], goes_on=False)
        self.close(name)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        name = run_name(trial.trial_id)
        ending = ray.get(self._mailbox.ending.remote(name))
        self.close(name, ending or Ending("Its supervisor died; the sweep's log.txt has more."))

    def close(self, name: str, ending: Ending | None = None) -> None:
        """Notes how the trials of a training have ended. `ending` is there if it gave no result."""
        with self.lock:
            group = self.open.pop(name)
            for trial in group:
                folder = self.state.folder_of(trial)
                result = RunResult.read(folder) or RunResult(folder, "failed")
                trial.status, trial.reason = result.status, result.reason
                if ending and result.reason != "patience":  # by which one may have ended before its companions
                    trial.status = "interrupted" if ending.is_interrupted else "failed"
                    trial.reason = None if ending.is_interrupted else ending.message
                self._read_scores(trial)
            self.ended += group
            self.save()
        for trial in group:
            for values in [trial.values, *(values for values, twin in self._twins if twin is trial)]:
                self.proposer.tell(values, self._scores(trial))

    def hear(self, name: str, event: Event) -> None:
        """For the display."""
        with self.lock:
            if name not in self.open or event.kind in ("note", "rung"):
                return
            for trial in self.open[name]:
                trial.step = event.step
            first, score = self.open[name][0], event.data.get(self.state.metric)
            if score is not None and (first.score is None or self.state.sign * (score - first.score) > 0):
                first.score, first.best_step = score, event.step

    def stop(self) -> None:
        """Running trials save and end, and no more are opened."""
        self.is_stopping = True
        ray.get(self._mailbox.stop_all.remote())

    def count_time(self) -> None:
        """Brings the sweep's seconds up to now."""
        with self.lock:
            now = time.monotonic()
            self.state.seconds += now - self._clock
            if self._is_search:
                self.state.search_seconds += now - self._clock
            self._clock = now

    def save(self) -> None:
        with self.lock:
            self.count_time()
            self.state.write()
