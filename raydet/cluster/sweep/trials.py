"""Opens and closes trials as Tune asks for them, and keeps sweep.json."""

import threading
import time
from dataclasses import replace
from typing import Any

import ray
from ray.tune.search import Searcher

from raydet.cluster.capacity import Capacity, place
from raydet.cluster.mailbox import POLL_SECONDS
from raydet.cluster.sweep.plan import SweepPlan, job_key
from raydet.cluster.sweep.referee import Referee
from raydet.cluster.sweep.search import Proposer, Values
from raydet.cluster.ticket import Ticket
from raydet.job import jobfile
from raydet.preflight import run_folder
from raydet.preflight.try_out import try_out
from raydet.store.result import RunResult
from raydet.store.sweep import SweepResult, Trial
from raydet.tracking.events import Event, Order
from raydet.utils import paths
from raydet.utils.errors import RaydetError, TrainingError

_REPEATS_BEFORE_GIVING_UP = 300  # proposals in a row that have all been tried
_DISMISSAL_SECONDS = 60


class Trials:
    """Tune's thread opens and closes trials while the main thread passes on their events, so both take `lock`."""

    def __init__(self, plan: SweepPlan, state: SweepResult, proposer: Proposer, referee: Referee, mailbox: Any) -> None:
        self._plan, self.state, self._proposer, self._referee, self._mailbox = plan, state, proposer, referee, mailbox
        self._capacity = Capacity.of_the_cluster()
        self._shared: dict[int, Any] = {}  # each set of datasets goes to the object store once
        self._unfinished = [trial for trial in state.trials if not trial.is_over]
        self._twins: list[tuple[Values, Trial]] = []  # proposals that wait for the score of an equal trial
        self._running: dict[str, Trial] = {}
        self._with_workers: list[str] = []  # ended trials whose workers may be waiting for another
        self._clock = time.monotonic()
        self.is_stopping = False
        self.ended: list[Trial] = []
        self.lock = threading.RLock()
        referee.replay(state.rungs)
        for trial in state.trials:
            if trial.is_over:
                proposer.tell(trial.values, trial.score)

    def open_next(self) -> Trial | str | None:
        """A trial, or Tune's word for the end, or None if the searcher wants results first."""
        while trial := self._next():
            with self.lock:
                if self.is_stopping:
                    break
                self._running[trial.name] = trial
                trial.status, trial.reason = "running", None
                self.save()
            try:
                if self._open(trial):
                    return trial
                self.close(trial.name, None)
            except RaydetError as error:
                self.close(trial.name, str(error))
        is_waiting = self._running and not self._proposer.is_exhausted and len(self.state.trials) < self._plan.trials
        return None if is_waiting and not self.is_stopping else Searcher.FINISHED

    def _next(self) -> Trial | None:
        if self.is_stopping:
            return None
        if self._unfinished:
            return self._unfinished.pop(0)
        trials, repeats = self.state.trials, 0
        while len(trials) < self._plan.trials and (values := self._proposer.propose()) is not None:
            twin = next((trial for trial in trials if trial.values == values), None)
            key = twin.key if twin else self._key(values)
            if not (twin := next((trial for trial in trials if trial.key == key), None)):
                trials.append(Trial(f"trial-{len(trials):03}", values, key, status="interrupted"))
                return trials[-1]
            if twin.name in self._running:
                self._twins.append((values, twin))
            else:
                self._proposer.tell(values, twin.score)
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

    def _open(self, trial: Trial) -> bool:
        """False if its folder shows that it has already ended."""
        resolved = self._plan.resolve(trial.values, trial.name)
        earlier = RunResult.read(resolved.job.folder)
        if (earlier and earlier.status == "stopped") or run_folder.finished_result(resolved, print):
            return False
        resolved = resolved.on(place(resolved.job, self._capacity, shared=True))
        # The plan has tried these settings out. Only a project's own parts can have been switched off by that.
        recipe = resolved.recipe
        is_stock = not (recipe.has_evaluator or recipe.has_test_augmentation)
        start = try_out(resolved, print, with_weights=not run_folder.can_resume(resolved.job), skip_if_stock=is_stock)
        start.require_device(resolved.job)
        spec = replace(
            run_folder.open_run(resolved, start), rungs=self._plan.rungs, wandb_config={"swept": trial.values}
        )
        if id(resolved.datasets) not in self._shared:
            self._shared[id(resolved.datasets)] = ray.put(resolved.datasets)
        ticket = Ticket.of("train", spec, self._shared[id(resolved.datasets)], self._mailbox)
        ticket = replace(ticket, keeps_workers=self._plan.settings.reuse_workers)
        ray.get(self._mailbox.put.remote(trial.name, "ticket", ticket))
        return True

    def close(self, name: str, failure: str | None) -> None:
        folder = paths.join(self.state.folder, name)
        run_folder.record_failure(folder, KeyboardInterrupt() if failure is None else TrainingError(failure))
        result = RunResult.read(folder) or RunResult(folder, "failed")
        with self.lock:
            trial = self._running.pop(name)
            trial.status, trial.reason = ("failed", failure) if failure else (result.status, result.reason)
            trial.step, trial.evaluations = result.step, result.evaluations
            trial.evaluation_seconds = result.seconds.get("evaluation", 0)
            if result.best:
                trial.score, trial.best_step = result.best.value, result.best.step
            self.ended.append(trial)
            self._with_workers.append(name)
            self.save()
        for values in [trial.values, *(values for values, twin in self._twins if twin is trial)]:
            self._proposer.tell(values, trial.score if trial.is_over else None)

    def dismiss_workers(self) -> None:
        """Once no trial is to come. Tune ends by killing its actors, which could strand their workers' resources."""
        mailbox, deadline = self._mailbox, time.monotonic() + _DISMISSAL_SECONDS
        while self._with_workers:
            name = self._with_workers.pop()
            is_leaving = not ray.get(mailbox.offer.remote(name, "next", False))
            while is_leaving and ray.get(mailbox.get.remote(name, "outcome")) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)

    def hear(self, name: str, event: Event) -> None:
        with self.lock:
            trial = self._running.get(name)
            if trial is None or event.kind == "note":
                return
            trial.step = event.step
            score = event.data.get(self.state.metric)
            if score is not None and (trial.score is None or (score > trial.score) == (self.state.mode == "max")):
                trial.score, trial.best_step = score, event.step
            if event.kind == "rung":
                rung = self._referee.decide(name, event.step, event.data["score"])
                if rung not in self.state.rungs:
                    self.state.rungs.append(rung)
                    self.save()
                self._mailbox.put.remote(name, event.step, rung.goes_on)

    def stop(self) -> None:
        """Running trials save and end, and no more are opened."""
        with self.lock:
            self.is_stopping = True
            for name in self._running:
                self._mailbox.order.remote(name, Order.STOP)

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


class TrialSearcher(Searcher):
    """`Trials`, as Tune sees them."""

    def __init__(self, trials: Trials) -> None:
        super().__init__()
        self._trials: Trials = trials
        self._names: dict[str, str] = {}
        self._is_finished = False

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        trial = self._trials.open_next()
        if trial == Searcher.FINISHED:
            self._is_finished = True
            self._trials.dismiss_workers()
        if not isinstance(trial, Trial):
            return trial
        self._names[trial_id] = trial.name
        return {"trial": trial.name}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        failure = "Its supervisor died; the sweep's log.txt has more." if error or not result else result["cause"]
        self._trials.close(self._names.pop(trial_id), failure or None)
        if self._is_finished:
            self._trials.dismiss_workers()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher now and then. sweep.json is the state.

    def save(self, checkpoint_path: str) -> None:
        paths.write_bytes(checkpoint_path, b"")
