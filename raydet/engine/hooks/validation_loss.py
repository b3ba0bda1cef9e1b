"""The training losses on fixed validation images."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
import torch
from detectron2.utils import comm

from raydet.data.loader import AnyDataset, Mapper, Request, Sample, load_batches
from raydet.engine.hooks.base import StepHook, Weights, scratch_storage
from raydet.engine.step import model_losses
from raydet.evaluation.selection import Halves, split_in_halves
from raydet.job.schema import ValidationLoss
from raydet.model import state
from raydet.model.losses.scalars import put_pending
from raydet.utils import distributed, private, seeds
from raydet.utils.errors import TrainingError, is_about_nan, some
from raydet.utils.memory import in_batches_that_fit
from raydet.utils.seeds import Stream


@dataclass(frozen=True)
class _BatchLosses:
    losses: dict[str, float]
    divisor: float  # what the model divided its sums by
    count: float  # of the images, or of the positive anchors; the divisor is 1 where there are none


class ValidationLossHook(StepHook):
    """Puts `val_<loss>` and `total_val_loss` into the `EventStorage`, and leaves training as it was.

    One checkpoint gives one value on any number of ranks. A loss that training divides by a running count of positives
    is divided by these images' own count.

    Args:
        dataset: The validation set, as detectron2 dataset dicts.
        mapper: It must keep the labels, as a training mapper does.
        every: The number of steps between measurements. The last step is measured too.
        max_images: The most images to use, spread evenly over the dataset.
        batch_size: The number of images in each forward pass.
        num_workers: The number of loader processes.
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
        groups: Sequence[Hashable] = (),  # a name for each image, which related images share
    ) -> None:
        self._every = ValidationLoss(every=every, max_images=max_images, batch_size=batch_size).every
        if not len(dataset):
            raise ValueError("The validation set is empty.")
        self._dataset = dataset
        self._mapper = mapper
        self._processes = num_workers
        self._weights = weights
        self._groups = groups or range(len(dataset))
        self._latest: list[tuple[Request, _BatchLosses]] = []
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
        count = len(self._requests)
        ranks = comm.get_world_size()
        # A rank that runs short repeats a batch for nothing, in case the model's loss holds a collective.
        numbers = range(comm.get_rank(), math.ceil(count / ranks) * ranks, ranks)
        requests = [self._requests[number % count] for number in numbers]
        own = {}
        with self.measuring(self._weights) as shared, torch.no_grad():
            for module in self.model.train().modules():
                if hasattr(module, "running_mean"):
                    module.eval()
            with distributed.sync_errors():
                batches = load_batches(self._dataset, self._mapper, requests, self._processes)
                for number, request, batch in zip(numbers, requests, batches, strict=True):
                    own[number] = in_batches_that_fit(partial(self._losses, shared, request), batch)
        gathered = {number: losses for part in distributed.from_all_ranks(own) for number, losses in part.items()}
        self._latest = [(self._requests[number], batch) for number in range(count) for batch in gathered[number]]
        return self._mean(self._latest)

    def on_halves(self, name: str) -> Halves | None:
        """The latest value of that name, on halves of the batches. A batch goes with the group of its first image."""
        if name not in self._mean(self._latest):
            return None
        numbers: dict[Hashable, int] = {}
        groups = [numbers.setdefault(self._groups[request.images[0]], len(numbers)) for request, _ in self._latest]
        halves = (list(compress(self._latest, half)) for half in split_in_halves(np.array(groups)))
        losses = [self._mean(batches).get(name, 0) if batches else math.nan for batches in halves]
        return Halves.of(np.array(losses), len(numbers))

    def _losses(self, shared: state.RankState, request: Request, batch: list[Sample]) -> list[_BatchLosses]:
        state.load_rank_state(self.model, shared, exactly=True)
        seeds.seed_all(request.seeds[0], state.device_of(self.model))
        try:
            with ExitStack() as stack, scratch_storage(self.step) as storage:
                for module in self.model.modules():
                    stack.enter_context(private.without_running_count(module))
                losses = model_losses(self.model, batch)
        except (FloatingPointError, AssertionError) as error:
            if not is_about_nan(error):
                raise
            losses = {"boxes": torch.tensor(math.nan)}
        values = {name: float(loss) for name, loss in losses.items()}
        put_pending(storage)
        counted = storage.latest().get("num_pos_anchors")
        # Only a one-stage model's losses are all divided by the count.
        if hasattr(self.model, "loss_normalizer"):
            divisor = float(self.model.loss_normalizer)  # type: ignore[arg-type]
            return [_BatchLosses(values, divisor, counted[0] * len(batch) if counted else divisor)]
        return [_BatchLosses(values, len(batch), len(batch))]

    def _mean(self, batches: list[tuple[Request, _BatchLosses]]) -> dict[str, float]:
        total = max(sum(batch.count for _, batch in batches), 1)
        means: dict[str, float] = defaultdict(float)
        for request, batch in batches:
            for name, value in batch.losses.items():
                if not math.isfinite(value):
                    files = some((self._dataset[index].get("file_name", index) for index in request.images), 8)
                    raise TrainingError(f"val_{name} is {value} at step {self.step}, on {files}. Check their labels.")
                means[f"val_{name}"] += value * batch.divisor / total
        return {**means, "total_val_loss": sum(means.values())}
