"""What the driver sends to each worker."""

from dataclasses import dataclass, field

from raydet.config.builder import Builder


@dataclass(frozen=True)
class RunSpec:
    """All that a worker needs beside the datasets: the resolved job and config, and the starting weights."""

    builder: Builder
    weights: bytes | None  # None where a checkpoint is there to resume from
    run_id: str = ""
    validation: str = ""  # names the validation data, as run.json does
    rungs: tuple[int, ...] = ()
    wandb_config: dict[str, object] = field(default_factory=dict)
    inherited_classes: tuple[str, ...] = ()  # those of the run that the starting weights come from
    companions: tuple["RunSpec", ...] = ()  # runs that differ only in how they are watched, and share this training
    environment: dict[str, str] = field(default_factory=dict, repr=False)  # the driver's settings for the trackers
    wandb_key: str | None = field(default=None, repr=False)
