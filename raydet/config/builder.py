"""A config that is fitted to a job and its data: all that the engine needs from it."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from detectron2.data import DatasetMapper
from torch import nn

from raydet.config.base import OPTIMIZERS, Config
from raydet.config.project_sampling import OwnSampling
from raydet.config.traits import ModelTraits
from raydet.data.images.deep_images import PixelScaling
from raydet.data.loader import Mapper
from raydet.data.metadata import DataMetadata, detections_needed
from raydet.data.needs import Needs
from raydet.data.records import Records
from raydet.data.transforms.augment import Augmenter
from raydet.data.transforms.built_in import Context
from raydet.data.transforms.mapper import FastMapper
from raydet.data.transforms.mapper_augmentations import augmentations_of, with_augmentations, without_crops
from raydet.data.transforms.mirror import Axis, Flip, Mirror, SafelyFlipped, axes_flipped_by
from raydet.data.validation import ValSet
from raydet.job import targets
from raydet.job.schema import Job, Target
from raydet.model import schedule
from raydet.model.speed import tuning
from raydet.model.tiling.tiles import Tiled
from raydet.tasks import MaskTask, label_map_tasks
from raydet.tasks.base import COCO_LIMIT
from raydet.utils.errors import InputError


@dataclass(frozen=True, eq=False)
class Builder(ABC):
    """Builds the model and all that goes with it. It is made on the driver, and then sent to the workers.

    `cfg` is a copy of the config with the job and the data's classes written into it. For other values, `replace`
    makes another builder.
    """

    config: Config
    job: Job
    data_metadata: DataMetadata
    traits: ModelTraits
    stored_values: Mapping[str, Any]  # config keys that keep their value, whatever the data would give
    mirror: Mirror = field(default_factory=Mirror)
    image_factors: np.ndarray | None = None  # how often the project's own loader draws each training image
    cfg: Any = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "cfg", self._fitted_cfg())

    def with_traits(self, traits: ModelTraits) -> Self:
        """Unlike `replace`, it keeps the very same `cfg`, whose reads may be being recorded."""
        changed = copy.copy(self)
        object.__setattr__(changed, "traits", traits)
        return changed

    @property
    def tasks(self) -> tuple[str, ...]:
        return self.traits.tasks

    @property
    def needs(self) -> Needs:
        return self.config.needs

    @property
    def image_format(self) -> str:
        return self.config.image_format

    @property
    def oks_sigmas(self) -> list[float]:
        """How far off each keypoint may be. None are given where COCO's own, for its 17 human joints, apply."""
        stated, keypoints = self.config.script.oks_sigmas, self.data_metadata.keypoints
        if not stated and keypoints != 17:
            return [0.05] * keypoints
        return list(stated)

    @property
    def max_detections(self) -> int | None:
        """The most detections that the model gives for an image. None leaves it the config's own limit."""
        if self.job.evaluation.max_detections:
            return self.job.evaluation.max_detections
        limit = self.config.defaults.max_detections
        needed = detections_needed(self.data_metadata.most_objects)
        if needed <= min(limit, COCO_LIMIT):
            return None
        if self.config.defaults.is_max_detections_chosen:
            return limit if limit > COCO_LIMIT else None
        return max(needed, limit)

    def precision(self, model: nn.Module, device: torch.device) -> str:
        """What `training.precision` comes to for this model on this device."""
        wanted = self.job.training.precision
        if wanted == "auto":
            is_foreign = bool(tuning.foreign_layers(model))
            if self.config.script.amp is False or (is_foreign and not self.config.script.amp):
                return "fp32"
            if is_foreign and device.type == "cuda":
                return "fp16"  # as detectron2's AMPTrainer
        return tuning.choose_precision(wanted, device)

    def scoring_batch_size(self, model: nn.Module) -> int:
        """A project's model has only ever been scored one image at a time, and may count on that."""
        is_chosen = "batch_size" in self.job.evaluation.model_fields_set
        return self.job.evaluation.batch_size if is_chosen or not tuning.foreign_layers(model) else 1

    def build_model(self, device: torch.device, may_download: bool = False) -> nn.Module:
        """With `may_download`, a backbone that fetches its own pretrained weights does so."""
        return self.config.model_from(self.cfg, device, may_download)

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
        if MaskTask() not in self.needs.shapes and any(entry.target == "copy_paste" for entry in self.job.augment):
            raise InputError("augment: copy_paste needs masks. Use a model that trains on them, or remove it.")
        context = Context(
            self.image_format == "BGR",
            self.data_metadata.ignore_label,
            self.mirror,
            tuple(self.data_metadata.boxes_per_class),
        )
        return Augmenter(self.job.augment, self.job.training.steps or 1, context)

    def for_whole_images(self, model: nn.Module) -> nn.Module:
        """The model that takes what the scoring mapper gives. With `tiling`, that is an image at its full size."""
        if not self.job.tiling:
            return model
        if label_map_tasks(self.tasks) or any(type(self.mapper(side)) is not FastMapper for side in (True, False)):
            raise InputError(
                "tiling works for boxes, masks and keypoints, with raydet's own mapper. Remove one of them."
            )
        most, batch_size = self.max_detections or self.config.defaults.max_detections, self.scoring_batch_size(model)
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

    def for_validation_loss(self, sets: Sequence[ValSet]) -> Records:
        """Those of the validation images on which the model can compute its losses."""
        records = Records.join([val.records for val in sets])
        if not self.config.script.has_loss_without_objects:
            records = records.take(np.flatnonzero(records.has_objects()))
        for task in self.needs.required_shapes:
            lacking = records.objects.image[task.lacking(records)]
            records = records.take(np.setdiff1d(np.arange(len(records)), lacking))
        if not len(records):
            raise InputError(
                "The model has no loss on any validation image, for lack of labels. Remove validation_loss."
            )
        return records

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
    def _schedule(self, optimizer: torch.optim.Optimizer) -> Any: ...

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The config as the run folder keeps it. The first file is the one to open."""

    @abstractmethod
    def _fitted_cfg(self) -> Any: ...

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
