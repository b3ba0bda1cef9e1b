"""The hooks that score a run and act on its scores."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from detectron2.engine import HookBase
from torch import nn

from raydet.data.datasets import Datasets
from raydet.engine import assembly
from raydet.engine.hooks import BestHook, EvaluationHook, ValidationLossHook
from raydet.engine.hooks.base import Weights, scratch_storage
from raydet.engine.hooks.rungs import RungHook
from raydet.engine.hooks.starting_scores import StartingScoresHook
from raydet.engine.spec import RunSpec
from raydet.engine.trainer import Trainer
from raydet.evaluation.evaluator import Evaluation, Evaluator
from raydet.evaluation.selection import Halves, scores_on_halves
from raydet.job.metrics import is_put_by_raydet, is_validation_loss
from raydet.store.result import BestScore
from raydet.utils import distributed


@dataclass
class SharedEvaluator:
    """Runs that share a training and score it alike evaluate each step once. Each is charged the time."""

    evaluator: Evaluator
    step: int = -1
    evaluation: Evaluation = Evaluation()  # noqa: RUF009 (it is frozen)
    seconds: float = 0

    def evaluate(self, trainer: Trainer, charge: Callable[[float], None]) -> Evaluation:
        """`charge` gets the seconds that it took, if another run has spent them."""
        if self.step == trainer.step:
            charge(self.seconds)
        else:
            start = time.perf_counter()
            is_final = trainer.step == trainer.max_iter
            self.evaluation = self.evaluator(trainer.bare_model, is_final)
            self.step = trainer.step
            self.seconds = time.perf_counter() - start
        return self.evaluation


Evaluators = dict[str, SharedEvaluator]  # by the settings that they score with


class Scoring:
    """A run without validation data has none of these hooks, unless a hook of the user's puts its best metric."""

    def __init__(
        self,
        spec: RunSpec,
        datasets: Datasets,
        trainer: Trainer,
        evaluators: Evaluators,
        seconds: dict[str, float],
        weights: Weights,
    ) -> None:
        self._spec = spec
        self._datasets = datasets
        self._trainer = trainer
        self._seconds = seconds  # the run's own, by activity
        job = spec.job
        self.latest = Evaluation()
        self.evaluation: EvaluationHook | None = None
        self.validation: ValidationLossHook | None = None
        self.best: BestHook | None = None
        self.rungs: RungHook | None = None
        metric = job.evaluation.best.metric
        has_hooks = job.hooks or spec.builder.own.hooks
        self.metric_may_come_from_hooks = bool(has_hooks and metric and not is_put_by_raydet(metric))
        if not datasets.val:
            return
        assert job.evaluation.schedule
        self._processes = assembly.loader_processes(job, spec.builder.config.loading, trainer.device, scoring=True)
        settings = job.evaluation.model_dump_json(exclude={"schedule", "best"})
        if settings not in evaluators:
            evaluators[settings] = SharedEvaluator(self._build_evaluator())
        self._evaluator = evaluators[settings]
        epoch_steps = job.epoch_steps(len(datasets.train))
        self.evaluation = EvaluationHook(
            job.evaluation.schedule, self._evaluate, epoch_steps=epoch_steps, weights=weights
        )
        if job.validation_loss:
            self.validation = assembly.validation_hook(
                job.validation_loss, spec.builder, datasets.val, self._processes, weights
            )

    def _build_evaluator(self, only_ours: bool = False) -> Evaluator:
        spec = self._spec
        return assembly.build_evaluator(
            spec.job, spec.builder, spec.traits, self._datasets.val, self._processes, only_ours
        )

    def _evaluate(self) -> dict[str, float]:
        self.latest = self._evaluator.evaluate(self._trainer, self._charge)
        return self.latest.scores

    def _charge(self, seconds: float) -> None:
        self._seconds["evaluation" if self.is_due(self._trainer.step) else "rungs"] += seconds

    def recover_latest(self) -> None:
        """A run that ends where it was resumed scores that step again, since its last files need the detections."""
        if self.evaluation and self.evaluation.count and not self.measured_at:
            self.evaluation.measure()

    def scheduled_at(self, step: int) -> Evaluation | None:
        """This step's evaluation, if the run's own schedule asked for it."""
        return self.current if self.is_due(step) else None

    def scheduled_scores(self) -> dict[str, float]:
        """This step's, on every rank, if the run's own schedule asked for them."""
        return self.evaluation.latest if self.evaluation and self.scheduled_at(self._trainer.step) else {}

    def score(self, model: nn.Module) -> dict[str, float]:
        """Another model than the run's, such as a student beside its teacher. Every rank calls this together."""
        assert self.evaluation
        with self.evaluation.measuring(nullcontext), scratch_storage(self._trainer.step):
            return distributed.from_rank_zero(self._evaluator.evaluator(model).scores)

    def halves_at(self, step: int) -> Halves | None:
        """The best metric on halves of the images, if the run's own schedules have scored it at this step."""
        metric = str(self._spec.job.evaluation.best.metric)
        if self.validation and is_validation_loss(metric):
            return self.validation.on_halves(metric) if self.validation.is_due(step) else None
        evaluation = self.scheduled_at(step)
        return scores_on_halves(evaluation, metric) if evaluation else None

    def is_due(self, step: int) -> bool:
        """Whether the run's own schedule evaluates at this step."""
        return bool(self.evaluation and self.evaluation.is_due(step))

    def is_measured(self, step: int) -> bool:
        """Whether anything is scored at this step, for the run or for a scheduler."""
        return any(hook.is_due(step) for hook in (self.validation, self.evaluation, self.rungs) if hook)

    @property
    def measured_at(self) -> int:
        """The step of `latest`."""
        return self.evaluation.measured_at if self.evaluation else 0

    @property
    def current(self) -> Evaluation | None:
        """That of this step's weights, if they were scored."""
        return self.latest if self.evaluation and self.measured_at == self._trainer.step else None

    def measuring_hooks(self) -> list[HookBase]:
        """Those that put scores."""
        return [hook for hook in (self.validation, self.evaluation) if hook]

    def deciding_hooks(self, save_best: Callable[[BestScore], None], ask: Callable[[int], bool]) -> list[HookBase]:
        """Makes those that act on scores. `ask` gets a scheduler's verdict at a rung."""
        best = self._spec.job.evaluation.best
        if not best.metric:
            return []
        assert best.mode
        is_scored = self.validation.is_due if self.validation and is_validation_loss(best.metric) else self.is_due
        self.best = BestHook(
            best.metric,
            save_best,
            best.mode,
            best.patience,
            is_expected=self._is_last if self.metric_may_come_from_hooks else is_scored,
            is_scored=is_scored,
            basis=self._spec.validation,
        )
        if self._spec.rungs and self.evaluation:
            self.rungs = RungHook(self._spec.rungs, self.measuring_hooks(), ask, self.best)
        return [hook for hook in (self.best, self.rungs) if hook]

    def _is_last(self, step: int) -> bool:
        return bool(step == self._trainer.max_iter)

    def starting_hooks(self, keep: Callable[[dict[str, float]], None]) -> list[HookBase]:
        """For a run that starts from another run's weights. `keep` gets their AP for each class."""
        if not (self._spec.inherited_classes and self.evaluation):
            return []
        evaluator = self._build_evaluator(only_ours=True)
        return [StartingScoresHook(evaluator, self._spec.inherited_classes, keep)]
