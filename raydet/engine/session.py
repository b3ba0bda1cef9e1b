"""One worker's part of a training: builds the trainer, runs its loop, and deals with how that ends."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from detectron2.engine import CallbackHook
from detectron2.utils import comm

from raydet.config.build import ready_model
from raydet.data import metadata
from raydet.data.datasets import Datasets
from raydet.engine import assembly
from raydet.engine.control import Link
from raydet.engine.hooks import StopTraining
from raydet.engine.run import Run
from raydet.engine.scoring import Evaluators
from raydet.engine.sharing import FinishedStep, FollowerLink, Shadow
from raydet.engine.smoke_test import smoke_test
from raydet.engine.spec import RunSpec
from raydet.engine.trainer import Trainer
from raydet.reporting.events import Event
from raydet.store.checkpoints import Checkpoints, step_of
from raydet.store.lock import LeaseLost
from raydet.store.result import Status
from raydet.store.writer import WriteFailed
from raydet.utils import distributed

_CAUGHT_UP = "caught up"  # with another run that shares this training, and was saved at a later step


def train(spec: RunSpec, datasets: Datasets, device: torch.device, link: Link) -> Status:
    """Every rank calls this. `running` means that the run is saved and wants other workers.

    The spec's companions share its training. Those that were saved at an earlier step first catch up with the others.
    """
    metadata.register(spec.builder.data_metadata, datasets)
    distributed.prepare_agreement()
    waiting = [_tried_out(item, datasets, device, link) for item in (spec, *spec.companions)]
    while True:
        steps = _saved_steps(waiting)
        behind = [item for item, step in zip(waiting, steps, strict=True) if step == min(steps)]
        session = Session(behind, datasets, device, link, min(set(steps) - {min(steps)}, default=None))
        reason = session.run()
        over = [run.job.name for run in session.runs if run.status in ("finished", "stopped")]
        waiting = [item for item in waiting if item.builder.job.name not in over]
        if not waiting or reason in ("interrupted", "regroup"):
            return session.runs[0].status


def _tried_out(spec: RunSpec, datasets: Datasets, device: torch.device, link: Link) -> RunSpec:
    if not spec.builder.traits.needs_workers:
        return spec
    found = smoke_test(spec.builder, datasets, ready_model(spec.builder, spec.weights, device))
    for note in found.notes:
        link.send(Event.note(note))
    return replace(spec, builder=spec.builder.with_traits(found.traits))


def _saved_steps(specs: Sequence[RunSpec]) -> list[int]:
    """All that matters is how they differ, so one run alone need not look."""
    if len(specs) == 1:
        return [0]
    names = []
    if comm.is_main_process():
        names = [Checkpoints(spec.builder.job.folder).newest_sound(lambda warning: None) for spec in specs]
    return [step_of(name) if name else 0 for name in distributed.from_rank_zero(names)]


class Session:
    """One trainer. The first spec's run leads, and the others follow it until it ends or reaches `pause_at`."""

    def __init__(
        self,
        specs: Sequence[RunSpec],
        datasets: Datasets,
        device: torch.device,
        link: Link,
        pause_at: int | None = None,
    ) -> None:
        self._datasets, self._link, self._pause_at = datasets, link, pause_at
        self.trainer, self._pieces, self._hardware = assembly.build_trainer(specs[0], datasets, device)
        self.trainer.register_hooks(assembly.loader_hooks(specs[0].builder.job, self.trainer))
        if len(specs) > 1:
            self.trainer.register_hooks([CallbackHook(after_step=self._note_the_step)])
        evaluators: Evaluators = {}
        self._leader = Run(specs[0], datasets, self.trainer, link, self._hardware, evaluators)
        self._reason: str | None = None
        self._seconds_before: dict[str, float] | None = None  # until a step is under way
        self._step: FinishedStep | None = None
        quiet = FollowerLink(link, is_stopped=lambda: self._reason == "scheduler")
        self._followers = [
            Run(spec, datasets, Shadow(self.trainer), quiet, self._hardware, evaluators) for spec in specs[1:]
        ]
        self.runs = [self._leader, *self._followers]
        if self._followers or pause_at:
            following = {"before_step": self._before_step, "after_step": self._after_step}
            self.trainer.register_hooks([CallbackHook(before_train=self._before_train, **following)])

    def run(self) -> str | None:
        """Trains, and leaves each run saved. Returns why the leader ended early, if it did."""
        trainer, steps = self.trainer, self._leader.job.training.steps
        assert steps
        for run in self.runs:
            run.resume()
        if self._pieces.is_measured and trainer.step < steps:
            self._pieces.measure(self._datasets.train, self._leader.say)
            trainer.on_out_of_memory = self._make_room
        self._link.send(Event("start", trainer.step, self._hardware))
        failed = True
        with ExitStack() as stack:
            for run in self.runs:
                stack.callback(lambda run=run: run.close(failed))  # type: ignore[misc]
            self._reason = self._train(steps)
            self._finish()
            failed = False
        return self._reason

    def _train(self, steps: int) -> str | None:
        try:
            self.trainer.train(self.trainer.step, steps)
        except StopTraining as stop:
            return stop.reason
        except Exception as error:
            self.trainer.storage.iter = self.trainer.step - 1
            is_shared = comm.get_world_size() == 1 or distributed.failed_together(error)
            if is_shared and self.trainer.is_between_steps and not isinstance(error, WriteFailed | LeaseLost):
                self._leader.save_after_failure()
            if isinstance(error, FloatingPointError | AssertionError | ValueError):
                self._leader.losses.raise_if_diverged(error)
            raise
        return None

    def _finish(self) -> None:
        """The end, an order and a scheduler's verdict hold for all the runs. After any other, the followers pause."""
        if self._reason == "scheduler":
            self._let_followers_decide()
        for follower in self._followers:
            follower.finish(self._reason if self._reason in (None, "interrupted") else "regroup")
        self._leader.finish("regroup" if self._reason == _CAUGHT_UP else self._reason)

    def _make_room(self) -> None:
        """A step has run out of memory. One worker alone can save the step before it, and take it again."""
        self._pieces.halve(self._leader.say)
        if self._leader.has_unsaved_steps:
            self.trainer.storage.iter = self.trainer.step - 1
            self._leader.save()
            self.trainer.storage.iter = self.trainer.step

    def _before_train(self, trainer: Trainer) -> None:
        for follower in self._followers:
            follower.trainer.before_train()

    def _before_step(self, trainer: Trainer) -> None:
        self._let_followers_decide()
        if trainer.step == self._pause_at:
            raise StopTraining(_CAUGHT_UP)
        self._seconds_before = dict(trainer.seconds)

    def _let_followers_decide(self) -> None:
        for follower in list(self._followers):
            try:
                follower.trainer.before_step()
            except StopTraining as stop:
                follower.finish(stop.reason)
                self._followers.remove(follower)

    def _note_the_step(self, trainer: Trainer) -> None:
        if self._seconds_before is not None:
            self._step = FinishedStep(trainer, self._seconds_before)

    def _after_step(self, trainer: Trainer) -> None:
        if self._step is None:  # the leader is finishing the hooks of the step that it resumed from
            return
        for follower in self._followers:
            assert isinstance(follower.trainer, Shadow)
            follower.trainer.follow(self._step)
