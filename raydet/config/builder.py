"""A config that is fitted to a job and its data: all that the engine needs from it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import numpy as np
import torch
from detectron2.data import DatasetMapper
from torch import nn

from raydet.config.base import OPTIMIZERS, Config
from raydet.config.own_mapper import own_mapper
from raydet.config.traits import OwnCode
from raydet.data.images.deep_images import PixelScaling
from raydet.data.loader import Mapper
from raydet.data.metadata import DataMetadata, detections_needed
from raydet.data.records import Records
from raydet.data.requirements import DataRequirements
from raydet.data.transforms.augment import Augmenter
from raydet.data.transforms.built_in import Context
from raydet.data.transforms.mapper import FastMapper
from raydet.data.transforms.mapper_augmentations import augmentations_of, with_augmentations, without_crops
from raydet.data.transforms.mirror import Axis, Flip, Mirror, SafelyFlipped, axes_flipped_by
from raydet.data.transforms.rotated_forms import feed_detectron2s_form
from raydet.data.validation import ValSet
from raydet.job import targets
from raydet.job.schema import Job, Target
from raydet.model import schedule, state
from raydet.model.architectures.rotated import RotatedDetector
from raydet.model.backbone_rate import backbone_parameters, scale_backbone_rate
from raydet.model.limits import allow_detections
from raydet.model.losses import balanced, only_boxes, unlabelled
from raydet.model.muon import Muon
from raydet.model.speed import tuning
from raydet.model.tiling.tiles import Tiled
from raydet.store.weights import deserialise
from raydet.tasks import MaskTask, box_task, label_map_tasks
from raydet.tasks.base import COCO_LIMIT
from raydet.utils import seeds
from raydet.utils.errors import InputError
from raydet.utils.seeds import Stream


class Builder(ABC):
    """Builds the model and all that goes with it. It is made on the driver, and then sent to the workers.

    Args:
        config: As it was opened. `cfg` is a copy of it with the job and the data's classes written in.
        job: With nothing left unset.
        data_metadata: What the model needs to know of the data.
        stored_values: Config keys that keep their value, whatever the data would give. By default, the counts of
            classes that the job sets.
        mirror: What a flip does to the labels.
    """

    own = OwnCode()  # see `running`

    def __init__(
        self,
        config: Config,
        job: Job,
        data_metadata: DataMetadata,
        stored_values: Mapping[str, Any] | None = None,
        mirror: Mirror | None = None,
    ) -> None:
        self.config = config
        self._job = job
        self.data_metadata = data_metadata
        self.stored_values = config.chosen_counts if stored_values is None else stored_values
        self._mirror = mirror or Mirror()
        self.cfg = self._fitted_cfg()

    def refitted(self, job: Job | None = None, data_metadata: DataMetadata | None = None) -> Self:
        """Another builder of the same config, for another job or other data."""
        data_metadata = data_metadata or self.data_metadata
        refitted = type(self)(self.config, job or self._job, data_metadata, self.stored_values, self._mirror)
        return refitted.running(self.own)

    def running(self, own: OwnCode) -> Self:
        """A copy for a run in which this much of the project's own code trains. Finding that out takes a builder."""
        changed = copy.copy(self)
        changed.own = own
        return changed

    @property
    def needs(self) -> DataRequirements:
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
        if self._job.evaluation.max_detections:
            return self._job.evaluation.max_detections
        limit = self.config.defaults.max_detections
        needed = detections_needed(self.data_metadata.most_objects)
        if needed <= min(limit, COCO_LIMIT):
            return None
        if self.config.defaults.is_max_detections_chosen:
            return limit if limit > COCO_LIMIT else None
        return max(needed, limit)

    @property
    def detection_limit(self) -> int:
        """`max_detections`, or else the config's own limit."""
        return self.max_detections or self.config.defaults.max_detections

    def precision(self, model: nn.Module, device: torch.device) -> str:
        """What `training.precision` comes to for this model on this device."""
        wanted = self._job.training.precision
        if self.own.step:
            return "fp16" if self.own_step_uses_amp(device) else "fp32"
        if wanted == "auto":
            is_foreign = bool(tuning.foreign_layers(model))
            if self.config.script.amp is False or (is_foreign and not self.config.script.amp):
                return "fp32"
            if is_foreign and device.type == "cuda":
                return "fp16"  # as detectron2's AMPTrainer
        return tuning.choose_precision(wanted, device)

    def own_step_uses_amp(self, device: torch.device) -> bool:
        """What a project's step is told in SOLVER.AMP.ENABLED. detectron2's mixed precision needs a GPU."""
        wanted = self._job.training.precision
        return device.type == "cuda" and (wanted == "fp16" or (wanted == "auto" and bool(self.config.script.amp)))

    def scoring_batch_size(self, model: nn.Module) -> int:
        """A project's model has only ever been scored one image at a time, and may count on that."""
        is_chosen = "batch_size" in self._job.evaluation.model_fields_set
        return self._job.evaluation.batch_size if is_chosen or not tuning.foreign_layers(model) else 1

    def build_model(self, device: torch.device, may_download: bool = False) -> nn.Module:
        """The model with random weights, which depend on the job's seed alone.

        With `may_download`, a backbone that fetches its own pretrained weights does so.
        """
        (seed,) = seeds.derive(self._job.seed, Stream.WEIGHTS)
        with seeds.seeded(seed, device), targets.blame(f"the model of {self._job.model.config} cannot be built"):
            return self.adapted(self.config.model_from(self.cfg, device, may_download))

    def adapted(self, model: nn.Module) -> nn.Module:
        """Changes a newly built model's limits and losses, as the job and its data need."""
        if most := self.max_detections:
            allow_detections(model, most, len(self.data_metadata.classes))
        if self.data_metadata.has_unlabelled:
            unlabelled.mask_losses(model)
        if not self.needs.required_shapes:
            only_boxes.skip_in_mask_loss(model)
        if self.needs.is_rotated and not any(isinstance(module, RotatedDetector) for module in model.modules()):
            feed_detectron2s_form(model)
        if self._job.training.class_loss == "balanced":
            balanced.add_to(model, self.data_metadata.boxes_per_class)
        return model

    def ready_model(self, weights: bytes | None, device: torch.device, precision: str | None = None) -> nn.Module:
        """The model with serialised `weights` in it, tuned for `device` and for `precision`, by default training's."""
        model = self.build_model(device)
        if weights:
            state.load_weights(model, deserialise(weights))
        tuning.tune(model, device, precision or self.precision(model, device), self._job.training.channels_last)
        return model

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        target = self._job.training.optimizer
        if target is None or target.target in OPTIMIZERS:
            optimizer = self._optimizer(model, target)
        else:
            optimizer = targets.call(target, self.cfg, model)
        return self.with_backbone_rate(optimizer, model)

    def with_backbone_rate(self, optimizer: torch.optim.Optimizer, model: nn.Module) -> torch.optim.Optimizer:
        """A newly built optimizer, with `training.backbone_rate` applied, or else the recipe's where it needs one."""
        rate = self._job.training.backbone_rate or self._the_recipes_rate(optimizer, model)
        if rate and rate != "same":
            scale_backbone_rate(optimizer, model, rate)
        return optimizer

    def _the_recipes_rate(self, optimizer: torch.optim.Optimizer, model: nn.Module) -> float | None:
        training, recipe = self._job.training, self._job.recipe
        if not recipe or not recipe.backbone_rate:
            return None
        is_built_in = training.optimizer and training.optimizer.target in OPTIMIZERS
        if not recipe.preset and not is_built_in:  # a project's optimizer for its own config is left alone
            return None
        return recipe.backbone_rate if _is_one_adam_for_all(optimizer, model, training.lr) else None

    def build_schedule(self, optimizer: torch.optim.Optimizer) -> Any:
        target = self._job.training.scheduler
        if target is None or target.target == schedule.TRAPEZOID:
            scheduler = self._schedule(optimizer, target)
        else:
            scheduler = targets.call(target, self.cfg, optimizer)
        return schedule.checked(scheduler, optimizer, self._job.training.steps or 1)

    def schedule_name(self, scheduler: Any) -> str:
        """What the user knows it by."""
        target = self._job.training.scheduler
        return schedule.TRAPEZOID if target and target.target == schedule.TRAPEZOID else type(scheduler).__name__

    @property
    def scaling(self) -> PixelScaling:
        """How the run brings images of more than 8 bits to 8."""
        ends = self.data_metadata.pixel_range
        return PixelScaling((ends[0], ends[1]) if ends else None)

    def mapper(self, is_train: bool) -> Mapper:
        mapper = self._chosen_mapper(is_train)
        if isinstance(mapper, FastMapper):
            mapper.scaling, mapper.tiling = self.scaling, self._job.tiling
            if is_train:
                mapper.fills_in_masks = self.needs.supports_box_only and not self.needs.project_shapes
                mapper.box_task = box_task(self.needs.tasks)
                mapper.swap_labels_by(self._mirror, self.data_metadata.keypoints)
        elif is_train and any(flip.why_not for flip in self._mirror.for_foreign_mapper().flips.values()):
            return with_augmentations(mapper, self._safely_flipped)
        return mapper

    def _safely_flipped(self, listed: list[Any]) -> list[Any]:
        """A list with no flip stays as it is, as its mapper may pick entries out of it."""
        return [SafelyFlipped(listed, self._mirror.for_foreign_mapper())] if axes_flipped_by(listed) else listed

    def flips(self) -> list[tuple[Axis, Flip]]:
        """Those that the mapper and `augment` ask for, each with what is done about it."""
        mapper, augmenter = self._chosen_mapper(is_train=True), self.augmenter()
        mirror = self._mirror if isinstance(mapper, FastMapper) else self._mirror.for_foreign_mapper()
        in_mapper = axes_flipped_by(augmentations_of(mapper))
        flips = [(axis, mirror.flips[axis]) for axis in sorted(in_mapper)]
        flips += [(axis, self._mirror.flips[axis]) for axis in sorted(augmenter.flipped_axes() if augmenter else ())]
        return list(dict.fromkeys(flips))

    def augmenter(self) -> Augmenter | None:
        """What applies the job's `augment`, if it has any."""
        if not self._job.augment:
            return None
        if MaskTask() not in self.needs.shapes and any(entry.target == "copy_paste" for entry in self._job.augment):
            raise InputError("augment: copy_paste needs masks. Use a model that trains on them, or remove it.")
        context = Context(
            self.image_format == "BGR",
            self.data_metadata.ignore_label,
            self._mirror,
            tuple(self.data_metadata.boxes_per_class),
        )
        return Augmenter(self._job.augment, self._job.training.steps or 1, context)

    def for_whole_images(self, model: nn.Module) -> nn.Module:
        """The model that takes what the scoring mapper gives. With `tiling`, that is an image at its full size."""
        if not self._job.tiling:
            return model
        if label_map_tasks(self.config.traits.tasks) or any(
            type(self.mapper(side)) is not FastMapper for side in (True, False)
        ):
            raise InputError(
                "tiling works for boxes, masks and keypoints, with raydet's own mapper. Remove one of them."
            )
        augmentations = self.scoring_augmentations()
        return Tiled(model, self._job.tiling, augmentations, self.detection_limit, self.scoring_batch_size(model))

    def _chosen_mapper(self, is_train: bool) -> Mapper:
        """The job's own, else the trainer class's or the config's."""
        mapper = own_mapper(self._job.data, self.cfg, is_train)
        return self._mapper(is_train) if mapper is None else mapper

    def scoring_augmentations(self) -> list[Any]:
        """Those of the mapper that scores, where it shows them, and otherwise the config's."""
        mapper = self.mapper(is_train=False)
        if isinstance(mapper, DatasetMapper):
            return list(mapper.augmentations.augs)
        return self.test_augmentations()

    def validation_mapper(self) -> Mapper:
        """Keeps the labels, as in training, but with validation's augmentations: by default a plain resize."""
        mapper = self.mapper(is_train=True)
        listed = self._job.validation_loss.augmentations if self._job.validation_loss else None
        chosen = self.scoring_augmentations() if listed is None else [_augmentation(target) for target in listed]
        if not isinstance(mapper, FastMapper) and listed:
            chosen = [SafelyFlipped(chosen, self._mirror.for_foreign_mapper())]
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

    @property
    @abstractmethod
    def own_loader_name(self) -> str | None:
        """What builds the project's training loader, if that may do more than detectron2's and is not waived."""

    @abstractmethod
    def build_own_loader(self, processes: int = 0) -> Any:
        """That loader, over the run's training set."""

    def recording_reads(self) -> AbstractContextManager[None]:
        """Notes which of the config's keys are read during a block, for `unhonoured`."""
        return nullcontext()

    def with_test_augmentation(self, model: nn.Module) -> nn.Module:
        """The model, wrapped as TEST.AUG asks."""
        return model

    @abstractmethod
    def unhonoured(self, source: str) -> list[str]:
        """Once the job has been tried out: sentences on the config's keys that have no effect.

        `source` is that of the project's code which will run later, and may read them then.
        """

    @abstractmethod
    def build_evaluator(self, dataset_name: str, folder: str) -> Any:
        """Where `has_evaluator` is set. It may write to `folder`."""

    @abstractmethod
    def _schedule(self, optimizer: torch.optim.Optimizer, built_in: Target | None) -> Any: ...

    @property
    def config_file(self) -> str:
        """The one of `files` that opens the model."""
        return next(iter(self.files()))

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


def _is_one_adam_for_all(optimizer: torch.optim.Optimizer, model: nn.Module, lr: float | None) -> bool:
    """Whether it is an Adam that has no other rate than `lr` for the backbone's kernels and matrices."""
    weights = {parameter for parameter in backbone_parameters(model) if parameter.ndim > 1}
    rates = {group["lr"] for group in optimizer.param_groups if weights.intersection(group["params"])}
    return isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW | Muon) and rates == {lr}


def _augmentation(target: Target) -> Any:
    """A bare name is one of detectron2's."""
    if ":" not in target.target:
        target = target.model_copy(update={"target": f"detectron2.data.transforms:{target.target}"})
    return targets.call(target)
