"""What travels from the driver to a run's workers. Opening it imports neither torch nor the user's code."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import cloudpickle
import ray

from raydet.job.schema import Job


@dataclass(frozen=True)
class Ticket:
    job: Job
    task: Literal["train", "evaluate"]
    spec: Any  # a reference to pickled bytes, which can be loaded only once the user's modules can be imported
    datasets: Any  # a reference, so that a node holds one copy of the arrays
    mailbox: Any
    relative_python_path: tuple[str, ...]  # for nodes that have unpacked the working directory elsewhere
    keeps_workers: bool = False  # for the next trial of a sweep

    @classmethod
    def of(cls, task: Literal["train", "evaluate"], spec: Any, datasets: Any, mailbox: Any) -> Self:
        job = spec.recipe.job
        inside = [os.path.relpath(folder) for folder in job.python_path if Path(folder).is_relative_to(os.getcwd())]
        return cls(job, task, ray.put(cloudpickle.dumps(spec)), datasets, mailbox, tuple(inside))
