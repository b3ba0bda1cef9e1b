"""Finds the weights that a project's script reports, such as a teacher's, by watching its evaluation hooks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

from torch import nn

from raydet.engine.project.hooks import names_in
from raydet.engine.project.instance import ProjectInstance, Tensors
from raydet.model import state
from raydet.utils import distributed

Evaluate = Callable[[], Any]  # what an evaluation hook calls


@contextmanager
def scored_weights(instance: ProjectInstance, evaluations: Sequence[Evaluate]) -> Iterator[None]:
    """For the block, the trained model has them. One rank may enter it alone, after `prepare_ranks_alone`."""
    trained = _copy_of(instance.model)
    try:
        state.copy_weights(_reported(instance, evaluations) or trained, instance.model)
        yield
    finally:
        state.copy_weights(trained, instance.model)


def _reported(instance: ProjectInstance, evaluations: Sequence[Evaluate]) -> Tensors | None:
    """Those of the last evaluation that scores a model of the trained one's shape, and one that has learnt."""
    modes = [(module, module.training) for module in instance.model.modules()]
    with distributed.each_rank_alone():
        tested = [_tested_by(evaluate, instance.trainer) for evaluate in evaluations]
    for module, training in modes:
        module.training = training
    for model, weights in filter(None, reversed(tested)):
        is_untrained = model is not instance.model and instance.is_as_built(model)
        if _shapes(weights) == _shapes(instance.model.state_dict()) and not is_untrained:
            return weights
    return None


def _tested_by(evaluate: Evaluate, trainer: Any) -> tuple[nn.Module, Tensors] | None:
    """What it hands to `test`: a model, with the weights that this has then. Nothing is really scored.

    None if it gives that model's scores other names, as it does for a student beside a teacher.
    """
    tested: list[tuple[dict[str, float], nn.Module, Tensors]] = []

    def test(cfg: Any, model: nn.Module, *arguments: Any, **options: Any) -> dict[str, Any]:
        model, scores = state.unwrapped(model), {"AP": 0.0}
        tested.append((scores, model, _copy_of(model)))
        return {"bbox": scores}

    # A `test` that calls another may first put other weights into the model, so the innermost is the one to watch.
    owners: list[Any] = [base for base in type(trainer).__mro__ if "test" in vars(base)]
    innermost = next((base for base in owners if "test" not in names_in(base.test)), None)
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


def _copy_of(model: nn.Module) -> Tensors:
    return {name: value.clone() for name, value in model.state_dict().items()}


def _shapes(weights: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in weights.items()}
