"""What is known of a model's behaviour, and of its project's."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ModelTraits:
    """A config states what it can, and the dry run returns what it has seen."""

    tasks: tuple[str, ...]  # what can be scored; the model's own task comes last
    has_foreign_architecture: bool = False
    has_evaluator: bool = False  # of the config's own or of its trainer class, and one that works
    has_test_augmentation: bool = False
    has_reentrant_checkpoints: bool = False
    patches: tuple[str, ...] = ()  # the user's replacements of detectron2's losses
    needs_gpu: bool = False
    needs_workers: bool = False  # the driver could not run the model, so the workers try it out


@dataclass(frozen=True)
class OwnCode:
    """Which of a project's training code is run."""

    loop: bool = False  # its trainer class is instantiated, and takes the steps
    step: bool = False  # in place of raydet's
    loader: bool = False  # in place of raydet's
    hooks: tuple[str, ...] = ()  # by class, less those that raydet's replace
    reported: tuple[int, int] = (0, 0)  # which call of `test` in which of its evaluations gives the run's scores
    scores_another_model: bool = False  # than the trained one, in that call
    best: tuple[str, str] | None = None  # the metric and the mode that its `BestCheckpointer` goes by
    reads_lr: bool = True  # whether its optimizer follows `training.lr`
    reads_batch_size: bool = True  # whether its loader follows `training.batch_size`
    asks_for_optimizer: bool = True  # whether its `__init__` calls the builder, which gives the job's
    asks_for_schedule: bool = True
    source: str = field(default="", repr=False)  # of its trainer and those hooks

    @property
    def names(self) -> list[str]:
        """What of it decides the weights, as the user is told it."""
        names = [name for name, is_own in (("step", self.step), ("loader", self.loader)) if is_own]
        if self.hooks:
            names.append(f"hooks ({', '.join(self.hooks)})")
        return names

    @property
    def steps_its_scheduler(self) -> bool:
        """Whether its step does that by itself, and not through detectron2's hook."""
        return self.step and "scheduler.step(" in self.source
