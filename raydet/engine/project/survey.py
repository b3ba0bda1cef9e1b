"""Finds out which of a project's training code must be run, by building its loader and its trainer once."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from raydet.config import config_reads
from raydet.config.builder import Builder
from raydet.config.project_loader import OwnSampling, inner_parts, plain_sampling
from raydet.config.project_trainer import is_own, own_classes
from raydet.config.traits import OwnCode
from raydet.data.datasets import Datasets
from raydet.engine.project.evaluations import ProjectEvaluations
from raydet.engine.project.hooks import is_schedule
from raydet.engine.project.instance import Place, ProjectInstance
from raydet.engine.project.loader import DataGuard, choosing_images
from raydet.job import targets
from raydet.job.schema import Job
from raydet.utils import private
from raydet.utils.errors import InputError, needs_workers

_ALL = OwnCode(loop=True, step=True, loader=True)


def survey(job: Job, builder: Builder, datasets: Datasets) -> tuple[OwnCode, OwnSampling]:
    """What must be run, and how a loader that is not run would have drawn the images.

    A step that is detectron2's is not run, and nor is a loader whose batches raydet's own can give.
    """
    _require_no_hooks_in_main(job, builder)
    own = _of_the_parts(job, builder) if job.model.trainer else OwnCode()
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


def _of_the_parts(job: Job, builder: Builder) -> OwnCode:
    project = builder.config.project
    own = OwnCode()
    reads: set[str] = set()
    with config_reads.recording(builder.cfg, reads):
        if project.loop_methods:
            own = _of_the_trainer(job, builder)
        elif project.overrides("build_optimizer") and job.training.lr != builder.config.defaults.lr:
            builder.build_schedule(builder.build_optimizer(builder.build_model(torch.device("cpu"))))
        else:
            return own
    is_unread = config_reads.unread(["SOLVER.BASE_LR"], reads) and ".SOLVER.BASE_LR" not in own.source
    return replace(own, reads_lr=not is_unread or job.training.lr == builder.config.defaults.lr)


def _require_no_hooks_in_main(job: Job, builder: Builder) -> None:
    """A job that has `hooks` is taken to have brought them along."""
    if job.hooks or "register_hooks" in job.model.waive:
        return
    if place := builder.config.project.hooks_outside_the_class():
        raise InputError(
            f"{place} registers a hook outside the trainer class, and raydet runs only the class.\nMove it into "
            "build_hooks, or name it in the job's `hooks`. To train without it, set `model.waive: [register_hooks]`."
        )


def _build_loader(job: Job, builder: Builder, datasets: Datasets) -> Any:
    """One that reads a set with validation images in it is refused."""
    guard = DataGuard(datasets)
    read = DatasetCatalog.get

    def checked(name: str) -> Any:
        records = read(name)
        if name not in builder.data_metadata.val_names:  # it may only count those, and each batch is checked too
            guard.require_unscored(records)
        return records

    with mock.patch.object(DatasetCatalog, "get", checked), choosing_images(job.seed, 0):
        return builder.build_own_loader()


def _of_the_trainer(job: Job, builder: Builder) -> OwnCode:
    project = builder.config.project
    _require_runnable(job, builder)
    builder.build_model(torch.device("cpu"))  # a fault in this is none that a waiver would mend
    try:
        with tempfile.TemporaryDirectory() as folder:
            found = _of_the_instance(ProjectInstance(job, builder.running(_ALL), Place(torch.device("cpu"), folder)))
    except InputError as error:
        if not needs_workers(error):
            raise InputError(f"{str(error).rstrip('.')}. {_how_to_waive(project.loop_methods)}") from error
        found = replace(_ALL, source=_source_of([project.trainer_class]))  # nothing more can be known of it here
    return _less_the_waived(found, job.model.waive, "train" in project.loop_methods)


def _of_the_instance(instance: ProjectInstance) -> OwnCode:
    theirs = instance.trainer
    inner = private.inner_trainer(theirs)
    own_hooks = [hook for hook in instance.hooks.kept if not is_schedule(hook)]
    source = _source_of([type(part) for part in (theirs, inner, *own_hooks)])
    loader = instance.first_loader
    needs_its_loader = (
        loader is None  # it has not asked `build_train_loader`
        or getattr(inner, "data_loader", loader) is not loader
        or _holds_a_part_of(loader, [theirs, type(theirs), *own_hooks])
        or bool(private.REACHES_INTO_THE_LOADER.search(source))
    )
    has_run_step = is_own(type(theirs), "run_step") or is_own(type(inner), "run_step")
    reported, scores_another_model = ProjectEvaluations(instance).find_reported()
    return OwnCode(
        loop=True,
        step=has_run_step or needs_its_loader or instance.wrapped_model is not instance.model,
        loader=needs_its_loader,
        hooks=tuple(type(hook).__name__ for hook in own_hooks),
        reported=reported,
        scores_another_model=scores_another_model,
        best=instance.hooks.best,
        asks_for_optimizer="build_optimizer" in instance.given_parts,
        asks_for_schedule="build_lr_scheduler" in instance.given_parts,
        source=source,
    )


def _holds_a_part_of(loader: Any, holders: list[Any]) -> bool:
    """As a hook does that switches the mapper's strong augmentation off near the end."""
    parts = set(map(id, inner_parts(loader)))
    return any(id(value) in parts for holder in holders for value in vars(holder).values())


def _less_the_waived(found: OwnCode, waived: Sequence[str], has_own_train: bool) -> OwnCode:
    """Whatever a project's own `train` calls between its hooks is its step."""
    if has_own_train and "run_step" in waived:
        raise InputError("model.waive: the class's own train() decides what its step is. Waive `train` too.")
    has_own_step = has_own_train or (found.step and "run_step" not in waived)
    has_own_loader = has_own_step and found.loader and "build_train_loader" not in waived
    return replace(found, step=has_own_step, loader=has_own_loader)


def _source_of(kinds: list[type]) -> str:
    return "".join(map(targets.source_of, dict.fromkeys(own for kind in kinds for own in own_classes(kind))))


def _require_runnable(job: Job, builder: Builder) -> None:
    project = builder.config.project
    if "__init__" in job.model.waive:
        cause = "the job waives __init__"
    elif not all(hasattr(project.trainer_class, name) for name in ("before_step", "after_step")):
        cause = "the class has no before_step and after_step, as detectron2's TrainerBase has"
    else:
        return
    methods = project.loop_methods
    raise InputError(f"model.trainer: its {', '.join(methods)} cannot be run, since {cause}. {_how_to_waive(methods)}")


def _how_to_waive(methods: list[str]) -> str:
    return f"To train with only the parts that the class builds, list these in model.waive: {', '.join(methods)}."
