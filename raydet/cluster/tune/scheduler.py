"""Makes or checks the Tune scheduler of a sweep, and tells it the scores from before a resume."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from ray.tune import Callback, schedulers
from ray.tune.search import Repeater
from ray.tune.search.sample import Categorical

from raydet.cluster import private
from raydet.cluster.tune.plan import SweepPlan
from raydet.cluster.tune.searcher import SCORE, layers_of
from raydet.cluster.tune.space import Space, nearest
from raydet.cluster.tune.trainable import RUNG_TIME
from raydet.job import keys
from raydet.job.metrics import known_mode
from raydet.run.metric import check_metric, find_mode
from raydet.store.sweep import Rung
from raydet.utils.errors import InputError, suggest

_SOLVER = "model.overrides.SOLVER"


def make_scheduler(plan: SweepPlan, own: Any) -> Any:
    """The user's `own` scheduler, or the job's. One that names no metric gets the job's."""
    if own is not None:
        _check_own(own, plan)
    _check_bohb(own, plan.search)
    scheduler = own or _from_the_job(plan)
    mode = mode_for(scheduler, plan)
    scheduler.set_search_properties(None if scheduler.metric else plan.metric, None)
    scheduler.set_search_properties(None, mode)  # unless it has its own
    return scheduler


def _check_own(scheduler: Any, plan: SweepPlan) -> None:
    name, space = type(scheduler).__name__, plan.space
    if not isinstance(scheduler, schedulers.TrialScheduler):
        raise InputError(f"scheduler must be one of ray.tune.schedulers, such as ASHAScheduler(), not {scheduler!r}.")
    if isinstance(scheduler, schedulers.ResourceChangingScheduler):
        raise InputError(
            f"{name} cannot resize a trial, whose workers are set by the job's `scaling`. "
            "Give `sweep` its base_scheduler instead."
        )
    if isinstance(scheduler, schedulers.PopulationBasedTrainingReplay):
        raise InputError(
            f"{name} trains one trial with values of its own, so there is nothing to sweep.\n"
            "Use the weights of the trial that it would replay, or run PopulationBasedTraining again."
        )
    clock = private.time_attribute(scheduler)
    has_one_length = len(set(plan.training_steps.values())) == 1
    if clock not in ("training_iteration", None) and not (clock == "step" and has_one_length):
        raise InputError(
            f"{name}'s time_attr is '{clock}'. Use 'training_iteration', which counts the rungs, "
            "so that trials are compared at the same share of their training."
        )
    for key in private.mutated_keys(scheduler):
        if key not in space:
            raise InputError(f"{name} changes {key}, which is not in the space. Add it there. {suggest(key, space)}")
        if not _can_mutate(key):
            raise InputError(f"{name} changes {key}, which cannot change during a run. Take it out of the scheduler.")


def _check_bohb(scheduler: Any, search: Any) -> None:
    """`TuneBOHB` learns only from what `HyperBandForBOHB` adds to a result, and would otherwise search at random."""
    *wrappers, searcher = layers_of(search)
    if type(searcher).__name__ != "TuneBOHB":
        return
    if not isinstance(scheduler, schedulers.HyperBandForBOHB):
        raise InputError("TuneBOHB learns only from its own scheduler. Give `sweep` scheduler=HyperBandForBOHB() too.")
    if any(isinstance(wrapper, Repeater) for wrapper in wrappers):
        raise InputError("TuneBOHB learns from the results at rungs, which Repeater holds back. Leave out Repeater.")


def _from_the_job(plan: SweepPlan) -> Any:
    if plan.settings.scheduler == "pbt":
        return _pbt(plan)
    if not plan.stops_early:
        return schedulers.FIFOScheduler()
    factor = plan.settings.reduction_factor
    return schedulers.ASHAScheduler(RUNG_TIME, max_t=math.ceil(factor ** len(plan.rungs)) + 1, reduction_factor=factor)


def _pbt(plan: SweepPlan) -> Any:
    mutable = {key: domain for key, domain in plan.space.items() if _can_mutate(key)}
    if not mutable:
        known = ", ".join([*keys.keys_that(lambda role: role.can_mutate), _SOLVER])
        raise InputError(f"sweep.scheduler: pbt has nothing to change. Sweep one of {known}.")
    return schedulers.PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=1,
        hyperparam_mutations={
            key: domain.categories if isinstance(domain, Categorical) else domain for key, domain in mutable.items()
        },
        custom_explore_fn=partial(_within, mutable),
        log_config=False,
        synch=True,  # or a trial would be compared with the others' scores at other rungs
    )


def _can_mutate(key: str) -> bool:
    return key.startswith(_SOLVER) or all(role.can_mutate for role in keys.roles_of(key))


def _within(space: Space, values: dict[str, Any]) -> dict[str, Any]:
    """PBT multiplies a value, which may take it out of its range."""
    return values | {key: nearest(domain, values[key]) for key, domain in space.items()}


def mode_for(listener: Any, plan: SweepPlan) -> str:
    """Whether a scheduler or a searcher should raise or lower its metric. Refuses one that no trial reports."""
    metric, first = getattr(listener, "metric", None), plan.first
    if not isinstance(metric, str) or metric in (plan.metric, SCORE):
        return plan.mode
    whose = f"The metric of {type(listener).__name__}"
    if metric == "total_val_loss" and not plan.job.validation_loss:
        raise InputError(f"{whose} is {metric}, so add a `validation_loss` section.")
    if known_mode(metric):
        check_metric(metric, first.job, first.traits, first.datasets, key=whose)
    plan.require_same_metric(metric)
    mode = find_mode(metric, first.job, first.builder, first.datasets, whose) or private.mode_of(listener)
    if not mode:
        raise InputError(f"{whose} is '{metric}', and raydet cannot tell whether more or less is better. Set its mode.")
    return mode


def pauses_trials(scheduler: Any) -> bool:
    """Such a scheduler needs all trials to exist at once, though only some of them run."""
    return isinstance(scheduler, schedulers.PopulationBasedTraining | schedulers.HyperBandScheduler)


class ResumeStalledPBT(Callback):
    """Synchronous PBT ends a round at the last trial's result. If that trial fails, the rest would wait for ever."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def __reduce__(self) -> Any:
        return Callback, ()  # Tune pickles its settings

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if not isinstance(self._scheduler, schedulers.PopulationBasedTraining):
            return
        all_wait = {trial.status for trial in trials if not trial.is_finished()} == {"PAUSED"}
        controller: Any = SimpleNamespace(get_trials=lambda: trials)
        if all_wait and self._scheduler.choose_trial_to_run(controller) is None:
            private.end_pbt_round(self._scheduler)


@dataclass(frozen=True)
class _EarlierTrial:
    trial_id: str
    status: str = "TERMINATED"
    config: dict[str, Any] = field(default_factory=dict, compare=False)


def replay(scheduler: Any, rungs: Sequence[Rung], factor: float) -> None:
    """A restored `Tuner` forgets the scores that a scheduler has heard. One that pauses trials starts a new round."""
    controller, trials = SimpleNamespace(get_live_trials=list), {}
    if pauses_trials(scheduler):
        return
    for rung in (rung for rung in rungs if rung.score is not None and not rung.is_shared):
        if rung.trial not in trials:
            trials[rung.trial] = _EarlierTrial(rung.trial.removeprefix("trial-"))
            scheduler.on_trial_add(controller, trials[rung.trial])
        result = {"step": rung.step, "training_iteration": rung.number + 1, RUNG_TIME: factor**rung.number}
        score = rung.score if rung.heard is None else rung.heard
        scheduler.on_trial_result(controller, trials[rung.trial], result | {scheduler.metric: score})
