"""One run on one worker: its hooks, and how it resumes, saves and ends."""

import time
from dataclasses import dataclass, field
from typing import Any

from detectron2.engine import CallbackHook, HookBase
from detectron2.utils import comm

from raydet.data.datasets import Datasets
from raydet.engine import checkpoint_state
from raydet.engine.control import Link
from raydet.engine.hook_list import HookList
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
from raydet.engine.hooks.selection import SelectionHook
from raydet.engine.hooks.skipped_images import SkippedImagesHook
from raydet.engine.run_writer import RunWriter
from raydet.engine.scoring import Evaluators, Scoring
from raydet.engine.spec import RunSpec
from raydet.engine.trainer import Trainer
from raydet.job import targets
from raydet.job.metrics import is_score
from raydet.model import state
from raydet.model.losses.convert import use_batched_losses
from raydet.store.checkpoints import Checkpoints, step_of
from raydet.store.result import BestScore, Status
from raydet.utils import distributed
from raydet.utils.errors import InputError

_STATUS: dict[str | None, Status] = {None: "finished", "interrupted": "interrupted", "regroup": "running"}
_UNSAVED = -1  # in place of the saved step, when even the checkpoint of this very step is out of date


@dataclass(frozen=True)
class Training:
    """What the runs of one training share."""

    trainer: Trainer
    datasets: Datasets
    link: Link
    control: ControlHook
    ema: EmaHook | None
    evaluators: Evaluators = field(default_factory=dict)
    rungs: dict[str, RungHook] = field(default_factory=dict)  # by the run's name
    verdicts: dict[int, bool] = field(default_factory=dict)  # a scheduler's, by step


class Run:
    """Every rank calls its methods together. Only rank 0 has a writer and loggers.

    Args:
        spec: The run.
        training: The trainer that it watches.
        checkpoint: The name of the one to resume from.
        is_first: Whether it is the first to watch. That one restores the weights, and uses the trainer's own scalars.
    """

    def __init__(self, spec: RunSpec, training: Training, checkpoint: str | None, is_first: bool) -> None:
        self._spec = spec
        self._job = job = spec.job
        self._training = training
        self._trainer = trainer = training.trainer
        self._say = training.link.say
        self._checkpoint = checkpoint
        self._is_first = is_first
        self._saved_step = self._watched_step = step_of(checkpoint) if checkpoint else 0
        self._saved_at = time.monotonic()
        self.hooks = HookList(trainer, has_own_scalars=not is_first)

        self._weights: Weights = training.ema.applied if training.ema else trainer.scored_weights
        self._precise_bn: PreciseBnHook | None = None
        if batches := spec.builder.config.script.precise_bn_steps:
            self._precise_bn = PreciseBnHook(batches, self._weights, self._needs_precise_bn)
            self._weights = self._precise_bn.applied
        self._scoring = Scoring(
            spec, training.datasets, trainer, training.evaluators, self.hooks.seconds, self._weights
        )
        self.losses = LossHook(job.training.log_every, self._scoring.is_measured)
        self._skipped: SkippedImagesHook | None = None
        if job.data.on_bad_image == "skip":
            self._skipped = SkippedImagesHook(job.training.log_every, len(training.datasets.train), self._say)
        self._writer: RunWriter | None = None
        self._selection: SelectionHook | None = None
        if comm.is_main_process():
            self._writer = RunWriter(job, list(training.datasets.classes), self._saved_step, self._say)
            self._loggers = LoggersHook(spec, self._saved_step, self._say)
            followers = [self._loggers.flush, self._writer.refresh_metrics]
            display = training.link if is_first else Link()  # it shows one run of a training
            self._metrics = MetricsHook(self._writer.metrics, display, followers)
        self._register_hooks()

    def _register_hooks(self) -> None:
        """The user's hooks come after those that put scores, and before those that act on them."""
        scoring = self._scoring
        control = self._training.control
        deciding = scoring.deciding_hooks(self._save_best, self._ask)
        if scoring.rungs:
            self._training.rungs[self._job.name] = scoring.rungs
        measuring = [*scoring.measuring_hooks(), *self._hooks_after_an_evaluation()]
        projects = self._trainer.hooks_after_scoring(scoring.scheduled_scores, scoring.score)
        users = self._users_hooks()
        self._reports = ReportHook(self._training.link, self._writer, control, scoring.is_due)
        checkpoints = CheckpointHook(self._job.checkpoint.every, control, self.save, also_at=self._spec.rungs)
        logging = [self._loggers, self._metrics] if self._writer else []
        recording = [*logging, self._reports, checkpoints]
        self._measuring = [self._precise_bn, *measuring]
        self._rescoring = [*self._measuring, *deciding, *recording]
        if scoring.metric_may_come_from_hooks:
            self._rescoring += users
        starting = scoring.starting_hooks(self._keep_starting_scores)
        stepping = [self.losses, self._precise_bn, CallbackHook(after_step=self._save_final_early), self._skipped]
        self.hooks.register([*starting, *stepping, *measuring, *projects, *users, *deciding, *recording])

    def _hooks_after_an_evaluation(self) -> list[HookBase]:
        scoring = self._scoring
        if not (self._writer and scoring.evaluation and scoring.best):
            return []
        self._selection = SelectionHook(scoring.best, scoring.halves_at)
        return [PredictionsHook(scoring.scheduled_at, self._loggers.run, self._job.wandb.images), self._selection]

    def _users_hooks(self) -> list[HookBase]:
        hooks = [targets.call(target, cfg=self._spec.builder.cfg) for target in self._job.hooks]
        for target, hook in zip(self._job.hooks, hooks, strict=True):
            if not isinstance(hook, HookBase):
                raise InputError(f"hooks: '{target.target}' does not give a detectron2 HookBase. Derive it from that.")
        if hooks:  # they may patch the losses as training begins
            wanted = self._job.training.batched_losses
            hooks.append(CallbackHook(before_train=lambda trainer: use_batched_losses(trainer.bare_model, wanted)))
        return hooks

    def _needs_precise_bn(self, step: int) -> bool:
        return step in self._spec.rungs or self._scoring.is_due(step)

    def _ask(self, step: int) -> bool:
        """The scheduler may hand this step's checkpoint to another trial, so it is finished first."""
        self._wait_for_writes()
        verdicts = self._training.verdicts
        if step not in verdicts:  # it holds for all the runs
            scores = {name: hook.scores for name, hook in self._training.rungs.items() if hook.scores}
            verdicts[step] = self._training.link.may_go_on(step, scores)
        return verdicts[step]

    def resume(self) -> None:
        """From its checkpoint, if it has one."""
        hooks = self.hooks
        best = self._scoring.best
        if self._checkpoint:
            snapshot = Checkpoints(self._job.folder).read(self._checkpoint)
            if self._is_first:
                checkpoint_state.restore_trainer(self._trainer, snapshot)
            checkpoint_state.restore_hooks(self._trainer, hooks, snapshot, with_the_trainers=self._is_first)
        if hooks.unfinished:
            # The failure that was saved may have been mended by a change to what is scored, so that is done again.
            again = self._measuring if best in hooks.unfinished else []
            self._run_again([*again, *hooks.unfinished])
        if best:
            best.best = distributed.from_rank_zero(self._writer.stored_best(best.basis) if self._writer else None)
            if not best.best and self._trainer.step == self._job.training.steps and not hooks.unfinished:
                self._run_again(self._rescoring)  # the run is at its end, and its scores were taken on other data
        checkpoint_state.require_savable(self._trainer, hooks)  # now, and not at the first checkpoint

    def _run_again(self, hooks: list[HookBase | None]) -> None:
        self.hooks.unfinished = [hook for hook in self.hooks.hooks if hook in hooks]
        self._saved_step = _UNSAVED

    def before_train(self) -> None:
        """Starts its hooks, and lets them finish the step that it resumes from."""
        self.hooks.call("before_train")
        self.hooks.finish_the_step()

    def after_step(self) -> None:
        """Calls its hooks."""
        self._watched_step = self._trainer.step
        self.hooks.after_step()

    @property
    def must_save(self) -> bool:
        """On rank 0: whether a checkpoint is due by the clock, or the folder has been made again without one."""
        is_time = time.monotonic() - self._saved_at >= self._job.checkpoint.every_minutes * 60
        return bool(self._writer and (is_time or self._writer.lacks_checkpoint))

    @property
    def has_unreported(self) -> bool:
        """On rank 0: whether a checkpoint is finished that Ray has yet to hear of."""
        return bool(self._writer and self._writer.unreported)

    def save(self) -> None:
        """Writes a checkpoint in the background."""
        trainer = self._trainer
        scoring = self._scoring
        self.losses.settle()
        if self._skipped:
            self._skipped.gather()
        if self._writer:
            self._metrics.flush()
        if not state.is_finite(trainer.bare_model):
            raise diverged(f"the weights are not finite after step {trainer.step}")
        # The hook that saves comes last, so any other that is unfinished was cut short by a failure.
        is_cut_short = len(self.hooks.unfinished) > 1
        snapshot = checkpoint_state.take(trainer, self.hooks, is_cut_short) if trainer.step > self._saved_step else None
        self._saved_step = trainer.step
        self._saved_at = time.monotonic()
        if not self._writer:
            return
        if self._skipped:
            self._writer.update(skipped_images=dict(self._skipped.files))
        if self._selection:
            self._writer.update(**self._selection.summary())
        self._writer.update(
            step=trainer.step,
            best=scoring.best.best if scoring.best else None,
            evaluations=scoring.evaluation.count if scoring.evaluation else 0,
            seconds={activity: round(seconds, 3) for activity, seconds in self.hooks.total_seconds().items()},
            hardware=trainer.hardware,
        )
        self._writer.save(snapshot, then=self._loggers.run.upload_offline_files)

    def save_last_step(self) -> bool:
        """From outside its hooks. False if there is no finished step that is not saved yet."""
        step = self._trainer.step
        if step <= max(self._saved_step, 0) or step != self._watched_step:
            return False
        with self.hooks.logging_at(step):
            self.save()
        return True

    def save_after_failure(self) -> None:
        """Saves the last finished step. Raises instead if training had diverged, as that is then the cause."""
        if not self.losses.has_diverged and self.save_last_step():
            with distributed.sync_errors():  # the first rank to end takes the others with it
                self._wait_for_writes()
            step = self._trainer.step
            self._say(f"Step {step:,} is saved. Once the error below is fixed, the same command resumes.")

    def _keep_starting_scores(self, scores: dict[str, float]) -> None:
        if self._writer:
            self._writer.update(starting_scores=scores)

    def _save_best(self, best: BestScore) -> None:
        scoring = self._scoring
        if self._writer and scoring.best:
            self._writer.save_best(self._exported(), best, scoring.best.basis, scoring.current)
            self._writer.save_analysis(scoring.latest, scoring.measured_at)

    def _save_final(self) -> None:
        if self._writer:
            self._writer.save_final(self._exported(), self._trainer.step, self._scoring.current)

    def _save_final_early(self, trainer: Trainer) -> None:
        """Before the last evaluation, which may fail or run out of memory."""
        if trainer.step == trainer.max_iter and (self._scoring.evaluation or self._job.hooks):
            self._save_final()

    def _exported(self) -> dict[str, Any]:
        with self._weights():
            return state.portable_weights(self._trainer.bare_model)

    def _wait_for_writes(self) -> None:
        if self._writer:
            self._writer.wait()

    def finish(self, reason: str | None) -> Status:
        """Saves the run as it ends or pauses. `reason` is that of `StopTraining`, or None after the last step."""
        status = _STATUS.get(reason, "stopped")
        is_over = status in ("finished", "stopped")
        self._training.rungs.pop(self._job.name, None)
        self.hooks.unfinished = []  # a hook of the user's may have stopped it, and must not do so again on a resume
        with self.hooks.logging_at(self._trainer.step):
            self.losses.settle()
            if is_over:
                if self._precise_bn:
                    self._precise_bn.measure()
                self._scoring.recover_latest()
                self._save_final()
            self._wait_for_writes()
            if distributed.from_rank_zero(bool(self._writer and self._writer.lacks_checkpoint)):
                self._saved_step = _UNSAVED
            self.save()
            self._write_the_last_files(status, reason, is_over)
            self._reports.report_checkpoint()
        return status

    def _write_the_last_files(self, status: Status, reason: str | None, is_over: bool) -> None:
        """The status comes last, so that a run which is killed before then is resumed, and writes them again."""
        scoring = self._scoring
        if not self._writer:
            return
        if scoring.best and not is_score(scoring.best.metric):
            self._writer.save_analysis(scoring.latest, scoring.measured_at)  # the best loss need not have detections
        if is_over:  # cutting them out takes too long to do for each new best
            self._writer.save_pictures(self._training.datasets.val)
            if self._job.wandb.log_model:
                self._loggers.run.log_model()
        self._writer.save_status(status, reason if status == "stopped" else None)

    def close(self, failed: bool) -> None:
        """Lets the writes that are under way finish, and ends the loggers."""
        if self._writer:
            self._writer.close()
            if hasattr(self._trainer, "storage"):  # or the loop never began, and nor did they
                with self.hooks.logging_at(self._trainer.step):
                    self._loggers.finish(failed)
