"""A job as a Tune `Trainable`. A trial's config is its swept values, and one `step` runs it to the next rung."""

import math
import os
from bisect import bisect_left, bisect_right
from contextlib import ExitStack, chdir, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

import ray
import tenacity
from ray import tune

from raydet.cluster.capacity import Capacity, concurrency_for, place
from raydet.cluster.first_look import reading_to_train
from raydet.cluster.mailbox import POLL_SECONDS, Briefing, Ending, open_mailbox
from raydet.cluster.train import worker
from raydet.cluster.train.supervisor import Supervisor
from raydet.cluster.train.task import DriversCode, Task
from raydet.cluster.train.worker_group import WorkerGroup
from raydet.cluster.tune.plan import SweepPlan, TrialMaker, steps_at
from raydet.engine.spec import Logins, RunSpec
from raydet.job import jobfile
from raydet.job.schema import Job, Sweep
from raydet.reporting import logs
from raydet.reporting.console import Screen
from raydet.reporting.events import Event
from raydet.run.dry_run import dry_run
from raydet.run.end import conclude
from raydet.run.resolve import ResolvedJob
from raydet.run.start import announce_trackers, logins_of, start_run
from raydet.store import documents, history
from raydet.store.checkpoints import Checkpoints, step_of
from raydet.store.lock import exclusive
from raydet.store.result import RunResult, record_failure
from raydet.store.weights import deserialise, serialise
from raydet.utils import paths
from raydet.utils.background import Background
from raydet.utils.errors import InputError, TrainingError
from raydet.utils.secrets import redact

RUNG_TIME = "rung_time"  # ASHA's rungs are powers of its factor. Ours are at any steps, so rung k has time factor ** k.
AT_RUNG = "at_rung"  # in a result: whether the workers wait there
BY_RUN = "by_run"  # in a result at a rung: the name and the score of each run that shares the training
_CHECKPOINT_VERSION = 1
_LEAST_SHARE = 0.0001  # of a resource, that Ray can reserve
_TUNERS_SHARE = 0.9  # of the driver's node, for the trials of users' Tuners. The rest is for other sweeps and Ray.
_LOCK_SECONDS = 60  # a paused trial may go on in another actor before its last one has let go


class TrialInterrupted(TrainingError):
    """The sweep was told to stop. Tune has no other way for a trial to end with no result."""


def run_name(trial_id: str) -> str:
    """The folder of one of Tune's trials."""
    return trial_id if trial_id.startswith("confirm-") else f"trial-{trial_id}"


def trainable(job: Job) -> type:
    """Checks the job now, and returns a `Trainable` for a `Tuner` whose `param_space` has dotted keys of the job.

    Args:
        job: The job that the trials vary. A trial reports the keys of `metrics.jsonl` at `sweep.rungs` and at its end.
            Its run folder is in `<name>-tune` in the job's `storage`.
    """
    settings = (job.sweep or Sweep()).model_copy(update={"space": {}})
    job = jobfile.make_absolute(job).model_copy(update={"sweep": settings})
    screen = Screen()
    with logs.quiet(), reading_to_train(job, screen, may_start_ray=False):
        plan = SweepPlan(job, {}, None, True, kind="tune")
    announce_trackers(plan.first.job, screen)
    screen.recall(job.folder)
    screen.warn_once(plan.notes, plan.folder)
    return trainable_for(plan, plan.rungs)


@dataclass(frozen=True)
class Shared:
    """What all trials of a sweep are given. It goes through the object store, so Tune stores none of it."""

    maker: TrialMaker
    rungs: tuple[Fraction, ...]
    sign: int  # times this, a higher score is a better one
    settings: Sweep
    code: DriversCode
    logins: Logins
    mailbox: Any = None  # the driver's, if it is ours


def trainable_for(plan: SweepPlan, rungs: tuple[Fraction, ...], mailbox: Any = None) -> type:
    """`mailbox` is that of our own driver, which also limits the trials at once."""
    # Tune writes the class below into its folder, with all that it refers to.
    jobs = [Job(**plan.jobs[0].without_secrets())]
    is_ours = mailbox is not None

    class RaydetTrial(JobTrainable):
        @classmethod
        def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
            """It stays on the driver's node, and takes no CPU from the workers.

            A user's Tuner starts every trial that fits. So there, a trial takes that share of the node which its
            workers take of the cluster.
            """
            share = _LEAST_SHARE
            if not is_ours:
                share = round(_TUNERS_SHARE / concurrency_for(jobs, "auto", Capacity.of_the_cluster()), 4)
            return tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": share}])

    sign = 1 if plan.mode == "max" else -1
    shared = Shared(plan.maker, rungs, sign, plan.settings, DriversCode.of(plan.job), logins_of(plan.job), mailbox)
    return tune.with_parameters(RaydetTrial, shared=shared)  # type: ignore[return-value]


class JobTrainable(tune.Trainable):
    """Supervises one trial at a time. When Tune reuses the actor, its workers are there for the next trial.

    Between two steps the workers wait at a rung. Tune does not say whether it stops or pauses a trial, so either way
    the folder is finished as `stopped`, and is opened again if the trial goes on.
    """

    def setup(self, config: dict[str, Any], shared: Any = None) -> None:
        self._shared: Shared = shared
        self._resources = ExitStack()
        self._trial_resources = ExitStack()
        self._mailbox = shared.mailbox or self._resources.enter_context(open_mailbox())
        self._workers: WorkerGroup | None = None
        self._running: Background[Any] | None = None
        self._in_store: dict[int, Any] = {}  # each set of datasets goes to the object store once
        self._folders: list[str] = []  # of the runs that share the training under way
        self._rungs: tuple[int, ...] = ()  # their steps, for the training under way
        self._reported = 0  # the step of the last rung that Tune has heard of
        with chdir(os.environ.get("TUNE_ORIG_WORKING_DIR", ".")):
            worker.import_project(shared.maker.job, shared.code.python_path)

    def step(self) -> dict[str, Any]:
        try:
            if not self._running and not self._start():
                return self._final_result()
            return self._next_result()
        except Exception as error:
            self._let_go(error)
            # Tune's callbacks hear of an error before Tune has stored it.
            ending = Ending(str(error), isinstance(error, TrialInterrupted))
            ray.get(self._mailbox.set_ending.remote(run_name(self.trial_id), ending))
            raise

    def _start(self) -> bool:
        """Opens the trial's folder and starts its workers. False if it has already been trained to its end."""
        shared = self._shared
        name = self._hold_folder()
        briefing: Briefing = ray.get(self._mailbox.take_briefing.remote(name))
        for companion in briefing.companions:
            self._lock(paths.join(shared.maker.folder, companion))
        members = {name: self.config, **briefing.companions}
        jobs = [(shared.maker.resolve(values, member), values) for member, values in members.items()]
        self._rungs = steps_at(shared.rungs, jobs[0][0].steps)
        specs = [spec for resolved, values in jobs if (spec := self._open(resolved, values))]
        if not specs:
            return False
        # They all start from the same weights, which then travel once.
        weights = next((spec.weights for spec in specs if spec.weights), None)
        specs = [replace(spec, weights=spec.weights and weights) for spec in specs]
        self._folders = [spec.job.folder for spec in specs]
        datasets = jobs[0][0].datasets
        if id(datasets) not in self._in_store:
            self._in_store[id(datasets)] = ray.put(datasets)
        spec = replace(specs[0], companions=tuple(specs[1:]))
        task = Task.of("train", spec, self._in_store[id(datasets)], self._mailbox, shared.code, is_trial=True)
        task = replace(task, job=task.job.model_copy(update={"name": name}))  # its name in the mailbox
        ray.get(self._mailbox.clear.remote(name))
        if briefing.passed_rungs:
            self._reported = max(self._reported, self._rungs[briefing.passed_rungs - 1])
        if last := briefing.last_rung:
            self._reported = self._reported or last.step
            ray.get(self._mailbox.decide.remote(name, last.step, last.goes_on))
        self._supervisor = Supervisor(task, workers=self._workers)
        self._running = Background(self._supervisor.run)
        return True

    def _open(self, resolved: ResolvedJob, values: dict[str, Any]) -> RunSpec | None:
        """None if this run has already been trained to its end."""
        folder = resolved.job.folder
        earlier = RunResult.read(folder)
        if earlier and earlier.reason == "scheduler":  # its final weights were a pause, and need not be kept
            replace(earlier, status="interrupted").write()
        takeovers = history.read_history(folder)
        started = start_run(
            resolved,
            lambda job: place(job, Capacity.of_the_cluster(), shared=True).scaling,
            tried=partial(dry_run, was_tried=True),
            is_taken_over=bool(takeovers) and takeovers[-1]["step"] >= Checkpoints(folder).newest_step(),
            logins=self._shared.logins,
        )
        if isinstance(started, RunResult):
            return None
        return replace(started, rungs=self._rungs, wandb_config={"swept": values})

    def _hold_folder(self) -> str:
        """Locks the trial's folder, and returns its name."""
        self._name = run_name(self.trial_id)
        self._folder = paths.join(self._shared.maker.folder, self._name)
        self._trial_resources.close()
        self._lock(self._folder)
        return self._name

    def _lock(self, folder: str) -> None:
        patiently = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(InputError),
            wait=tenacity.wait_fixed(POLL_SECONDS),
            stop=tenacity.stop_after_delay(_LOCK_SECONDS),
            reraise=True,
        )
        is_inside_a_lock = bool(self._shared.mailbox)
        patiently(lambda: self._trial_resources.enter_context(exclusive(folder, is_inside_a_lock)))

    def _latest_rung(self) -> Event | None:
        return ray.get(self._mailbox.exchange.remote(self._name)).rung  # type: ignore[no-any-return]

    def _next_result(self) -> dict[str, Any]:
        assert self._running
        while not self._running.wait(POLL_SECONDS):  # every trial asks the one mailbox, for as long as it trains
            rung = self._latest_rung()
            if rung and rung.step <= self._reported:  # Tune has asked for more, so the trial goes on from there
                self._mailbox.decide.remote(self._name, rung.step, True)
            elif rung:
                self._reported = rung.step
                return self._result_at(rung)
        if self._running.result() == "interrupted":
            raise TrialInterrupted("The trial is saved, and the same command resumes it.")
        return self._final_result()

    def _result_at(self, rung: Event) -> dict[str, Any]:
        """Runs that share a training may score it differently. It is worth what the best of them says."""
        scores = {name: metrics[self._shared.maker.metric] for name, metrics in rung.data.items()}
        finite = [name for name in scores if math.isfinite(scores[name])]
        best = max(finite or scores, key=lambda name: self._shared.sign * scores[name])
        passed = max(bisect_right(self._rungs, rung.step), 1)
        result = self._result(
            rung.data[best], rung.step, passed, self._shared.settings.reduction_factor ** (passed - 1)
        )
        return result | {AT_RUNG: True, BY_RUN: list(scores.items()), "done": not finite}  # ASHA would never stop a NaN

    def _final_result(self) -> dict[str, Any]:
        self._let_go()
        results = filter(None, map(RunResult.read, [self._folder, *self._folders]))
        result = max(results, key=lambda result: result.step)
        self._folders = []
        passed = bisect_left(self._rungs, result.step)
        # A trial that ended between rungs must not be entered at the next one.
        rung = passed if result.status == "finished" else passed - 1
        time = self._shared.settings.reduction_factor**rung
        return self._result(result.metrics, result.step, passed + 1, time) | {AT_RUNG: False, "done": True}

    def _result(self, metrics: dict[str, Any], step: int, iteration: int, rung_time: float) -> dict[str, Any]:
        metrics = {name: math.nan if value is None else value for name, value in metrics.items()}
        return (
            {"score": metrics.get(self._shared.maker.metric, math.nan)}
            | metrics
            | {"step": step, "training_iteration": iteration, RUNG_TIME: rung_time, "folder": redact(self._folder)}
        )

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """A copy, since the trial deletes its old checkpoints while another may still take this one over."""
        checkpoints = Checkpoints(self._folder)
        name = checkpoints.names()[0]
        about = {"folder": self._folder, "step": step_of(name)}
        documents.write(paths.join(checkpoint_dir, "checkpoint.json"), _CHECKPOINT_VERSION, about)
        paths.write_bytes(paths.join(checkpoint_dir, "state.pt"), serialise(checkpoints.read(name)))

    def load_checkpoint(self, checkpoint: Any) -> None:
        """The trial's own folder is its record. Another trial's checkpoint becomes the only one in it."""
        about = documents.read(paths.join(checkpoint, "checkpoint.json"), _CHECKPOINT_VERSION) or {}
        self._hold_folder()
        self._reported = about["step"]
        if about["folder"] == redact(self._folder):
            return
        checkpoints = Checkpoints(self._folder)
        source = paths.name(about["folder"])
        last = next(reversed(history.read_history(self._folder)), {})
        reached = max(checkpoints.newest_step(), last.get("reached", 0))
        # No rung is reported twice. PBT would send a trial whose score falls back to an earlier one for ever.
        self._reported = max(self._reported, reached)
        if (last.get("step"), last.get("took_over"), last.get("values")) != (about["step"], source, self.config):
            state = deserialise(paths.read_bytes(paths.join(checkpoint, "state.pt")))
            before = jobfile.load_job(paths.join(self._folder, "job.yaml")) if RunResult.read(self._folder) else None
            checkpoints.write(about["step"], state | {"is_taken_over": True}, keep=1)
            values = {key: jobfile.value_at(before, key) for key in self.config} if before else None
            history.add_takeover(self._folder, reached, about["step"], source, values, self.config)

    def _let_go(self, error: Exception | None = None) -> None:
        """Stops the workers at the rung where they wait, and leaves a whole folder."""
        if self._running:
            while not self._running.wait(POLL_SECONDS / 4):
                if rung := self._latest_rung():
                    self._mailbox.decide.remote(self._name, rung.step, False)
            self._running = None
            self._workers = self._supervisor.workers
            for folder in self._folders:
                record_failure(folder, error or KeyboardInterrupt())
            if not self._shared.mailbox:  # our own driver draws the reports at the end, where they delay no trial
                conclude(self._folder)
            if self._workers and not self._shared.settings.reuse_workers:
                self._workers.dismiss()
        self._trial_resources.close()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._let_go()
        self._reported = 0
        self._folders = []
        return True

    def cleanup(self) -> None:
        self._let_go()
        with self._resources, suppress(ray.exceptions.RayError):
            if self._workers:
                self._workers.dismiss()
