"""What a key of the job means to the rest of raydet. Every field of the schema carries one `Role`."""

from dataclasses import dataclass, replace
from enum import Enum, auto


class Effect(Enum):
    """The most that another value can change."""

    WEIGHTS = auto()
    ROUNDING = auto()  # it follows the hardware. The job is the same, though its weights need not be bit-identical.
    SCORES = auto()
    NOTHING = auto()


class OnResume(Enum):
    """Whether a run that has begun may go on with another value."""

    FREE = auto()
    FIXED = auto()
    SAME_MEANING = auto()  # it may be written differently, such as a path that has moved, if it resolves to the same


@dataclass(frozen=True)
class Role:
    """A section's role holds for all the keys in it that have none of their own."""

    effect: Effect
    on_resume: OnResume
    is_path: bool = False
    can_be_swept: bool = True
    can_mutate: bool = False  # whether a PBT trial can change it when it takes over another's checkpoint
    needs_dry_run: bool = True  # whether another value may build another model, or fail where this one works
    decides_data: bool = False  # the classes, or which images are in which set
    only_watches: bool = False  # trials that differ in such keys alone share one training
    is_in_weights_file: bool = True

    @property
    def changes_weights(self) -> bool:
        return self.effect in (Effect.WEIGHTS, Effect.ROUNDING)


TRAINING = Role(Effect.WEIGHTS, OnResume.FIXED)
MUTABLE = replace(TRAINING, can_mutate=True)
DRAWING = replace(MUTABLE, needs_dry_run=False)
LENGTH = Role(Effect.WEIGHTS, OnResume.FREE, needs_dry_run=False)
METHOD = Role(Effect.WEIGHTS, OnResume.FREE)  # how the same step is computed, or what is done when it cannot be
DATA = Role(Effect.WEIGHTS, OnResume.SAME_MEANING, decides_data=True)
DATA_PATH = replace(DATA, is_path=True)
SCORED_DATA = Role(Effect.SCORES, OnResume.FREE, decides_data=True)
CODE = Role(Effect.WEIGHTS, OnResume.SAME_MEANING)  # where the user's own modules are
HARDWARE = Role(Effect.ROUNDING, OnResume.FREE, needs_dry_run=False)
WATCHING = Role(Effect.SCORES, OnResume.FREE, only_watches=True)
RECORDING = Role(Effect.NOTHING, OnResume.FREE, only_watches=True, is_in_weights_file=False)
OF_THE_SWEEP = Role(Effect.NOTHING, OnResume.FREE, can_be_swept=False)  # its trials must share it
