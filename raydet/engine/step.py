"""The `Step` seam: how a batch becomes gradients."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from raydet.data.loader import Sample
from raydet.job import targets
from raydet.job.schema import Target
from raydet.model import state
from raydet.utils.errors import InputError, some
from raydet.utils.seeds import seeded

Losses = dict[str, torch.Tensor]
Backward = Callable[[torch.Tensor], None]


class Step:
    """detectron2's step: the sum of the model's losses. Derive from it, and name your class in `training.step`.

    raydet does the rest of an update: mixed precision, gradient accumulation, the mean over the workers, clipping and
    the optimizer. So a step is called once for each micro-batch, and never zeroes or applies gradients itself.
    """

    state_is_shared = False  # whether all workers have the same state, so that only rank 0's is saved

    def setup(self, model: nn.Module) -> None:
        """Called once on each worker, with the model on its device. On a resume, `load_state_dict` follows."""

    def forward(self, model: nn.Module, batch: list[Sample]) -> Losses:
        """The losses by name, which are logged, and whose sum is minimised.

        Args:
            model: The model itself, in training mode and with no DDP wrapper around it.
            batch: One micro-batch of what the mapper gives.
        """
        return model_losses(model, batch)

    def forward_backward(self, model: nn.Module, batch: list[Sample], backward: Backward) -> Losses:
        """Leaves the batch's gradients in the model, and returns the losses to log.

        Override this in place of `forward` to take several passes, or to log losses other than those minimised.

        Args:
            model: As for `forward`.
            batch: As for `forward`.
            backward: Call it with a loss, in place of `loss.backward()`. It may be called several times.
        """
        losses = self.forward(model, batch)
        backward(sum(losses.values()))  # type: ignore[arg-type]
        return losses

    def state_dict(self) -> dict[str, Any]:
        """What each worker must get back on a resume: tensors, numbers, strings, lists and dicts."""
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Takes back what `state_dict` gave."""


def model_losses(model: nn.Module, batch: list[Sample]) -> Losses:
    """One forward pass in training mode. A model that returns a bare tensor has one loss, named `loss`."""
    losses = model(batch)
    return {"loss": losses} if isinstance(losses, torch.Tensor) else losses


def backward_pass(loss: torch.Tensor) -> None:
    """`loss.backward()`, outside the autocast that a step runs in."""
    with torch.autocast(loss.device.type, enabled=False):
        loss.backward()
    torch.clear_autocast_cache()  # the step may change the weights before its next pass


def build_step(target: Target | None, cfg: Any, model: nn.Module, seed: int) -> Step:
    """The step that `training.step` names, or else the plain one. What its set-up draws depends on `seed` alone."""
    if target is None:
        return Step()
    with seeded(seed, state.device_of(model)):
        step = targets.call(target, cfg=cfg)
        if not isinstance(step, Step):
            raise InputError(f"training.step: '{target.target}' does not give a raydet.Step. Derive it from that.")
        names = set(model.state_dict())
        with targets.blame(f"training.step: the setup of '{target.target}' failed"):
            step.setup(model)
    if changed := sorted(names ^ set(model.state_dict())):
        raise InputError(
            f"training.step: the setup of '{target.target}' changes the model's weights ({some(changed)}), and a run "
            "is opened without its step.\nKeep a teacher in the step, and a layer that learns in the model's own class."
        )
    return step


def require_a_sound_step(losses: object, model: nn.Module, backward_calls: int) -> None:
    """Refuses a step that returned no named `losses`, or that did not leave gradients in `model` by `backward`."""
    values = losses.values() if isinstance(losses, Mapping) else ()
    if not values or not all(map(_is_one_number, values)):
        raise InputError("training.step must return its losses as a dict of tensors, each with one value.")
    if not backward_calls:
        raise InputError("training.step must call the `backward` that it is given, in place of loss.backward().")
    if all(parameter.grad is None for parameter in model.parameters()):
        raise InputError("training.step left the model with no gradient. Return losses that are not detached.")


def _is_one_number(loss: object) -> bool:
    return loss.numel() == 1 if isinstance(loss, torch.Tensor) else isinstance(loss, int | float)


@contextmanager
def undone_on_failure(step: Step) -> Iterator[None]:
    """If the block fails, the step gets back the state that it had."""
    before = copy.deepcopy(step.state_dict())
    try:
        yield
    except BaseException:
        if before:
            step.load_state_dict(before)
        raise
