"""One optimizer update, inside detectron2's loop."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from detectron2.engine import HookBase, TrainerBase
from detectron2.utils import comm
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raydet.data.loader import Sample, TrainLoader, input_size
from raydet.engine.project.loader import OwnLoader
from raydet.engine.step import Losses, Step, backward_pass, undone_on_failure
from raydet.model import state
from raydet.model.losses.detector import BatchedDetector
from raydet.model.schedule import Schedule
from raydet.model.speed import gpu, tuning
from raydet.utils import distributed, memory, seeds, watchdog
from raydet.utils.errors import is_out_of_memory
from raydet.utils.seeds import Stream

DDP_SETTINGS: dict[str, Any] = {
    "device_ids": None,  # or DDP would copy each image to the GPU, and the batched losses would fetch it back
    "broadcast_buffers": False,
    "gradient_as_bucket_view": True,
    # Without this DDP regroups its buckets after the first step, and a resumed run adds in another order.
    "find_unused_parameters": True,
}


class Trainer(TrainerBase):
    """`step` counts the finished updates. The losses of each stay on the device, in `losses`, for a hook to take.

    Args:
        model: On its device. With several ranks, `self.model` is DDP around it, and `bare_model` is itself.
        optimizer: Of the model's parameters.
        scheduler: Whatever `Schedule` takes.
        data_loader: It also says how a batch is cut into micro-batches.
        training_step: How a micro-batch becomes gradients.
        seed: Each step's seeds are derived from it.
        precision: `fp32`, `bf16` or `fp16`.
        clip_norm: For the gradients of the whole model, or 0 for none.
        clip_norm_type: The p of that norm.
        cfg: For the user's hooks to read.
        reduces_after_backward: Whether gradients are averaged once all passes are done, and not by DDP.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        data_loader: TrainLoader | OwnLoader,
        *,
        training_step: Step,
        seed: int = 0,
        precision: str = "fp32",
        clip_norm: float = 0,
        clip_norm_type: float = 2,
        cfg: Any = None,
        reduces_after_backward: bool = False,
    ) -> None:
        super().__init__()
        self._own_hooks: list[HookBase] = []
        self._hooks = self._own_hooks
        self.device = state.device_of(model)
        self.model = self._for_training(model)
        self.bare_model = model
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.data_loader = data_loader
        self.training_step = training_step
        self.cfg = cfg
        self.grad_scaler = torch.amp.GradScaler(self.device.type, enabled=False)
        if precision == "fp16":
            self.scale_gradients()
        self.opens_own_fp16 = False  # whether the model was seen to open an fp16 autocast itself
        self._may_open_fp16 = precision != "fp16" and bool(tuning.foreign_layers(model))
        self.kernels: Callable[[], AbstractContextManager[None]] = nullcontext  # settings for the two passes
        self.on_out_of_memory: Callable[[], None] | None = None  # it makes micro-batches smaller, or raises
        self.schedule = Schedule(scheduler, optimizer)
        self.attributes_as_built = state.attributes(model)
        self._reduces_after_backward = reduces_after_backward and comm.get_world_size() > 1
        self.step = 0
        self.is_between_steps = True  # whether the model and the optimizer are as `step` left them
        self._undo = state.Undo(model) if comm.get_world_size() == 1 else None
        self.losses: dict[str, torch.Tensor] = {}
        self.input_size = (0, 0)
        self.seconds: dict[str, float] = defaultdict(float)
        self._seed = seed
        self.precision = precision
        self._clip_norm = clip_norm
        self._clip_norm_type = clip_norm_type
        self._parameters = list(model.parameters())  # the frozen ones too, as a hook may unfreeze them
        # A `BatchedDetector` copies its own images, and a project's batch may have any form.
        copies_images = not isinstance(model, BatchedDetector) and isinstance(data_loader, TrainLoader)
        copies_images &= self.device.type == "cuda"
        self._copies = torch.cuda.Stream(self.device) if copies_images else None
        self._batches: Iterator[list[Sample]] | None = None

    def _for_training(self, model: nn.Module) -> nn.Module:
        return self._with_ddp(model.train())

    @staticmethod
    def _with_ddp(model: nn.Module) -> nn.Module:
        return DistributedDataParallel(model, **DDP_SETTINGS) if comm.get_world_size() > 1 else model

    @property
    def lr(self) -> float:
        """The learning rate of the last step, in the optimizer's largest group."""
        return float(max(self.optimizer.param_groups, key=lambda group: len(group["params"]))["lr"])

    def put_logged(self, scalars: dict[str, float]) -> None:
        """The mean losses and the rate, at a step that is logged."""
        self.storage.put_scalars(**scalars, smoothing_hint=False)

    def scored_weights(self) -> AbstractContextManager[object]:
        """For a block, the model has the weights that are scored and saved. Here they are the trained ones."""
        return nullcontext()

    def hooks_after_scoring(
        self, scores: Callable[[], dict[str, float]], score: Callable[[nn.Module], dict[str, float]]
    ) -> list[HookBase]:
        """Those that each run is to call after its evaluation. `scores` gives the step's, and `score` any model's."""
        return []

    @property
    def hooks(self) -> list[HookBase]:
        """Those that were registered with the trainer itself."""
        return list(self._own_hooks)

    @contextmanager
    def showing(self, hooks: list[HookBase]) -> Iterator[None]:
        """In the block, a hook that looks for the others as it would in detectron2 finds these."""
        shown = self._hooks
        self._hooks = hooks
        try:
            yield
        finally:
            self._hooks = shown

    @property
    def hardware(self) -> dict[str, Any]:
        """What it runs on, for result.json."""
        return {
            "workers": comm.get_world_size(),
            "device": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU",
            "threads": torch.get_num_threads(),
            "precision": self.precision,
        }

    def scale_gradients(self) -> None:
        """From now on, so that small ones do not vanish in fp16."""
        if not self.grad_scaler.is_enabled():
            self.grad_scaler = torch.amp.GradScaler(self.device.type)

    def train(self, start_iter: int, max_iter: int) -> None:
        # TorchScript rewrites a function such as the focal loss after its first calls, and then rounds differently.
        # A resumed run would make those first calls at other steps.
        with torch.jit.optimized_execution(False):
            super().train(start_iter, max_iter)

    def start_loading(self) -> None:
        self._batches = self.data_loader.batches(range(self.step + 1, self.max_iter + 1))

    def after_train(self) -> None:
        self._batches = None  # ends the loader's processes
        super().after_train()

    @contextmanager
    def timed(self, activity: str, seconds: dict[str, float] | None = None) -> Iterator[None]:
        """Adds the block's time to `seconds`, by default the trainer's own."""
        seconds = self.seconds if seconds is None else seconds
        watchdog.progress(activity)
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds[activity] += time.perf_counter() - start

    def before_step(self) -> None:
        self._seed_the_step()
        self.schedule.move_to(self.iter)
        super().before_step()

    def _seed_the_step(self) -> None:
        (seed,) = seeds.derive(self._seed, Stream.STEP, self.iter + 1, comm.get_rank())
        seeds.seed_all(seed, self.device)

    def run_step(self) -> None:
        with self.timed("data"):
            if self._batches is None:
                self.start_loading()
            assert self._batches is not None
            batch = next(self._batches)
        with self.timed("compute"):
            self.input_size = input_size(batch)
            while not self._gradients_of(batch):
                self.optimizer.zero_grad()
                memory.release()
                assert self.on_out_of_memory
                self.on_out_of_memory()
                self._seed_the_step()
            self.is_between_steps = False
            self.grad_scaler.unscale_(self.optimizer)
            if self._clip_norm:
                nn.utils.clip_grad_norm_(self._parameters, self._clip_norm, self._clip_norm_type, foreach=True)
            gpu.start_momentum(self.optimizer)
            self.grad_scaler.step(self.optimizer)
            self.grad_scaler.update()
        self.step = self.iter + 1
        self.is_between_steps = True

    def _gradients_of(self, batch: list[Sample]) -> bool:
        """False if memory ran out, and smaller micro-batches may help."""
        try:
            with ExitStack() as stack:
                if self._undo:  # one worker alone can save the last step after a failure, or take this one again
                    stack.enter_context(self._undo)
                    stack.enter_context(undone_on_failure(self.training_step))
                stack.enter_context(self.kernels())
                self._accumulate(self._on_device(batch))
        except RuntimeError as error:
            if not (self.on_out_of_memory and is_out_of_memory(error)):
                raise
            return False
        return True

    def _on_device(self, batch: list[Sample]) -> list[Sample]:
        """On a stream of their own, the copies overlap with the last step's backward pass."""
        if self._copies is not None:
            current = torch.cuda.current_stream(self.device)
            with torch.cuda.stream(self._copies):
                for sample in batch:
                    sample["image"] = sample["image"].to(self.device, non_blocking=True)
                    sample["image"].record_stream(current)
            current.wait_stream(self._copies)
        return batch

    def _accumulate(self, batch: list[Sample]) -> None:
        self.optimizer.zero_grad()
        self.losses = {}
        micro_batches = self.data_loader.split_into_micro_batches(batch)
        shared_divisor = self._shared_divisor(micro_batches)
        for number, (samples, weight) in enumerate(micro_batches, 1):
            is_last = number == len(micro_batches)
            with self._gradient_sync(is_last and not self._reduces_after_backward), shared_divisor():
                losses = self._forward_backward(samples, weight)
            for name, loss in losses.items():
                value = torch.as_tensor(loss, device=self.device).detach().float().reshape(())
                self.losses[name] = self.losses.get(name, 0) + value * weight
        if self._reduces_after_backward:
            distributed.average_gradients([parameter for parameter in self._parameters if parameter.requires_grad])
        for hook in self._hooks:
            if hasattr(hook, "after_backward"):  # not in 0.6
                hook.after_backward()

    def _forward_backward(self, samples: list[Sample], weight: float) -> Losses:
        def backward(loss: torch.Tensor) -> None:
            if self.opens_own_fp16:
                self.scale_gradients()
            backward_pass(self.grad_scaler.scale(loss * weight))

        model = self.bare_model if self._reduces_after_backward else self.model
        with tuning.autocast(self.precision, self.device), self._watching_for_fp16():
            return self.training_step.forward_backward(model, samples, backward)

    def _shared_divisor(self, micro_batches: list[tuple[Any, float]]) -> Callable[[], AbstractContextManager[None]]:
        """For a model that divides by its count of objects: that of the global batch, however it is cut up."""
        if not (dividing_by := getattr(self.bare_model, "dividing_by", None)):
            return nullcontext
        objects = sum(len(sample["instances"]) for samples, weight in micro_batches if weight for sample in samples)
        total = max(sum(distributed.from_all_ranks(objects)), 1)
        return partial(dividing_by, total / self.data_loader.batch_size)

    @contextmanager
    def _watching_for_fp16(self) -> Iterator[None]:
        """Only the first micro-batch is watched. Its backward pass is already scaled."""
        if not self._may_open_fp16:
            yield
            return

        def watch(module: nn.Module, inputs: Any) -> None:
            kind = self.device.type
            self.opens_own_fp16 |= torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16

        with nn.modules.module.register_module_forward_pre_hook(watch):
            yield
        self._may_open_fp16 = False

    def _gradient_sync(self, wanted: bool) -> AbstractContextManager[Any]:
        return self.model.no_sync() if isinstance(self.model, DistributedDataParallel) and not wanted else nullcontext()
