"""Which of a project's hooks are run, and which weights its evaluation hooks would score."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any
from unittest import mock

from detectron2.engine import hooks
from torch import nn

from raydet.engine.project.instance import ProjectInstance, Tensors
from raydet.model import state
from raydet.utils import distributed, private

# By name, since many projects keep a copy of detectron2's file.
_REPLACED = ("IterationTimer", "PeriodicCheckpointer", "BestCheckpointer", "PeriodicWriter", "PreciseBN")


class ProjectHooks:
    """Takes those that raydet's replace out of the project's trainer. Every rank makes it together."""

    def __init__(self, instance: ProjectInstance) -> None:
        self._instance = instance
        theirs = instance.trainer
        listed = private.hooks_of(theirs)
        self._evaluations = [private.eval_function(hook) for hook in listed if _scores_by_test(hook, theirs)]
        self.kept = [hook for hook in listed if not (type(hook).__name__ in _REPLACED or _scores_by_test(hook, theirs))]
        # A hook that follows the evaluation may act on its scores.
        earlier = list(takewhile(lambda hook: not _scores_by_test(hook, theirs), listed))
        self.before_scoring = [hook for hook in self.kept if hook in earlier]
        self.after_scoring = [hook for hook in self.kept if hook not in earlier]
        listed[:] = self.kept
        with distributed.each_rank_alone():  # from now on, one rank can enter this by itself
            pass

    @contextmanager
    def scored_weights(self) -> Iterator[None]:
        """For the block, the model has the weights that the project's script reports, such as its teacher's."""
        model = self._instance.model
        trained = _copy_of(model)
        try:
            state.copy_weights(self._reported(trained), model)
            yield
        finally:
            state.copy_weights(trained, model)

    def _reported(self, trained: Tensors) -> Tensors:
        instance = self._instance
        modes = [(module, module.training) for module in instance.model.modules()]
        with distributed.each_rank_alone():
            tested = [_tested_by(evaluate, instance.trainer) for evaluate in self._evaluations]
        for module, training in modes:
            module.training = training
        shapes = {name: value.shape for name, value in trained.items()}
        for model, weights in filter(None, reversed(tested)):
            is_untrained = model is not instance.model and instance.is_as_built(model)
            if {name: value.shape for name, value in weights.items()} == shapes and not is_untrained:
                return weights
        return trained


def _copy_of(model: nn.Module) -> Tensors:
    return {name: value.clone() for name, value in model.state_dict().items()}


def _scores_by_test(hook: Any, trainer: Any) -> bool:
    """Whether it is an evaluation hook that calls the trainer's `test`, or a method such as `test_with_TTA`."""
    names = _names_in(private.eval_function(hook))
    return any("test" in name.split("_") and hasattr(type(trainer), name) for name in names)


def is_schedule(hook: Any) -> bool:
    """Whether it is detectron2's own hook that steps a scheduler."""
    return type(hook) is hooks.LRScheduler


def _names_in(function: Any) -> tuple[str, ...]:
    return getattr(getattr(function, "__code__", None), "co_names", ())


def _tested_by(evaluate: Callable[[], Any], trainer: Any) -> tuple[nn.Module, Tensors] | None:
    """Calls an evaluation hook's function, to see what it hands to `test`: a model, with the weights it has then.

    None if the function gives that model's scores other names, as it does for a student beside a teacher.
    """
    tested: list[tuple[dict[str, float], nn.Module, Tensors]] = []

    def test(cfg: Any, model: nn.Module, *arguments: Any, **options: Any) -> dict[str, Any]:
        model, scores = state.unwrapped(model), {"AP": 0.0}
        tested.append((scores, model, _copy_of(model)))
        return {"bbox": scores}

    # A `test` that calls another may first put other weights into the model, so the innermost is the one to watch.
    owners = [base for base in type(trainer).__mro__ if "test" in vars(base)]
    innermost = next((base for base in owners if "test" not in _names_in(base.test)), None)  # type: ignore[attr-defined]
    if innermost is None:
        return None
    with (
        mock.patch.object(innermost, "test", staticmethod(test)),
        mock.patch.dict(vars(trainer)),
        suppress(KeyError),  # it has looked for a score that the stand-in lacks
    ):
        if results := evaluate():
            tested = [entry for entry in tested if results.get("bbox") is entry[0]]
    return tested[-1][1:] if tested else None
