"""Reads new scalars out of detectron2's EventStorage, each under its own step."""

from collections import defaultdict
from itertools import takewhile

from detectron2.utils.events import EventStorage


class ScalarReader:
    def __init__(self, start_iter: int) -> None:
        self._last_read = start_iter - 1
        self._start = start_iter - 2  # a resumed run may first finish the hooks of its last step
        self._seen: dict[str, int] = {}

    def read(self, storage: EventStorage) -> dict[int, dict[str, float]]:
        """By step. Of a scalar that was put at every step since the last call, only the latest value is taken."""
        rows: dict[int, dict[str, float]] = defaultdict(dict)
        for name, history in storage.histories().items():
            seen = self._seen.get(name, self._start)
            fresh = list(takewhile(lambda point: point[1] > seen, reversed(history.values())))  # noqa: B023
            if not fresh:
                continue
            self._seen[name] = fresh[0][1]
            every_step = len({iteration for _, iteration in fresh}) >= storage.iter - self._last_read
            for value, iteration in reversed(fresh[:1] if every_step else fresh):
                # In `after_train`, detectron2's iteration is one past the last.
                rows[min(int(iteration), storage.iter) + 1][name] = value
        self._last_read = storage.iter
        return dict(sorted(rows.items()))
