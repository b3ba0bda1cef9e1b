"""Which of a project's hooks are run, and when."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from detectron2.engine import hooks

from raydet.utils import distributed, private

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
    """Those that the project's trainer has registered. Every rank calls this together."""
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
    return _as_on_rank_zero(found)


def _as_on_rank_zero(found: SortedHooks) -> SortedHooks:
    """Only rank 0 has a writer at the end of its list, so `hooks.insert(-1, ...)` puts a hook elsewhere on the others.

    It must have one side on all, since it may exchange messages, and so does raydet's scoring.
    """
    named = by_name(found.kept)
    is_late = distributed.from_rank_zero({name: hook in found.after_scoring for name, hook in named.items()})
    late = [hook for name, hook in named.items() if is_late.get(name, hook in found.after_scoring)]
    return replace(found, before_scoring=[hook for hook in found.kept if hook not in late], after_scoring=late)


def by_name(listed: list[Any]) -> dict[str, Any]:
    """By class. Two of one class are told apart by their order."""
    seen: Counter[str] = Counter()
    named = {}
    for part in listed:
        kind = type(part).__qualname__
        seen[kind] += 1
        named[f"{kind}#{seen[kind]}"] = part
    return named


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
