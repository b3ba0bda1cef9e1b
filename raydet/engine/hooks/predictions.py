"""Shows each evaluation in wandb: the same few images with their overlays, and AP by class."""

from collections.abc import Callable

from raydet.engine.hooks.base import StepHook
from raydet.evaluation.evaluator import Evaluation
from raydet.loggers.wandb_run import WandbRun


class PredictionsHook(StepHook):
    """For rank 0. `evaluation_at` gives the evaluation of a step that the schedule has scored, and otherwise None."""

    def __init__(self, evaluation_at: Callable[[int], Evaluation | None], run: WandbRun, images: int) -> None:
        self._evaluation_at = evaluation_at
        self._run = run
        self._images = images

    def after_step(self) -> None:
        evaluation = self._evaluation_at(self.step)
        if evaluation and evaluation.sets:
            self._run.log_evaluation(self.step, evaluation.sets, evaluation.scores, self._images)
