"""How many workers, of what size, a job gets on a cluster."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from raydet.job import jobfile
from raydet.job.schema import Job, Scaling
from raydet.utils.errors import InputError

_MOST_TRIALS_WHILE_GROWING = 8  # at once by default, on a cluster that adds nodes for them


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float = 0
    others: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, resources: Mapping[str, float]) -> Self:
        return cls(resources.get("CPU", 0), resources.get("GPU", 0), resources)


@dataclass(frozen=True)
class Capacity:
    nodes: Sequence[Node]
    can_grow: bool = False
    startable: Sequence[Node] = ()  # all that the autoscaler may have, whether they are up or not

    @classmethod
    def of_this_machine(cls) -> Self:
        """An upper bound, known before Ray has started."""
        import torch

        return cls([Node(os.cpu_count() or 1, torch.cuda.device_count())])

    @classmethod
    def of_the_cluster(cls) -> Self:
        import ray

        from raydet.cluster import private

        nodes = [Node.of(node["Resources"]) for node in ray.nodes() if node["Alive"]]
        startable = [Node.of(own) for own, most in private.startable_nodes() for _ in range(most)]
        return cls(nodes, len(startable) >= len(nodes), startable)  # the head is among the nodes

    def suiting(self, scaling: Scaling) -> Self:
        """Only the nodes that have the accelerator type and the other resources that each worker asks for."""

        def suit(nodes: Sequence[Node]) -> list[Node]:
            wanted = _other_resources(scaling).items()
            # Before Ray has started, this machine's other resources are not known.
            return [
                node
                for node in nodes
                if not node.others or all(node.others.get(name, 0) >= own for name, own in wanted)
            ]

        return replace(self, nodes=suit(self.nodes), startable=suit(self.startable))

    def room(self, cpus: float, gpus: float) -> int:
        """For how many such workers, on the nodes that are up."""
        return sum(min(math.floor(node.cpus / cpus + 1e-6), int(node.gpus) if gpus else 10**6) for node in self.nodes)


def _other_resources(scaling: Scaling) -> dict[str, float]:
    return scaling.resources | (
        {f"accelerator_type:{scaling.accelerator_type}": 0.001} if scaling.accelerator_type else {}
    )


def worker_resources(scaling: Scaling) -> dict[str, float]:
    """What Ray reserves for one worker of a placed job."""
    gpus = {"GPU": 1.0} if scaling.gpus_per_worker else {}
    return {"CPU": float(scaling.cpus_per_worker)} | gpus | _other_resources(scaling)


def worker_range(job: Job) -> tuple[int, int]:
    """Of a placed job."""
    workers = job.scaling.workers
    assert workers != "auto"
    return workers if isinstance(workers, tuple) else (workers, workers)


def place(job: Job, capacity: Capacity, shared: bool = False, key: str = "scaling.workers") -> Job:
    """The job with no `auto` left in its workers. With `shared`, it leaves room for a sweep's other trials.

    `key` is how the user asked for the workers. Only a job's own key can wait for more nodes.
    """
    scaling, knows_node_types = job.scaling, bool(capacity.startable)
    capacity = capacity.suiting(scaling) if scaling.workers else capacity
    nodes, possible = capacity.nodes, [*capacity.nodes, *capacity.startable]
    gpus = int(any(node.gpus for node in possible)) if scaling.gpus_per_worker == "auto" else scaling.gpus_per_worker
    if scaling.workers == 0:
        if gpus > sum(node.gpus for node in nodes):
            raise InputError("scaling.gpus_per_worker is 1, and this machine has no GPU. Set it to 0.")
        return jobfile.override(job, {"scaling.gpus_per_worker": gpus})

    least_cpus = 1 if scaling.cpus_per_worker == "auto" else scaling.cpus_per_worker
    if scaling.workers == "auto":
        most = capacity.room(least_cpus, gpus) if gpus else sum(node.cpus >= least_cpus for node in nodes)
        per_pass = (job.training.batch_size or max(most, 1)) // job.training.least_passes
        workers = 1 if shared else max((count for count in range(1, most + 1) if per_pass % count == 0), default=1)
        job = job.model_copy(update={"scaling": scaling.model_copy(update={"workers": workers})})
    fewest, most = worker_range(job)

    cpus = least_cpus
    if scaling.cpus_per_worker == "auto" and gpus:
        cpus = max(min((node.cpus // node.gpus for node in possible if node.gpus), default=1), 1)
    elif scaling.cpus_per_worker == "auto" and not shared:
        pool = capacity if capacity.room(1, 0) >= most else Capacity(possible)
        sizes = range(1, int(max((node.cpus for node in possible), default=0)) + 1)
        cpus = max((size for size in sizes if pool.room(size, 0) >= most), default=1)

    can_grow = capacity.can_grow if scaling.autoscaling == "auto" else scaling.autoscaling
    if scaling.autoscaling == "auto" and knows_node_types and Capacity(possible).room(cpus, gpus) < fewest:
        can_grow, capacity, nodes = False, Capacity(possible), possible
    if (room := capacity.room(cpus, gpus)) < fewest and not can_grow:
        each = " and ".join([f"{cpus:g} CPU", *(["a GPU"] if gpus else []), *_other_resources(scaling)])
        message = (
            f"{key} asks for {fewest} workers with {each} each, and there is room for {room} "
            f"({sum(node.cpus for node in nodes):g} CPUs, {sum(node.gpus for node in nodes):g} GPUs). "
            "Ask for fewer or smaller ones."
        )
        if key == "scaling.workers":
            message += (
                " To wait for more nodes, set scaling.autoscaling=true, and set scaling.gpus_per_worker and "
                "scaling.cpus_per_worker to suit those nodes."
            )
        raise InputError(message)
    return jobfile.override(job, {"scaling.cpus_per_worker": cpus, "scaling.gpus_per_worker": gpus})


def concurrency_for(jobs: Sequence[Job], wanted: int | str, capacity: Capacity) -> int:
    """As many of the largest trial as fit. More would hold resources that the running ones wait for."""
    counts = []
    for job in {repr((job.scaling, job.training)): job for job in jobs}.values():
        scaling = (placed := place(job, capacity, shared=True)).scaling
        size, most = (float(scaling.cpus_per_worker), float(scaling.gpus_per_worker)), worker_range(placed)[1]
        own = capacity.suiting(scaling)
        counts.append(max(own.room(*size) // most, Capacity(own.startable).room(*size) // most, 1))
    if isinstance(wanted, str):
        return min(*counts, _MOST_TRIALS_WHILE_GROWING) if capacity.can_grow else min(counts)
    return wanted if capacity.can_grow else min(wanted, *counts)
