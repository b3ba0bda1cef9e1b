"""A project's trainer takes the steps, and raydet's hooks are called around each."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from statistics import fmean
from typing import Any
from unittest import mock

import torch
from detectron2.engine import CallbackHook, HookBase, TrainerBase
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, get_event_storage
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from raydet.data.loader import TrainLoader, input_size
from raydet.engine.hooks.base import StopTraining
from raydet.engine.project.checkpointing import ProjectState
from raydet.engine.project.evaluations import ProjectEvaluations, Scores, nested
from raydet.engine.project.instance import ProjectInstance
from raydet.engine.project.loader import DataGuard, OwnLoader
from raydet.engine.trainer import Trainer
from raydet.job.metrics import is_named_as_a_loss
from raydet.job.schema import MAX_STEPS
from raydet.model import state
from raydet.model.speed import gpu
from raydet.utils import distributed, private
from raydet.utils.errors import InputError

_NOT_A_LOOP = (
    "model.trainer: its train() is a loop that raydet cannot pause, score or resume.\n"
    "Count self.iter up from self.start_iter, and call self.before_step() and self.after_step() around each step.\n"
    "Or, to train without what is written in it, set `model.waive: [train]`."
)


class ProjectLoop(Trainer):
    """The project's own `train` is the loop. Unless the project has its own step too, that calls raydet's.

    `settings` are those of `Trainer`.
    """

    def __init__(
        self, instance: ProjectInstance, data_loader: TrainLoader | OwnLoader, guard: DataGuard, **settings: Any
    ) -> None:
        self._guard = guard
        self._instance = instance
        self._theirs = theirs = instance.trainer
        self._has_own_step = instance.own.step
        super().__init__(instance.model, instance.optimizer, None, data_loader, **settings)  # their hook sets the rate
        self.scheduler = getattr(theirs, "scheduler", None)
        self._evaluations = ProjectEvaluations(instance)
        self._has_exited = False
        self._state = ProjectState(instance)
        self.register_hooks([self._state])
        self._has_begun = False
        self._in_the_step = ExitStack()
        self._lr = 0.0
        self._scored_step = -1
        self._is_a_dry_run = False
        self.first_inputs: Any = None  # of the model, in the project's own step
        self._lacks_ddp = self._has_own_step and comm.get_world_size() > 1 and not _has_ddp(instance.wrapped_model)

    def _for_training(self, model: nn.Module) -> nn.Module:
        """Its layers stay in the modes that the project's `__init__` gave them."""
        wrapped = self._instance.wrapped_model
        return wrapped if self._has_own_step or _has_ddp(wrapped) else self._with_ddp(model)

    @property
    def lr(self) -> float:
        return self._lr  # the project's scheduler has moved on by the time that it is logged

    def put_logged(self, scalars: dict[str, float]) -> None:
        """The project's code puts these names too, and detectron2 insists on one smoothing hint for each."""
        hints = self.storage.smoothing_hints()
        for name, value in scalars.items():
            self.storage.put_scalar(name, value, smoothing_hint=hints.get(name, name != "lr"))

    def scored_weights(self) -> AbstractContextManager[object]:
        return self._evaluations.scored_weights()

    def hooks_after_scoring(self, scores: Callable[[], Scores], score: Callable[[nn.Module], Scores]) -> list[HookBase]:
        return [CallbackHook(after_step=lambda _: self._after_scoring(scores(), score))]

    def try_a_step(self, steps: int) -> set[str]:
        """For a dry run: takes the first of so many steps, and returns the names of the scalars that it puts."""
        self._is_a_dry_run = True
        self.register_hooks([CallbackHook(before_train=lambda _: self.start_loading())])
        try:
            self.train(0, steps)
        except StopTraining:
            return set(self.storage.histories())
        raise InputError(_NOT_A_LOOP)

    def train(self, start_iter: int, max_iter: int) -> None:
        theirs = self._theirs
        self.iter = self.start_iter = theirs.iter = theirs.start_iter = start_iter
        self.max_iter = theirs.max_iter = max_iter
        wrappers = {
            "before_train": self._their_before_train,
            "before_step": self._their_before_step,
            "after_step": self._their_after_step,
            "after_train": self._their_after_train,
        }
        for name, wrapper in wrappers.items():
            setattr(theirs, name, partial(wrapper, getattr(theirs, name, lambda: None)))
        if not self._has_own_step:
            theirs.run_step = self.run_step
        with (
            torch.jit.optimized_execution(False),  # as in `Trainer.train`
            EventStorage(start_iter) as theirs.storage,
            register_optimizer_step_pre_hook(self._before_an_update),
        ):
            try:
                self._their_train()
                if self._has_yet_to_step:
                    raise InputError(_NOT_A_LOOP)
            finally:
                self._in_the_step.close()
                self.iter = self.step
                if self._has_begun:
                    self.after_train()
        if self.step < max_iter:
            raise StopTraining

    @property
    def _has_yet_to_step(self) -> bool:
        return bool(self.step == self.start_iter < self.max_iter)

    def _their_train(self) -> None:
        theirs = self._theirs
        is_own = "train" in self._instance.project.loop_methods
        train = theirs.train if is_own else partial(TrainerBase.train, theirs)
        if {"start_iter", "max_iter"} <= inspect.signature(train).parameters.keys():
            train(self.start_iter, self.max_iter)
        else:
            train()
        self._begin()  # where no step is left to take

    def start_loading(self) -> None:
        feed = self._instance.feed
        if not self._has_own_step:
            super().start_loading()
        elif isinstance(self.data_loader, TrainLoader):
            feed.source = self.data_loader.batches(range(feed.drawn + 1, MAX_STEPS))

    def after_train(self) -> None:
        self._instance.feed.source = iter(())  # ends the loader's processes
        super().after_train()

    def _begin(self) -> None:
        if not self._has_begun:
            self.storage = get_event_storage()
            self._has_begun = True
            self._state.restore(self.step)
            for parameter in self._instance.optimised() if self._lacks_ddp else ():
                torch.distributed.broadcast(parameter.data, 0)  # as DDP begins
            self._lr = super().lr
            self.before_train()

    def _their_before_train(self, theirs: Callable[[], None]) -> None:
        theirs()
        self._begin()

    def _their_after_train(self, theirs: Callable[[], None]) -> None:
        """Not at a pause, since it may change the weights, and those are then saved to go on from."""
        if self.step == self.max_iter:
            theirs()

    def _their_before_step(self, theirs: Callable[[], None]) -> None:
        self._begin()
        if self._theirs.iter != self.step:
            raise InputError(_NOT_A_LOOP)
        if self._instance.own.hooks and any(distributed.from_all_ranks(self._has_exited)):
            raise StopTraining
        self.iter = self.step
        self.before_step()
        with self.timed("hooks"):
            theirs()
        self.optimizer = self._instance.optimizer  # which its hooks may replace
        self._lr = super().lr
        if self._has_own_step:
            self.is_between_steps = False
            self._state.has_unused_gradients = True
            self._in_the_step.enter_context(self.timed("compute"))
            # Not on the model itself, which the step may copy.
            self._in_the_step.enter_context(register_module_forward_pre_hook(self._before_forward))
            if self._lacks_ddp:
                self._in_the_step.enter_context(_averaging_gradients(self._instance.optimised))

    def _their_after_step(self, theirs: Callable[[], None]) -> None:
        self._in_the_step.close()
        if self._is_a_dry_run:
            raise StopTraining
        self.is_between_steps = False
        self.step = self.iter + 1
        if self._has_own_step:
            self.losses = self._logged_losses()
        elif self._instance.own.hooks:
            self._put_losses()
        with (
            self.timed("hooks"),
            private.with_hooks(self._theirs, self._instance.hooks.before_scoring),
            self._may_exit(),
        ):
            theirs()
        self.is_between_steps = True
        self.after_step()

    @contextmanager
    def _may_exit(self) -> Iterator[None]:
        """A hook may stop early by `sys.exit()`. The run then ends in order, before the next step."""
        try:
            yield
        except SystemExit as wish:
            if wish.code or not self._instance.own.hooks:
                raise
            self._has_exited = True

    def _after_scoring(self, scores: Scores, score: Callable[[nn.Module], Scores]) -> None:
        """Once for a step, however many runs share the training."""
        if self._scored_step == self.step:
            return
        self._scored_step = self.step
        self._theirs.iter = self.step - 1  # which it is not yet, if a resumed run finishes its last step's hooks
        with self._may_exit():
            if scores:
                private.set_eval_results(self._theirs, nested(scores))
                self.storage.put_scalars(**self._evaluations.run(scores, score), smoothing_hint=False)
            for hook in self._instance.hooks.after_scoring:
                hook.after_step()

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if module is not self.bare_model:
            return
        if self.first_inputs is None and self._is_a_dry_run:
            self.first_inputs = inputs
        self.input_size = input_size(inputs)
        if torch.is_grad_enabled():
            self._guard.require_unscored(inputs)

    def _before_an_update(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        """The job's clipping, which a project's own step knows nothing of."""
        if not self._has_own_step:
            return
        if self.is_between_steps:
            if self._has_yet_to_step:
                raise InputError(_NOT_A_LOOP)
            return
        if optimizer is self.optimizer:
            self._lr = super().lr
            self._state.has_unused_gradients = False
            gpu.start_momentum(optimizer)
            if self._clip_norm:
                scale = float(getattr(optimizer, "grad_scale", None) or 1)  # a fused optimizer unscales by itself
                nn.utils.clip_grad_norm_(self._parameters, self._clip_norm * scale, self._clip_norm_type)

    def _put_losses(self) -> None:
        """At every step, as detectron2's step does, since the project's hooks may read them."""
        ranks = distributed.from_all_ranks({name: float(loss) for name, loss in self.losses.items()})
        means = {name: fmean(losses.get(name, 0) for losses in ranks) for name in ranks[0]}
        self.storage.put_scalars(**{"total_loss": sum(means.values())} | means)

    def _logged_losses(self) -> dict[str, torch.Tensor]:
        """What the step has put as such, which it does on rank 0 alone."""
        latest = self.storage.latest().items()
        losses = {name: value for name, (value, at) in latest if at == self.iter and is_named_as_a_loss(name)}
        losses = distributed.from_rank_zero(losses)
        if not all(map(math.isfinite, losses.values())) and state.is_finite(self.bare_model):
            return {}  # the step has skipped this batch
        return {name: torch.tensor(value) for name, value in losses.items()}


@contextmanager
def _averaging_gradients(parameters: Callable[[], list[nn.Parameter]]) -> Iterator[None]:
    """In the block, each backward pass ends with the mean over the workers, as it does under DDP."""
    backward = torch.Tensor.backward

    def backward_and_average(loss: torch.Tensor, *arguments: Any, **options: Any) -> None:
        backward(loss, *arguments, **options)
        distributed.average_gradients(parameters())

    with mock.patch.object(torch.Tensor, "backward", backward_and_average):
        yield


def _has_ddp(model: nn.Module) -> bool:
    return any(isinstance(module, DistributedDataParallel) for module in model.modules())
