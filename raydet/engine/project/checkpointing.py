"""The part of a checkpoint that is a project's trainer's own, such as a teacher or a counter.

Its script saves some of that at most, as it is seldom interrupted. raydet pauses and restarts runs, so it saves
whatever it can find.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from detectron2.engine import HookBase
from torch.optim.lr_scheduler import LRScheduler

from raydet.config.project_trainer import is_own
from raydet.engine.project.attributes import attributes_of, parts_of
from raydet.engine.project.hooks import is_schedule
from raydet.engine.project.instance import ProjectInstance
from raydet.engine.project.plain_values import as_plain, restored
from raydet.model.schedule import Schedule
from raydet.utils import private
from raydet.utils.errors import InputError, TrainingError


class ProjectState(HookBase):
    """As under the project's script, all workers get rank 0's state back. Make it before the first step."""

    state_is_shared = True

    def __init__(self, instance: ProjectInstance) -> None:
        self._instance = instance
        parts = parts_of(instance)
        self._attributes = attributes_of(instance)
        self.has_unused_gradients = False  # as a step leaves that accumulates them over several
        self._with_state = {
            name: part for name, part in parts.items() if is_own(type(part), "state_dict") and not is_schedule(part)
        }
        self._schedule = [instance.steps, self._rates()]  # a run may be made longer, and a trial given another rate
        self._saved: dict[str, Any] = {}

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._instance.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        with self._only_their_own():
            declared = {name: _declared_by(name, part) for name, part in self._with_state.items()}
        return {
            "declared": declared,
            "attributes": self._attributes.save(),
            "schedule": self._schedule,
            "rates": self._rates(),
            "batches": self._instance.feed.drawn,
            "optimizer": type(self._instance.optimizer).__name__,
            "layers": self._layers(),
        }

    def _layers(self) -> dict[str, Any]:
        """A hook may have frozen or thawed some once, and will not do so again."""
        model = self._instance.model
        parameters = dict(model.named_parameters())
        return {
            "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
            "evaluating": [name for name, module in model.named_modules() if not module.training],
            "gradients": {name: own.grad for name, own in parameters.items()} if self.has_unused_gradients else {},
        }

    def _restore_layers(self, saved: dict[str, Any]) -> None:
        model = self._instance.model
        frozen, evaluating = set(saved["frozen"]), set(saved["evaluating"])
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in frozen)
            if (gradient := saved["gradients"].get(name)) is not None:
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
        for name, module in model.named_modules():
            module.training = name not in evaluating
        self.has_unused_gradients = bool(saved["gradients"])

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Gives back what the project's `state_dict` methods gave, at the moment when its script would."""
        self._saved = saved
        if saved["optimizer"] != type(self._instance.optimizer).__name__:
            raise InputError(
                f"Your trainer has changed to {saved['optimizer']} in the middle of the run, and cannot be resumed "
                "with that.\nStart a run of another `name`, with model.weights set to this one's folder."
            )
        with self._only_their_own():
            for name, part in self._with_state.items():
                if saved["declared"].get(name):
                    part.load_state_dict(restored(saved["declared"][name]))

    def restore(self, step: int) -> None:
        """Gives back the rest. It follows the project's `before_train`, which may make some of that anew."""
        saved, self._saved = self._saved, {}
        instance = self._instance
        instance.feed.drawn = saved.get("batches", step)
        if saved:
            self._restore_layers(saved["layers"])
        is_same_schedule = saved.get("schedule") == self._schedule
        self._attributes.restore(saved.get("attributes", {}), with_schedulers=is_same_schedule)
        if is_same_schedule:
            for group, rate in zip(instance.optimizer.param_groups, saved["rates"], strict=True):
                group["lr"] = rate
        elif step and isinstance(scheduler := getattr(instance.trainer, "scheduler", None), LRScheduler):
            Schedule(scheduler, instance.optimizer).move_to(step)

    @contextmanager
    def _only_their_own(self) -> Iterator[None]:
        """A trainer's `state_dict` also asks its optimizer and its hooks, which are saved by themselves."""
        instance = self._instance
        with (
            mock.patch.multiple(instance.optimizer, state_dict=dict, load_state_dict=lambda saved: None),
            private.with_hooks(instance.trainer, []),
        ):
            yield


def _declared_by(name: str, part: Any) -> Any:
    try:
        return as_plain(part.state_dict())
    except TypeError as error:
        raise TrainingError(
            f"The state_dict of your {name} could not be loaded without running pickled code ({error}). "
            "Use tensors, arrays, numbers, strings, lists and dicts in it."
        ) from None
