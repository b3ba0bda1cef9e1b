"""When a run that has failed is started again."""

from dataclasses import dataclass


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
