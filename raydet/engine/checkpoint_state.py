"""Everything that a trainer needs to go on exactly as it would have."""

import pickle
from collections import Counter
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm

from raydet.engine.trainer import Trainer
from raydet.model import state
from raydet.store.weights import deserialise, serialise
from raydet.utils import distributed
from raydet.utils.errors import TrainingError


def take(trainer: Trainer, after_failure: bool = False) -> dict[str, Any] | None:
    """Every rank calls this; rank 0 gets the snapshot. After a failure, it says which hooks had finished the step."""
    model = state.unwrapped(trainer.model)
    changed = state.changed_since(trainer.attributes_as_built, model)
    ranks = distributed.to_rank_zero({"model": changed, "hooks": hook_states(trainer, shared=False)})
    if not comm.is_main_process():
        return None
    shared = {
        "step": trainer.step,
        "model": model.state_dict(),
        "optimizer": trainer.optimizer.state_dict(),
        "scaler": trainer.grad_scaler.state_dict(),
        "opens_own_fp16": trainer.opens_own_fp16,
        "seconds": dict(trainer.seconds),
    }
    if after_failure:
        latest, hints = trainer.storage.latest().items(), trainer.storage.smoothing_hints()
        shared["hooks_done"] = [
            name for name, hook in _named_hooks(trainer).items() if hook not in trainer.hooks_to_run
        ]
        shared["put_so_far"] = {
            name: (float(value), hints[name]) for name, (value, at) in latest if at == trainer.step - 1
        }
    return {**state.cpu_copy(shared), "hooks": hook_states(trainer, shared=True), "ranks": ranks}


def restore(trainer: Trainer, snapshot: dict[str, Any]) -> None:
    """A rank that the snapshot's run did not have starts as a copy of rank 0."""
    model = state.unwrapped(trainer.model)
    trainer.step = snapshot["step"]
    state.load_weights(model, snapshot["model"])
    state.load_rank_state(model, _of_this_rank(snapshot)["model"])
    trainer.schedule.move_to(max(trainer.step - 1, 0))
    # Today's schedule decides the rate, as the run may have been made longer. A trial that took over another's
    # checkpoint keeps all of its own settings.
    settings = [
        dict(group) if snapshot.get("is_taken_over") else {"lr": group["lr"]}
        for group in trainer.optimizer.param_groups
    ]
    trainer.optimizer.load_state_dict(snapshot["optimizer"])
    for group, today in zip(trainer.optimizer.param_groups, settings, strict=True):
        group.update(today)
    # A fused optimizer walks a parameter and its moments through memory together, whatever their strides say.
    for parameter, moments in trainer.optimizer.state.items():
        for name, moment in moments.items():
            if isinstance(moment, torch.Tensor) and moment.ndim > 1 and moment.shape == parameter.shape:
                moments[name] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)
    if snapshot.get("opens_own_fp16"):
        trainer.opens_own_fp16 = True
        trainer.scale_gradients()
    if snapshot["scaler"]:
        trainer.grad_scaler.load_state_dict(snapshot["scaler"])
    restore_hooks(trainer, snapshot)


def _of_this_rank(snapshot: dict[str, Any]) -> dict[str, Any]:
    ranks, rank = snapshot["ranks"], comm.get_rank()
    return ranks[rank if rank < len(ranks) else 0]  # type: ignore[no-any-return]


def restore_hooks(trainer: Trainer, snapshot: dict[str, Any]) -> None:
    """The part of `restore` that leaves the model and the optimizer alone."""
    trainer.seconds.update(snapshot["seconds"])
    saved = snapshot["hooks"] | _of_this_rank(snapshot)["hooks"]
    for name, hook in _named_hooks(trainer).items():
        if name in saved:
            hook.load_state_dict(saved[name])
    if "hooks_done" in snapshot:
        trainer.hooks_to_run = [
            hook for name, hook in _named_hooks(trainer).items() if name not in snapshot["hooks_done"]
        ]
        trainer.put_so_far = snapshot["put_so_far"]


def _named_hooks(trainer: Trainer) -> dict[str, HookBase]:
    """Two hooks of one class are told apart by their order."""
    seen: Counter[str] = Counter()
    named = {}
    for hook in trainer.hooks:
        kind = type(hook).__qualname__
        seen[kind] += 1
        named[f"{kind}#{seen[kind]}"] = hook
    return named


def hook_states(trainer: Trainer, shared: bool) -> dict[str, Any]:
    """Those that are saved once, from rank 0, or those that are saved for each rank."""
    states = {}
    for name, hook in _named_hooks(trainer).items():
        if getattr(hook, "state_is_shared", False) == shared and (saved := hook.state_dict()):
            states[name] = state.cpu_copy(saved) if shared else _loadable(name, saved)
    return states


def _loadable(name: str, saved: Any) -> Any:
    try:
        return deserialise(serialise(saved))
    except (pickle.PickleError, TypeError, AttributeError):
        raise TrainingError(
            f"The state_dict of the hook {name} could not be loaded without running pickled code. "
            "Use tensors, Python numbers, strings, lists and dicts in it."
        ) from None
