"""Builds and runs every part of a job once on the driver, so that a mistake is reported before workers start."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch
from detectron2.layers import DeformConv, ModulatedDeformConv

from raydet.data import metadata
from raydet.data.loader import Request, load_batches
from raydet.job import targets
from raydet.job.schema import Job
from raydet.job.targets import blame
from raydet.model import state
from raydet.model.build import build_model
from raydet.model.weights import load_starting_weights
from raydet.preflight.resolve import Resolved
from raydet.store.weights import serialise
from raydet.utils.errors import InputError


@dataclass(frozen=True)
class TryOut:
    """What trying a job out gave."""

    weights: bytes | None
    needs_gpu: bool

    def require_device(self, job: Job) -> None:
        if self.needs_gpu and not job.scaling.gpus_per_worker:
            raise InputError(f"{job.model.config} has deformable convolutions, which detectron2 trains on GPUs only.")


def try_out(resolved: Resolved, say: Callable[[str], None], with_weights: bool = True) -> TryOut:
    """Builds every part once, so that a mistake in any of them is reported now."""
    job, recipe, datasets = resolved.job, resolved.recipe, resolved.datasets
    metadata.register(recipe.data_metadata, datasets)
    model = build_model(recipe, torch.device("cpu"))
    with blame("the optimizer or its schedule cannot be built"):
        recipe.build_schedule(recipe.build_optimizer(model))
    mappers = [(datasets.train, lambda: recipe.mapper(True))]
    mappers += [(val.records, lambda: recipe.mapper(False)) for val in datasets.val[:1]]
    mappers += [(val.records, recipe.validation_mapper) for val in datasets.val[:1] if job.validation_loss]
    for records, mapper in mappers:
        with blame(f"the mapper fails on {records.file(0)}"):
            next(load_batches(records, mapper(), [Request([0], [0])]))
    for target in job.hooks:
        signature = inspect.signature(targets.find(target))
        with blame(f"hooks: '{target.target}' does not take these arguments"):
            signature.bind(**({"cfg": None} if "cfg" in signature.parameters else {}) | target.arguments)
    if job.evaluation.evaluator:
        targets.find(job.evaluation.evaluator)
    for note in (
        load_starting_weights(model, str(job.model.weights), recipe.data_metadata.classes) if with_weights else ()
    ):
        say(note)
    return TryOut(
        bytes(serialise(state.cpu_copy(model.state_dict()))) if with_weights else None,
        needs_gpu=any(isinstance(module, DeformConv | ModulatedDeformConv) for module in model.modules()),
    )
