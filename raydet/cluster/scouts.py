"""Finds out how many workers can be placed right now, by reserving room for them one at a time.

A reservation that is still waiting also tells the autoscaler to add a node.
"""

import time
from types import TracebackType
from typing import Self

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group


class Scouts:
    def __init__(self, resources: dict[str, float], count: int) -> None:
        self._groups = [placement_group([resources]) for _ in range(count)]

    def placed(self) -> int:
        return sum(placement_group_table(group)["state"] == "CREATED" for group in self._groups)

    def settled(self, seconds: float) -> int:
        """The number placed, once all are or `seconds` have passed."""
        deadline = time.monotonic() + seconds
        while (placed := self.placed()) < len(self._groups) and time.monotonic() < deadline:
            time.sleep(0.05)
        return placed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        for group in self._groups if ray.is_initialized() else ():
            remove_placement_group(group)
