"""A sweep's space as a searcher sees it, and points translated to and from that."""

import json
import math
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search.sample import Categorical, Float, Integer

from raydet.cluster.tune.space import Space, ends_of, nearest, step_of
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
            key: self._choices[key][point[key]] if key in self._choices else nearest(domain, plain(point[key]))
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
        if type(value) not in (int, float) or not math.isfinite(value) or nearest(domain, value) != value:
            low, high = ends_of(domain)
            steps = f" in steps of {step}" if (step := step_of(domain)) else ""
            raise InputError(
                f"{key} is {_as_json(value)}, and its range is {low} to {high}{steps}. Change it, or the range."
            )
        return nearest(domain, value)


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
