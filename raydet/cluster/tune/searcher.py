"""Proposes the values of the next trial."""

import math
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, cycle, islice
from typing import Any

import numpy as np
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater, Searcher

from raydet.cluster import private
from raydet.cluster.tune import space as spaces
from raydet.cluster.tune.searcher_space import SearcherSpace, plain
from raydet.cluster.tune.space import Space
from raydet.utils.errors import InputError, one_line

Values = dict[str, Any]
SCORE = "score"
_ASKS = 20  # of a searcher that has no score to wait for. Some answer None where they would repeat themselves.
_NEED_EVERY_SCORE = ("AxSearch", "BayesOptSearch", "ZOOptSearch")  # told of an error, they wait for its score for ever


class Proposer:
    """Where the values of a sweep's runs come from. Most have no use for news of a trial."""

    is_exhausted = False

    def propose(self) -> Values | None:
        """The next values. None if there are no more, or if it wants results first."""
        raise NotImplementedError

    def take_early(self, is_wanted: Callable[[Values], bool], within: int) -> list[Values]:
        """Those of the next `within` proposals that are wanted now. They are not proposed again."""
        return []

    def tell(self, values: Values, scores: Values | None) -> None:
        """`scores` has a trial's metrics by name, with its fair one as `score`. It is None for a trial that failed."""

    def follow(self, trial_id: str, values: Values) -> None:
        """Notes the values that one of Tune's trials has now: first those of a proposal, which PBT may then change."""

    def on_result(self, trial_id: str, result: Values) -> None:
        """Hears a result at a rung."""

    def on_pause(self, trial_id: str) -> None:
        """`HyperBandForBOHB` calls this, whether or not the searcher listens."""

    def on_unpause(self, trial_id: str) -> None:
        """As `on_pause`."""


class SequenceProposer(Proposer):
    """Grid and random search: a fixed sequence, so a resumed sweep finds its place by skipping what it has done."""

    def __init__(self, sequence: Iterator[Values]) -> None:
        self._sequence = sequence
        self._ahead: deque[Values] = deque()  # taken from the sequence, and not proposed yet

    def propose(self) -> Values | None:
        if not self._ahead:
            self._ahead += islice(self._sequence, 1)
        self.is_exhausted = not self._ahead
        return self._ahead.popleft() if self._ahead else None

    def take_early(self, is_wanted: Callable[[Values], bool], within: int) -> list[Values]:
        self._ahead += islice(self._sequence, max(within - len(self._ahead), 0))
        wanted = [values for values in islice(self._ahead, within) if is_wanted(values)]
        for values in wanted:
            self._ahead.remove(values)
        return wanted


class TuneProposer(Proposer):
    """Any of Tune's searchers. It knows each proposal by an id of its own, since not all of them become trials."""

    def __init__(self, searcher: Searcher, space: Space, mode: str, rng: np.random.Generator) -> None:
        self._searcher = searcher
        self._inner: Any = layers_of(searcher)[-1]
        self._name = type(self._inner).__name__
        self._metric, self._mode = searcher.metric or SCORE, searcher.mode or mode
        if not isinstance(self._metric, str) or not isinstance(self._mode, str):
            raise InputError(f"{self._name} has a list of metrics or modes. Give it one, as a sweep has one ranking.")
        seeds = _seeds_of_repeats(searcher, space)
        self._repeats = cycle([{"seed": seed} for seed in seeds] or [{}])
        searched = {key: domain for key, domain in space.items() if not (seeds and key == "seed")}
        self._space = SearcherSpace(searched)
        self._translate_first_points(searched, rng)
        self._give_space()
        self._open: dict[str, Values] = {}  # the proposals that wait for a score, by their ids
        self._ids: dict[str, str] = {}  # of the proposals that are Tune's trials, by the trials' ids

    def _translate_first_points(self, space: Space, rng: np.random.Generator) -> None:
        """Searchers refuse a partial point, so the keys that it lacks are drawn here, alike on each resume."""
        points = []
        for number, point in enumerate(private.first_points(self._inner)):
            where = f"{self._name}'s points_to_evaluate[{number}]"
            if not isinstance(point, dict):
                raise InputError(f"{where} is {point!r}. Give a list of dicts, each from swept keys to values.")
            try:
                written = self._space.to_searcher(point)
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            if private.has_first_scores(self._inner) and (missing := sorted(space.keys() - point.keys())):
                raise InputError(f"{where} has a reward, but no {missing[0]}. Add the value that earned it.")
            points.append(_draw(self._space.domains, rng) | written)
        if len(points) > 1 and self._name == "ZOOptSearch":
            raise InputError("ZOOptSearch drops its other points_to_evaluate at the first score. Give it only one.")
        if points:
            private.set_first_points(self._inner, points)

    def _give_space(self) -> None:
        # Tune's searchers do not say which key they refuse, so each is tried alone first.
        convert = getattr(self._inner, "convert_search_space", dict)
        for key, domain in self._space.domains.items():
            try:
                convert({key: domain})
            except ValueError as error:
                raise InputError(
                    f"{self._name} cannot search {key} ({error}). Make it a uniform range, or use OptunaSearch."
                ) from None
        try:
            is_taken = self._searcher.set_search_properties(self._metric, self._mode, self._space.domains)
        except Exception as error:
            raise InputError(
                f"{self._name} could not be set up ({one_line(error)}). "
                "Check its arguments, or install a release of its package that is no newer than Ray."
            ) from error
        if not is_taken:
            raise InputError(
                f"{self._name} already has a space, of its own or from an earlier sweep. "
                "Make a new one with none, and give the space to `sweep`."
            )

    def propose(self) -> Values | None:
        proposal = uuid.uuid4().hex
        point = self._searcher.suggest(proposal)
        for _ in range(_ASKS):
            if point is not None or self._open:
                break
            if self._name == "ZOOptSearch":  # it waits for the scores of its first samples, even if it has had them
                self._inner.optimizer.semaphore = 1
            point = self._searcher.suggest(proposal)
        self.is_exhausted = point == Searcher.FINISHED or (point is None and not self._open)
        if not isinstance(point, dict):
            return None
        self._open[proposal] = self._space.from_searcher(point) | next(self._repeats)
        return self._open[proposal]

    def tell(self, values: Values, scores: Values | None) -> None:
        score = scores.get(self._metric, scores[SCORE]) if scores else None
        if proposal := self._proposal_of(values):
            del self._open[proposal]
            if score is None and self._name in _NEED_EVERY_SCORE:
                score = math.inf if self._mode == "min" else -math.inf
            result = None if score is None else {self._metric: score}
            self._searcher.on_trial_complete(proposal, result, error=score is None)
        elif score is not None:  # from before a resume; a searcher may not take it, or it may be outside today's space
            with suppress(NotImplementedError, InputError, ValueError):
                searched = {key: value for key, value in values.items() if key in self._space.domains}
                self._inner.add_evaluated_point(self._space.to_searcher(searched), score)

    def _proposal_of(self, values: Values) -> str | None:
        return next((proposal for proposal, proposed in self._open.items() if proposed == values), None)

    def follow(self, trial_id: str, values: Values) -> None:
        proposal = self._ids.get(trial_id) or self._proposal_of(values)
        if proposal and proposal in self._open:
            self._ids[trial_id], self._open[proposal] = proposal, values

    def on_result(self, trial_id: str, result: Values) -> None:
        if self._ids.get(trial_id) in self._open and self._metric in result:
            self._searcher.on_trial_result(self._ids[trial_id], result)

    def on_pause(self, trial_id: str) -> None:
        if self._ids.get(trial_id) in self._open and hasattr(self._inner, "on_pause"):
            self._inner.on_pause(self._ids[trial_id])

    def on_unpause(self, trial_id: str) -> None:
        if self._ids.get(trial_id) in self._open and hasattr(self._inner, "on_unpause"):
            self._inner.on_unpause(self._ids[trial_id])


def layers_of(searcher: Any) -> list[Any]:
    """Tune's wrappers around a searcher, from the outside in, and then the searcher."""
    is_wrapper = isinstance(searcher, ConcurrencyLimiter | Repeater)
    return [searcher, *layers_of(searcher.searcher)] if is_wrapper else [searcher]


def _seeds_of_repeats(searcher: Searcher, space: Space) -> list[int]:
    """The seeds with which a `Repeater` tries each point. With one seed, its repeats would all be the same run."""
    repeats = math.prod(layer.repeat for layer in layers_of(searcher) if isinstance(layer, Repeater))
    if repeats == 1:
        return []
    seeds = list(dict.fromkeys(getattr(space.get("seed"), "categories", [])))
    if len(seeds) != repeats:
        raise InputError(
            f"Repeater tries each point {repeats} times, and needs a seed for each. "
            f"Put `seed: {list(range(repeats))}` in the space."
        )
    return seeds


def make_proposer(search: str | Searcher, space: Space, seed: int, mode: str) -> Proposer:
    """`search` is a value of `sweep.search`, or one of Tune's searchers. `mode` is for one that has none."""
    rng = np.random.default_rng(seed)
    if search == "optuna":
        from ray.tune.search.optuna import OptunaSearch

        search = OptunaSearch(seed=seed)
    if isinstance(search, Searcher):
        return TuneProposer(search, space, mode, rng)
    if search == "grid":
        # Shuffled, because ASHA stops nobody while each trial is better than the last, as in a sorted grid.
        points = spaces.grid(space)
        return SequenceProposer(points[index] for index in rng.permutation(len(points)))
    if isinstance(search, BasicVariantGenerator):
        raise InputError(
            "A sweep does BasicVariantGenerator's work itself. Leave it out, and set sweep.search to grid or random. "
            "For points_to_evaluate, use OptunaSearch."
        )
    if search != "random":
        raise InputError(f"searcher must be a ray.tune.search.Searcher, such as OptunaSearch(), not {search!r}.")
    return SequenceProposer(_draw(space, rng) for _ in count())


def _draw(space: Space, rng: np.random.Generator) -> Values:
    return {key: plain(domain.sample(random_state=rng)) for key, domain in space.items()}
