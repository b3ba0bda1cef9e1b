"""Finds out how many workers can be placed right now, by reserving room for them.

A reservation that is still waiting also tells the autoscaler to add nodes.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from raydet.cluster.capacity import worker_resources
from raydet.job.schema import Scaling


class Reservation:
    """The `fewest` workers are reserved together, so that two runs cannot each hold half of what both need."""

    def __init__(self, scaling: Scaling, fewest: int, most: int) -> None:
        self._most = most
        self.groups = [
            placement_group(
                [worker_resources(scaling)] * size,
                bundle_label_selector=[scaling.label_selector] * size if scaling.label_selector else None,  # type: ignore[arg-type]
            )
            for size in [fewest, *[1] * (most - fewest)]
        ]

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
    """Whether any job on the cluster has asked for CPUs that it has not got yet."""
    waiting = [group for group in placement_group_table().values() if group["state"] == "PENDING"]
    return any("CPU" in bundle for group in waiting for bundle in group["bundles"].values())
