"""Shows each evaluation in wandb: the same few images with their overlays, and AP by class."""

from raydet.engine.hooks.base import StepHook
from raydet.engine.hooks.evaluation import EvaluationHook
from raydet.evaluation.evaluator import Evaluator
from raydet.tracking.loggers.wandb_run import WandbRun


class PredictionsHook(StepHook):
    def __init__(self, evaluation: EvaluationHook, evaluator: Evaluator, run: WandbRun | None, images: int) -> None:
        self._evaluation, self._evaluator, self._run, self._images = evaluation, evaluator, run, images

    def after_step(self) -> None:
        if self._run and self._evaluator.latest and self._evaluation.is_due(self.step):
            self._run.log_evaluation(self.step, self._evaluator.latest, self._evaluation.latest, self._images)
