"""The interface of an experiment tracker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class RunInfo:
    """The run that a logger is started for."""

    id: str  # the same in every attempt at one run
    name: str
    folder: str
    config: Mapping[str, Any]  # the resolved job
    step: int  # that this attempt starts from; anything logged for a later step came from a lost attempt
    history: Mapping[int, Mapping[str, float]]  # the scalars up to that step, by step


@dataclass(frozen=True)
class Picture:
    """An image to log."""

    pixels: np.ndarray  # RGB, of shape (height, width, 3)
    caption: str


class Logger:
    """The base of your own experiment tracker. List the class under `loggers`, and override only what you need.

    Rank 0 calls it, from one thread that is not training's. An exception is reported once and never ends the run.
    """

    def start(self, run: RunInfo) -> None:
        """Called once in each attempt, before anything is logged.

        Args:
            run: It has the run's `id`, `name`, `folder` and resolved job as `config`, the `step` that this attempt
                starts from, and the `history` of scalars up to that step.
        """

    def log_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """The values of one row of metrics.jsonl. A step may come in several calls, each with other names."""

    def log_images(self, step: int, key: str, pictures: Sequence[Picture]) -> None:
        """Images that a hook or the model has put. Each picture has RGB `pixels` and a `caption`."""

    def finish(self, failed: bool) -> None:
        """Called once the attempt's last checkpoint is written."""
