"""What the driver sends to each worker."""

from dataclasses import dataclass, field

import numpy as np

from raydet.config.builder import Builder
from raydet.config.traits import ModelTraits
from raydet.job.schema import Job


@dataclass(frozen=True, repr=False)
class Logins:
    """The driver's settings for the trackers. They must never be stored."""

    environment: dict[str, str] = field(default_factory=dict)
    wandb_key: str | None = None


@dataclass(frozen=True)
class RunSpec:
    """All that a worker needs beside the datasets."""

    job: Job
    builder: Builder
    traits: ModelTraits
    weights: bytes | None = None  # the starting ones; None where a checkpoint is there to resume from
    image_factors: np.ndarray | None = None  # how often the project's own loader draws each training image
    run_id: str = ""
    validation: str = ""  # names the validation data, as run.json does
    rungs: tuple[int, ...] = ()
    wandb_config: dict[str, object] = field(default_factory=dict)
    inherited_classes: tuple[str, ...] = ()  # those of the run that the starting weights come from
    companions: tuple["RunSpec", ...] = ()  # runs that differ only in how they are watched, and share this training
    logins: Logins = field(default_factory=Logins)
