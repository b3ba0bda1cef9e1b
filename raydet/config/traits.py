"""What is known of a model's behaviour."""

from dataclasses import dataclass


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
