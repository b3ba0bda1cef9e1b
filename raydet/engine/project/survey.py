"""Finds out which of a project's training code must be run, by building its loader and its trainer once."""

import re
import tempfile
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from raydet.config import config_reads
from raydet.config.builder import Builder
from raydet.config.project_loader import OwnSampling, plain_sampling
from raydet.config.project_trainer import is_own
from raydet.config.traits import OwnCode
from raydet.data.datasets import Datasets
from raydet.data.metadata import TRAIN_NAME
from raydet.engine.project import hooks
from raydet.engine.project.instance import Place, ProjectInstance
from raydet.engine.project.loader import OwnLoader, choosing_images
from raydet.job import targets
from raydet.job.schema import Job
from raydet.utils import private
from raydet.utils.errors import InputError, needs_workers

# Code that reaches into the trainer's loader, as to change its mapper, needs the one that the project has built.
_REACHES_INTO_THE_LOADER = re.compile(
    r"\.data_loader\.(dataset|sampler|batch_sampler)|len\(self\.(\w*trainer\.)*data_loader"
    r"|trainer\.(_data_loader_iter|data_loader) = |reset_data_loader"
)


def survey(job: Job, builder: Builder, datasets: Datasets) -> tuple[OwnCode, OwnSampling]:
    """What must be run, and how a loader that is not run would have drawn the images.

    A step that is detectron2's is not run, and nor is a loader whose batches raydet's own can give.
    """
    own = _of_the_trainer(job, builder) if builder.config.project.loop_methods else OwnCode()
    if not builder.own_loader_name:
        return own, OwnSampling()
    if not isinstance(builder.cfg, CfgNode):  # a LazyConfig shows by itself that its loader is no plain one
        _build_loader(job, builder, datasets)
        return OwnCode(loader=True, reads_batch_size="total_batch_size" in builder.cfg.dataloader.train), OwnSampling()
    reads: set[str] = set()
    with config_reads.recording(builder.cfg, reads):
        loader = _build_loader(job, builder, datasets)
    with targets.blame("the dataset of build_train_loader cannot be read"):
        threshold = builder.config.defaults.repeat_threshold
        sampling = plain_sampling(loader, builder.cfg.SOLVER.IMS_PER_BATCH, datasets.train, threshold)
    if own.loader or sampling is None:
        return replace(own, loader=True, reads_batch_size="SOLVER.IMS_PER_BATCH" in reads), OwnSampling()
    return own, sampling


def _build_loader(job: Job, builder: Builder, datasets: Datasets) -> Any:
    """One that reads a set with validation images in it is refused."""
    guard = OwnLoader(job, builder, datasets)
    read = DatasetCatalog.get

    def checked(name: str) -> Any:
        records = read(name)
        if name != TRAIN_NAME:
            guard.require_unscored(records)
        return records

    with mock.patch.object(DatasetCatalog, "get", checked), choosing_images(job.seed, 0):
        return builder.build_own_loader()


def _of_the_trainer(job: Job, builder: Builder) -> OwnCode:
    methods = builder.config.project.loop_methods
    _require_runnable(job, builder)
    try:
        with tempfile.TemporaryDirectory() as folder:
            instance = ProjectInstance(job, builder, Place(torch.device("cpu"), folder))
    except InputError as error:
        if needs_workers(error):  # so nothing is known of it, and all of it is run
            return OwnCode(loop=True, step=True, loader=True)
        if "build_model" in str(error):  # which a waiver would not mend
            raise
        raise InputError(f"{str(error).rstrip('.')}. {_how_to_waive(methods)}") from error
    inner = private.inner_trainer(instance.trainer)
    own_hooks = [hook for hook in hooks.ProjectHooks(instance).kept if not hooks.is_schedule(hook)]
    source = _source_of([instance.trainer, inner, *own_hooks])
    loader = instance.first_loader
    needs_its_loader = (
        loader is None  # it has not asked `build_train_loader`
        or getattr(inner, "data_loader", loader) is not loader
        or bool(_REACHES_INTO_THE_LOADER.search(source))
    )
    has_own_step = (
        "run_step" in methods
        or is_own(type(inner), "run_step")
        or instance.wrapped_model is not instance.model
        or needs_its_loader
    )
    has_own_step = "train" in methods or (has_own_step and "run_step" not in job.model.waive)
    return OwnCode(
        loop=True,
        step=has_own_step,
        loader=has_own_step and needs_its_loader and "build_train_loader" not in job.model.waive,
        hooks=tuple(type(hook).__name__ for hook in own_hooks),
        asks_for_optimizer="build_optimizer" in instance.given_parts,
        asks_for_schedule="build_lr_scheduler" in instance.given_parts,
        source=source,
    )


def _source_of(parts: list[Any]) -> str:
    kinds = dict.fromkeys(kind for part in parts for kind in type(part).__mro__)
    return "".join(targets.source_of(kind) for kind in kinds if not kind.__module__.startswith("detectron2.engine."))


def _require_runnable(job: Job, builder: Builder) -> None:
    project = builder.config.project
    if "__init__" in job.model.waive:
        cause = "the job waives __init__"
    elif not all(hasattr(project.kind, name) for name in ("before_step", "after_step")):
        cause = "the class has no before_step and after_step, as detectron2's TrainerBase has"
    else:
        return
    methods = project.loop_methods
    raise InputError(f"model.trainer: its {', '.join(methods)} cannot be run, since {cause}. {_how_to_waive(methods)}")


def _how_to_waive(methods: list[str]) -> str:
    return f"To train with only the parts that the class builds, list these in model.waive: {', '.join(methods)}."
