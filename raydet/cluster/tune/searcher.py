"""Proposes the values of the next trial."""

import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, islice
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search import Searcher
from ray.tune.search.sample import Categorical

from raydet.cluster.tune import space as spaces
from raydet.cluster.tune.space import Space
from raydet.utils.errors import InputError

Values = dict[str, Any]
SCORE = "score"


class Proposer:
    """Grid and random search: a fixed sequence, so a resumed sweep finds its place by skipping what it has done."""

    def __init__(self, sequence: Iterator[Values]) -> None:
        self._sequence = sequence
        self._ahead: deque[Values] = deque()  # taken from the sequence, and not proposed yet
        self.is_exhausted = False

    def propose(self) -> Values | None:
        if not self._ahead:
            self._ahead += islice(self._sequence, 1)
        self.is_exhausted = not self._ahead
        return self._ahead.popleft() if self._ahead else None

    def take_early(self, is_wanted: Callable[[Values], bool], within: int) -> list[Values]:
        """Those of the next `within` proposals that are wanted now. They are not proposed again."""
        self._ahead += islice(self._sequence, max(within - len(self._ahead), 0))
        return self._take_from_ahead(is_wanted, within)

    def _take_from_ahead(self, is_wanted: Callable[[Values], bool], within: int) -> list[Values]:
        wanted = [values for values in islice(self._ahead, within) if is_wanted(values)]
        for values in wanted:
            self._ahead.remove(values)
        return wanted

    def tell(self, values: Values, scores: Values | None) -> None:
        """`scores` has a trial's metrics by name, with its best as `score`. It is None for a trial that failed."""


class TuneProposer(Proposer):
    """Any of Tune's searchers. It sees choices by their numbers, as they may be whole sections of a job."""

    def __init__(self, searcher: Searcher, space: Space, mode: str) -> None:
        super().__init__(iter(()))
        self._searcher = searcher
        self._choices = {key: domain.categories for key, domain in space.items() if isinstance(domain, Categorical)}
        numbered = space | {key: tune.choice(list(range(len(choices)))) for key, choices in self._choices.items()}
        self._metric = searcher.metric or SCORE
        if not searcher.set_search_properties(self._metric, searcher.mode or mode, numbered):
            raise InputError("The searcher already has a space of its own. Give the space to `sweep` instead.")
        self._open: list[tuple[Values, str]] = []

    def propose(self) -> Values | None:
        trial_id = uuid.uuid4().hex
        config = self._searcher.suggest(trial_id)
        self.is_exhausted = config == Searcher.FINISHED
        if not isinstance(config, dict):
            return None
        values = {
            key: self._choices[key][value] if key in self._choices else _plain(value) for key, value in config.items()
        }
        self._open.append((values, trial_id))
        return values

    def tell(self, values: Values, scores: Values | None) -> None:
        score = scores.get(self._metric, scores[SCORE]) if scores else None
        if entry := next((entry for entry in self._open if entry[0] == values), None):
            self._open.remove(entry)
            result = None if score is None else {self._metric: score}
            self._searcher.on_trial_complete(entry[1], result, error=score is None)
        elif score is not None:  # from before a resume; a searcher may not take it, or it may be outside today's space
            with suppress(NotImplementedError, ValueError, KeyError):
                point = {
                    key: self._choices[key].index(value) if key in self._choices else value
                    for key, value in values.items()
                }
                self._searcher.add_evaluated_point(point, score)


def make_proposer(search: str | Searcher, space: Space, seed: int, mode: str) -> Proposer:
    rng = np.random.default_rng(seed)
    if search == "optuna":
        from ray.tune.search.optuna import OptunaSearch

        search = OptunaSearch(seed=seed)
    if isinstance(search, Searcher):
        return TuneProposer(search, space, mode)
    if search == "grid":
        # Shuffled, because ASHA stops nobody while each trial is better than the last, as in a sorted grid.
        points = spaces.grid(space)
        return Proposer(points[index] for index in rng.permutation(len(points)))
    if search != "random":
        raise InputError(f"searcher must be a ray.tune.search.Searcher, not a {type(search).__name__}.")
    return Proposer({key: _plain(domain.sample(random_state=rng)) for key, domain in space.items()} for _ in count())


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
