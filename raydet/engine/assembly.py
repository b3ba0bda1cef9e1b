"""Builds the trainer and its parts from a resolved job."""

import pickle
from functools import partial
from typing import Any

import torch
from detectron2.engine import CallbackHook, HookBase
from detectron2.utils import comm

from raydet.config.build import ready_model
from raydet.config.builder import Builder
from raydet.data import metadata
from raydet.data.datasets import Datasets
from raydet.data.loader import TrainLoader
from raydet.engine.hooks import RandomSizeHook, ValidationLossHook
from raydet.engine.hooks.base import Weights
from raydet.engine.micro_batches import MicroBatches
from raydet.engine.spec import RunSpec
from raydet.engine.trainer import Trainer
from raydet.evaluation.evaluator import Evaluator, Outcome
from raydet.job.schema import Job
from raydet.model.losses.convert import use_batched_losses
from raydet.model.losses.dense import DenseDetector
from raydet.model.losses.detector import BatchedDetector
from raydet.model.speed import gpu
from raydet.utils import distributed
from raydet.utils.errors import InputError, some


def build_trainer(
    spec: RunSpec, datasets: Datasets, device: torch.device
) -> tuple[Trainer, MicroBatches, dict[str, Any]]:
    """The trainer, what cuts up its batches, and a description of what it runs on."""
    builder, job = spec.builder, spec.builder.job
    model = ready_model(builder, spec.weights, device)
    precision = builder.precision(model, device)
    patched = use_batched_losses(model, builder.job.training.batched_losses)
    if lost := [name for name in builder.traits.patches if name not in patched]:
        raise InputError(
            f"Your code replaces {some(lost)} on the driver, but not on the workers. "
            "Do that when a module is imported, and list the module under `imports`."
        )
    if builder.config.script.cudnn_benchmark:
        torch.backends.cudnn.benchmark = True
    optimizer = builder.build_optimizer(model)
    trainer = Trainer(
        model,
        optimizer,
        builder.build_schedule(optimizer),
        _train_loader(builder, datasets, device),
        seed=job.seed,
        precision=precision,
        clip_norm=job.training.clip_norm or 0,
        clip_norm_type=builder.config.script.clip_norm_type,
        cfg=builder.cfg,
        reduces_after_backward=builder.traits.has_reentrant_checkpoints,
    )
    if job.training.compile in (True, "inductor"):
        gpu.require_compiler(device)
    if isinstance(model, BatchedDetector) and device.type == "cuda":
        # Autotuning costs seconds for each new shape. An R-CNN's heads see a new number of regions at most steps.
        has_few_shapes = isinstance(model, DenseDetector) and bool(job.training.compile or job.random_size)
        autotune = (
            has_few_shapes if builder.config.script.cudnn_benchmark is None else builder.config.script.cudnn_benchmark
        )
        trainer.kernels = partial(gpu.fast_kernels, tf32=job.training.precision != "fp32", autotune=autotune)
    pieces = MicroBatches(trainer, builder)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return (
        trainer,
        pieces,
        {
            "workers": comm.get_world_size(),
            "device": name,
            "threads": torch.get_num_threads(),
            "precision": precision,
        },
    )


def _train_loader(builder: Builder, datasets: Datasets, device: torch.device) -> TrainLoader:
    job = builder.job
    assert job.training.batch_size
    loader = TrainLoader(
        datasets.train,
        builder.mapper(is_train=True),
        job.training.batch_size,
        repeat_threshold=job.sampling.repeat_threshold or 0,
        repeat_by=job.sampling.repeat_by,
        balance=job.sampling.balance or False,
        aspect_ratio_grouping=builder.config.loading.aspect_ratio_grouping,
        seed=job.seed,
        num_workers=loader_processes(builder, device),
        ignore_label=builder.data_metadata.ignore_label,
        factors=builder.image_factors,
    )
    loader.augmenter = builder.augmenter()
    loader.skipped = {} if job.data.on_bad_image == "skip" else None
    return loader


def loader_processes(builder: Builder, device: torch.device, scoring: bool = False) -> int:
    if builder.job.scaling.workers == 0 or (scoring and device.type == "cpu"):  # the model has a use for every core
        return 0
    wanted = builder.config.loading.processes
    return wanted if builder.config.loading.processes_are_chosen else min(wanted, torch.get_num_threads())


def loader_hooks(job: Job, trainer: Trainer) -> list[HookBase]:
    """The loader forks here, before any later hook has started a thread."""
    sizes = [RandomSizeHook(trainer.data_loader, **dict(job.random_size), seed=job.seed)] if job.random_size else []
    return [*sizes, CallbackHook(before_train=lambda running: running.start_loading())]


def validation_hook(
    builder: Builder, datasets: Datasets, processes: int, weights: Weights
) -> ValidationLossHook | None:
    if not (settings := builder.job.validation_loss):
        return None
    return ValidationLossHook(
        builder.for_validation_loss(datasets.val),
        builder.validation_mapper(),
        settings.every,
        max_images=settings.max_images,
        batch_size=settings.batch_size,
        num_workers=processes,
        weights=weights,
    )


def evaluate(spec: RunSpec, datasets: Datasets, device: torch.device) -> bytes:
    """A worker's part of `raydet eval`. Rank 0 gets a pickled `Outcome`, which Ray need not open on its way."""
    builder = spec.builder
    metadata.register(builder.data_metadata, datasets)
    distributed.prepare_agreement()
    # Laid out as in training, since the layout decides the order in which a convolution adds.
    model = ready_model(builder, spec.weights, device)
    evaluator = Evaluator(builder, datasets.val, loader_processes(builder, device, scoring=True))
    return pickle.dumps(Outcome.of(evaluator(model, is_final=True)))
