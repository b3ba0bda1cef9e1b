"""Runs a sweep from start to end, on the driver."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any

from raydet.cluster import connect
from raydet.cluster.capacity import Capacity, concurrency_for
from raydet.cluster.first_look import reading_to_train
from raydet.cluster.train.launch import SAVING
from raydet.cluster.tune import outcome
from raydet.cluster.tune.announcements import announce, confirmation_text, smallest_gain_text
from raydet.evaluation.standings import Standings
from raydet.job.keys import only_watches
from raydet.job.schema import Job
from raydet.reporting import logs
from raydet.reporting.conclusion import verdict_of
from raydet.reporting.console import Screen
from raydet.reporting.progress import live
from raydet.reporting.tables import trial_table
from raydet.store import warning_record
from raydet.store.folders import require_ours, set_aside
from raydet.store.lock import exclusive
from raydet.store.sweep import SweepResult, as_text
from raydet.utils import paths
from raydet.utils.background import Background, stop_requests
from raydet.utils.errors import Interrupted, TrainingError, counted

if TYPE_CHECKING:
    from raydet.cluster.tune.plan import SweepPlan
    from raydet.cluster.tune.trials import Stage, Trials


@dataclass(frozen=True)
class TuneParts:
    """Tune's own objects, which `raydet.sweep` takes beside the job."""

    space: Mapping[str, Any] = field(default_factory=dict)
    searcher: Any = None
    scheduler: Any = None
    callbacks: Sequence[Any] = ()


def run_sweep(job: Job, fresh: bool, parts: TuneParts, command: str | None = None) -> SweepResult:
    """`raydet.sweep`. `command` is what the user typed, for the advice on how to confirm."""
    screen = Screen()
    with _sweeping(job, fresh, parts, screen) as (plan, state):
        if state.best:
            minutes = plan.settings.time_budget_minutes if plan.budget.has_steps_for(state, plan.length) else None
            state.verdict = verdict_of(state, plan.settings.confirm, command, minutes)
            state.write()
            outcome.write_best_job(plan, state)
            outcome.log_verdict(plan, state, screen.warn)
        outcome.write_reports(state)
    screen.sweep(state)
    if not state.best:
        raise TrainingError(f"No trial was trained to its end. {paths.join(plan.folder, 'trials.csv')} says why.")
    return state


def run_all(job: Job, fresh: bool, screen: Screen) -> SweepResult:
    """Trains every point of the job's space side by side, and draws no conclusion. It resumes as a sweep does."""
    with _sweeping(job, fresh, TuneParts(), screen, compares=False) as (_, state):
        return state


@contextmanager
def _sweeping(
    job: Job, fresh: bool, parts: TuneParts, screen: Screen, compares: bool = True
) -> Iterator[tuple["SweepPlan", SweepResult]]:
    """Runs the trials and their confirmation, and then yields with the folder still locked."""
    with logs.quiet(), ExitStack() as stack:
        connect.before_importing_ray()
        from ray.tune.schedulers import FIFOScheduler

        from raydet.cluster.mailbox import open_mailbox
        from raydet.cluster.tune.plan import SweepPlan
        from raydet.cluster.tune.scheduler import make_scheduler, replay
        from raydet.cluster.tune.trainable import trainable_for
        from raydet.cluster.tune.trials import Trials

        with reading_to_train(job, screen):
            plan = SweepPlan(job, parts.space, parts.searcher, parts.scheduler is not None, fresh, compares=compares)
        scheduler = make_scheduler(plan, parts.scheduler)
        check = stack.enter_context(exclusive(plan.folder))
        state = _open_state(plan, fresh)
        search = _search_stage(plan, state, parts.searcher, scheduler)
        if connect.will_be_local():
            concurrency_for(plan.jobs, "auto", Capacity.of_this_machine())  # a refusal need not wait for Ray to start
        announce(plan, state, screen)
        stack.enter_context(connect.connected())
        concurrency = concurrency_for(plan.jobs, plan.settings.concurrency, Capacity.of_the_cluster())
        screen.say(f"{counted(concurrency, 'trial')} at a time.")
        if fresh and (old := set_aside(plan.folder, "sweep.json")):
            screen.say(f"The old sweep is now {old}")
        state.write()
        screen.recall(job.folder, fresh)
        screen.warn_once(plan.notes, plan.folder)
        warning_record.drop_pending(job.folder)
        stack.enter_context(logs.log_to(plan.folder))
        mailbox = stack.enter_context(open_mailbox())

        def run(stage: "Stage", scheduler: Any, rungs: tuple[Fraction, ...]) -> Any:
            trials = Trials(plan, state, stage, mailbox)
            trainable = trainable_for(plan, rungs, mailbox)
            tune = partial(_tune, trainable, trials, scheduler, concurrency, parts.callbacks)
            return _run_trials(tune, trials, plan, mailbox, screen, check, concurrency)

        def search_and_confirm(search: "Stage") -> None:
            results = run(search, scheduler, plan.rungs if plan.stops_early else ())
            state.ray_results = state.ray_results if results is None else results
            state.untried = plan.untried(state)
            if plan.confirms and state.best and Standings.of(state).challengers:
                screen.say(confirmation_text(plan), "bold")
                run(_confirmation_stage(plan, state), FIFOScheduler(), ())

        replay(scheduler, state.rungs, plan.settings.reduction_factor)
        search_and_confirm(search)
        tried = 0
        while state.untried and len(state.trials) > tried and plan.budget.has_leftovers(state, plan.length):
            screen.say(f"The budget that is left goes to {counted(state.untried, 'untried setting')}.", "bold")
            tried = len(state.trials)
            search_and_confirm(_search_stage(plan, state, None, scheduler))
        state.status = "finished" if state.best else "failed"
        state.write()
        yield plan, state


def _search_stage(plan: "SweepPlan", state: SweepResult, searcher: Any, scheduler: Any) -> "Stage":
    from raydet.cluster.tune.scheduler import mode_for, pauses_trials
    from raydet.cluster.tune.searcher import make_proposer
    from raydet.cluster.tune.trials import Stage

    proposer = make_proposer(plan.search, plan.space, plan.job.seed, mode_for(searcher, plan))
    # A scheduler that pauses trials may also give each other weights.
    shares = any(map(only_watches, plan.space)) and not pauses_trials(scheduler)
    stage = Stage("trial", state.trials, proposer, plan.trials, plan.budget.can_search, shares, scheduler.metric)
    if not pauses_trials(scheduler):
        return stage
    # It compares the trials' latest results. So after a resume, all must first catch up with the one that is furthest.
    unfinished = {trial.name for trial in state.trials if not trial.is_over}
    return replace(
        stage, passed_rungs=max((rung.number + 1 for rung in state.rungs if rung.trial in unfinished), default=0)
    )


def _confirmation_stage(plan: "SweepPlan", state: SweepResult) -> "Stage":
    from raydet.cluster.tune.confirmation import Confirmer
    from raydet.cluster.tune.space import MAX_GRID
    from raydet.cluster.tune.trials import Stage

    assert plan.own
    confirmer = Confirmer(state, plan.own.job.seed, plan.settings.confirm)
    return Stage("confirm", state.confirmation, confirmer, MAX_GRID, plan.budget.can_pay, shares_trainings=True)


def _open_state(plan: "SweepPlan", fresh: bool) -> SweepResult:
    require_ours(plan.folder, "sweep.json")
    state = None if fresh else SweepResult.read(plan.folder)
    if state and state.has_begun:
        plan.require_same_sweep(state)
    else:
        state = SweepResult(plan.folder, plan.metric, plan.mode, plan.identity)
    for trial in state.runs if plan.confirms else state.trials:
        if not trial.is_over and state.seconds < plan.budget.seconds:
            trial.status = "interrupted"  # one that has failed is tried again, once in each command
    state = replace(state, own_values=plan.own_values, length=plan.length, recipes=plan.recipes)
    return replace(state, status="running", verdict=None)


def _run_trials(
    tune: Callable[[], Any],
    trials: "Trials",
    plan: "SweepPlan",
    mailbox: Any,
    screen: Screen,
    check: Callable[[], None],
    concurrency: int,
) -> Any:
    """Returns what `tune` does. Raises `Interrupted` if the user has stopped it."""
    import ray

    from raydet.cluster.mailbox import POLL_SECONDS

    state, budget = trials.state, plan.budget
    tells_the_smallest_gain = plan.has_budget and not plan.settings.confirm

    def render() -> Any:
        shown = [*state.confirmation, *state.ranked]
        return trial_table(state, sorted(shown, key=lambda trial: trial.status != "running")[:15])

    if state.seconds > budget.seconds:
        trials.stop()
    with stop_requests() as stop, live(screen, render) as redraws:
        tuning, has_ended = Background(tune), False
        while not has_ended:
            has_ended = tuning.wait(POLL_SECONDS)
            for name, event in ray.get(mailbox.collect.remote()):
                trials.hear(name, event)
                if event.is_standing:
                    screen.warn_once([event.data["text"]], plan.folder)
                elif event.kind == "note":
                    screen.warn(f"{name}: {event.data['text']}")
            while trials.ended:
                trial = trials.ended.pop(0)
                score = "" if trial.score is None else f", {state.metric} {trial.score:.2f}"
                if not redraws:
                    screen.say(f"{trial.name} {trial.status} at step {trial.step}{score}: {as_text(trial.values)}")
                if tells_the_smallest_gain and trial in state.confirmation:
                    with trials.lock:
                        text = smallest_gain_text(state, budget.runs_left(state, concurrency))
                    if text:
                        screen.say(text)
                        tells_the_smallest_gain = False
            check()
            trials.count_time()
            if (stop.is_set() or state.seconds > budget.seconds) and not trials.is_stopping:
                screen.warn(SAVING if stop.is_set() else "The time budget is spent. Running trials save and stop.")
                trials.stop()
        results = tuning.result()
        if stop.is_set():
            state.status = "interrupted"
        trials.save()
        if stop.is_set():
            raise Interrupted
        return results


def _tune(trainable: type, trials: "Trials", scheduler: Any, concurrency: int, callbacks: Sequence[Any]) -> Any:
    """Returns Tune's `ResultGrid`. Tune's records of each call go in the sweep's `ray` folder, or in the cache."""
    from ray import tune

    from raydet.cluster import private
    from raydet.cluster.mailbox import Ending
    from raydet.cluster.tune.scheduler import ResumeStalledPBT, pauses_trials
    from raydet.cluster.tune.tune_adapters import StopWhenSaved, TrialQueue, taking_turns

    queue = TrialQueue(trials, concurrency, pauses_trials(scheduler), trials.proposer)
    if queue.is_finished():
        return None
    tuner = tune.Tuner(
        trainable,
        tune_config=tune.TuneConfig(search_alg=queue, scheduler=scheduler, reuse_actors=True),
        run_config=tune.RunConfig(
            name=time.strftime("%Y%m%d-%H%M%S"),
            storage_path=paths.cache_path(paths.join(trials.state.folder, "ray")),
            verbose=0,
            callbacks=[trials, ResumeStalledPBT(scheduler), *callbacks],
            stop=StopWhenSaved(trials),
            checkpoint_config=tune.CheckpointConfig(num_to_keep=4, checkpoint_at_end=False),
        ),
    )
    with taking_turns(scheduler, concurrency) if pauses_trials(scheduler) else nullcontext():
        results = tuner.fit()
    private.rank_by_default(results, trials.state.metric, trials.state.mode)
    for name in list(trials.open):  # those that were paused or waiting when the sweep was stopped
        trials.close(name, Ending("", is_interrupted=True))
    return results
