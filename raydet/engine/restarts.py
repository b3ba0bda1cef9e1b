"""When a run that has failed is started again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from raydet.utils.errors import TrainingError

T = TypeVar("T")


class AttemptFailed(Exception):
    """A failure that another attempt may get past. `what` starts a sentence, such as `The workers failed`."""

    def __init__(self, what: str, cause: str) -> None:
        super().__init__(what, cause)
        self.what = what
        self.cause = cause


@dataclass(frozen=True)
class Failures:
    """Those in a row with no progress between them."""

    count: int = 0
    saved_step: int = 0  # the furthest step that a checkpoint has reached

    def after_another(self, saved_step: int) -> "Failures":
        """Only a later step is progress: a failure may save the same step again, under a new name."""
        if saved_step > self.saved_step:
            return Failures(1, saved_step)
        return Failures(self.count + 1, self.saved_step)

    def allow_restart(self, max_failures: int) -> bool:
        return self.count <= max_failures


def with_restarts(
    attempt: Callable[[], T], saved_step: Callable[[], int], max_failures: int, say: Callable[[str], None]
) -> T:
    """Calls `attempt` until it raises no `AttemptFailed`, or has failed too often without saving a later step."""
    failures = Failures()
    while True:
        try:
            return attempt()
        except AttemptFailed as failure:
            failures = failures.after_another(saved_step())
            if not failures.allow_restart(max_failures):
                times = "1 time" if failures.count == 1 else f"{failures.count} times in a row"
                raise TrainingError(
                    f"{failure.what} {times}: {failure.cause}. log.txt has more; the same command resumes."
                ) from None
            say(f"{failure.what} ({failure.cause}). Restart {failures.count} of {max_failures}.")
