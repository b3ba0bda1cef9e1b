"""One worker's part of a run: puts the trainer and its hooks together, resumes, trains and saves."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from detectron2.engine import CallbackHook, HookBase
from detectron2.utils import comm

from raydet.data import metadata
from raydet.data.datasets import Datasets
from raydet.engine import assembly, checkpoint_state
from raydet.engine.dry_run import dry_run
from raydet.engine.hooks import BestHook, EvaluationHook, StopTraining
from raydet.engine.hooks.base import Weights
from raydet.engine.hooks.checkpoint import CheckpointHook
from raydet.engine.hooks.control import ControlHook
from raydet.engine.hooks.ema import EmaHook
from raydet.engine.hooks.loggers import LoggersHook
from raydet.engine.hooks.losses import LossHook, diverged
from raydet.engine.hooks.metrics import MetricsHook
from raydet.engine.hooks.precise_bn import PreciseBnHook
from raydet.engine.hooks.predictions import PredictionsHook
from raydet.engine.hooks.report import ReportHook
from raydet.engine.hooks.rungs import RungHook
from raydet.engine.hooks.skipped_images import SkippedImagesHook
from raydet.engine.run_writer import RunWriter, Thresholds
from raydet.engine.spec import RunSpec
from raydet.engine.trainer import Trainer
from raydet.evaluation.analysis import write_analysis
from raydet.evaluation.evaluator import Evaluator
from raydet.job import targets
from raydet.job.metrics import is_score, is_validation_loss
from raydet.job.targets import hooks_mention
from raydet.model import state
from raydet.model.batched.convert import use_batched_losses
from raydet.model.build import ready_model
from raydet.store.checkpoints import Checkpoints, step_of
from raydet.store.lock import LeaseLost
from raydet.store.result import BestScore, Status
from raydet.store.writer import WriteFailed
from raydet.tracking.events import Event, Link
from raydet.utils import distributed
from raydet.utils.errors import InputError

_STATUS: dict[str | None, Status] = {None: "finished", "interrupted": "interrupted", "regroup": "running"}


def train(spec: RunSpec, datasets: Datasets, device: torch.device, link: Link) -> Status:
    """Every rank calls this. `running` means that the run is saved and wants other workers."""
    metadata.register(spec.recipe.data_metadata, datasets)
    distributed.prepare_agreement()
    if spec.needs_dry_run:
        for note in dry_run(spec.recipe, datasets, ready_model(spec.recipe, spec.weights, device)).notes:
            link.send(Event.note(note))
    return Session(spec, datasets, device, link).run()


class Session:
    def __init__(self, spec: RunSpec, datasets: Datasets, device: torch.device, link: Link) -> None:
        self.spec, self.datasets, self.link, self.job = spec, datasets, link, spec.recipe.job
        self.trainer, self.pieces, self.hardware = assembly.build_trainer(spec, datasets, device)
        self.model = state.unwrapped(self.trainer.model)
        self.checkpoints = Checkpoints(self.job.folder)
        self.resume_from = distributed.from_rank_zero(
            self.checkpoints.newest_sound(self._say) if comm.is_main_process() else None
        )
        self.saved_step = step_of(self.resume_from) if self.resume_from else 0
        self.writer = (
            RunWriter(self.job, list(datasets.classes), self.saved_step, self._say) if comm.is_main_process() else None
        )
        self.weights: Weights = nullcontext
        self.evaluator: Evaluator | None = None
        self.evaluation: EvaluationHook | None = None
        self.best: BestHook | None = None
        self.trainer.register_hooks(self._hooks())

    def _say(self, text: str) -> None:
        self.link.send(Event.note(text))

    def _hooks(self) -> list[HookBase | None]:
        job, ema = self.job, None
        if job.training.ema:
            ema = EmaHook(self.model, job.training.ema)
            self.weights = ema.applied
        self.precise_bn = None
        if batches := self.spec.recipe.precise_bn_steps:
            self.precise_bn = PreciseBnHook(batches, self.weights, self._scores_at)
            self.weights = self.precise_bn.applied
        self.wandb = LoggersHook(self.spec, self.saved_step, self._say)
        control = ControlHook(
            self.link,
            job.checkpoint.every_minutes * 60,
            must_save=lambda: bool(self.writer and self.writer.lacks_checkpoint),
            has_saved=lambda: bool(self.writer and self.writer.unreported),
        )
        self.reports = ReportHook(
            self.link, self.writer, control, lambda step: bool(self.evaluation and self.evaluation.is_due(step))
        )
        self.skipped = None
        if job.data.on_bad_image == "skip":
            self.skipped = SkippedImagesHook(job.training.log_every, len(self.datasets.train), self._say)
        if self.datasets.val:
            measuring, deciding = self._scoring_hooks()
        else:
            self.best = self._best_hook(lambda step: False) if job.evaluation.best.metric else None
            measuring, deciding = [], [self.best]
        scheduled: list[Any] = [hook for hook in measuring + deciding if hook and hook is not self.best]
        self.measuring = list(filter(None, measuring))
        self.losses = LossHook(job.training.log_every, lambda step: any(hook.is_due(step) for hook in scheduled))
        own = [targets.call(target, cfg=self.spec.recipe.cfg) for target in job.hooks]
        if wrong := [target for target, hook in zip(job.hooks, own, strict=True) if not isinstance(hook, HookBase)]:
            raise InputError(f"hooks: '{wrong[0].target}' does not give a detectron2 HookBase. Derive it from that.")
        self.metrics_hook = None
        if self.writer:
            self.metrics_hook = MetricsHook(
                self.writer.metrics, self.link, [self.wandb.flush, self.writer.refresh_metrics]
            )
        stepping = [*assembly.loader_hooks(job, self.trainer), control, ema, self.losses, self.precise_bn]
        stepping += [CallbackHook(after_step=self._save_final_early), self.skipped]
        recording = [self.wandb, self.metrics_hook, self.reports]
        recording += [CheckpointHook(job.checkpoint.every, control, self._save, also_at=self.spec.rungs)]
        self.scoring = [self.precise_bn, *measuring, *deciding, *recording]
        if own:  # they may patch the losses as training begins
            own.append(CallbackHook(before_train=lambda _: use_batched_losses(self.model, self.spec.recipe)))
        if hooks_mention(job, str(job.evaluation.best.metric)):
            self.scoring += own
        return [*stepping, *measuring, *own, *deciding, *recording]

    def _scores_at(self, step: int) -> bool:
        return step in self.spec.rungs or bool(self.evaluation and self.evaluation.is_due(step))

    def _evaluate(self) -> dict[str, float]:
        assert self.evaluator
        return self.evaluator(self.model, is_final=self.trainer.step == self.trainer.max_iter)

    def _scoring_hooks(self) -> tuple[list[Any], list[Any]]:
        """Those that put scores, and those that act on them. The user's own hooks go between."""
        job, settings = self.job, self.job.evaluation
        assert settings.schedule and settings.best.metric
        processes = assembly.loader_processes(self.spec.recipe, self.trainer.device, scoring=True)
        self.evaluator = Evaluator(self.spec.recipe, self.datasets.val, processes)
        self.evaluation = EvaluationHook(
            settings.schedule,
            self._evaluate,
            epoch_steps=job.epoch_steps(len(self.datasets.train)),
            weights=self.weights,
        )
        validation = assembly.validation_hook(self.spec.recipe, self.datasets, processes, self.weights)
        source = validation if validation and is_validation_loss(settings.best.metric) else self.evaluation
        self.best = self._best_hook(source.is_due)
        predictions = PredictionsHook(self.evaluation, self.evaluator, self.wandb.run, job.wandb.images)
        rungs = None
        if self.spec.rungs:
            rungs = RungHook(self.spec.rungs, list(filter(None, [validation, self.evaluation])), self._ask, self.best)
        return [validation, self.evaluation, predictions], [self.best, rungs]

    def _best_hook(self, is_scored: Callable[[int], bool]) -> BestHook:
        metric, mode = self.job.evaluation.best.metric, self.job.evaluation.best.mode
        assert metric and mode
        comes_from_a_hook = hooks_mention(self.job, metric)
        return BestHook(
            metric,
            self._save_best,
            mode,
            self.job.evaluation.best.patience,
            is_expected=(lambda step: step == self.trainer.max_iter) if comes_from_a_hook else is_scored,
            basis=self.spec.validation,
        )

    def _ask(self, step: int, scores: dict[str, float]) -> bool:
        """The scheduler may hand this step's checkpoint to another trial, so it is finished first."""
        assert self.writer
        self.writer.wait()
        return self.link.may_go_on(step, scores)

    def run(self) -> Status:
        trainer, failed = self.trainer, True
        if self.resume_from:
            checkpoint_state.restore(trainer, self.checkpoints.read(self.resume_from))
        if trainer.hooks_to_run:
            # The failure that was saved may have been mended by a change to what is scored, so that is done again.
            again = [self.precise_bn, *self.measuring] if self.best in trainer.hooks_to_run else []
            trainer.hooks_to_run = [hook for hook in trainer.hooks if hook in [*again, *trainer.hooks_to_run]]
            self.saved_step = -1
        if self.best:
            self.best.best = distributed.from_rank_zero(
                self.writer.stored_best(self.best.basis) if self.writer else None
            )
        if self.best and not self.best.best and trainer.step == self.job.training.steps and not trainer.hooks_to_run:
            # The run is at its end, and its scores were taken on other data.
            trainer.hooks_to_run = [hook for hook in trainer.hooks if hook in self.scoring]
            self.saved_step = -1
        # A state that cannot be saved fails now, not at the first checkpoint.
        checkpoint_state.hook_states(trainer, shared=False)
        if self.pieces.is_measured and trainer.step < (self.job.training.steps or 0):
            self.pieces.measure(self.datasets.train, self._say)
            trainer.on_out_of_memory = self._make_room
        self.link.send(Event("start", trainer.step, self.hardware))
        try:
            reason = self._train()
            status = _STATUS.get(reason, "stopped")
            self._finish(status, reason if status == "stopped" else None)
            self.reports.report_checkpoint()
            failed = False
        finally:
            if self.writer:
                self.writer.close()
            self.wandb.finish(failed)
        return status

    def _train(self) -> str | None:
        """Returns why it ended early, if it did."""
        assert self.job.training.steps
        try:
            self.trainer.train(self.trainer.step, self.job.training.steps)
        except StopTraining as stop:
            return stop.reason
        except Exception as error:
            self.trainer.storage.iter = self.trainer.step - 1
            is_shared = comm.get_world_size() == 1 or distributed.failed_together(error)
            if is_shared and self.trainer.is_between_steps and not isinstance(error, WriteFailed | LeaseLost):
                self._save_after_failure()
            if isinstance(error, FloatingPointError | AssertionError | ValueError):
                self.losses.raise_if_diverged(error)
            raise
        finally:
            self.trainer.storage.iter = self.trainer.step - 1  # what is put from here on belongs to the last step
        return None

    def _make_room(self) -> None:
        """A step has run out of memory. One worker alone can save the step before it, and take it again."""
        self.pieces.halve(self._say)
        if self.trainer.step > max(self.saved_step, 0):
            self.trainer.storage.iter = self.trainer.step - 1
            self._save()
            self.trainer.storage.iter = self.trainer.step

    def _save_after_failure(self) -> None:
        """Saves the last finished step. Raises instead if training had diverged, as that is then the cause."""
        if self.trainer.step <= max(self.saved_step, 0) or self.losses.has_diverged:
            return
        self._save(after_failure=bool(self.trainer.hooks_to_run))
        with distributed.together():  # the first rank to end takes the others with it
            if self.writer:
                self.writer.wait()
        self._say(f"Step {self.trainer.step:,} is saved. Once the error below is mended, the same command goes on.")

    def _save_final_early(self, trainer: Trainer) -> None:
        """Before the last evaluation, which may fail or run out of memory."""
        if trainer.step == trainer.max_iter and self.writer and (self.evaluator or self.job.hooks):
            self.writer.save_final(self._exported(), trainer.step)

    def _finish(self, status: Status, reason: str | None) -> None:
        self.losses.settle()
        if status in ("finished", "stopped") and self.precise_bn:
            self.precise_bn.measure()
        if status in ("finished", "stopped") and self.writer:
            self.writer.save_final(self._exported(), self.trainer.step, self._thresholds())
        if self.writer:
            self.writer.wait()
        if distributed.from_rank_zero(bool(self.writer and self.writer.lacks_checkpoint)):
            self.saved_step = -1
        self._save(status=status, reason=reason)
        if self.writer and self.evaluator and self.evaluation and self.best and not is_score(self.best.metric):
            # The best loss need not fall on a step that has detections.
            self.writer.save_analysis(self._analysis())
        if self.writer:
            self.writer.wait()
            if status in ("finished", "stopped") and self.wandb.run and self.job.wandb.log_model:
                self.wandb.run.log_model()

    def _save(self, after_failure: bool = False, **changes: Any) -> None:
        trainer = self.trainer
        self.losses.settle()
        if self.skipped:
            self.skipped.gather()
        if self.metrics_hook:
            self.metrics_hook.flush()
        if not state.is_finite(self.model):
            raise diverged(f"the weights are not finite after step {trainer.step}")
        taken = checkpoint_state.take(trainer, after_failure) if trainer.step > self.saved_step else None
        self.saved_step = trainer.step
        if self.writer and self.wandb.run:
            self.writer.save(
                taken,
                self.wandb.run.upload_offline_files,
                step=trainer.step,
                best=self.best and self.best.best,
                evaluations=self.evaluation.count if self.evaluation else 0,
                seconds={activity: round(seconds, 3) for activity, seconds in trainer.seconds.items()},
                hardware=self.hardware,
                skipped_images=dict(self.skipped.files) if self.skipped else self.writer.result.skipped_images,
                **changes,
            )

    def _analysis(self) -> Callable[[], None]:
        if not (self.evaluator and self.evaluation):
            return lambda: None
        return partial(
            write_analysis,
            self.job.folder,
            self.evaluator.latest,
            self.evaluator.latest_maps,
            self.evaluation.measured_at,
            self.evaluator.thresholds,
        )

    def _save_best(self, best: BestScore) -> None:
        if self.writer and self.best:
            self.writer.save_best(self._exported(), best, self.best.basis, self._thresholds())
            self.writer.save_analysis(self._analysis())

    def _thresholds(self) -> Thresholds | None:
        """Those of this step's weights, if they were scored."""
        is_scored = self.evaluation and self.evaluation.measured_at == self.trainer.step
        return self.evaluator.thresholds if self.evaluator and is_scored else None

    def _exported(self) -> dict[str, Any]:
        with self.weights():
            return state.portable_weights(self.model)
