"""Which of a project's hooks are run, and when."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from detectron2.engine import hooks

from raydet.utils import private

# By name, since many projects keep a copy of detectron2's file.
_REPLACED = ("IterationTimer", "PeriodicCheckpointer", "BestCheckpointer", "PeriodicWriter", "PreciseBN")


@dataclass
class SortedHooks:
    """A trainer's hooks, less those whose work raydet's do."""

    before_scoring: list[Any] = field(default_factory=list)
    after_scoring: list[Any] = field(default_factory=list)  # they follow its evaluation, and may act on the scores
    evaluations: list[Callable[[], Any]] = field(default_factory=list)  # what its evaluation hooks would call
    best: tuple[str, str] | None = None  # the metric and the mode of its `BestCheckpointer`

    @property
    def kept(self) -> list[Any]:
        """Those that are run, in their order."""
        return [*self.before_scoring, *self.after_scoring]


def sort_hooks(trainer: Any) -> SortedHooks:
    """Those that the project's trainer has registered."""
    found = SortedHooks()
    for hook in private.hooks_of(trainer):
        function = private.eval_function(hook)
        if "test_with_TTA" in names_in(function):  # which raydet's last evaluation calls
            continue
        if _calls_test(function, type(trainer), set()):
            found.evaluations.append(function)
        elif type(hook).__name__ in _REPLACED:
            found.best = private.metric_of_best_checkpointer(hook) or found.best
        elif found.evaluations:
            found.after_scoring.append(hook)
        else:
            found.before_scoring.append(hook)
    return found


def _calls_test(function: Any, trainer_class: type, seen: set[str]) -> bool:
    """By itself, or through other methods of the trainer's."""
    methods = {name for name in names_in(function) if hasattr(trainer_class, name)} - seen
    seen |= methods
    return "test" in methods or any(_calls_test(getattr(trainer_class, name), trainer_class, seen) for name in methods)


def is_schedule(hook: Any) -> bool:
    """Whether it is detectron2's own hook that steps a scheduler."""
    return type(hook) is hooks.LRScheduler


def names_in(function: Any) -> tuple[str, ...]:
    """The globals and attributes that a function uses."""
    return getattr(getattr(function, "__code__", None), "co_names", ())
