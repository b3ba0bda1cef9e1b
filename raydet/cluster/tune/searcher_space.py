"""A sweep's space as a searcher sees it, and points translated to and from that."""

import json
import math
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search.sample import Categorical, Domain, Float, Integer, Quantized

from raydet.cluster.tune.space import Space
from raydet.utils.errors import InputError, some, suggest


class SearcherSpace:
    """Searchers take only choices that are scalars of one type. For all others, their JSON text stands in."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._choices = {
            key: _by_stand_in(domain.categories) for key, domain in space.items() if isinstance(domain, Categorical)
        }
        self.domains = space | {key: tune.choice(list(choices)) for key, choices in self._choices.items()}

    def to_searcher(self, values: dict[str, Any]) -> dict[str, Any]:
        """Refuses a key or a value that is not in the space."""
        for key in values:
            if key not in self._space:
                raise InputError(f"{key} is not searched. {suggest(str(key), self._space)}")
        return {
            key: self._stand_in(key, value) if key in self._choices else self._number(key, value)
            for key, value in values.items()
        }

    def from_searcher(self, point: dict[str, Any]) -> dict[str, Any]:
        """The values of a trial."""
        return {
            key: self._choices[key][point[key]] if key in self._choices else _nearest(domain, plain(point[key]))
            for key, domain in self._space.items()
        }

    def _stand_in(self, key: str, value: Any) -> Any:
        for stand_in, choice in self._choices[key].items():
            if _is_same(value, choice) or _is_same(value, stand_in):
                return stand_in
        choices = some(map(_as_json, self._choices[key].values()), 10)
        raise InputError(f"{key} is {_as_json(value)}, and its choices are {choices}. Change it, or add it to them.")

    def _number(self, key: str, value: Any) -> Any:
        domain, value = self._space[key], plain(value)
        if not isinstance(domain, Float | Integer):
            return value
        if type(value) not in (int, float) or not math.isfinite(value) or _nearest(domain, value) != value:
            low, high = _ends(domain)
            steps = f" in steps of {step}" if (step := _step(domain)) else ""
            raise InputError(
                f"{key} is {_as_json(value)}, and its range is {low} to {high}{steps}. Change it, or the range."
            )
        return _nearest(domain, value)


def plain(value: Any) -> Any:
    """Python's own scalar for one of numpy's."""
    return value.item() if isinstance(value, np.generic) else value


def _by_stand_in(choices: list[Any]) -> dict[Any, Any]:
    choices = [plain(choice) for choice in choices]
    are_plain = {type(choice) for choice in choices} in ({bool}, {int}, {float}, {str})
    return {choice if are_plain else _as_json(choice): choice for choice in choices}


def _as_json(value: Any) -> str:
    return json.dumps(plain(value), default=repr)


def _is_same(one: Any, other: Any) -> bool:
    """As in a job file: a tuple is a list and 1 is 1.0, but 1 is not true."""
    one, other = json.loads(_as_json(one)), json.loads(_as_json(other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def _nearest(domain: Domain, value: Any) -> Any:
    """Most searchers ignore the steps of a range such as `tune.qrandint`, and some round past its ends."""
    if not isinstance(domain, Float | Integer):
        return value
    if step := _step(domain):
        value = round(round(value / step) * step, 12)  # or three steps of 0.1 would not be 0.3
    low, high = _ends(domain)
    value = min(max(value, low), high)
    return int(value) if isinstance(domain, Integer) else float(value)


def _step(domain: Float | Integer) -> float | None:
    if isinstance(domain.sampler, Quantized):
        return domain.sampler.q
    return 1 if isinstance(domain, Integer) else None


def _ends(domain: Float | Integer) -> tuple[float, float]:
    """The least and the greatest value. `tune.randint` leaves out its upper bound, and `tune.qrandint` does not."""
    if isinstance(domain, Float):
        return domain.lower, domain.upper
    step = _step(domain) or 1
    high = domain.upper if step > 1 else domain.upper - 1
    return math.ceil(domain.lower / step) * step, high // step * step
