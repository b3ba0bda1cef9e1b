"""The training losses on fixed validation images."""

import math
from collections import defaultdict
from contextlib import nullcontext

import numpy as np
import torch
from detectron2.utils import comm

from raydet.data.loader import AnyDataset, Mapper, Request, Sample, load_batches
from raydet.engine.hooks.base import StepHook, Weights, scratch_storage
from raydet.engine.hooks.losses import is_about_nan
from raydet.job.schema import ValidationLoss
from raydet.model import state
from raydet.utils import distributed, seeds
from raydet.utils.errors import TrainingError, some
from raydet.utils.seeds import Stream


class ValidationLossHook(StepHook):
    """Puts `val_<loss>` and `total_val_loss` every `every` steps and at the last, and leaves training as it was.

    `mapper` must keep the labels, as a training mapper does. One checkpoint gives one value on any number of ranks.
    """

    activity = "validation"

    def __init__(
        self,
        dataset: AnyDataset,
        mapper: Mapper,
        every: int = 100,
        *,
        max_images: int = 256,
        batch_size: int = 4,
        num_workers: int = 0,
        weights: Weights = nullcontext,
    ) -> None:
        self._every = ValidationLoss(every=every, max_images=max_images, batch_size=batch_size).every
        if not len(dataset):
            raise ValueError("The validation set is empty.")
        self._dataset, self._mapper, self._processes, self._weights = dataset, mapper, num_workers, weights
        chosen = np.linspace(0, len(dataset) - 1, min(max_images, len(dataset))).round().astype(int).tolist()
        batches = [chosen[start : start + batch_size] for start in range(0, len(chosen), batch_size)]
        self._requests = [
            Request(images, seeds.derive(0, Stream.VALIDATION, number, count=len(images)))
            for number, images in enumerate(batches)
        ]

    def is_due(self, step: int) -> bool:
        return bool(step % self._every == 0 or step == self.trainer.max_iter)

    def after_step(self) -> None:
        if self.is_due(self.step):
            self.trainer.storage.put_scalars(**self.measure(), smoothing_hint=False)

    def measure(self) -> dict[str, float]:
        count, ranks = len(self._requests), comm.get_world_size()
        # A rank that runs short repeats a batch for nothing, in case the model's loss holds a collective.
        numbers = range(comm.get_rank(), math.ceil(count / ranks) * ranks, ranks)
        requests = [self._requests[number % count] for number in numbers]
        own = {}
        with self.measuring(self._weights) as shared, scratch_storage(self.step), torch.no_grad():
            for module in self.model.train().modules():
                if hasattr(module, "running_mean"):
                    module.eval()
            batches = load_batches(self._dataset, self._mapper, requests, self._processes)
            for number, request, batch in zip(numbers, requests, batches, strict=True):
                state.load_rank_state(self.model, shared, exactly=True)
                seeds.seed_all(request.seeds[0], state.device_of(self.model))
                own[number] = self._losses(batch)
        gathered = {number: losses for part in distributed.from_all_ranks(own) for number, losses in part.items()}
        return self._mean([gathered[number] for number in range(count)])

    def _losses(self, batch: list[Sample]) -> dict[str, float]:
        try:
            losses = self.model(batch)
        except (FloatingPointError, AssertionError) as error:
            if not is_about_nan(error):
                raise
            return {"boxes": math.nan}
        return {"loss": float(losses)} if isinstance(losses, torch.Tensor) else {k: float(v) for k, v in losses.items()}

    def _mean(self, by_batch: list[dict[str, float]]) -> dict[str, float]:
        images = sum(len(request.images) for request in self._requests)
        means: dict[str, float] = defaultdict(float)
        for request, losses in zip(self._requests, by_batch, strict=True):
            for name, value in losses.items():
                if not math.isfinite(value):
                    files = some((self._dataset[index].get("file_name", index) for index in request.images), 8)
                    raise TrainingError(f"val_{name} is {value} at step {self.step}, on {files}. Check their labels.")
                means[f"val_{name}"] += value * len(request.images) / images
        return {**means, "total_val_loss": sum(means.values())}
