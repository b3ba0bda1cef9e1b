"""Everything that a trainer and a run's hooks need to go on exactly as they would have."""

import pickle
from typing import Any, Protocol

import torch
from detectron2.utils import comm

from raydet.engine.hook_list import HookList
from raydet.engine.project.hooks import by_name
from raydet.engine.trainer import Trainer
from raydet.model import state
from raydet.store.weights import deserialise, serialise
from raydet.utils import distributed
from raydet.utils.errors import TrainingError

Snapshot = dict[str, Any]


class Stateful(Protocol):
    """A hook or a step."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


def take(trainer: Trainer, hooks: HookList, is_cut_short: bool = False) -> Snapshot | None:
    """Every rank calls this; rank 0 gets the snapshot. If the hooks were cut short, it says which had finished."""
    model = trainer.bare_model
    parts = _named(trainer, hooks)
    changed = state.changed_since(trainer.attributes_as_built, model)
    ranks = distributed.to_rank_zero({"model": changed, "hooks": _states_of_this_rank(parts)})
    if not comm.is_main_process():
        return None
    shared = {
        "step": trainer.step,
        "model": model.state_dict(),
        "optimizer": trainer.optimizer.state_dict(),
        "scaler": trainer.grad_scaler.state_dict(),
        "opens_own_fp16": trainer.opens_own_fp16,
        "seconds": hooks.total_seconds(),
        "hooks": {name: saved for name, part in parts.items() if _is_shared(part) and (saved := part.state_dict())},
    }
    if is_cut_short:
        hints = trainer.storage.smoothing_hints()
        latest = trainer.storage.latest().items()
        shared["hooks_done"] = [name for name, part in parts.items() if part not in hooks.unfinished]
        shared["put_so_far"] = {
            name: (float(value), hints[name]) for name, (value, at) in latest if at == trainer.step - 1
        }
    return {**state.cpu_copy(shared), "ranks": ranks}


def require_savable(trainer: Trainer, hooks: HookList) -> None:
    """Raises if the state of the step or of a hook could not be read back from a checkpoint."""
    for name, part in _named(trainer, hooks).items():
        _loadable(name, part.state_dict())


def restore_trainer(trainer: Trainer, snapshot: Snapshot) -> None:
    """A rank that the snapshot's run did not have starts as a copy of rank 0."""
    trainer.step = snapshot["step"]
    state.load_weights(trainer.bare_model, snapshot["model"])
    state.load_rank_state(trainer.bare_model, _of_this_rank(snapshot)["model"])
    trainer.schedule.move_to(max(trainer.step - 1, 0))
    _restore_optimizer(trainer.optimizer, snapshot)
    if snapshot.get("opens_own_fp16"):
        trainer.opens_own_fp16 = True
        trainer.scale_gradients()
    if snapshot["scaler"]:
        trainer.grad_scaler.load_state_dict(snapshot["scaler"])


def _restore_optimizer(optimizer: torch.optim.Optimizer, snapshot: Snapshot) -> None:
    # Today's schedule decides the rate, as the run may have been made longer. A trial that took over another's
    # checkpoint keeps all of its own settings.
    settings = [
        dict(group) if snapshot.get("is_taken_over") else {"lr": group["lr"]} for group in optimizer.param_groups
    ]
    optimizer.load_state_dict(snapshot["optimizer"])
    for group, today in zip(optimizer.param_groups, settings, strict=True):
        group.update(today)
    # A fused optimizer walks a parameter and its moments through memory together, whatever their strides say.
    for parameter, moments in optimizer.state.items():
        for name, moment in moments.items():
            if isinstance(moment, torch.Tensor) and moment.ndim > 1 and moment.shape == parameter.shape:
                moments[name] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)


def restore_hooks(trainer: Trainer, hooks: HookList, snapshot: Snapshot, with_the_trainers: bool) -> None:
    """Those of one run, and `with_the_trainers` also the step and the hooks that all the runs share."""
    hooks.restore_seconds(snapshot["seconds"])
    saved = snapshot["hooks"] | _of_this_rank(snapshot)["hooks"]
    parts = _named(trainer, hooks)
    for name, part in parts.items():
        if name in saved and (with_the_trainers or part in hooks.hooks):
            part.load_state_dict(saved[name])
    if "hooks_done" in snapshot:
        done = [parts[name] for name in snapshot["hooks_done"] if name in parts]
        hooks.unfinished = [hook for hook in hooks.hooks if hook not in done]
        hooks.put_so_far = snapshot["put_so_far"]


def _is_shared(part: Stateful) -> bool:
    """Whether its state is saved once, from rank 0, and not for each rank."""
    return getattr(part, "state_is_shared", False)


def _of_this_rank(snapshot: Snapshot) -> dict[str, Any]:
    ranks = snapshot["ranks"]
    rank = comm.get_rank()
    return ranks[rank if rank < len(ranks) else 0]  # type: ignore[no-any-return]


def _named(trainer: Trainer, hooks: HookList) -> dict[str, Stateful]:
    """The step and all the hooks."""
    return by_name([trainer.training_step, *trainer.hooks, *hooks.hooks])


def _states_of_this_rank(parts: dict[str, Stateful]) -> dict[str, Any]:
    states = {}
    for name, part in parts.items():
        if not _is_shared(part) and (saved := part.state_dict()):
            states[name] = _loadable(name, saved)
    return states


def _loadable(name: str, saved: dict[str, Any]) -> dict[str, Any]:
    try:
        return deserialise(serialise(saved))  # type: ignore[no-any-return]
    except (pickle.PickleError, TypeError, AttributeError):
        raise TrainingError(
            f"The state_dict of {name} could not be loaded without running pickled code. "
            "Use tensors, Python numbers, strings, lists and dicts in it."
        ) from None
