"""How a batch is shared out among the ranks, and each step's input size."""

import math
from dataclasses import dataclass

import numpy as np

from raydet.job.schema import RandomSize
from raydet.utils import seeds
from raydet.utils.seeds import Stream


@dataclass(frozen=True)
class MicroBatch:
    """The part of a global batch that goes through the model in one forward pass."""

    places: range
    weight: float  # for its loss, so that the mean over ranks is the mean over the global batch


def share_out(batch_size: int, rank: int, world_size: int, largest: int) -> list[MicroBatch]:
    """A rank's micro-batches, of at most `largest` images. All ranks get equally many; a spare one has no weight."""
    rounds = math.ceil(batch_size / (world_size * largest))
    size, extra = divmod(batch_size, world_size * rounds)
    micro_batches = []
    for number in range(rank, world_size * rounds, world_size):
        start, count = number * size + min(number, extra), size + (number < extra)
        micro_batches.append(MicroBatch(range(start, start + count) or range(1), count * world_size / batch_size))
    return micro_batches


def draw_sizes(settings: RandomSize, seed: int, steps: int) -> np.ndarray:
    """The (height, width) of each `interval` of steps. The first draw follows the first interval."""
    low, high = settings.ratio_range
    height, width = settings.base
    ratios = seeds.generator(seed, Stream.SIZE).integers(low, high + 1, (steps - 1) // settings.interval)
    return np.concatenate([[settings.base], 32 * np.stack([ratios, ratios * width // height], 1)]).astype(np.int64)
