"""A random input size, the same on every rank, that changes at exact steps."""

import numpy as np
from detectron2.utils import comm

from raydet.data.loader import TrainLoader
from raydet.data.sampling.plan import draw_sizes
from raydet.engine.hooks.base import StepHook
from raydet.job.schema import RandomSize
from raydet.utils import distributed


class RandomSizeHook(StepHook):
    """Multi-scale training. Rank 0 draws the whole run's sizes, and broadcasts them before the loader prefetches.

    Args:
        loader: The loader whose images are resized.
        ratio_range: As `random_size.ratio_range`.
        base: As `random_size.base`.
        interval: As `random_size.interval`.
        seed: The seed of the sizes.
    """

    def __init__(
        self,
        loader: TrainLoader,
        ratio_range: tuple[int, int] = (14, 26),
        base: tuple[int, int] = (640, 640),
        interval: int = 10,
        seed: int = 0,
    ) -> None:
        self._loader = loader
        self._seed = seed
        self._settings = RandomSize(ratio_range=ratio_range, base=base, interval=interval)

    def before_train(self) -> None:
        drawn = draw_sizes(self._settings, self._seed, self.trainer.max_iter) if comm.is_main_process() else np.empty(0)
        self._loader.use_sizes(distributed.from_rank_zero(drawn), self._settings.interval)
