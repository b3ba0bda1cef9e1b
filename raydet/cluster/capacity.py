"""How many workers, of what size, a job gets on a cluster."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from raydet.job import jobfile
from raydet.job.schema import Job
from raydet.utils.errors import InputError


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float = 0


@dataclass(frozen=True)
class Capacity:
    nodes: Sequence[Node]
    can_grow: bool = False

    @classmethod
    def of_this_machine(cls) -> Self:
        """An upper bound, known before Ray has started."""
        import torch

        return cls([Node(os.cpu_count() or 1, torch.cuda.device_count())])

    @classmethod
    def of_the_cluster(cls) -> Self:
        import ray

        from raydet.cluster import private

        resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return cls([Node(own.get("CPU", 0), own.get("GPU", 0)) for own in resources], private.cluster_can_grow())

    def room(self, cpus: float, gpus: float) -> int:
        """For how many such workers."""
        return sum(min(math.floor(node.cpus / cpus + 1e-6), int(node.gpus) if gpus else 10**6) for node in self.nodes)


def worker_range(job: Job) -> tuple[int, int]:
    """Of a placed job."""
    workers = job.scaling.workers
    assert workers != "auto"
    return workers if isinstance(workers, tuple) else (workers, workers)


def place(job: Job, capacity: Capacity, shared: bool = False) -> Job:
    """The job with no `auto` left in its workers. With `shared`, it leaves room for a sweep's other trials."""
    scaling, nodes = job.scaling, capacity.nodes
    gpus = int(any(node.gpus for node in nodes)) if scaling.gpus_per_worker == "auto" else scaling.gpus_per_worker
    if scaling.workers == 0:
        if gpus > sum(node.gpus for node in nodes):
            raise InputError("scaling.gpus_per_worker is 1, and this machine has no GPU. Set it to 0.")
        return jobfile.override(job, {"scaling.gpus_per_worker": gpus})

    least_cpus = 1 if scaling.cpus_per_worker == "auto" else scaling.cpus_per_worker
    if scaling.workers == "auto":
        most = capacity.room(least_cpus, gpus) if gpus else sum(node.cpus >= least_cpus for node in nodes)
        per_pass = (job.training.batch_size or max(most, 1)) // job.training.accumulate
        workers = 1 if shared else max((count for count in range(1, most + 1) if per_pass % count == 0), default=1)
        job = job.model_copy(update={"scaling": scaling.model_copy(update={"workers": workers})})
    fewest, most = worker_range(job)

    cpus = least_cpus
    if scaling.cpus_per_worker == "auto" and gpus:
        cpus = max(min((node.cpus // node.gpus for node in nodes if node.gpus), default=1), 1)
    elif scaling.cpus_per_worker == "auto" and not shared:
        sizes = range(1, int(max(node.cpus for node in nodes)) + 1)
        cpus = max((size for size in sizes if capacity.room(size, 0) >= most), default=1)

    can_grow = capacity.can_grow if scaling.autoscaling == "auto" else scaling.autoscaling
    if (room := capacity.room(cpus, gpus)) < fewest and not can_grow:
        raise InputError(
            f"scaling.workers asks for {fewest} workers with {cpus:g} CPU{' and a GPU' * gpus} each, and there is room "
            f"for {room} ({sum(node.cpus for node in nodes):g} CPUs, {sum(node.gpus for node in nodes):g} GPUs). "
            "Ask for fewer or smaller ones, or set scaling.autoscaling=true to wait for more nodes."
        )
    return jobfile.override(job, {"scaling.cpus_per_worker": cpus, "scaling.gpus_per_worker": gpus})
