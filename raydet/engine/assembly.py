"""Builds the trainer, the loader and the evaluator from a resolved job, and hands each the values that it needs."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.engine import CallbackHook, HookBase
from detectron2.evaluation import DatasetEvaluator

from raydet.config.base import Loading
from raydet.config.builder import Builder
from raydet.config.traits import ModelTraits
from raydet.data import metadata
from raydet.data.datasets import Datasets
from raydet.data.loader import TrainLoader
from raydet.data.records import Records
from raydet.data.validation import ValSet
from raydet.engine.hooks import RandomSizeHook, ValidationLossHook
from raydet.engine.hooks.base import Weights
from raydet.engine.micro_batches import MicroBatches
from raydet.engine.project.instance import Place, ProjectInstance, output_folder
from raydet.engine.project.loader import DataGuard, OwnLoader
from raydet.engine.project.loop import ProjectLoop
from raydet.engine.spec import RunSpec
from raydet.engine.step import build_step
from raydet.engine.trainer import Trainer
from raydet.evaluation.evaluator import Evaluator, Outcome
from raydet.evaluation.rules import ScoringRules
from raydet.job import targets
from raydet.job.schema import Job, Target, ValidationLoss
from raydet.model.losses.convert import use_batched_losses
from raydet.model.losses.dense import DenseDetector
from raydet.model.losses.detector import BatchedDetector
from raydet.model.speed import gpu
from raydet.store.weights import deserialise
from raydet.utils import distributed
from raydet.utils.errors import InputError, some


def build_trainer(
    spec: RunSpec, datasets: Datasets, device: torch.device, finished_steps: int = 0
) -> tuple[Trainer, MicroBatches | None]:
    """The trainer, and what cuts up its batches. A project's own step or loader takes them whole."""
    job = spec.job
    builder = spec.builder
    script = builder.config.script
    if script.cudnn_benchmark:
        torch.backends.cudnn.benchmark = True
    processes = loader_processes(job, builder.config.loading, device)
    loader = loader_of(job, builder, datasets, spec.image_factors, processes)
    project = None
    if builder.own.loop:
        weights = deserialise(spec.weights) if spec.weights else None
        place = Place(device, output_folder(job), processes, finished_steps)
        project = ProjectInstance(job, builder, place, weights)
    model = project.model if project else builder.ready_model(spec.weights, device)
    patched = use_batched_losses(model, job.training.batched_losses)
    if lost := [name for name in spec.traits.patches if name not in patched]:
        raise InputError(
            f"Your code replaces {some(lost)} on the driver, but not on the workers. "
            "Do that when a module is imported, and list the module under `imports`."
        )
    settings: dict[str, Any] = {
        "training_step": build_step(job.training.step, builder.cfg, model, job.seed),
        "seed": job.seed,
        "precision": builder.precision(model, device),
        "clip_norm": job.training.clip_norm or 0,
        "clip_norm_type": script.clip_norm_type,
        "cfg": builder.cfg,
        # DDP overlaps its all-reduce with one plain backward pass, and neither of these need be that.
        "reduces_after_backward": spec.traits.has_reentrant_checkpoints or job.training.step is not None,
    }
    if project:
        trainer: Trainer = ProjectLoop(project, loader, DataGuard(datasets), **settings)
    else:
        optimizer = builder.build_optimizer(model)
        trainer = Trainer(model, optimizer, builder.build_schedule(optimizer), loader, **settings)
    if job.training.compile in (True, "inductor"):
        gpu.require_compiler(device)
    if isinstance(model, BatchedDetector) and device.type == "cuda":
        # Autotuning costs seconds for each new shape. An R-CNN's heads see a new number of regions at most steps.
        has_few_shapes = isinstance(model, DenseDetector) and bool(job.training.compile or job.random_size)
        autotune = has_few_shapes if script.cudnn_benchmark is None else script.cudnn_benchmark
        trainer.kernels = partial(gpu.fast_kernels, tf32=job.training.precision != "fp32", autotune=autotune)
    if builder.own.step or isinstance(loader, OwnLoader):
        return trainer, None
    groups_by_aspect = builder.config.loading.aspect_ratio_grouping
    return trainer, MicroBatches(trainer, loader, job, script.shares_batch_norm, groups_by_aspect)


def loader_of(
    job: Job, builder: Builder, datasets: Datasets, image_factors: np.ndarray | None, processes: int = 0
) -> TrainLoader | OwnLoader:
    """The project's own training loader if that is run, and else raydet's."""
    if builder.own.loader:
        return OwnLoader(job, builder, datasets, processes)
    return train_loader(job, builder, datasets.train, image_factors, processes)


def train_loader(
    job: Job, builder: Builder, records: Records, image_factors: np.ndarray | None, processes: int = 0
) -> TrainLoader:
    """The job's training batches. `image_factors` say how often the project's own loader draws each image."""
    assert job.training.batch_size
    loader = TrainLoader(
        records,
        builder.mapper(is_train=True),
        job.training.batch_size,
        repeat_threshold=job.sampling.repeat_threshold or 0,
        repeat_by=job.sampling.repeat_by,
        balance=job.sampling.balance or False,
        aspect_ratio_grouping=builder.config.loading.aspect_ratio_grouping,
        seed=job.seed,
        num_workers=processes,
        ignore_label=builder.data_metadata.ignore_label,
        factors=image_factors,
    )
    loader.use_sampler_of(job)
    loader.augmenter = builder.augmenter()
    loader.skipped = {} if job.data.on_bad_image == "skip" else None
    return loader


def loader_processes(job: Job, loading: Loading, device: torch.device, scoring: bool = False) -> int:
    """How many processes load images for training, or with `scoring` for an evaluation."""
    if job.scaling.workers == 0 or (scoring and device.type == "cpu"):  # the model has a use for every core
        return 0
    return loading.processes if loading.processes_are_chosen else min(loading.processes, torch.get_num_threads())


def loader_hooks(job: Job, trainer: Trainer) -> list[HookBase]:
    """The loader forks here, before any later hook has started a thread."""
    sizes = []
    if job.random_size and isinstance(trainer.data_loader, TrainLoader):
        sizes.append(RandomSizeHook(trainer.data_loader, **dict(job.random_size), seed=job.seed))
    return [*sizes, CallbackHook(before_train=lambda running: running.start_loading())]


def validation_hook(
    settings: ValidationLoss, builder: Builder, sets: Sequence[ValSet], processes: int, weights: Weights
) -> ValidationLossHook:
    """The hook of the job's `validation_loss` section."""
    records = builder.for_validation_loss(sets)
    group_of = {
        file: (val.name, group)
        for val in sets
        for file, group in zip(val.records.files(), val.leakage.group.tolist(), strict=False)
    }
    return ValidationLossHook(
        records,
        builder.validation_mapper(),
        settings.every,
        max_images=settings.max_images,
        batch_size=settings.batch_size,
        num_workers=processes,
        weights=weights,
        groups=[group_of.get(file, file) for file in records.files()],
    )


def scoring_rules(job: Job, builder: Builder, traits: ModelTraits) -> ScoringRules:
    """What the job's detections are scored by."""
    return ScoringRules(traits.tasks, job.evaluation, builder.data_metadata, builder.oks_sigmas)


def build_evaluator(
    job: Job, builder: Builder, traits: ModelTraits, sets: Sequence[ValSet], processes: int = 0, only_ours: bool = False
) -> Evaluator:
    """The job's evaluation of `sets`. With `only_ours`, the evaluators of the job and of its project are not run."""
    other: Callable[[str, str], DatasetEvaluator] | None = None
    if job.evaluation.evaluator:
        other = partial(_the_jobs_evaluator, job.evaluation.evaluator, builder.cfg)
    elif traits.has_evaluator:
        other = builder.build_evaluator
    return Evaluator(
        sets,
        scoring_rules(job, builder, traits),
        builder.mapper(is_train=False),
        batch_size_for=builder.scoring_batch_size,
        max_detections=builder.max_detections,
        tiled=builder.for_whole_images if job.tiling else None,
        test_augmented=builder.with_test_augmentation if traits.has_test_augmentation else None,
        other_evaluator=None if only_ours else other,
        loader_processes=processes,
    )


def _the_jobs_evaluator(target: Target, cfg: object, dataset_name: str, folder: str) -> DatasetEvaluator:
    try:
        return targets.call(target, cfg, dataset_name, output_folder=folder, output_dir=folder)
    except InputError as error:
        raise InputError(f"evaluation.evaluator is called as f(cfg, dataset_name), and {error}") from error


@metadata.lending_names()
def evaluate(spec: RunSpec, datasets: Datasets, device: torch.device) -> bytes:
    """A worker's part of `raydet eval`. Rank 0 gets a pickled `Outcome`, which Ray need not open on its way."""
    builder = spec.builder
    metadata.register(builder.data_metadata, datasets)
    distributed.prepare_agreement()
    # Laid out as in training, since the layout decides the order in which a convolution adds.
    model = builder.ready_model(spec.weights, device)
    processes = loader_processes(spec.job, builder.config.loading, device, scoring=True)
    evaluator = build_evaluator(spec.job, builder, spec.traits, datasets.val, processes)
    return pickle.dumps(Outcome.of(evaluator(model, is_final=True)))
