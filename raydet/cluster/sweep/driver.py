"""Runs a sweep from start to end, on the driver."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from raydet.cluster import connect
from raydet.cluster.capacity import Capacity, concurrency_for
from raydet.cluster.launch import SAVING
from raydet.job.schema import Job
from raydet.preflight import run_folder
from raydet.store import run as run_files
from raydet.store.lock import exclusive
from raydet.store.sweep import SweepResult, as_text
from raydet.tracking import logs
from raydet.tracking.console import Screen, steps_text, trial_table
from raydet.tracking.progress import live
from raydet.utils import paths
from raydet.utils.background import Background, stop_requests
from raydet.utils.errors import Interrupted, TrainingError

if TYPE_CHECKING:
    from raydet.cluster.sweep.plan import SweepPlan
    from raydet.cluster.sweep.trials import Trials


def run_sweep(
    job: Job, fresh: bool, space: Mapping[str, Any], searcher: Any, scheduler: Any, callbacks: Sequence[Any]
) -> SweepResult:
    """`raydet.sweep`."""
    screen = Screen()
    connect.require_lasting_storage(job)
    with logs.quiet(), ExitStack() as stack:
        connect.before_importing_ray()
        from raydet.cluster.mailbox import open_mailbox
        from raydet.cluster.sweep.plan import SweepPlan
        from raydet.cluster.sweep.scheduler import make_scheduler, mode_for, replay
        from raydet.cluster.sweep.searcher import make_proposer
        from raydet.cluster.sweep.trainable import trainable_for
        from raydet.cluster.sweep.trials import Trials

        plan = SweepPlan(job, space, searcher, scheduler is not None, fresh)
        proposer = make_proposer(plan.search, plan.space, job.seed, mode_for(searcher, plan))
        scheduler = make_scheduler(plan, scheduler)
        check = stack.enter_context(exclusive(plan.folder))
        state = _open_state(plan, fresh)
        if connect.will_be_local():
            concurrency_for(plan.jobs, "auto", Capacity.of_this_machine())  # a refusal need not wait for Ray to start
        stack.enter_context(connect.connected())
        concurrency = concurrency_for(plan.jobs, plan.settings.concurrency, Capacity.of_the_cluster())
        if fresh and (old := run_files.set_aside(plan.folder, "sweep.json")):
            screen.say(f"The old sweep is now {old}")
        _describe(plan, state, concurrency, screen)
        state.write()
        stack.enter_context(logs.log_to(plan.folder))
        mailbox = stack.enter_context(open_mailbox())
        replay(scheduler, state.rungs, plan.rungs, plan.settings.reduction_factor)
        trials = Trials(plan, state, proposer, mailbox, scheduler.metric)
        trainable = trainable_for(plan, concurrency, mailbox=mailbox)
        tune = partial(_tune, trainable, trials, scheduler, concurrency, callbacks)
        was_interrupted = _run_trials(tune, trials, plan, mailbox, screen, check)
        state.status = "interrupted" if was_interrupted else "finished" if state.best else "failed"
        trials.save()
        if was_interrupted:
            raise Interrupted
        trials.write_best_job()
        _write_reports(state)
    screen.sweep(state)
    if not state.best:
        raise TrainingError(f"No trial was trained to its end. {paths.join(plan.folder, 'trials.csv')} says why.")
    return state


def _open_state(plan: "SweepPlan", fresh: bool) -> SweepResult:
    run_files.require_ours(plan.folder, "sweep.json")
    if not fresh:
        state = SweepResult.read(plan.folder)
        if state and state.has_begun:
            run_files.require_same(plan.folder, state.identity, plan.identity)
            plan.require_same_trials(state)
            state.status = "running"
            return state
    return SweepResult(plan.folder, plan.metric, plan.mode, plan.identity)


def _describe(plan: "SweepPlan", state: SweepResult, concurrency: int, screen: Screen) -> None:
    search = plan.search if isinstance(plan.search, str) else type(plan.search).__name__
    screen.say(f"{paths.name(plan.folder)}: {search} search over {', '.join(plan.space)}", "bold")
    compared = f", compared at {steps_text(plan.rungs)}" if plan.rungs else ""
    screen.say(f"{concurrency} trial{'s' * (concurrency > 1)} at a time, ranked by {plan.metric}{compared}")
    if done := sum(trial.is_over for trial in state.trials):
        screen.say(f"Resuming: {done} of the trials so far have ended.")
    run_folder.warn_of(plan.first, screen, list(dict.fromkeys(plan.notes)))


def _run_trials(
    tune: Callable[[], Any],
    trials: "Trials",
    plan: "SweepPlan",
    mailbox: Any,
    screen: Screen,
    check: Callable[[], None],
) -> bool:
    """Returns whether the user interrupted it."""
    import ray

    from raydet.cluster.mailbox import POLL_SECONDS

    state, budget = trials.state, (plan.settings.time_budget_minutes or float("inf")) * 60

    def render() -> Any:
        return trial_table(state, sorted(state.ranked, key=lambda trial: trial.status != "running")[:15])

    if trials.seconds > budget:
        trials.stop()
    with stop_requests() as stop, live(screen, render) as redraws:
        tuning, has_ended = Background(tune), False
        while not has_ended:
            has_ended = tuning.wait(POLL_SECONDS)
            for name, event in ray.get(mailbox.collect.remote()):
                trials.hear(name, event)
                if event.kind == "note":
                    screen.warn(f"{name}: {event.data['text']}")
            while trials.ended:
                trial = trials.ended.pop(0)
                score = "" if trial.score is None else f", {state.metric} {trial.score:.2f}"
                if not redraws:
                    screen.say(f"{trial.name} {trial.status} at step {trial.step}{score}: {as_text(trial.values)}")
            check()
            if (stop.is_set() or trials.seconds > budget) and not trials.is_stopping:
                screen.warn(SAVING if stop.is_set() else "The time budget is spent. Running trials save and stop.")
                trials.stop()
        state.ray_results = tuning.result()
        return stop.is_set()


def _tune(trainable: type, trials: "Trials", scheduler: Any, concurrency: int, callbacks: Sequence[Any]) -> Any:
    """Returns Tune's `ResultGrid`. Tune's records of each call go in the sweep's `ray` folder, or in the cache."""
    from ray import tune

    from raydet.cluster import private
    from raydet.cluster.sweep.scheduler import ResumeStalledPBT, pauses_trials
    from raydet.cluster.sweep.trials import StopWhenSaved, TrialQueue

    queue = TrialQueue(trials, math.inf if pauses_trials(scheduler) else concurrency)
    if queue.is_finished():
        return None
    results = tune.Tuner(
        trainable,
        tune_config=tune.TuneConfig(search_alg=queue, scheduler=scheduler, reuse_actors=True),
        run_config=tune.RunConfig(
            name=f"{time.strftime('%Y%m%d-%H%M%S')}",
            storage_path=paths.cache_path(paths.join(trials.state.folder, "ray")),
            verbose=0,
            callbacks=[trials, ResumeStalledPBT(scheduler), *callbacks],
            stop=StopWhenSaved(trials),
            checkpoint_config=tune.CheckpointConfig(num_to_keep=4, checkpoint_at_end=False),
        ),
    ).fit()
    private.rank_by_default(results, trials.state.metric, trials.state.mode)
    for name in list(trials.open):  # those that were paused or waiting when the sweep was stopped
        trials.close(name, None, is_interrupted=True)
    return results


def _write_reports(state: SweepResult) -> None:
    """At the end, so that drawing them delays no trial."""
    from raydet.tracking.report import write_report

    for folder in (paths.join(state.folder, trial.name) for trial in state.trials if trial.is_over):
        if not paths.is_file(paths.join(folder, "report.html")):
            write_report(folder)
    write_report(state.folder)
