"""What the driver sends to each worker."""

from dataclasses import dataclass, field

from raydet.model.recipe import Recipe


@dataclass(frozen=True)
class RunSpec:
    """All that a worker needs beside the datasets: the resolved job and config, and the starting weights."""

    recipe: Recipe
    weights: bytes | None  # None where a checkpoint is there to resume from
    run_id: str = ""
    rungs: tuple[int, ...] = ()
    wandb_config: dict[str, object] = field(default_factory=dict)
    wandb_key: str | None = field(default=None, repr=False)
