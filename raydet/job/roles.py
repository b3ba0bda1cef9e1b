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
    compared_by_effect: bool = False  # two values make the same trial if they draw or score alike


TRAINING = Role(Effect.WEIGHTS, OnResume.FIXED)
MUTABLE = replace(TRAINING, can_mutate=True)
DRAWING = replace(MUTABLE, needs_dry_run=False)
WEIGHTING = replace(DRAWING, compared_by_effect=True)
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
VALIDATION_CHECKSUM = Role(Effect.SCORES, OnResume.FREE)
# What the keys that are `compared_by_effect` come to.
EFFECTS = {
    "image weights": Role(Effect.WEIGHTS, OnResume.SAME_MEANING),
    "evaluation steps": replace(WATCHING, on_resume=OnResume.SAME_MEANING),
}


# The ways in which two runs can be the same. Each chooses the values that `store.run.differences` compares.
def blocks_resume(role: Role) -> bool:
    """With another value, the steps so far would not be this job's."""
    return role.on_resume == OnResume.FIXED


def changes_scores(role: Role) -> bool:
    """With another value, scores and detections do not compare. Files may move, and the hardware may change."""
    return role.effect in (Effect.WEIGHTS, Effect.SCORES) and role.on_resume != OnResume.SAME_MEANING


def changes_validation(role: Role) -> bool:
    """With another value, the scores are of other images or labels."""
    return role is VALIDATION_CHECKSUM


def changes_trial(role: Role) -> bool:
    """With another value, a sweep has another trial."""
    return not role.compared_by_effect


def changes_training(role: Role) -> bool:
    """With another value, a trial needs a training of its own."""
    return changes_trial(role) and not role.only_watches
