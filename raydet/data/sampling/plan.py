"""Which images, seeds and input size make up each step: a pure function of the job's seed and the step."""

import math
from dataclasses import dataclass

import numpy as np

from raydet.job.schema import RandomSize
from raydet.utils import seeds
from raydet.utils.seeds import Stream


class BatchPlan:
    """The global batches. Steps count from 1; asking for them in order is cheapest, and none loads an image.

    Images with one value in `groups` are batched together. What a pass leaves over opens the next pass's batches.
    """

    def __init__(self, weights: np.ndarray, batch_size: int, seed: int, groups: np.ndarray | None = None) -> None:
        self.batch_size = batch_size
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

    def seeds(self, step: int) -> list[int]:
        """One for the augmentation of each image."""
        return seeds.derive(self._seed, Stream.AUGMENTATION, step, count=self.batch_size)

    def _rewind(self) -> None:
        self._passes, self._first_step = 0, 1
        self._batches = np.empty((0, self.batch_size), np.int64)
        self._left_over = np.empty(0, np.int64)

    def _next_pass(self) -> None:
        rng = seeds.generator(self._seed, Stream.PASS, self._passes)
        repeats = self._whole + (rng.random(len(self._whole)) < self._fraction)
        drawn = rng.permutation(np.repeat(np.arange(len(repeats)), repeats))
        stream = np.concatenate([self._left_over, drawn])
        batches, left_over = [], []
        for group in (False, True):
            places = np.flatnonzero(self._groups[stream] == group)
            full = len(places) - len(places) % self.batch_size
            batches.append(places[:full].reshape(-1, self.batch_size))
            left_over.append(places[full:])
        places = np.concatenate(batches)
        self._passes += 1
        self._first_step += len(self._batches)
        self._batches = stream[places[np.argsort(places[:, -1])]]  # in the order in which they fill
        self._left_over = stream[np.concatenate(left_over)]


@dataclass(frozen=True)
class Piece:
    """The part of a global batch that goes through the model in one forward pass."""

    places: range
    weight: float  # for its loss, so that the mean over ranks is the mean over the global batch


def share_out(batch_size: int, rank: int, world_size: int, largest: int) -> list[Piece]:
    """A rank's pieces, of at most `largest` images. All ranks get equally many; a spare one is a weightless filler."""
    rounds = math.ceil(batch_size / (world_size * largest))
    size, extra = divmod(batch_size, world_size * rounds)
    pieces = []
    for number in range(rank, world_size * rounds, world_size):
        start, count = number * size + min(number, extra), size + (number < extra)
        pieces.append(Piece(range(start, start + count) or range(1), count * world_size / batch_size))
    return pieces


def draw_sizes(settings: RandomSize, seed: int, steps: int) -> np.ndarray:
    """The (height, width) of each `interval` of steps. The first draw follows the first interval."""
    low, high = settings.ratio_range
    height, width = settings.base
    ratios = seeds.generator(seed, Stream.SIZE).integers(low, high + 1, (steps - 1) // settings.interval)
    return np.concatenate([[settings.base], 32 * np.stack([ratios, ratios * width // height], 1)]).astype(np.int64)
