"""A run's hooks, called in order, with the scalars and the times that are that run's own."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from weakref import proxy

from detectron2.engine import CallbackHook, HookBase
from detectron2.utils.events import EventStorage

from raydet.engine.hooks.base import StepHook
from raydet.engine.trainer import Trainer
from raydet.model.losses.scalars import pending_in, put_later
from raydet.utils import distributed

_OUR_HOOKS = (StepHook, CallbackHook)


class HookList:
    """It knows how far it got after a step, so that a failure can be saved and the rest run on a resume.

    With `has_own_scalars`, what its hooks put is hidden from the other runs that share the trainer.
    """

    def __init__(self, trainer: Trainer, has_own_scalars: bool) -> None:
        self._trainer = trainer
        self._storage = EventStorage() if has_own_scalars else None
        self.hooks: list[HookBase] = []
        self.unfinished: list[HookBase] = []  # those whose `after_step` has yet to finish for the last step
        self.put_so_far: dict[str, tuple[float, bool]] = {}  # by the others before a resume, with smoothing hints
        self.seconds: dict[str, float] = defaultdict(float)  # beside the trainer's

    def register(self, hooks: Iterable[HookBase | None]) -> None:
        """As `TrainerBase.register_hooks`."""
        for hook in filter(None, hooks):
            hook.trainer = proxy(self._trainer)
            self.hooks.append(hook)

    @contextmanager
    def logging_at(self, step: int) -> Iterator[None]:
        """In the block, `trainer.storage` is this run's, and what is put into it belongs to `step`."""
        trainer = self._trainer
        shared = trainer.storage
        iteration = trainer.iter
        trainer.storage = self._storage or shared
        trainer.iter = trainer.storage.iter = step - 1
        try:
            with trainer.storage, trainer.showing(self.hooks):
                yield
        finally:
            trainer.storage = shared
            trainer.iter = shared.iter = iteration

    def take_the_models_scalars(self) -> None:
        """Copies what the model has put in the step that has just ended."""
        if self._storage is None:
            return
        shared = self._trainer.storage
        with self.logging_at(self._trainer.step):
            for name, (value, iteration) in shared.latest().items():
                if iteration == self._storage.iter:
                    self._storage.put_scalar(name, value)
            put_later(pending_in(shared))

    def call(self, method: str) -> None:
        """Calls `before_train`, `after_backward` or `after_train` of each hook that has it."""
        with self.logging_at(self._trainer.iter + 1):
            for hook in self.hooks:
                getattr(hook, method, lambda: None)()

    def before_step(self) -> None:
        """A hook of the user's may fail on one rank alone, so the ranks agree after each."""
        with self.logging_at(self._trainer.step + 1), self._trainer.timed("hooks", self.seconds):
            for hook in self.hooks:
                with nullcontext() if isinstance(hook, _OUR_HOOKS) else distributed.sync_errors():
                    hook.before_step()

    def after_step(self) -> None:
        """Wherever a hook could fail on one rank alone, the ranks agree on it, so that they can still save the step."""
        self.unfinished = list(self.hooks)
        self.finish_the_step()

    def finish_the_step(self) -> None:
        """Calls `after_step` of the `unfinished` hooks."""
        trainer = self._trainer
        with self.logging_at(trainer.step):
            for name, (value, hint) in self.put_so_far.items():
                trainer.storage.put_scalar(name, value, smoothing_hint=hint)
            self.put_so_far = {}
            while self.unfinished:
                hook = self.unfinished[0]
                is_due = isinstance(hook, StepHook) and hook.is_due(trainer.step)
                may_fail = is_due or not isinstance(hook, _OUR_HOOKS)
                activity = getattr(hook, "activity", "hooks")
                # Waiting for a step's losses is waiting for the device, which all the runs share.
                seconds = trainer.seconds if activity == "compute" else self.seconds
                with trainer.timed(activity, seconds), distributed.sync_errors() if may_fail else nullcontext():
                    hook.after_step()
                del self.unfinished[0]

    def total_seconds(self) -> dict[str, float]:
        """By activity, as if the run had trained alone."""
        shared = self._trainer.seconds
        return {activity: shared.get(activity, 0) + self.seconds.get(activity, 0) for activity in shared | self.seconds}

    def restore_seconds(self, total: dict[str, float]) -> None:
        """Makes `total_seconds` give this, whatever the trainer has spent so far."""
        shared = self._trainer.seconds
        self.seconds.update({activity: total.get(activity, 0) - shared.get(activity, 0) for activity in shared | total})
