"""What travels to a run's workers. Opening it imports neither torch nor the user's code."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import cloudpickle
import ray

from raydet.engine.control import Kind
from raydet.install.installed import code_checksums
from raydet.job.schema import Job


@dataclass(frozen=True)
class DriversCode:
    """What a worker needs to run the same code as the driver."""

    checksums: dict[str, str | None]  # by package
    python_path: tuple[str, ...]  # relative, for nodes that have unpacked the working directory elsewhere

    @classmethod
    def of(cls, job: Job) -> Self:
        """Call it on the driver."""
        inside = [folder for folder in job.python_path if Path(folder).is_relative_to(os.getcwd())]
        return cls(code_checksums(), tuple(map(os.path.relpath, inside)))


@dataclass(frozen=True)
class Task:
    """One run or one evaluation, for a group of workers."""

    job: Job
    kind: Kind
    spec: Any  # a reference to pickled bytes, which can be loaded only once the user's modules can be imported
    datasets: Any  # a reference, so that a node holds one copy of the arrays
    mailbox: Any
    code: DriversCode
    folders: tuple[str, ...]  # of the run, and of those that share its training
    is_trial: bool = False  # a trial reports to Tune and not to Train, and its workers wait for the next one

    @classmethod
    def of(cls, kind: Kind, spec: Any, datasets: Any, mailbox: Any, code: DriversCode, **more: Any) -> Self:
        folders = tuple(item.job.folder for item in (spec, *spec.companions))
        pickled = ray.put(cloudpickle.dumps(spec))
        return cls(spec.job, kind, pickled, datasets, mailbox, code, folders, **more)

    def keeps_workers(self, outcome: Any) -> bool:
        """Whether its workers wait for another task, once it has ended like this."""
        return self.is_trial and outcome in ("finished", "stopped")
