"""The `Sampler` seam, and the sampler that a job has unless it names another."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from raydet.utils import seeds
from raydet.utils.seeds import Stream


class Sampler(Protocol):
    """Says which images each step gets, as a function of the seed and the step.

    Its constructor gets those of these that it has a parameter for, and the arguments that the job gives it:

    - `dataset`: the training images, as a sequence of detectron2 dataset dicts.
    - `classes`: the name of each `category_id`.
    - `weights`: how often `sampling.repeat_threshold` and `sampling.balance` would draw each image.
    - `batch_size`, `steps` and `seed`: the job's.
    """

    def images(self, step: int) -> Sequence[int]:
        """`batch_size` indices into `dataset`: the batch of all workers together. `step` counts from 1.

        Steps are asked for in any order and more than once, so nothing may be carried from one call to the next.
        """


class WeightedSampler(Sampler):
    """Shuffled passes, in each of which an image appears as often as its entry of `weights`, on average.

    Images with one value in `groups` are batched together. What a pass leaves over opens the next pass's batches.
    Asking for the steps in order is cheapest.
    """

    def __init__(self, weights: np.ndarray, batch_size: int, seed: int, groups: np.ndarray | None = None) -> None:
        self._batch_size = batch_size
        self._weights = weights
        self._seed = seed
        self._fraction, whole = np.modf(weights)
        self._whole = whole.astype(np.int64)
        self._groups = np.zeros(len(weights), bool) if groups is None else groups
        self._rewind()

    def images(self, step: int) -> list[int]:
        if step < self._first_step:
            self._rewind()
        while step >= self._first_step + len(self._batches):
            self._next_pass()
        return list(self._batches[step - self._first_step].tolist())

    def weights_at(self, step: int) -> np.ndarray:
        """How often each image is drawn around `step`. Images to mix in, and replacements, follow these."""
        return self._weights

    def typical_steps(self, count: int) -> list[int]:
        """`count` steps whose batches stand for the whole run's."""
        return list(range(1, count + 1))

    def _rewind(self) -> None:
        self._passes = 0
        self._first_step = 1
        self._batches = np.empty((0, self._batch_size), np.int64)
        self._left_over = np.empty(0, np.int64)

    def _next_pass(self) -> None:
        rng = seeds.generator(self._seed, Stream.PASS, self._passes)
        repeats = self._whole + (rng.random(len(self._whole)) < self._fraction)
        drawn = rng.permutation(np.repeat(np.arange(len(repeats)), repeats))
        stream = np.concatenate([self._left_over, drawn])
        batches = []
        left_over = []
        for group in (False, True):
            places = np.flatnonzero(self._groups[stream] == group)
            full = len(places) - len(places) % self._batch_size
            batches.append(places[:full].reshape(-1, self._batch_size))
            left_over.append(places[full:])
        places = np.concatenate(batches)
        self._passes += 1
        self._first_step += len(self._batches)
        self._batches = stream[places[np.argsort(places[:, -1])]]  # in the order in which they fill
        self._left_over = stream[np.concatenate(left_over)]
