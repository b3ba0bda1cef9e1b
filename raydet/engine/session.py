"""One worker's part of a training: one trainer, and the runs that watch it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm

from raydet.data import metadata
from raydet.data.datasets import Datasets
from raydet.engine import assembly
from raydet.engine.control import Link
from raydet.engine.hooks import StopTraining
from raydet.engine.hooks.control import ControlHook
from raydet.engine.hooks.ema import EmaHook
from raydet.engine.run import Run, Training
from raydet.engine.smoke_test import smoke_test
from raydet.engine.spec import RunSpec
from raydet.reporting.events import Event
from raydet.store.checkpoints import Checkpoints, step_of
from raydet.store.lock import LeaseLost
from raydet.store.result import Status
from raydet.store.writer import WriteFailed
from raydet.utils import distributed, private


@metadata.lending_names()
def train(spec: RunSpec, datasets: Datasets, device: torch.device, link: Link) -> Status:
    """Trains the run and its companions. Every rank calls this. `running` means that they want other workers."""
    metadata.register(spec.builder.data_metadata, datasets)
    distributed.prepare_agreement()
    waiting = [_after_smoke_test(item, datasets, device, link) for item in (spec, *spec.companions)]
    while True:
        session = Session(waiting, datasets, device, link)
        status = session.train()
        waiting = session.unreached
        if not waiting or status in ("interrupted", "running"):
            return status


def _after_smoke_test(spec: RunSpec, datasets: Datasets, device: torch.device, link: Link) -> RunSpec:
    if not spec.traits.needs_workers:
        return spec
    model = spec.builder.ready_model(spec.weights, device)
    found = smoke_test(spec.job, spec.builder, spec.traits, datasets, model, spec.image_factors)
    for note in found.notes:
        link.send(Event.note(note, is_standing=True))
    return replace(spec, traits=found.traits)


class _Waiting(NamedTuple):
    """A run, and the checkpoint that it resumes from."""

    step: int
    checkpoint: str | None
    spec: RunSpec


class Session(HookBase):
    """One training, which goes on for as long as one of its runs does.

    It begins at the earliest of their checkpoints. A run that was saved later joins when the training gets there.
    """

    def __init__(self, specs: Sequence[RunSpec], datasets: Datasets, device: torch.device, link: Link) -> None:
        self._link = link
        self._waiting = sorted(map(self._with_checkpoint, specs), key=lambda waiting: waiting.step)
        self._runs: list[Run] = []
        self._closing = ExitStack()
        self._has_failed = True  # until it has ended
        first = self._waiting[0].spec
        trainer, self._micro_batches = assembly.build_trainer(first, datasets, device, self._waiting[0].step)
        control = ControlHook(
            link,
            must_save=lambda: any(run.must_save for run in self._runs),
            has_saved=lambda: any(run.has_unreported for run in self._runs),
        )
        decay = first.job.training.ema
        ema = EmaHook(trainer.bare_model, decay) if decay else None
        self._training = Training(trainer, datasets, link, control, ema)
        trainer.register_hooks([*assembly.loader_hooks(first.job, trainer), control, ema, self])

    @property
    def unreached(self) -> list[RunSpec]:
        """The runs whose checkpoints lie beyond the last step that this session began."""
        return [waiting.spec for waiting in self._waiting]

    def _with_checkpoint(self, spec: RunSpec) -> _Waiting:
        newest = Checkpoints(spec.job.folder).newest_sound(self._link.say) if comm.is_main_process() else None
        name = distributed.from_rank_zero(newest)
        return _Waiting(step_of(name) if name else 0, name, spec)

    def train(self) -> Status:
        """Leaves each of its runs saved, and returns the status of the last to end."""
        trainer = self._training.trainer
        first = self._waiting[0]
        steps = first.spec.job.training.steps
        assert steps
        with self._closing:
            self._join(first.step)
            if self._micro_batches and self._micro_batches.is_measured and trainer.step < steps:
                self._micro_batches.measure(self._link.say)
                trainer.on_out_of_memory = self._make_room
            self._link.send(Event("start", trainer.step, trainer.hardware))
            reason = self._run_the_loop(steps)
            statuses = [run.finish(reason) for run in self._runs]
            self._has_failed = False
        return statuses[-1]

    def _join(self, step: int) -> list[Run]:
        """Resumes the runs that were saved at `step`. The very first brings the weights."""
        joined = []
        while self._waiting and self._waiting[0].step == step:
            _, checkpoint, spec = self._waiting.pop(0)
            run = Run(spec, self._training, checkpoint, is_first=not self._runs)
            self._closing.callback(lambda run=run: run.close(self._has_failed))  # type: ignore[misc]
            self._runs.append(run)
            run.resume()
            joined.append(run)
        return joined

    def _run_the_loop(self, steps: int) -> str | None:
        """Returns why it ended early, if it did."""
        trainer = self._training.trainer
        try:
            trainer.train(trainer.step, steps)
        except StopTraining as stop:
            return stop.reason
        except Exception as error:
            is_shared = comm.get_world_size() == 1 or distributed.failed_together(error)
            if is_shared and trainer.is_between_steps and not isinstance(error, WriteFailed | LeaseLost):
                self._runs[0].save_after_failure()
            if isinstance(error, FloatingPointError | AssertionError | ValueError):
                self._runs[0].losses.raise_if_diverged(error)
            raise
        return None

    def _make_room(self) -> None:
        """A step has run out of memory. One worker alone can save the step before it, and take it again."""
        assert self._micro_batches
        self._micro_batches.halve(self._link.say)
        for run in self._runs:
            run.save_last_step()

    def before_train(self) -> None:
        for run in self._runs:
            run.before_train()

    def before_step(self) -> None:
        for run in self._join(self.trainer.step):
            run.before_train()
        for run in list(self._runs):
            try:
                run.hooks.before_step()
            except StopTraining as stop:
                if len(self._runs) == 1:
                    raise
                run.finish(stop.reason)
                self._runs.remove(run)

    def after_backward(self) -> None:
        for run in self._runs:
            run.hooks.call("after_backward")

    def after_step(self) -> None:
        for run in self._runs:  # before any hook has added to them
            run.hooks.take_the_models_scalars()
        for run in self._runs:
            run.after_step()
        private.take_images(self.trainer.storage)  # or they would pile up where no logger takes them

    def after_train(self) -> None:
        for run in self._runs:
            run.hooks.call("after_train")
