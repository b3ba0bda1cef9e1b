"""Train detectron2 models on Ray. docs/api.md lists the public names; each is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raydet.imports import without_collection

__version__ = "0.1.0"

_HOMES = {
    "InputError": "errors",
    "Job": "job",
    "RaydetError": "errors",
    "RunResult": "store.result",
    "SweepResult": "store.ledger",
    "TrainingError": "errors",
    "evaluate": "cluster.commands",
    "load_job": "jobfile",
    "load_model": "engine.predictor",
    "sweep": "cluster.commands",
    "train": "cluster.commands",
}
__all__ = [
    "InputError",
    "Job",
    "RaydetError",
    "RunResult",
    "SweepResult",
    "TrainingError",
    "evaluate",
    "load_job",
    "load_model",
    "sweep",
    "train",
]

if TYPE_CHECKING:
    from raydet.cluster.commands import evaluate, sweep, train
    from raydet.engine.predictor import load_model
    from raydet.errors import InputError, RaydetError, TrainingError
    from raydet.job import Job
    from raydet.jobfile import load_job
    from raydet.store.ledger import SweepResult
    from raydet.store.result import RunResult


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raydet' has no attribute {name!r}")
    with without_collection():
        return getattr(import_module(f"raydet.{_HOMES[name]}"), name)
