"""Experiment trackers behind one interface: wandb, TensorBoard, MLflow and the user's own."""

import os

from raydet.job import targets
from raydet.job.schema import Job, Target
from raydet.loggers import wandb_run
from raydet.loggers.base import Logger
from raydet.loggers.mlflow import MlflowLogger
from raydet.utils.errors import InputError, suggest

_BUILT_IN = {
    "tensorboard": "raydet.loggers.tensorboard:TensorBoardLogger",
    "mlflow": "raydet.loggers.mlflow:MlflowLogger",
}
# These name a process, a folder or a run of the driver's machine. The key travels apart, and stays out of any
# environment.
_NOT_FORWARDED = ("_SERVICE", "_DIR", "_PATH", "_PATHS", "_FILE", "_RUN_ID", "WANDB_API_KEY")


def build_logger(target: Target) -> Logger:
    """The logger that one entry of `loggers` names. It is not started."""
    if target.target == "wandb":
        raise InputError("loggers: wandb has a section of its own, `wandb`. Remove it from this list.")
    if ":" not in target.target and target.target not in _BUILT_IN:
        raise InputError(
            f"loggers: '{target.target}' is not built in, nor module:name. {suggest(target.target, _BUILT_IN)}"
        )
    logger = targets.call(target.model_copy(update={"target": _BUILT_IN.get(target.target, target.target)}))
    if not isinstance(logger, Logger):
        raise InputError(f"loggers: '{target.target}' does not give a raydet.Logger. Derive it from that.")
    return logger


def require_accepted(job: Job) -> None:
    """Refuses settings that a tracker rejects, with which the run would log nothing. No server is asked."""
    wandb_run.require_accepted(job.wandb)
    for target in job.loggers:
        build_logger(target)
    for logger in _mlflow_loggers(job):
        logger.require_accepted()


def _mlflow_loggers(job: Job) -> list[MlflowLogger]:
    return [MlflowLogger(**target.arguments) for target in job.loggers if target.target == "mlflow"]


def announcements(job: Job) -> list[str]:
    """A line for each of ours that logs outside the run folder."""
    return [f"MLflow logs to {logger.uri}." for logger in _mlflow_loggers(job)]


def stores_on_disk(job: Job) -> list[str]:
    """The trackers' files and folders outside the run folder, which rank 0 must see."""
    return [store for logger in _mlflow_loggers(job) if (store := logger.store_on_disk)]


def tracker_environment(job: Job) -> dict[str, str]:
    """This process's WANDB_* and MLFLOW_* settings, for rank 0 on another machine."""
    settings = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("WANDB_", "MLFLOW_")) and not name.endswith(_NOT_FORWARDED)
    }
    if any(target.target == "mlflow" for target in job.loggers):
        settings["MLFLOW_TRACKING_URI"] = MlflowLogger().uri  # for one that names none
    return settings
