"""A sweep's settings, worked out and checked as a whole before its first trial."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raydet.cluster.sweep import space as spaces
from raydet.cluster.sweep.searcher import Values
from raydet.job import jobfile
from raydet.job.schema import Job, Sweep
from raydet.preflight.earlier import EarlierRun, training_parts
from raydet.preflight.resolve import Resolved, Resolver
from raydet.preflight.run_folder import require_same_run
from raydet.preflight.try_out import try_out
from raydet.store.history import read_history
from raydet.store.sweep import SweepResult, as_text
from raydet.utils import paths, secrets
from raydet.utils.errors import InputError

_DEFAULT_TRIALS = 16
_DEFAULT_POPULATION = 8
# Keys that change neither what is built nor whether it can be, so one try-out serves all their values.
_PLAIN = (
    "seed",
    "sampling",
    "evaluation.schedule",
    "training.lr",
    "training.steps",
    "training.epochs",
    "checkpoint",
    "scaling",
)
_DECIDE_THE_DATA = ("data", "model.config", "model.weights")


@dataclass
class TrialMaker:
    """Makes a trial's job from its values. It holds the annotations, so no trial reads them again."""

    job: Job
    folder: str
    resolver: Resolver
    first_begun: EarlierRun | None = None  # of a resumed sweep. New trials get its classes and its split.
    is_fresh: bool = False  # whether the folder is about to be set aside
    metric: str = ""

    def resolve(self, values: Values, name: str = "trial") -> Resolved:
        earlier = self.first_begun
        if not self.is_fresh and any(key.startswith(_DECIDE_THE_DATA) for key in values):
            earlier = EarlierRun.read(paths.join(self.folder, name))
        group = {"wandb.group": self.job.wandb.group or paths.name(self.folder)}
        try:
            job = jobfile.override(self.job, {**group, **values, "name": name, "storage": self.folder})
            return self.resolver(job, earlier)
        except InputError as error:
            raise _blamed(error, values) from None


class SweepPlan:
    """`kind` is `sweep` for our own driver, and `tune` for a user's `Tuner`, which brings the space itself."""

    def __init__(
        self,
        job: Job,
        extra_space: Mapping[str, Any],
        searcher: Any,
        has_scheduler: bool,
        fresh: bool = False,
        kind: str = "sweep",
    ) -> None:
        self.settings = settings = job.sweep or Sweep()
        self.folder = paths.join(job.storage, f"{job.name}-{kind}")
        self.job = job.model_copy(update={"sweep": None})
        self.space = spaces.parse({**settings.space, **extra_space})
        if not self.space and kind == "sweep":
            raise InputError(
                "The job has no sweep.space. Add one, such as `sweep: {space: {training.lr: [0.001, 0.003]}}`."
            )
        for key, domain in self.space.items():
            choices = repr(getattr(domain, "categories", None))
            if secrets.redact(choices) != choices:  # Tune stores and shows each trial's values
                raise InputError(f"sweep.space: a choice of {key} holds a password. Give it through the environment.")
        self.search = searcher or settings.search or ("grid" if spaces.is_finite(self.space) else "random")
        self.trials = settings.trials or (
            spaces.MAX_GRID if self.search == "grid" or settings.time_budget_minutes else _DEFAULT_TRIALS
        )
        if settings.scheduler == "pbt" and self.search != "grid":
            self.trials = settings.trials or _DEFAULT_POPULATION
        self.maker = TrialMaker(self.job, self.folder, Resolver(), None if fresh else self._first_begun(), fresh)
        self.resolve = self.maker.resolve
        self.notes: list[str] = []
        self.jobs: list[Job] = []
        self._check()
        self.maker.metric = self.metric
        self.rungs = self._rungs() if has_scheduler or settings.scheduler != "none" else ()

    def _first_begun(self) -> EarlierRun | None:
        state = SweepResult.read(self.folder)
        if not state or any(key.startswith(_DECIDE_THE_DATA) for key in self.space):
            return None
        return next(
            filter(None, (EarlierRun.read(paths.join(self.folder, trial.name)) for trial in state.trials)), None
        )

    def _check(self) -> None:
        tried = set()
        for values in spaces.grid(self.space) if self.search == "grid" else spaces.landmarks(self.space):
            resolved = self.resolve(values)
            if not self.jobs:
                self.first = resolved
            self.jobs.append(resolved.job)
            if resolved.job.scaling.workers == 0:
                raise InputError("A sweep runs its trials on Ray, so scaling.workers cannot be 0. Use 1 or more.")
            if not resolved.datasets.val:
                raise InputError(
                    "A sweep compares trials on validation data. Add data.val, or `holdout` to a training set."
                )
            if resolved.job.evaluation.best.metric != self.metric:
                raise InputError("These trials have different default metrics. Set evaluation.best.metric.")
            built = repr({key: value for key, value in values.items() if not key.startswith(_PLAIN)})
            if built not in tried:
                tried.add(built)
                try:
                    try_out(resolved, self.notes.append)
                except InputError as error:
                    raise _blamed(error, values) from None

    @property
    def metric(self) -> str:
        return str(self.first.job.evaluation.best.metric)

    @property
    def mode(self) -> str:
        return str(self.first.job.evaluation.best.mode)

    def _rungs(self) -> tuple[int, ...]:
        lengths = [job.training.steps or 0 for job in self.jobs]
        if self.settings.rungs is None and self.settings.scheduler == "pbt":
            return tuple(sorted({min(lengths) * part // 8 for part in range(1, 8)} - {0}))
        if self.settings.rungs is None:
            return tuple(sorted({min(lengths) // 4, min(lengths) // 2} - {0}))
        if self.settings.rungs and self.settings.rungs[0] >= max(lengths):
            raise InputError(
                f"sweep.rungs start at step {self.settings.rungs[0]}, and the trials end at {max(lengths)}. Lower them."
            )
        return tuple(dict.fromkeys(self.settings.rungs))

    @property
    def identity(self) -> dict[str, Any]:
        """What a resumed sweep may not change, as its scores would no longer compare. The choices may grow."""
        sections = {"seed", "model", "training", "sampling", "random_size", "validation_loss", "evaluation", "hooks"}
        sections |= {"augment", "tiling"}
        shared = Job(**self.job.without_secrets()).model_dump(mode="json", include=sections)
        shared["model"] |= {
            key: paths.name(str(shared["model"][key])) for key in ("config", "weights")
        }  # they may move
        identity = {
            f"{section}.{key}": item
            for section, own in shared.items()
            if isinstance(own, dict)
            for key, item in own.items()
        }
        del identity["training.accumulate"]  # it follows the hardware
        identity |= {section: bool(own) if isinstance(own, dict) else own or False for section, own in shared.items()}
        return identity | {"the swept keys": sorted(self.space), "sweep.rungs": list(self.rungs)}

    def require_same_trials(self, state: SweepResult) -> None:
        """Refuses to resume if a trial's own values no longer give the data and the settings that it ran with."""
        for trial in state.trials:
            if earlier := EarlierRun.read(paths.join(self.folder, trial.name)):
                now = self.resolve(trial.values, trial.name)
                # A trial that took over another's checkpoint has changed its settings on purpose.
                require_same_run(earlier, now, settings_may_differ=bool(read_history(earlier.folder)))
                is_read_better = any(problem.kind in earlier.record.unmended for problem in now.datasets.problems)
                if not earlier.has_same_validation(now.validation_parts) and not is_read_better:
                    raise InputError(
                        f"{self.folder} was started with other settings: the validation data has changed, so the "
                        "scores would not compare. Undo that to resume, or use --fresh or another `name`."
                    )


def job_key(resolved: Resolved, values: Values) -> str:
    """The same for jobs that train and score alike, such as two thresholds that repeat no image."""
    sections = {"training", "validation_loss", "evaluation", "hooks"}
    settings = resolved.job.model_dump(mode="json", include=sections, exclude_defaults=True)
    settings.setdefault("evaluation", {})["schedule"] = resolved.eval_steps
    identity = {key: value for key, value in resolved.identity.items() if not key.startswith("sampling.")}
    others = {key: value for key, value in values.items() if not key.startswith(("sampling", "evaluation", "training"))}
    data = [training_parts(resolved.datasets), resolved.validation_parts]
    described = json.dumps([settings, identity, others, data], sort_keys=True, default=str)
    return hashlib.sha256(described.encode() + resolved.weights.tobytes()).hexdigest()[:16]


def _blamed(error: InputError, values: Values) -> InputError:
    if not values:
        return error
    point = ", ".join(f"{key}={as_text(value)}" for key, value in values.items())
    return InputError(f"sweep.space, at {point}: {str(error).removeprefix('override: ')}")
