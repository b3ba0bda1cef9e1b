"""A project's evaluation hooks: which weights they report, such as a teacher's, and what else they do.

Each calls the trainer's `test`, and raydet takes the place of that.
"""

import copy
import io
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout, suppress
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any
from unittest import mock

from detectron2.evaluation.testing import flatten_results_dict
from torch import nn

from raydet.config.project_trainer import is_own
from raydet.engine.project.attributes import attributes_of
from raydet.engine.project.hooks import SortedHooks, names_in
from raydet.engine.project.instance import ProjectInstance, Tensors
from raydet.job.targets import source_of
from raydet.model import state
from raydet.tasks import TASKS
from raydet.utils import distributed

Scores = dict[str, float]
Call = tuple[int, int]  # an evaluation, and one of its calls of `test`, each by its place
_TESTS_AN_ATTRIBUTE = re.compile(r"\.test\([^,()]+,\s*self\.([\w.]+)")


class _Reached(BaseException):
    """Ends an evaluation at its call of `test`, before it can act on scores that nobody has measured."""


class ProjectEvaluations:
    """Every rank makes it together. `instance.own.reported` says whose scores are the run's."""

    def __init__(self, instance: ProjectInstance) -> None:
        self._instance = instance
        self._theirs = instance.trainer
        self._of_hooks = instance.hooks.evaluations
        self._elsewhere = self._outside_the_hooks(instance.hooks)
        distributed.prepare_ranks_alone()

    def _outside_the_hooks(self, hooks: SortedHooks) -> Callable[[], Any] | None:
        """A way to score that is in no evaluation hook. It says which weights are reported, and is not run for more."""
        theirs = self._theirs
        if hasattr(theirs, "ema_test"):  # the name under which D2Go's heirs score a moving average at the end
            return partial(theirs.ema_test, theirs.cfg, theirs.model)
        for hook in () if hooks.evaluations else hooks.kept:
            if found := _TESTS_AN_ATTRIBUTE.search(source_of(type(hook))):
                return partial(_test_attribute, theirs, hook, found[1])
        return None

    def find_reported(self) -> tuple[Call, bool]:
        """For an instance that is then thrown away: the call whose scores keep their names, such as `bbox/AP`.

        Also whether that call scores another module than the trained one.
        """
        if self._elsewhere:
            return (0, 0), True
        calls: list[tuple[Call, nn.Module]] = []
        reported = []
        for number, evaluate in enumerate(self._of_hooks):

            def test(model: nn.Module, place: int, number: int = number) -> dict[str, Any]:
                calls.append(((number, place), model))
                return {"bbox": {"AP": len(calls) - 1.0}}  # which tells the calls apart

            with self._testing_by(test), redirect_stdout(io.StringIO()), suppress(Exception):
                reported.append(calls[int(evaluate()["bbox"]["AP"])])
        if not calls:
            return self._instance.own.reported, False
        call, model = reported[-1] if reported else calls[0]
        return call, model is not self._instance.model

    @contextmanager
    def scored_weights(self) -> Iterator[None]:
        """For the block, the trained model has the weights that are reported. One rank may enter it alone."""
        model = self._instance.model
        number, place = self._instance.own.reported
        evaluate = self._elsewhere or (self._of_hooks[number] if self._of_hooks else None)
        if not evaluate or (_is_detectron2s(evaluate) and not is_own(type(self._theirs), "test")):
            yield
            return
        trained = _copy_of(model)
        try:
            state.copy_weights(self._weights_at(evaluate, place) or trained, model)
            yield
        finally:
            state.copy_weights(trained, model)

    def _weights_at(self, evaluate: Callable[[], Any], wanted: int) -> Tensors | None:
        """None for a model of another shape, and for one that has not learnt yet."""
        instance = self._instance
        shapes = _shapes(instance.model)
        found: list[Tensors] = []

        def test(model: nn.Module, place: int) -> dict[str, Any]:
            if place < wanted:
                return {"bbox": {"AP": 0.0}}
            alike = (part for part in model.modules() if _shapes(part) == shapes)
            if (tested := next(alike, None)) is not None and not instance.has_learnt_nothing(tested):
                found.append(_copy_of(tested))
            raise _Reached

        attributes = attributes_of(instance)
        before = copy.deepcopy(attributes.save())
        with (
            self._testing_by(test),
            state.keeping_modes(instance.model),
            distributed.each_rank_alone(),
            suppress(_Reached),
        ):
            evaluate()
        attributes.restore(before)  # it may have swapped a moving average in, and had no time to swap it back
        return found[0] if found else None

    def run(self, scores: Scores, score: Callable[[nn.Module], Scores]) -> Scores:
        """Once a step has these `scores`, calls each hook's function for whatever else it does, as to cut the rate.

        `score` measures any other model that it tests. Returns the scores that it has added, such as a student's.
        """
        added: Scores = {}
        for number, evaluate in enumerate(self._of_hooks):

            def test(model: nn.Module, place: int, number: int = number) -> dict[str, Any]:
                if (number, place) == self._instance.own.reported:
                    return nested(scores)
                with state.keeping_modes(model):
                    return nested(score(model))

            if not _is_detectron2s(evaluate):
                with self._testing_by(test):
                    added |= flatten_results_dict(evaluate() or {})
        return {name: float(value) for name, value in added.items() if name not in scores}

    def _testing_by(self, test: Callable[[nn.Module, int], dict[str, Any]]) -> AbstractContextManager[Any]:
        """In the block, `test` gets the model of each call of the trainer's, and the place of that call.

        A `test` that calls another may first put other weights into the model, so the innermost is replaced.
        """
        places = count()

        def stand_in(cfg: Any, model: nn.Module, *arguments: Any, **options: Any) -> dict[str, Any]:
            return test(state.unwrapped(model), next(places))

        owners: list[Any] = [base for base in type(self._theirs).__mro__ if "test" in vars(base)]
        innermost = [base for base in owners if "test" not in names_in(base.test)] or owners[-1:]
        return mock.patch.object(innermost[0], "test", staticmethod(stand_in)) if owners else nullcontext()


def nested(scores: Scores) -> dict[str, Any]:
    """By task, as `DefaultTrainer.test` gives them. With several sets, they are also there under each set's name."""
    tree: dict[str, Any] = {}
    for name, value in scores.items():
        first, _, rest = name.partition("/")
        second, _, score = rest.partition("/")
        if first not in TASKS and second in TASKS:
            tree.setdefault(first, {}).setdefault(second, {})[score] = value
        elif rest:
            tree.setdefault(first, {})[rest] = value
    return tree


def _test_attribute(trainer: Any, hook: Any, path: str) -> Any:
    return trainer.test(trainer.cfg, attrgetter(path)(hook))


def _is_detectron2s(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("detectron2.engine.")


def _copy_of(model: nn.Module) -> Tensors:
    return {name: value.clone() for name, value in model.state_dict().items()}


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in model.state_dict().items()}
