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

    @property
    def kept(self) -> list[Any]:
        """Those that are run, in their order."""
        return [*self.before_scoring, *self.after_scoring]


def sort_hooks(trainer: Any) -> SortedHooks:
    """Those that the project's trainer has registered."""
    found = SortedHooks()
    for hook in private.hooks_of(trainer):
        function = private.eval_function(hook)
        if _calls_test(function, trainer):
            found.evaluations.append(function)
        elif type(hook).__name__ in _REPLACED:
            continue
        elif found.evaluations:
            found.after_scoring.append(hook)
        else:
            found.before_scoring.append(hook)
    return found


def _calls_test(function: Any, trainer: Any) -> bool:
    """The trainer's `test`, or a method such as `test_with_TTA`."""
    return any("test" in name.split("_") and hasattr(type(trainer), name) for name in names_in(function))


def is_schedule(hook: Any) -> bool:
    """Whether it is detectron2's own hook that steps a scheduler."""
    return type(hook) is hooks.LRScheduler


def names_in(function: Any) -> tuple[str, ...]:
    """The globals and attributes that a function uses."""
    return getattr(getattr(function, "__code__", None), "co_names", ())
