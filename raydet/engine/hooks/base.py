"""What our hooks share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from detectron2.engine import HookBase
from detectron2.utils.events import EventStorage
from torch import nn

from raydet.model import state
from raydet.utils.seeds import seeded

# Puts other weights into the model for a block, such as their moving average.
Weights = Callable[[], AbstractContextManager[object]]


class StopTraining(BaseException):
    """Ends `trainer.train()` early. Raise it in `before_step`, on every rank.

    It is no `Exception`, because detectron2 would log that as a failure.
    """

    def __init__(self, reason: str = "hook") -> None:
        super().__init__(reason)
        self.reason = reason


class StepHook(HookBase):
    activity = "hooks"  # what its time is counted as

    def is_due(self, step: int) -> bool:
        """Whether it does work at this step that may fail on some ranks and not on others."""
        return False

    @property
    def step(self) -> int:
        """In `after_step`, the number of finished updates."""
        return int(self.trainer.storage.iter) + 1

    @property
    def model(self) -> nn.Module:
        return state.unwrapped(self.trainer.model)

    def fresh_scalar(self, name: str) -> float | None:
        """The value that was put at this very step, if there is one."""
        value, iteration = self.trainer.storage.latest().get(name, (None, None))
        return value if iteration == self.trainer.storage.iter else None

    @contextmanager
    def measuring(self, weights: Weights) -> Iterator[state.RankState]:
        """A block in which every rank has one model, and which leaves no trace on training."""
        with weights(), state.as_on_rank_zero(self.model) as shared, seeded(0, state.device_of(self.model)):
            yield shared


def scratch_storage(step: int) -> EventStorage:
    """For the scalars that a model puts while it is only being measured."""
    return EventStorage(step - 1)
