"""How many workers, of what size, a job gets on a cluster."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from raydet.cluster import ray_versions
from raydet.job import jobfile
from raydet.job.schema import Job, Scaling
from raydet.utils.errors import InputError, counted

_MOST_TRIALS_WHILE_GROWING = 8  # at once by default, on a cluster that adds nodes for them


@dataclass(frozen=True)
class Node:
    """A machine's resources. Its other resources and its labels are known only once Ray has started there."""

    cpus: float
    gpus: float = 0
    others: Mapping[str, float] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, resources: Mapping[str, float], labels: Mapping[str, str] | None = None) -> Self:
        return cls(resources.get("CPU", 0), resources.get("GPU", 0), resources, labels or {})

    def suits(self, scaling: Scaling) -> bool:
        """Whether it may take such workers. A head that offers no CPUs takes none."""
        if self.others and any(self.others.get(name, 0) < amount for name, amount in _other_resources(scaling).items()):
            return False
        if self.labels and not all(
            _selects(want, self.labels.get(key)) for key, want in scaling.label_selector.items()
        ):
            return False
        return self.cpus > 0


def _selects(condition: str, label: str | None) -> bool:
    """Ray's conditions are `a`, `!a`, `in(a,b)` and `!in(a,b)`."""
    if condition.startswith("!"):
        return not _selects(condition[1:], label)
    listed = re.fullmatch(r"in\((.*)\)", condition)
    return label in ([value.strip() for value in listed[1].split(",")] if listed else [condition])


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
    def of_nodes_that_are_up(cls) -> Self:
        """Of the cluster that Ray is connected to."""
        import ray

        return cls([Node.of(node["Resources"], node["Labels"]) for node in ray.nodes() if node["Alive"]])

    @classmethod
    def of_the_cluster(cls) -> Self:
        """With the nodes that its autoscaler may start."""
        from raydet.cluster import private

        nodes = cls.of_nodes_that_are_up().nodes
        startable = [Node.of(own) for own, most in private.startable_nodes() for _ in range(most)]
        return cls(nodes, len(startable) >= len(nodes), startable)  # the head is among the nodes

    @classmethod
    def of_a_cluster_at(cls, address: str) -> Self:
        """For a machine that is not part of it. `address` is its dashboard's, which jobs are submitted to."""
        from ray.util.state import list_nodes

        alive = list_nodes(address, filters=[("state", "=", "ALIVE")], limit=10_000)
        return cls([Node.of(node.resources_total) for node in alive])

    def suiting(self, scaling: Scaling) -> Self:
        """Only the nodes that have all that each worker asks for."""
        nodes = [node for node in self.nodes if node.suits(scaling)]
        return replace(self, nodes=nodes, startable=[node for node in self.startable if node.suits(scaling)])

    @property
    def gpus(self) -> int:
        """Those of the nodes that are up."""
        return sum(int(node.gpus) for node in self.nodes)

    def room_for(self, scaling: Scaling) -> int:
        """For how many workers of a placed job, on the nodes that are up."""
        return self.suiting(scaling).room(float(scaling.cpus_per_worker), float(scaling.gpus_per_worker))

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

    ray_versions.require_features(scaling)
    cpus = _cpus_per_gpu(possible) if gpus else 1
    if scaling.cpus_per_worker != "auto":
        cpus = scaling.cpus_per_worker
    if scaling.workers == "auto":
        available = capacity.room(cpus, gpus) if gpus else sum(node.cpus >= cpus for node in nodes)
        batch_size = job.training.batch_size
        images = batch_size // job.training.least_passes if batch_size else available  # each worker needs one
        workers = 1 if shared else max(min(available, images), 1)
        job = job.model_copy(update={"scaling": scaling.model_copy(update={"workers": workers})})
    fewest, most = worker_range(job)

    if scaling.cpus_per_worker == "auto" and not gpus and not shared:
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


def _cpus_per_gpu(nodes: Sequence[Node]) -> float:
    """The most that leaves no GPU without a worker. It is a fraction only where a node has more GPUs than CPUs."""
    share = min((node.cpus / node.gpus for node in nodes if node.gpus), default=1)
    return math.floor(share) if share >= 1 else math.floor(share * 100) / 100


def idle_gpu_notes(asked: Job, placed: Job, capacity: Capacity) -> list[str]:
    """Where `workers: auto` has found more GPUs than the batch has images, says what batch would use them."""
    if asked.scaling.workers != "auto" or not placed.scaling.gpus_per_worker:
        return []
    workers = worker_range(placed)[1]
    room = capacity.room_for(placed.scaling)
    if workers >= room:
        return []
    return [
        f"training.batch_size {placed.training.batch_size} is enough for {counted(workers, 'GPU')} of the {room}.\n"
        f"A batch of {room * placed.training.least_passes} or more would use them all; "
        f"`raydet init --gpus {room}` writes one."
    ]


def concurrency_for(jobs: Sequence[Job], wanted: int | str, capacity: Capacity) -> int:
    """As many of the largest trial as fit. More would hold resources that the running ones wait for."""
    counts = []
    for job in {repr((job.scaling, job.training)): job for job in jobs}.values():
        placed = place(job, capacity, shared=True)
        room = max(capacity.room_for(placed.scaling), Capacity(capacity.startable).room_for(placed.scaling))
        counts.append(max(room // worker_range(placed)[1], 1))
    if isinstance(wanted, str):
        return min(*counts, _MOST_TRIALS_WHILE_GROWING) if capacity.can_grow else min(counts)
    return wanted if capacity.can_grow else min(wanted, *counts)
