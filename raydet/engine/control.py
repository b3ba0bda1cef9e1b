"""How a run's rank 0 and whoever started it talk to each other. Plain values, so that any process can hold them."""

from enum import IntEnum
from typing import Any, Literal

from raydet.reporting.events import Event

Kind = Literal["train", "evaluate"]  # what workers are started for


class Order(IntEnum):
    NONE = 0
    STOP = 1  # save, and end the run
    REGROUP = 2  # save, and go on with other workers


class Link:
    """As it is here, nobody listens and nothing stops the run."""

    def send(self, event: Event) -> None:
        """Returns at once."""

    def say(self, text: str) -> None:
        """A note for the user."""
        self.send(Event.note(text))

    def alert(self, text: str) -> None:
        """A note from any rank, which may be about to die."""

    def order(self) -> Order:
        """The latest, without waiting."""
        return Order.NONE

    def is_preempted(self) -> bool:
        """Whether a worker's node is about to go. Every rank calls this together."""
        return False

    def may_go_on(self, step: int, scores: dict[str, dict[str, float]]) -> bool:
        """Waits for the verdict of a sweep's scheduler. `scores` has those of each run of the training, by its name."""
        return True

    def report(self, metrics: dict[str, Any], checkpoint: str | None) -> None:
        """Tells Ray Train of an evaluation, or of the folder of a finished checkpoint.

        Every rank calls this together.
        """
