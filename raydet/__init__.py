"""Train detectron2 models on Ray. `__all__` lists the public names, and each is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raydet.utils.errors import needing_detectron2
from raydet.utils.imports import allow_a_read_only_disk, without_collection

__version__ = "0.4.0"

_HOMES = {
    "InputError": "utils.errors",
    "Job": "job.schema",
    "Logger": "loggers.base",
    "RaydetError": "utils.errors",
    "Reader": "data.readers.user_reader",
    "RunResult": "store.result",
    "Sampler": "data.sampling.sampler",
    "Step": "engine.step",
    "SweepResult": "store.sweep",
    "TrainingError": "utils.errors",
    "audit": "api.auditing",
    "evaluate": "api.evaluating",
    "export": "api.exporting",
    "load_job": "job.jobfile",
    "load_model": "inference.predictor",
    "sweep": "api.training",
    "train": "api.training",
    "train_loop": "cluster.train.train_loop",
    "trainable": "cluster.tune.trainable",
}
__all__ = [
    "InputError",
    "Job",
    "Logger",
    "RaydetError",
    "Reader",
    "RunResult",
    "Sampler",
    "Step",
    "SweepResult",
    "TrainingError",
    "audit",
    "evaluate",
    "export",
    "load_job",
    "load_model",
    "sweep",
    "train",
    "train_loop",
    "trainable",
]

if TYPE_CHECKING:
    from raydet.api.auditing import audit
    from raydet.api.evaluating import evaluate
    from raydet.api.exporting import export
    from raydet.api.training import sweep, train
    from raydet.cluster.train.train_loop import train_loop
    from raydet.cluster.tune.trainable import trainable
    from raydet.data.readers.user_reader import Reader
    from raydet.data.sampling.sampler import Sampler
    from raydet.engine.step import Step
    from raydet.inference.predictor import load_model
    from raydet.job.jobfile import load_job
    from raydet.job.schema import Job
    from raydet.loggers.base import Logger
    from raydet.store.result import RunResult
    from raydet.store.sweep import SweepResult
    from raydet.utils.errors import InputError, RaydetError, TrainingError


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raydet' has no attribute {name!r}")
    allow_a_read_only_disk()
    with without_collection(), needing_detectron2():
        return getattr(import_module(f"raydet.{_HOMES[name]}"), name)
