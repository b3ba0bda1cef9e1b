"""What the engine needs from a detectron2 config, whether it is yacs or a LazyConfig."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetMapper
from torch import nn

from raydet.data.augment import Augmenter, Context
from raydet.data.deep_images import PixelScaling
from raydet.data.loader import Mapper
from raydet.data.metadata import DataMetadata
from raydet.data.mirror import Axis, Flip, Mirror, SafelyFlipped, axes_flipped_by
from raydet.data.needs import Needs
from raydet.data.records import Records
from raydet.job import targets
from raydet.job.schema import Job, Target
from raydet.model import schedule, tuning
from raydet.model.mapper import FastMapper
from raydet.model.mapper_augmentations import augmentations_of, with_augmentations, without_crops
from raydet.model.project_sampling import OwnSampling
from raydet.model.tasks import label_map_tasks, object_tasks
from raydet.model.tiling import Tiled
from raydet.utils.errors import InputError

COCO_LIMIT = 100  # detections in an image
OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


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
    seed: int = 0
    max_detections: int = COCO_LIMIT
    is_max_detections_chosen: bool = False  # by `model.overrides`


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
    amp: bool | None = None  # whether the config asks for mixed precision; None where it does not say
    cudnn_benchmark: bool | None = None  # None where the config does not say
    shares_batch_norm = False  # whether small pieces share their statistics among the ranks
    clip_norm_type = 2.0
    image_factors: np.ndarray | None = None  # how often the project's own loader draws each training image
    precise_bn_steps = 0
    has_test_augmentation = False
    has_evaluator = False  # of the config's own, or of its trainer class
    has_foreign_architecture = False
    has_reentrant_checkpoints = False  # found by trying a step
    patches: Sequence[str] = ()  # the user's replacements of detectron2's losses, found in the same way
    data_metadata: DataMetadata

    def __init__(self, job: Job) -> None:
        self.job = job
        self.mirror = Mirror()
        self.stored_values: dict[str, Any] = {}  # config keys that keep their value, whatever fitting would give

    @property
    def max_detections(self) -> int | None:
        """The most detections in an image, for the model and the scorer. None leaves each its own limit."""
        if self.job.evaluation.max_detections:
            return self.job.evaluation.max_detections
        limit, most_objects = self.defaults.max_detections, self.data_metadata.most_objects
        if most_objects <= min(limit, COCO_LIMIT):
            return None
        if self.defaults.is_max_detections_chosen:
            return limit if limit > COCO_LIMIT else None
        return max(2 * most_objects, limit, COCO_LIMIT)  # the rest is room for false alarms

    def is_library_key(self, key: str) -> bool:
        """Whether a key of `settings` may be there under one version of detectron2, and not under another."""
        return False

    @property
    def has_own_mapper(self) -> bool:
        """Whether code of the user's reads the training images."""
        return bool(self.job.data.mapper or self.job.data.train_mapper)

    def score_as(self, tasks: Sequence[str]) -> None:
        """Takes the tasks from what the model was seen to return, and asks of the data what they need."""
        self.tasks = tuple(tasks)
        self.needs = replace(
            self.needs,
            masks=bool(object_tasks(tasks)) and (self.needs.masks or "segm" in tasks),
            semantic=bool(label_map_tasks(tasks)),
            filter_empty=self.needs.filter_empty and bool(object_tasks(tasks)),
        )

    def precision(self, model: nn.Module, device: torch.device) -> str:
        """What `training.precision` comes to for this model on this device."""
        wanted = self.job.training.precision
        if wanted == "auto":
            is_foreign = bool(tuning.foreign_layers(model))
            if self.amp is False or (is_foreign and not self.amp):
                return "fp32"
            if is_foreign and device.type == "cuda":
                return "fp16"  # as detectron2's AMPTrainer
        return tuning.choose_precision(wanted, device)

    def scoring_batch_size(self, model: nn.Module) -> int:
        """A project's model has only ever been scored one image at a time, and may count on that."""
        is_chosen = "batch_size" in self.job.evaluation.model_fields_set
        return self.job.evaluation.batch_size if is_chosen or not tuning.foreign_layers(model) else 1

    def fit(self, job: Job, data_metadata: DataMetadata) -> None:
        """Writes the resolved job and the data's classes into the config."""
        self.job, self.data_metadata = job, data_metadata
        if self.needs.keypoints and not self.oks_sigmas and data_metadata.keypoints != 17:
            self.oks_sigmas = [0.05] * data_metadata.keypoints  # COCO's own are for its 17 human joints
        self._fit()

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        target = self.job.training.optimizer
        if target is None or target.target in OPTIMIZERS:
            return self._optimizer(model, target)
        optimizer: torch.optim.Optimizer = targets.call(target, self.cfg, model)
        return optimizer

    def build_schedule(self, optimizer: torch.optim.Optimizer) -> Any:
        target = self.job.training.scheduler
        scheduler = targets.call(target, self.cfg, optimizer) if target else self._schedule(optimizer)
        return schedule.checked(scheduler, optimizer, self.job.training.steps or 1)

    def schedule_name(self, scheduler: Any) -> str:
        """What the user knows it by."""
        return type(scheduler).__name__

    @property
    def scaling(self) -> PixelScaling:
        """How the run brings images of more than 8 bits to 8."""
        ends = self.data_metadata.pixel_range
        return PixelScaling((ends[0], ends[1]) if ends else None)

    def mapper(self, is_train: bool) -> Mapper:
        mapper = self._chosen_mapper(is_train)
        if isinstance(mapper, FastMapper):
            mapper.scaling, mapper.tiling = self.scaling, self.job.tiling
            if is_train:
                mapper.swap_labels_by(self.mirror, self.data_metadata.keypoints)
        elif is_train and any(flip.why_not for flip in self.mirror.for_foreign_mapper().flips.values()):
            return with_augmentations(mapper, self._safely_flipped)
        return mapper

    def _safely_flipped(self, listed: list[Any]) -> list[Any]:
        """A list with no flip stays as it is, as its mapper may pick entries out of it."""
        return [SafelyFlipped(listed, self.mirror.for_foreign_mapper())] if axes_flipped_by(listed) else listed

    def flips(self) -> list[tuple[Axis, Flip]]:
        """Those that the mapper and `augment` ask for, each with what is done about it."""
        mapper, augmenter = self._chosen_mapper(is_train=True), self.augmenter()
        mirror = self.mirror if isinstance(mapper, FastMapper) else self.mirror.for_foreign_mapper()
        in_mapper = axes_flipped_by(augmentations_of(mapper))
        flips = [(axis, mirror.flips[axis]) for axis in sorted(in_mapper)]
        flips += [(axis, self.mirror.flips[axis]) for axis in sorted(augmenter.flipped_axes() if augmenter else ())]
        return list(dict.fromkeys(flips))

    def augmenter(self) -> Augmenter | None:
        """What applies the job's `augment`, if it has any."""
        if not self.job.augment:
            return None
        if not self.needs.masks and any(entry.target == "copy_paste" for entry in self.job.augment):
            raise InputError("augment: copy_paste needs masks. Use a model that trains on them, or remove it.")
        context = Context(self.image_format == "BGR", self.data_metadata.ignore_label, self.mirror)
        return Augmenter(self.job.augment, self.job.training.steps or 1, context)

    def for_whole_images(self, model: nn.Module) -> nn.Module:
        """The model that takes what the scoring mapper gives. With `tiling`, that is an image at its full size."""
        if not self.job.tiling:
            return model
        if label_map_tasks(self.tasks) or any(type(self.mapper(side)) is not FastMapper for side in (True, False)):
            raise InputError(
                "tiling works for boxes, masks and keypoints, with raydet's own mapper. Remove one of them."
            )
        most, batch_size = self.max_detections or self.defaults.max_detections, self.scoring_batch_size(model)
        return Tiled(model, self.job.tiling, self.scoring_augmentations(), most, batch_size)

    def _chosen_mapper(self, is_train: bool) -> Mapper:
        """The job's mapper for this side, else the one for both sides, else the trainer class's or the config's."""
        data = self.job.data
        one_sided = data.train_mapper if is_train else data.test_mapper
        if not (target := one_sided or data.mapper):
            return self._mapper(is_train)
        may_score = is_train or bool(one_sided)
        maker = targets.find(target)
        parameters = inspect.signature(maker).parameters
        if inspect.isfunction(maker) and not {"cfg", "config"} & {*parameters}:
            # It is the mapper itself. It cannot be told when it is scoring, so it is for training alone.
            return partial(maker, **target.arguments) if may_score else self._mapper(is_train)
        # detectron2 calls the flag `is_train`, and other projects have their own names for it.
        flags = [name for name in ("is_train", "is_training", "training", "train") if name in parameters]
        flags += ["is_train" for parameter in parameters.values() if parameter.kind == parameter.VAR_KEYWORD]
        if not flags and not may_score:
            return self._mapper(is_train)
        with targets.blame(f"'{target.target}' failed"):
            mapper: Mapper = maker(self.cfg, **dict.fromkeys(flags[:1], is_train) | target.arguments)
        return mapper

    def scoring_augmentations(self) -> list[Any]:
        """Those of the mapper that scores, where it shows them, and otherwise the config's."""
        mapper = self.mapper(is_train=False)
        if isinstance(mapper, DatasetMapper):
            return list(mapper.augmentations.augs)
        return self.test_augmentations()

    def validation_mapper(self) -> Mapper:
        """Keeps the labels, as in training, but with validation's augmentations: by default a plain resize."""
        mapper = self.mapper(is_train=True)
        listed = self.job.validation_loss.augmentations if self.job.validation_loss else None
        chosen = self.scoring_augmentations() if listed is None else [_augmentation(target) for target in listed]
        if not isinstance(mapper, FastMapper) and listed:
            chosen = [SafelyFlipped(chosen, self.mirror.for_foreign_mapper())]
        return with_augmentations(without_crops(mapper), lambda _: chosen)

    def own_sampling(self, records: Records) -> OwnSampling | None:
        """What the project's own loader does with the training set, where that is more than the config says."""
        return None

    def recording_reads(self) -> AbstractContextManager[None]:
        """Notes which of the config's keys are read during a block, for `unhonoured`."""
        return nullcontext()

    def with_test_augmentation(self, model: nn.Module) -> nn.Module:
        """The model, wrapped as TEST.AUG asks."""
        return model

    @abstractmethod
    def unhonoured(self) -> list[str]:
        """Once the job has been tried out: sentences on what the project's own script would do, and raydet does not."""

    @abstractmethod
    def build_evaluator(self, dataset_name: str, folder: str) -> Any:
        """Where `has_evaluator` is set. It may write to `folder`."""

    @abstractmethod
    def build_model(self, device: torch.device, may_download: bool = False) -> nn.Module:
        """With `may_download`, a backbone that fetches its own pretrained weights does so."""

    @abstractmethod
    def _schedule(self, optimizer: torch.optim.Optimizer) -> Any: ...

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


def shortest_warm_up(own_steps: float, steps: int) -> float:
    """What scaling a long schedule down to `steps` must leave of its warm-up."""
    return min(own_steps, steps / 10)
