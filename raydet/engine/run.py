"""One run on one worker: its hooks, and how it resumes, saves and ends."""

from contextlib import nullcontext
from typing import Any

from detectron2.engine import CallbackHook, HookBase
from detectron2.utils import comm

from raydet.data.datasets import Datasets
from raydet.engine import checkpoint_state
from raydet.engine.control import Link
from raydet.engine.hooks.base import Weights
from raydet.engine.hooks.checkpoint import CheckpointHook
from raydet.engine.hooks.control import ControlHook
from raydet.engine.hooks.ema import EmaHook
from raydet.engine.hooks.losses import LossHook, diverged
from raydet.engine.hooks.precise_bn import PreciseBnHook
from raydet.engine.hooks.report import ReportHook
from raydet.engine.hooks.skipped_images import SkippedImagesHook
from raydet.engine.recorder import RankZeroRecorder, Recorder
from raydet.engine.scoring import Evaluators, Scoring
from raydet.engine.sharing import Shadow
from raydet.engine.spec import RunSpec
from raydet.engine.trainer import Trainer
from raydet.job import targets
from raydet.model import state
from raydet.model.losses.convert import use_batched_losses
from raydet.reporting.events import Event
from raydet.store.checkpoints import Checkpoints, step_of
from raydet.store.result import Status
from raydet.utils import distributed
from raydet.utils.errors import InputError

_STATUS: dict[str | None, Status] = {None: "finished", "interrupted": "interrupted", "regroup": "running"}
_UNSAVED = -1  # in place of the saved step, when even the checkpoint of this very step is out of date


class Run:
    """It registers its hooks with `trainer`. Every rank calls its methods together."""

    def __init__(
        self,
        spec: RunSpec,
        datasets: Datasets,
        trainer: Trainer,
        link: Link,
        hardware: dict[str, Any],
        evaluators: Evaluators,
    ) -> None:
        self.spec, self.job = spec, spec.builder.job
        self.trainer, self._link, self._hardware = trainer, link, hardware
        self._model = state.unwrapped(trainer.model)
        self._checkpoints = Checkpoints(self.job.folder)
        newest = self._checkpoints.newest_sound(self.say) if comm.is_main_process() else None
        self._resume_from = distributed.from_rank_zero(newest)
        self._saved_step = step_of(self._resume_from) if self._resume_from else 0
        self.status: Status = "running"

        ema = EmaHook(self._model, self.job.training.ema) if self.job.training.ema else None
        self._weights: Weights = ema.applied if ema else nullcontext
        self._precise_bn: PreciseBnHook | None = None
        if batches := spec.builder.config.script.precise_bn_steps:
            self._precise_bn = PreciseBnHook(batches, self._weights, self._needs_precise_bn)
            self._weights = self._precise_bn.applied
        self._scoring = Scoring(spec, datasets, trainer, evaluators, self._weights)
        self._recorder = Recorder()
        if comm.is_main_process():
            self._recorder = RankZeroRecorder(spec, datasets, self._scoring, link, self._saved_step)
        self.losses = LossHook(self.job.training.log_every, self._scoring.is_measured)
        self._skipped: SkippedImagesHook | None = None
        if self.job.data.on_bad_image == "skip":
            self._skipped = SkippedImagesHook(self.job.training.log_every, len(datasets.train), self.say)
        self._register_hooks(ema)

    def say(self, text: str) -> None:
        """A note for the user."""
        self._link.send(Event.note(text))

    def _register_hooks(self, ema: EmaHook | None) -> None:
        """The user's hooks come after those that put scores, and before those that act on them."""
        job, scoring, recorder = self.job, self._scoring, self._recorder
        control = ControlHook(
            self._link,
            job.checkpoint.every_minutes * 60,
            must_save=lambda: recorder.lacks_checkpoint,
            has_saved=lambda: recorder.has_unreported,
        )
        self._reports = ReportHook(self._link, recorder, control, scoring.is_due)
        deciding = scoring.deciding_hooks(lambda best: recorder.save_best(self._exported, best), self._ask)
        measuring = [*scoring.measuring_hooks(), *recorder.scoring_hooks()]
        self._measuring = [self._precise_bn, *measuring]
        users = self._users_hooks()
        checkpoints = CheckpointHook(job.checkpoint.every, control, self.save, also_at=self.spec.rungs)
        recording = [*recorder.logging_hooks(), self._reports, checkpoints]
        self._rescoring = [*self._measuring, *deciding, *recording]
        if scoring.metric_may_come_from_hooks:
            self._rescoring += users
        stepping = [*scoring.starting_hooks(recorder.keep_starting_scores), control, ema, self.losses, self._precise_bn]
        stepping += [CallbackHook(after_step=self._save_final_early), self._skipped]
        self.trainer.register_hooks([*stepping, *measuring, *users, *deciding, *recording])

    def _users_hooks(self) -> list[HookBase]:
        hooks = [targets.call(target, cfg=self.spec.builder.cfg) for target in self.job.hooks]
        for target, hook in zip(self.job.hooks, hooks, strict=True):
            if not isinstance(hook, HookBase):
                raise InputError(f"hooks: '{target.target}' does not give a detectron2 HookBase. Derive it from that.")
        if hooks:  # they may patch the losses as training begins
            wanted = self.job.training.batched_losses
            hooks.append(CallbackHook(before_train=lambda _: use_batched_losses(self._model, wanted)))
        return hooks

    def _needs_precise_bn(self, step: int) -> bool:
        return step in self.spec.rungs or self._scoring.is_due(step)

    def _ask(self, step: int, scores: dict[str, float]) -> bool:
        """The scheduler may hand this step's checkpoint to another trial, so it is finished first."""
        self._recorder.wait()
        return self._link.may_go_on(step, scores)

    def resume(self) -> None:
        """From the newest sound checkpoint, if there is one."""
        trainer, best = self.trainer, self._scoring.best
        if self._resume_from:
            restore = checkpoint_state.restore_hooks if isinstance(trainer, Shadow) else checkpoint_state.restore
            restore(trainer, self._checkpoints.read(self._resume_from))
        if trainer.hooks_to_run:
            # The failure that was saved may have been mended by a change to what is scored, so that is done again.
            again = self._measuring if best in trainer.hooks_to_run else []
            self._run_again([*again, *trainer.hooks_to_run])
        if best:
            best.best = distributed.from_rank_zero(self._recorder.stored_best(best.basis))
            if not best.best and trainer.step == self.job.training.steps and not trainer.hooks_to_run:
                self._run_again(self._rescoring)  # the run is at its end, and its scores were taken on other data
        # A state that cannot be saved fails now, not at the first checkpoint.
        checkpoint_state.hook_states(trainer, shared=False)

    def _run_again(self, hooks: list[HookBase | None]) -> None:
        self.trainer.hooks_to_run = [hook for hook in self.trainer.hooks if hook in hooks]
        self._saved_step = _UNSAVED

    @property
    def has_unsaved_steps(self) -> bool:
        return self.trainer.step > max(self._saved_step, 0)

    def save(self, after_failure: bool = False, **changes: Any) -> None:
        """Writes a checkpoint in the background. `changes` are fields of result.json."""
        trainer, scoring = self.trainer, self._scoring
        self.losses.settle()
        if self._skipped:
            self._skipped.gather()
            changes["skipped_images"] = dict(self._skipped.files)
        self._recorder.flush()
        if not state.is_finite(self._model):
            raise diverged(f"the weights are not finite after step {trainer.step}")
        snapshot = checkpoint_state.take(trainer, after_failure) if trainer.step > self._saved_step else None
        self._saved_step = trainer.step
        self._recorder.save_checkpoint(
            snapshot,
            step=trainer.step,
            best=scoring.best.best if scoring.best else None,
            evaluations=scoring.evaluation.count if scoring.evaluation else 0,
            seconds={activity: round(seconds, 3) for activity, seconds in trainer.seconds.items()},
            hardware=self._hardware,
            **changes,
        )

    def save_after_failure(self) -> None:
        """Saves the last finished step. Raises instead if training had diverged, as that is then the cause."""
        if not self.has_unsaved_steps or self.losses.has_diverged:
            return
        self.save(after_failure=bool(self.trainer.hooks_to_run))
        with distributed.together():  # the first rank to end takes the others with it
            self._recorder.wait()
        self.say(f"Step {self.trainer.step:,} is saved. Once the error below is mended, the same command goes on.")

    def _save_final_early(self, trainer: Trainer) -> None:
        """Before the last evaluation, which may fail or run out of memory."""
        if trainer.step == trainer.max_iter and (self._scoring.evaluation or self.job.hooks):
            self._recorder.save_final(self._exported, trainer.step)

    def finish(self, reason: str | None) -> None:
        """Saves the run as it ends or pauses. `reason` is that of `StopTraining`, or None after the last step."""
        self.trainer.storage.iter = self.trainer.step - 1  # what is put from here on belongs to the last step
        status = _STATUS.get(reason, "stopped")
        is_over = status in ("finished", "stopped")
        self.losses.settle()
        if is_over:
            if self._precise_bn:
                self._precise_bn.measure()
            self._recorder.save_final(self._exported, self.trainer.step)
        self._recorder.wait()
        if distributed.from_rank_zero(self._recorder.lacks_checkpoint):
            self._saved_step = _UNSAVED
        self.save(status=status, reason=reason if status == "stopped" else None)
        self._recorder.conclude(is_over)
        self._reports.report_checkpoint()
        self.status = status

    def close(self, failed: bool) -> None:
        """Lets the writes that are under way finish, and ends the loggers."""
        self._recorder.close(failed)

    def _exported(self) -> dict[str, Any]:
        with self._weights():
            return state.portable_weights(self._model)
