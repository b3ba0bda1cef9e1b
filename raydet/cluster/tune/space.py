"""The `sweep.space` section as Tune's domains."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ray import tune
from ray.tune.search.sample import Categorical, Domain, Float, Integer, Quantized

from raydet.job.keys import roles_of
from raydet.utils.errors import InputError, suggest

Space = dict[str, Domain]
MAX_GRID = 10_000
_RANGES = {"uniform": tune.uniform, "loguniform": tune.loguniform, "randint": tune.randint}
_FULLY_CHECKED = 200


def parse(entries: Mapping[str, Any]) -> Space:
    space = {}
    for key, entry in entries.items():
        if not any(role.can_be_swept for role in roles_of(key)):
            raise InputError(f"sweep.space: {key} cannot be swept, as the trials must share it. Remove it.")
        space[key] = _domain(key, entry)
    return space


def _domain(key: str, entry: Any) -> Domain:
    if isinstance(entry, Domain):
        return entry
    if isinstance(entry, list | tuple) and entry:
        return tune.choice(list(entry))
    if not isinstance(entry, dict) or len(entry) != 1:
        raise InputError(
            f"sweep.space: {key} must be a list of choices, or one of {', '.join(_RANGES)} with [low, high]."
        )
    ((kind, bounds),) = entry.items()
    if kind == "grid_search":
        return _domain(key, bounds)
    if kind not in _RANGES:
        raise InputError(
            f"sweep.space: {key} has '{kind}'. Write a dotted key, or a range. {suggest(str(kind), _RANGES)}"
        )
    kinds = (int,) if kind == "randint" else (int, float)
    is_pair = isinstance(bounds, list | tuple) and len(bounds) == 2 and all(type(bound) in kinds for bound in bounds)
    if not is_pair or not -math.inf < bounds[0] < bounds[1] < math.inf or (kind == "loguniform" and bounds[0] <= 0):
        what = {"randint": "whole numbers", "loguniform": "numbers above 0"}.get(kind, "numbers")
        raise InputError(f"sweep.space: {key}: {kind} takes [low, high], two rising {what}, not {bounds!r}.")
    return _RANGES[kind](*bounds)  # type: ignore[no-any-return, operator]


def is_finite(space: Space) -> bool:
    return all(isinstance(domain, Categorical) for domain in space.values())


def size(space: Space) -> int:
    """How many points it has, where a range counts as its two ends."""
    return math.prod(len(_corners(domain)) for domain in space.values())


def grid(space: Space) -> list[dict[str, Any]]:
    if ranges := [key for key, domain in space.items() if not isinstance(domain, Categorical)]:
        raise InputError(f"sweep.search is grid, and {ranges[0]} is a range. List its values, or use random or optuna.")
    if size(space) > MAX_GRID:
        raise InputError(f"The grid has {size(space):,} points; the limit is {MAX_GRID:,}. Use sweep.search: random.")
    return list(_product(space))


def corner_points(space: Space) -> Iterator[dict[str, Any]]:
    """Every choice and both ends of every range: in all combinations, or one at a time where those are too many."""
    values = {key: _corners(domain) for key, domain in space.items()}
    if size(space) <= _FULLY_CHECKED:
        return _product(space)
    first = {key: choices[0] for key, choices in values.items()}
    return (first | {key: value} for key, choices in values.items() for value in choices)


def _product(space: Space) -> Iterator[dict[str, Any]]:
    return (dict(zip(space, point, strict=True)) for point in itertools.product(*map(_corners, space.values())))


def _corners(domain: Domain) -> list[Any]:
    if isinstance(domain, Categorical):
        return list(domain.categories)
    if isinstance(domain, Float | Integer) and math.isfinite(domain.lower):
        return list(ends_of(domain))
    return [domain.sample()]


def nearest(domain: Domain, value: Any) -> Any:
    """The closest value that the domain has.

    Most searchers ignore the steps of a range such as `tune.qrandint`, and some round past its ends.
    """
    if not isinstance(domain, Float | Integer):
        return value
    if step := step_of(domain):
        value = round(round(value / step) * step, 12)  # or three steps of 0.1 would not be 0.3
    low, high = ends_of(domain)
    value = min(max(value, low), high)
    return int(value) if isinstance(domain, Integer) else float(value)


def step_of(domain: Float | Integer) -> float | None:
    """The distance between its values, or None for a range that has all of them."""
    if isinstance(domain.sampler, Quantized):
        return domain.sampler.q
    return 1 if isinstance(domain, Integer) else None


def ends_of(domain: Float | Integer) -> tuple[float, float]:
    """The least and the greatest value. `tune.randint` leaves out its upper bound, and `tune.qrandint` does not."""
    if isinstance(domain, Float):
        return domain.lower, domain.upper
    step = step_of(domain) or 1
    high = domain.upper if step > 1 else domain.upper - 1
    return math.ceil(domain.lower / step) * step, high // step * step
