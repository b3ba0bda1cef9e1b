"""What the engine needs from a detectron2 config, whether it is yacs or a LazyConfig."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from detectron2.data import transforms
from torch import nn

from raydet.data.cleaning import Needs
from raydet.data.loader import Mapper
from raydet.data.metadata import DataMetadata
from raydet.job import targets
from raydet.job.schema import Job, Target


@dataclass(frozen=True)
class Defaults:
    """The config's values for what a job may leave unset."""

    steps: int
    batch_size: int
    lr: float
    weights: str
    train_sets: Sequence[str]
    val_sets: Sequence[str]
    eval_every: int
    checkpoint_every: int
    repeat_threshold: float = 0
    balance: bool = False
    optimizer: str | dict[str, Any] | None = None
    clip_norm: float = 0


@dataclass(frozen=True)
class Loading:
    aspect_ratio_grouping: bool
    processes: int
    processes_are_chosen: bool  # by the job, so they are not capped by the worker's CPUs


class Recipe(ABC):
    """Opened on the driver, fitted to the job and its data, and then sent to the workers."""

    cfg: Any
    defaults: Defaults
    loading: Loading
    needs: Needs
    image_format: str
    tasks: tuple[str, ...]  # what can be scored; the model's own task comes last
    settings: dict[str, Any]  # before fitting, less what a resumed run may change
    has_loss_without_objects = True
    oks_sigmas: Sequence[float] = ()
    job: Job
    data_metadata: DataMetadata

    def fit(self, job: Job, data_metadata: DataMetadata) -> None:
        """Writes the resolved job and the data's classes into the config."""
        self.job, self.data_metadata = job, data_metadata
        if self.needs.keypoints and not self.oks_sigmas and data_metadata.keypoints != 17:
            self.oks_sigmas = [0.05] * data_metadata.keypoints  # COCO's own are for its 17 human joints
        self._fit()

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        target = self.job.training.optimizer
        if target is None or target.target in ("sgd", "adamw"):
            return self._optimizer(model, target)
        optimizer: torch.optim.Optimizer = targets.call(target, self.cfg, model)
        return optimizer

    def mapper(self, is_train: bool) -> Mapper:
        if not (target := self.job.data.mapper):
            return self._mapper(is_train)
        maker = targets.find(target)
        parameters = inspect.signature(maker).parameters
        if inspect.isfunction(maker) and not {"cfg", "config"} & {*parameters}:
            # It is the mapper itself. It cannot be told when it is scoring, so it is for training alone.
            return partial(maker, **target.arguments) if is_train else self._mapper(is_train)
        # detectron2 calls the flag `is_train`, and other projects have their own names for it.
        flags = [name for name in ("is_train", "is_training", "training", "train") if name in parameters]
        flags += ["is_train" for parameter in parameters.values() if parameter.kind == parameter.VAR_KEYWORD]
        if not flags and not is_train:
            return self._mapper(is_train)
        with targets.blame(f"'{target.target}' failed"):
            mapper: Mapper = maker(self.cfg, **dict.fromkeys(flags[:1], is_train) | target.arguments)
        return mapper

    def validation_mapper(self) -> Mapper:
        """Keeps the labels, as in training, but with validation's augmentations: by default a plain resize."""
        mapper: Any = self.mapper(is_train=True)
        listed = self.job.validation_loss.augmentations if self.job.validation_loss else None
        chosen = self.test_augmentations() if listed is None else [_augmentation(target) for target in listed]
        # These are the names under which DatasetMapper and the mappers of detectron2's projects keep theirs.
        for name in ("augmentations", "augmentation", "tfm_gens"):
            if hasattr(mapper, name):
                is_list = isinstance(getattr(mapper, name), list | tuple)
                setattr(mapper, name, chosen if is_list else transforms.AugmentationList(chosen))
        return mapper  # type: ignore[no-any-return]

    @abstractmethod
    def build_model(self, device: torch.device) -> nn.Module: ...

    @abstractmethod
    def build_schedule(self, optimizer: torch.optim.Optimizer) -> Any: ...

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The config as the run folder keeps it. The first file is the one to open."""

    @abstractmethod
    def _fit(self) -> None: ...

    @abstractmethod
    def _optimizer(self, model: nn.Module, built_in: Target | None) -> torch.optim.Optimizer: ...

    @abstractmethod
    def _mapper(self, is_train: bool) -> Mapper: ...

    @abstractmethod
    def test_augmentations(self) -> list[Any]: ...


def _augmentation(target: Target) -> Any:
    """A bare name is one of detectron2's."""
    if ":" not in target.target:
        target = target.model_copy(update={"target": f"detectron2.data.transforms:{target.target}"})
    return targets.call(target)


def group_norm(channels: int) -> nn.Module:
    """`GN` for a dense head. detectron2 0.6 tries a head's norm out on one channel, which today's torch refuses."""
    return nn.GroupNorm(math.gcd(32, channels), channels)


def tasks_of(needs: Needs, has_boxes: bool) -> tuple[str, ...]:
    tasks = {"sem_seg": needs.semantic, "bbox": has_boxes, "segm": needs.masks, "keypoints": needs.keypoints}
    return tuple(task for task, present in tasks.items() if present)
