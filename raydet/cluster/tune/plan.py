"""A sweep's settings, worked out and checked as a whole before its first trial."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from raydet.cluster.tune import space as spaces
from raydet.cluster.tune.budget import SEARCH_SHARE, Budget
from raydet.cluster.tune.default_space import can_be_balanced, default_space
from raydet.cluster.tune.recipes import SweepRecipes
from raydet.cluster.tune.same_metric import what_differs
from raydet.cluster.tune.searcher import Values
from raydet.data.long_tail import is_long_tailed
from raydet.job import jobfile, keys
from raydet.job.jobfile import BadValue
from raydet.job.roles import changes_scores, changes_training, changes_trial
from raydet.job.schema import Job, Sweep
from raydet.run.dry_run import dry_run
from raydet.run.earlier import EarlierRun, begun_recipe
from raydet.run.resolve import ResolvedJob, Resolver
from raydet.run.resume import other_settings, require_same_run
from raydet.store.history import read_history
from raydet.store.run import differences
from raydet.store.sweep import SweepResult, as_text, setting_key, without_seed
from raydet.utils import paths, secrets
from raydet.utils.errors import InputError

_DEFAULT_TRIALS = 16
_DEFAULT_POPULATION = 8


@dataclass
class TrialMaker:
    """Makes a trial's job from its values. It holds the annotations, so no trial reads them again."""

    job: Job
    folder: str
    resolver: Resolver
    first_begun: EarlierRun | None = None  # of a resumed sweep. New trials get its classes and its split.
    is_fresh: bool = False  # whether the folder is about to be set aside
    metric: str = ""
    recipes: SweepRecipes = field(default_factory=SweepRecipes)

    def resolve(self, values: Values, name: str | None = None) -> ResolvedJob:
        """`name` is that of the trial's folder, once it has one."""
        earlier = self.first_begun
        own_recipe = None
        if name and not self.is_fresh:
            own_recipe = begun_recipe(paths.join(self.folder, name))
        if not self.is_fresh and any(map(keys.decides_data, values)):
            earlier = EarlierRun.read(paths.join(self.folder, name)) if name else None
        try:
            job = self.recipes.for_trial(self.job_at(values, name or "trial"), own_recipe)
            return self.resolver(job, earlier)
        except InputError as error:
            raise _blamed(error, values) from None

    def job_at(self, values: Values, name: str) -> Job:
        """A trial's job, before anything is filled in."""
        group = {"wandb.group": self.job.wandb.group or paths.name(self.folder)}
        return jobfile.override(self.job, {**group, **values, "name": name, "storage": self.folder})


class SweepPlan:
    """`kind` is `sweep` for our own driver, and `tune` for a user's `Tuner`, which brings the space itself.

    Unless it `compares` them, the trials are only trained side by side, and their scores need not compare.
    """

    def __init__(
        self,
        job: Job,
        extra_space: Mapping[str, Any],
        searcher: Any,
        has_scheduler: bool,
        fresh: bool = False,
        kind: str = "sweep",
        compares: bool = True,
    ) -> None:
        self.settings = settings = job.sweep or Sweep()
        self.folder = paths.join(job.storage, f"{job.name}-{kind}")
        self.job = job.model_copy(update={"sweep": None})
        self.space = spaces.parse({**settings.space, **extra_space})
        self.maker = TrialMaker(self.job, self.folder, Resolver(), None if fresh else self._first_begun(), fresh)
        if not fresh and (state := SweepResult.read(self.folder)) and state.has_begun:
            self.maker.recipes = SweepRecipes.of(state, self._begun_jobs(state), self.maker.resolver)
        self.resolve = self.maker.resolve
        self.has_default_space = not self.space and kind == "sweep"
        if self.has_default_space:
            self.space = spaces.parse(self._space_from_the_data())
        for key, domain in self.space.items():
            choices = repr(getattr(domain, "categories", None))
            if secrets.redact(choices) != choices:  # Tune stores and shows each trial's values
                raise InputError(f"sweep.space: a choice of {key} holds a password. Give it through the environment.")
        self.search = searcher or settings.search or ("grid" if spaces.is_finite(self.space) else "random")
        self.has_budget = bool(settings.budget or settings.time_budget_minutes)
        self.trials = settings.trials or self._default_trials()
        self.training_steps: dict[str, int] = {}  # of the points that were checked, by the training that each needs
        self.notes: list[str] = []  # warnings about the points that were checked, and about their data
        self.jobs: list[Job] = []
        self.points: dict[str, Values] = {}  # those that were checked, by the trial that each comes to
        self._compares, self._has_scheduler = compares, has_scheduler
        self._check()
        self.maker.metric = self.metric
        if self.job.hooks and any(map(keys.only_watches, self.space)):
            self.notes.append("Each trial trains alone, since a hook of yours could act on its scores.")
        if (longest := max(self.training_steps.values())) > self.budget.trainings * self.length:
            raise InputError(
                f"sweep.budget is {settings.budget:g} trainings of your job's {self.length:,} steps, and one trial "
                f"takes {longest:,}. Raise it."
            )
        if self.confirms:
            assert self.own
            self.notes += dry_run(self.own).notes
        self.rungs: tuple[Fraction, ...] = ()  # shares of each trial's own length
        self.rung_steps: tuple[int, ...] = ()  # the same, for one trial
        if has_scheduler or settings.scheduler != "none":
            self._place_the_rungs()

    def _default_trials(self) -> int:
        if self.search == "grid":
            return spaces.MAX_GRID
        if self.settings.scheduler == "pbt":
            return _DEFAULT_POPULATION
        # Trials that share a training cost no steps, so a budget would never end a range of those alone.
        of_training = {key: domain for key, domain in self.space.items() if not keys.only_watches(key)}
        has_an_end = spaces.is_finite(self.space) or not spaces.is_finite(of_training)
        return spaces.MAX_GRID if self.has_budget and has_an_end else _DEFAULT_TRIALS

    @property
    def stops_early(self) -> bool:
        """Whether a scheduler acts at the rungs. That may lose a setting which pays late, so a budget avoids it."""
        is_asked_to_stop = self._has_scheduler or self.settings.scheduler or self.settings.rungs
        if is_asked_to_stop or not self.settings.budget or not self.is_whole_grid:
            return bool(self.rungs)
        return bool(self.rungs) and sum(self.training_steps.values()) > self.budget.search_steps

    @property
    def is_whole_grid(self) -> bool:
        """Whether the search is to try exactly the points that were checked."""
        return self.search == "grid" and len(self.points) <= self.trials

    @property
    def confirms(self) -> bool:
        """Whether fresh seeds follow the search."""
        return bool((self.has_budget or self.settings.confirm) and self.own)

    @property
    def length(self) -> int:
        """The steps of one whole training: the job's own, unless the job leaves them to the sweep."""
        has_length = self.job.training.steps or self.job.training.epochs
        return self.own.steps if has_length and self.own else max(self.training_steps.values())

    @property
    def budget(self) -> Budget:
        """The job's limits, of which the search gets a share if fresh seeds follow it."""
        trainings, minutes = self.settings.budget or math.inf, self.settings.time_budget_minutes or math.inf
        if not self.confirms:
            return Budget(self.length, trainings, 60 * minutes)
        # While a grid has untried points, the answer is not known.
        can_go_on = self.search == "grid" and not self._has_scheduler and self.settings.scheduler != "pbt"
        takes_leftovers = can_go_on and not self.settings.confirm
        return Budget(self.length, trainings, 60 * minutes, SEARCH_SHARE, takes_leftovers)

    def untried(self, state: SweepResult) -> int:
        """How many settings the search has not come to, where the space has only lists of choices."""
        if not spaces.is_finite(self.space):
            return 0
        if len(self.jobs) < spaces.size(self.space):  # they are too many to have been checked one by one
            settings = spaces.size(without_seed(self.space))
            return max(settings - len(state.settings), 0)
        tried = {trial.key for trial in state.trials}
        lacking = {setting_key(values) for key, values in self.points.items() if key not in tried}
        return len(lacking - {setting_key(trial.values) for trial in state.trials})

    def _space_from_the_data(self) -> dict[str, list[Any]]:
        own = self.resolve({})
        train = own.datasets.train
        is_by_loss = own.job.evaluation.best.mode == "min"  # and the balanced loss is another loss
        can_balance = is_long_tailed(train) and not is_by_loss and can_be_balanced(own.job, own.builder)
        space = {} if own.builder.own.loader else default_space(own.job, train, can_balance)
        drawn_by = "your project's loader" if own.builder.own.loader else "its sampler"
        if not space:
            raise InputError(
                "The job has no sweep.space, and repeat factors and balance cannot matter for its data and "
                f"{drawn_by}.\nAdd a space, such as `sweep: {{space: {{training.lr: [0.001, 0.003]}}}}`."
            )
        return space

    @cached_property
    def own(self) -> ResolvedJob | None:
        """The job with its own values. None if it cannot run without some of the swept ones."""
        try:
            return self.resolve({})
        except InputError:
            if self.settings.confirm or self.settings.budget:  # with only minutes, the search then has them all
                raise
            return None

    @cached_property
    def own_values(self) -> Values:
        """The job's value for each swept key but the seed."""
        job = Job(**(self.own.job if self.own else self.job).without_secrets())
        return {key: jobfile.value_at(job, key) for key in without_seed(self.space)}

    def is_own(self, values: Values) -> bool:
        """Whether they come to the job's own values, but for the seed."""
        setting = without_seed(values)
        return self.own is not None and not differences(self.own.run, self.resolve(setting).run, changes_trial)

    def share_a_training(self, one: Values, other: Values) -> bool:
        """Whether they differ only in how the run is watched. A hook of the user's might act on its scores."""
        one = self.own_values | one
        other = self.own_values | other
        differing = [key for key in one.keys() | other.keys() if one.get(key) != other.get(key)]
        return all(map(keys.only_watches, differing)) and not one.get("hooks", self.job.hooks)

    @property
    def recipes(self) -> list[dict[str, Any]]:
        """As sweep.json keeps them: one for each model of the sweep, whether a trial of it has begun or not."""
        jobs = [self.own.job, *self.jobs] if self.own else self.jobs
        by_model: dict[tuple[str | None, ...], dict[str, Any]] = {}
        for recipe in filter(None, [*self.maker.recipes.stored, *(job.recipe for job in jobs)]):
            by_model.setdefault((recipe.preset, recipe.backbone, recipe.weights), recipe.model_dump())
        return list(by_model.values())

    def _begun_jobs(self, state: SweepResult) -> list[tuple[Job, EarlierRun]]:
        return [(self.maker.job_at(values, name), earlier) for name, values, earlier in _begun(state)]

    def _first_begun(self) -> EarlierRun | None:
        state = SweepResult.read(self.folder)
        if not state or any(map(keys.decides_data, self.space)):
            return None
        return next(
            filter(None, (EarlierRun.read(paths.join(self.folder, trial.name)) for trial in state.trials)), None
        )

    def _check(self) -> None:
        tried = set()
        for values in spaces.grid(self.space) if self.search == "grid" else spaces.corner_points(self.space):
            resolved = self.resolve(values)
            training = resolved.run.key(changes_trial if resolved.job.hooks else changes_training)
            self.training_steps[training] = resolved.steps
            if not self.jobs:
                self.first = resolved
            self.points.setdefault(resolved.run.key(changes_trial), values)
            self.jobs.append(resolved.job)
            self.notes += map(str, resolved.datasets.problems)
            if resolved.job.scaling.workers == 0:
                raise InputError("A sweep runs its trials on Ray, so scaling.workers cannot be 0. Use 1 or more.")
            if not resolved.datasets.val:
                raise InputError(
                    "A sweep compares trials on validation data. Add data.val, or `holdout` to a training set."
                )
            if resolved.job.evaluation.best.metric != self.metric:
                raise InputError("These trials have different default metrics. Set evaluation.best.metric.")
            self._require_same_metric(resolved, values, self.metric)
            built = repr({key: value for key, value in values.items() if _needs_dry_run(key)})
            if built not in tried:
                tried.add(built)
                try:
                    self.notes += dry_run(resolved).notes
                except InputError as error:
                    raise _blamed(error, values) from None
        if self.confirms and self.own:
            self._require_same_metric(self.own, self.own_values, self.metric)

    def require_same_metric(self, metric: str) -> None:
        """Refuses a scheduler's or a searcher's own `metric`, if its meaning differs from trial to trial."""
        for values in self.points.values():
            self._require_same_metric(self.resolve(values), values, metric)

    def _require_same_metric(self, resolved: ResolvedJob, values: Values, metric: str) -> None:
        if self._compares and (why := what_differs(self.first, resolved, metric)):
            first = next(iter(self.points.values()))
            differing = [key for key in values if values[key] != first[key]]
            one, other = (_point({key: point[key] for key in differing}) for point in (first, values))
            whose = " (your job's own)" if resolved is self.own else ""
            raise InputError(f"sweep.space: the trials at {one} and at {other}{whose} {why}.")

    @property
    def metric(self) -> str:
        return str(self.first.job.evaluation.best.metric)

    @property
    def mode(self) -> str:
        return str(self.first.job.evaluation.best.mode)

    def _place_the_rungs(self) -> None:
        """Those that the job gives in steps are the longest trial's."""
        written: Sequence[float] | None = self.settings.rungs
        if written is None:
            written = [part / 8 for part in range(1, 8)] if self.settings.scheduler == "pbt" else [1 / 4, 1 / 2]
        if all(rung < 1 for rung in written):
            length, shares = min(self.training_steps.values()), [Fraction(str(rung)) for rung in written]
        else:
            length = max(self.training_steps.values())
            shares = [Fraction(int(rung), length) for rung in written]
        if shares and shares[0] >= 1:
            raise InputError(f"sweep.rungs start at step {written[0]}, and the trials end at {length}. Lower them.")
        by_step = {step: share for step, share in zip(steps_at(shares, length), shares, strict=True) if step}
        self.rung_steps, self.rungs = tuple(by_step), tuple(by_step.values())

    @property
    def identity(self) -> dict[str, Any]:
        """What a resumed sweep may not change beside its trials' settings. The choices may grow."""
        return {"the swept keys": sorted(self.space), "sweep.rungs": [float(share) for share in self.rungs]}

    def require_same_sweep(self, state: SweepResult) -> None:
        """Refuses to resume if a trial's values no longer give the run that it was, as scores would not compare."""
        if state.identity["sweep.rungs"] == list(self.rung_steps):  # as formats 1 to 4 have them
            state.identity["sweep.rungs"] = self.identity["sweep.rungs"]
        if changed := [key for key, value in self.identity.items() if state.identity[key] != value]:
            changes = [f"{key} was {state.identity[key]} and is now {self.identity[key]}" for key in changed]
            raise other_settings(self.folder, changes)
        begun = _begun(state)
        if not begun and any(trial.is_over for trial in state.runs):
            raise InputError(f"The trials' folders are gone from {self.folder}. Put them back, or use --fresh.")
        for name, values, earlier in begun:
            require_same_run(replace(earlier, folder=self.folder), self.resolve(values, name), changes_scores)


def _begun(state: SweepResult) -> list[tuple[str, Values, EarlierRun]]:
    """The name, the values and the run of each trial that has saved a step."""
    begun = []
    for trial in state.runs:
        if earlier := EarlierRun.read(state.folder_of(trial)):
            values = trial.values
            if read_history(earlier.folder):  # it has taken over another's values, which sweep.json may not know yet
                values = jobfile.values_at(earlier.job, values)
            begun.append((trial.name, values, earlier))
    return begun


def steps_at(rungs: Sequence[Fraction], length: int) -> tuple[int, ...]:
    """The steps at which a trial of that length has its rungs."""
    return tuple(int(share * length) for share in rungs)


def _needs_dry_run(key: str) -> bool:
    return any(role.needs_dry_run for role in keys.roles_of(key))


def _point(values: Values) -> str:
    return ", ".join(f"{key}={as_text(value)}" for key, value in values.items())


def _blamed(error: InputError, values: Values) -> InputError:
    if not values:
        return error
    return InputError(f"sweep.space, at {_point(values)}: {error.problem if isinstance(error, BadValue) else error}")
