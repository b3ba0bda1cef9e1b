"""Finds out how many workers can be placed right now, by reserving room for them.

A reservation that is still waiting also tells the autoscaler to add nodes.
"""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from raydet.cluster.capacity import worker_resources
from raydet.job.schema import Scaling

_SPARE = "raydet-spare"  # starts the name of a reservation that a run can do without


def _reserve(scaling: Scaling, workers: int, name: str = "") -> Any:
    labels: Any = [scaling.label_selector] * workers if scaling.label_selector else None
    return placement_group([worker_resources(scaling)] * workers, name=name, bundle_label_selector=labels)


class Reservation:
    """The `fewest` workers are reserved together, so that two runs cannot each hold half of what both need."""

    def __init__(self, scaling: Scaling, fewest: int, most: int) -> None:
        self._most = most
        self.groups = [_reserve(scaling, fewest)] if fewest else []
        self.groups += [_reserve(scaling, 1, f"{_SPARE}-{uuid.uuid4().hex}") for _ in range(most - fewest)]

    def placed(self) -> int:
        return sum(group.bundle_count for group in self.groups if placement_group_table(group)["state"] == "CREATED")

    def settled(self, seconds: float) -> int:
        """The number placed, once all are or `seconds` have passed."""
        deadline = time.monotonic() + seconds
        while (placed := self.placed()) < self._most and time.monotonic() < deadline:
            time.sleep(0.05)
        return placed


@contextmanager
def reserving(scaling: Scaling, fewest: int, most: int) -> Iterator[Reservation]:
    reservation = Reservation(scaling, fewest, most)
    try:
        yield reservation
    finally:
        for group in reservation.groups if ray.is_initialized() else ():
            remove_placement_group(group)


def others_wait_for_room() -> bool:
    """Whether any job on the cluster cannot start for lack of CPUs that are in use."""
    for group in placement_group_table().values():
        is_waiting = group["state"] == "PENDING" and group["stats"]["scheduling_state"] != "INFEASIBLE"
        needs_cpus = any("CPU" in bundle for bundle in group["bundles"].values())
        if is_waiting and needs_cpus and not group["name"].startswith(_SPARE):
            return True
    return False
