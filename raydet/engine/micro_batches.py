"""How many images go through the model at once: `training.accumulate`. The global batch never depends on it."""

import copy
import math
from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from raydet.data.images.reading import BadImage
from raydet.data.loader import Augmenting, Request, Sample, TrainLoader
from raydet.engine.step import backward_pass
from raydet.engine.trainer import Trainer
from raydet.job.schema import Job
from raydet.model import state
from raydet.model.architectures import shared_norm
from raydet.model.losses.detector import BatchedDetector
from raydet.model.speed import tuning
from raydet.store.memory import Fit
from raydet.utils import distributed, memory
from raydet.utils.errors import TrainingError, counted, is_about_nan, is_out_of_memory, one_line
from raydet.utils.seeds import seeded

_DRAWS = 8  # of each extreme image, since a mapper may choose among sizes
_NCCL_BYTES = 2**29  # for the buffers that NCCL allocates beside torch's allocator, at the first all-reduce


class NeedsSmallerMicroBatches(RuntimeError):
    """A rank ran out of memory while the others wait for it. All of them start again, from the last checkpoint."""


class MicroBatches:
    """Sets the trainer's micro-batches: as the job says, or with `auto` on a GPU as large as fits.

    Args:
        trainer: Whose steps they are for.
        loader: The trainer's, which is told of them.
        job: For its `training`, `scaling` and `random_size` sections, and its folder.
        shares_batch_norm: Whether small micro-batches share their statistics among the ranks.
        groups_by_aspect: Whether a batch has only wide or only tall images.
    """

    def __init__(
        self, trainer: Trainer, loader: TrainLoader, job: Job, shares_batch_norm: bool, groups_by_aspect: bool
    ) -> None:
        self._trainer = trainer
        self._loader = loader
        self._job = job
        self._groups_by_aspect = groups_by_aspect
        self._model = trainer.bare_model
        self._batch_size = loader.batch_size
        self._share = math.ceil(self._batch_size / comm.get_world_size())
        self._has_own_norms = shares_batch_norm and bool(shared_norm.live_norms(self._model))
        self.is_measured = self._job.training.accumulate == "auto" and trainer.device.type == "cuda"
        self.use(self._share if self.is_measured else self._as_the_job_says())

    def _as_the_job_says(self) -> int:
        # With fewer workers than the most it may have, a run accumulates more, so that no worker needs more memory.
        workers = self._job.scaling.workers
        most = workers[1] if isinstance(workers, tuple) else comm.get_world_size()
        largest = math.ceil(self._batch_size / (most * self._job.training.least_passes))
        if self._job.training.accumulate == "auto" and self._has_own_norms:
            return max(largest, shared_norm.FEWEST_IMAGES)
        return largest

    def use(self, largest: int) -> None:
        """Every rank calls this with the same number of images."""
        loader = self._loader
        loader.limit_forward_pass(largest)
        passes = len(loader.micro_batches) * comm.get_world_size()
        self.largest = math.ceil(self._batch_size / passes)
        is_small = self._batch_size // passes < shared_norm.FEWEST_IMAGES
        shares_norms = self._has_own_norms and is_small and comm.get_world_size() > 1
        shared_norm.share_statistics(self._model, shares_norms)
        if isinstance(self._model, BatchedDetector) and (backend := self._job.training.compile):
            # A replayed graph writes over the gradients that accumulation still needs, and cannot hold a collective.
            cuda_graphs = self._trainer.device.type == "cuda" and len(loader.micro_batches) == 1 and not shares_norms
            self._model.compile_network("inductor" if backend is True else backend, cuda_graphs)

    def measure(self, say: Callable[[str], None]) -> None:
        """Before the first step. Every rank calls this together. It leaves no trace on training."""
        fit = distributed.from_rank_zero(Fit.read(self._job.folder) if comm.is_main_process() else None)
        if fit is None or (fit.images < self._share and not fit.is_the_most):
            images = self._most_that_fit(self._largest_samples())
            fit = Fit(images, is_the_most=images < self._share)
            if comm.is_main_process():
                fit.write(self._job.folder)
        self.use(min(fit.images, self._share))
        if (passes := len(self._loader.micro_batches)) > 1:
            say(f"A GPU takes {counted(self.largest, 'image')} at a time, so each step has {passes} micro-batches.")

    def halve(self, say: Callable[[str], None]) -> None:
        """After this rank has run out of memory in a step."""
        if self.largest == 1:
            raise _too_large()
        images = math.ceil(self.largest / 2)
        Fit(images, is_the_most=True).write(self._job.folder)
        news = f"Step {self._trainer.step + 1:,} did not fit, so a GPU now takes {counted(images, 'image')} at a time."
        if comm.get_world_size() > 1:
            raise NeedsSmallerMicroBatches(news)
        say(news)
        self.use(images)

    def _largest_samples(self) -> list[Sample]:
        """The largest input, then the one with the most objects, and those that make the most padding."""
        loader = self._loader
        records = loader.records
        height, width = records.images.size.T.astype(float)
        extremes = [height * width, records.objects_per_image(), width / height, height / width]
        images = np.repeat(np.unique([values.argmax() for values in extremes]), _DRAWS).tolist()
        size = None
        if random_size := self._job.random_size:
            high, (base_height, base_width) = random_size.ratio_range[1], random_size.base
            size = max(32 * high, base_height), max(32 * (high * base_width // base_height), base_width)
        samples = []
        ways = [Augmenting()]  # `augment` may also crop, so the plain image can be the larger one
        if loader.augmenter:
            entries, others = loader.augmenter.everything()
            ways.append(Augmenting(entries, [int(records.objects_per_image().argmax())] * others))
        for (seed, image), way in product(enumerate(images), ways):
            request = Request([image], [seed], size, [way])
            try:
                samples += loader.load_here(request)
            except BadImage:  # training says so when it comes to that image
                continue
        if not samples:
            return []
        shapes = np.array([sample["image"].shape[-2:] for sample in samples])
        objects = np.array([len(sample.get("instances", ())) for sample in samples])
        largest = int(shapes.prod(1).argmax())
        may_join = np.ones(len(samples), bool)
        if self._groups_by_aspect:
            is_wide = shapes[:, 1] > shapes[:, 0]
            may_join = is_wide == is_wide[largest]
        chosen = [largest, *((values * may_join).argmax() for values in (objects, *shapes.T))]
        return [samples[index] for index in dict.fromkeys(chosen)]

    def _most_that_fit(self, samples: list[Sample]) -> int:
        """Only the sizes that change the number of passes are worth trying, and those are searched by halves."""
        sizes = sorted({math.ceil(self._share / passes) for passes in range(1, self._share + 1)})
        fitting = -1
        too_large = len(sizes)
        place = len(sizes) - 1
        spare_bytes = _NCCL_BYTES if _uses_nccl() else 0
        while too_large - fitting > 1:
            batch = [samples[number % len(samples)] for number in range(sizes[place]) if samples]
            # A rank that runs out must not leave the others waiting in a layer such as SyncBN.
            with distributed.each_rank_alone():
                failure = self._failure_with(batch, spare_bytes) if batch else None
            if failures := list(filter(None, distributed.from_all_ranks(failure))):
                too_large = place
                last_failure = failures[0]
            else:
                fitting = place
            place = (fitting + too_large) // 2
        if fitting < 0:
            raise _too_large(f" ({last_failure:.120})")
        return sizes[fitting]

    def _failure_with(self, batch: list[Sample], spare_bytes: int) -> str | None:
        """How memory ran out, or None if the batch fits with so much to spare."""
        trainer = self._trainer
        before = state.rank_state(self._model)
        step_before = copy.deepcopy(trainer.training_step.state_dict())
        failure = None
        try:
            with seeded(0, trainer.device), EventStorage(), torch.jit.optimized_execution(False), trainer.kernels():
                self._try_pass([dict(sample) for sample in batch], spare_bytes)
        except (RuntimeError, FloatingPointError, AssertionError) as error:
            if is_out_of_memory(error):
                failure = one_line(error)
            elif not is_about_nan(error):  # training itself reports a NaN, with the step and the loss
                raise
        self._model.zero_grad()
        memory.release()
        state.load_rank_state(self._model, before, exactly=True)
        trainer.training_step.load_state_dict(step_before)
        return failure

    def _try_pass(self, batch: list[Sample], spare_bytes: int) -> None:
        """Beside it lies what a later step also holds: the gradients of earlier passes, and the optimizer's state."""
        trainer = self._trainer
        trained = sum(parameter.nbytes for parameter in self._model.parameters() if parameter.requires_grad)
        moments = 0 if trainer.optimizer.state else 1 if isinstance(trainer.optimizer, torch.optim.SGD) else 2
        ballast = torch.empty((1 + moments) * trained + spare_bytes, dtype=torch.uint8, device=trainer.device)
        with tuning.autocast(trainer.precision, trainer.device):
            trainer.training_step.forward_backward(self._model, batch, backward_pass)
        del ballast


def _uses_nccl() -> bool:
    return bool(comm.get_world_size() > 1 and torch.distributed.get_backend() == "nccl")


def _too_large(cause: str = "") -> TrainingError:
    return TrainingError(
        f"Even one image does not fit into the GPU's memory{cause}. Use smaller images or a smaller model."
    )
