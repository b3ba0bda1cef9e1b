"""What stands in for a loader in a project's trainer."""

from collections.abc import Iterator
from typing import Any, Self


class Feed:
    """Hands raydet's batches to a project's step, which may take any number of them."""

    def __init__(self) -> None:
        self.source: Iterator[Any] = iter(())  # set once training begins
        self.drawn = 0  # in the whole run

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self.drawn += 1
        return next(self.source)


class Trimmed:
    """A loader whose batches are cut down to a few images, so that a dry run stays quick."""

    def __init__(self, loader: Any, images: int) -> None:
        self._loader = loader
        self._images = images

    def __iter__(self) -> Iterator[Any]:
        return (trimmed(batch, self._images) for batch in self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def trimmed(batch: Any, images: int) -> Any:
    """Each list of samples in it keeps its first few."""
    if type(batch) is dict:
        return {key: trimmed(part, images) for key, part in batch.items()}
    if type(batch) not in (list, tuple):
        return batch
    if type(batch) is list and all(isinstance(sample, dict) for sample in batch):
        return batch[:images]
    return type(batch)(trimmed(part, images) for part in batch)
