"""A run's settings as plain values, and what follows from them: its model, its input size and the keys that it takes.

No config is opened and no model is built, so this works for any run folder, on any machine. Where a user's own code
could change an answer, it is the cautious one.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from raydet.config.builder import Builder
from raydet.data.long_tail import rare_by_counts
from raydet.job import jobfile
from raydet.job.schema import Job, flatten
from raydet.store.overview import Overview
from raydet.store.run import OWN_CODE, ResolvedRun
from raydet.tasks import BoxTask, label_map_tasks
from raydet.utils import paths

_OUR_DETECTORS = ("AlignedDetector", "RotatedDetector")
_DENSE = ("RetinaNet", "FCOS", *_OUR_DETECTORS)
_TWO_STAGE = ("GeneralizedRCNN", "PanopticFPN")
_LAZY_RESIZE = r"dataloader\.{side}\.mapper\.augmentations\.\d+\.{argument}"
_LAZY_NMS = r"model\.(roi_heads\.box_predictors?\.(\d+\.)?)?test_nms_thresh"


@dataclass(frozen=True)
class RunSettings:
    """`config` is the detectron2 config by dotted key. An `image_side` of 0 is not known."""

    job: Job
    config: Mapping[str, Any]
    tasks: Sequence[str] = (BoxTask.name,)
    rare_classes: Sequence[str] = ()
    image_side: int = 0
    has_own_loader: bool = False
    has_trainers_mapper: bool = False

    @classmethod
    def read(cls, folder: str) -> Self | None:
        """None unless the folder has a run's job.yaml and run.json."""
        record = ResolvedRun.read(folder)
        file = paths.join(folder, "job.yaml")
        if not record or not paths.is_file(file):
            return None
        overview = Overview.read(folder)
        job = jobfile.load_job(file)
        return cls(
            job=job,
            config=record.identity | (overview.scoring_settings if overview else {}),
            tasks=record.tasks or cls.tasks,
            rare_classes=overview.rare_classes if overview else _rare_classes_of(record),
            image_side=overview.image_side if overview else 0,
            has_own_loader="loader" in record.identity.get(OWN_CODE, ()),
            has_trainers_mapper=overview.has_trainers_mapper if overview else bool(job.model.trainer),
        )

    @classmethod
    def of(cls, job: Job, builder: Builder, rare_classes: Sequence[str] = ()) -> Self:
        """For a job whose config is open."""
        config = builder.config
        return cls(
            job=job,
            config={**config.settings, **config.scoring_settings},
            tasks=config.traits.tasks,
            rare_classes=rare_classes,
            has_own_loader=builder.own.loader,
            has_trainers_mapper=any(map(config.project.overrides, ("build_train_loader", "build_test_loader"))),
        )

    # What the model is

    @property
    def is_lazy(self) -> bool:
        """Whether the config is a LazyConfig, and not yacs."""
        return "model._target_" in self.config

    @property
    def architecture(self) -> str | None:
        """The name of the model's class."""
        return self.config.get("MODEL.META_ARCHITECTURE") or self._class_of("model")

    @property
    def backbone(self) -> str | None:
        """None for a model of the transformers library, whose config does not name it."""
        if self.is_lazy:
            inner = (self._class_of(f"model.backbone.{part}") for part in ("bottom_up", "net"))
            return " + ".join(filter(None, [*inner, self._class_of("model.backbone")])) or None
        if self.architecture == "TransformersDetector":
            return None
        name: str | None = self.config.get("MODEL.BACKBONE.NAME")
        if name and re.fullmatch(r"build_(resnet|resnet_fpn|retinanet_resnet_fpn)_backbone", name):
            family = "ResNeXt" if self.config["MODEL.RESNETS.NUM_GROUPS"] > 1 else "ResNet"
            return f"{family}-{self.config['MODEL.RESNETS.DEPTH']}" + (" + FPN" if "fpn" in name else "")
        return name

    @property
    def input_size(self) -> dict[str, int]:
        """What a scored image is resized to: its `shorter_side`, unless the longer would pass `max_side`."""
        size = {}
        if self._scores_with_its_configs_mapper:
            sides = [self.config.get(key) for key in self._resize_keys("test")]
            if sides and type(sides[0]) is int and sides[0] > 0:
                named = zip(("shorter_side", "max_side"), sides, strict=False)
                size = {name: side for name, side in named if type(side) is int}
        if self.job.tiling:
            size["tile"] = self.job.tiling.size
        return size

    # Which keys it takes

    @property
    def size_keys(self) -> list[str]:
        """The config's keys that set the input size. There are none where the user's own code may do the resizing."""
        if not self.has_our_loading or not self._resize_keys("test"):
            return []
        training = [] if self.job.random_size else self._resize_keys("train")
        if not training and not self.job.random_size:
            return []
        return [*training, *self._resize_keys("test")]

    @property
    def nms_keys(self) -> list[str]:
        """The config's keys that set the IoU at which a second box on an object is dropped."""
        if self.is_lazy:
            if stated := self._keys_like(_LAZY_NMS):
                return stated
            # The zoo's configs leave these arguments at their defaults.
            if self.architecture in _DENSE:
                return ["model.test_nms_thresh"]
            predictors = self._keys_like(r"model\.roi_heads\.box_predictors?\.(\d+\.)?_target_")
            stock = [key for key in predictors if self.config[key] == "FastRCNNOutputLayers"]
            return [key.replace("_target_", "test_nms_thresh") for key in stock[-1:]]  # a cascade's last stage
        if self.architecture in _DENSE:
            return ["MODEL.RETINANET.NMS_THRESH_TEST"]
        return ["MODEL.ROI_HEADS.NMS_THRESH_TEST"] if self.architecture in _TWO_STAGE else []

    @property
    def has_our_loading(self) -> bool:
        """Whether raydet's own loader and mapper make the batches, for training and for scoring."""
        if self.has_own_loader or self.job.data.train_mapper or not self._scores_with_its_configs_mapper:
            return False
        mappers = {self._class_of(f"dataloader.{side}.mapper") for side in ("train", "test")}
        return not self.is_lazy or mappers == {"DatasetMapper"}

    @property
    def can_tile(self) -> bool:
        """Whether the job would take `tiling`."""
        return self.has_our_loading and not label_map_tasks(self.tasks)

    @property
    def can_balance(self) -> bool:
        """Whether the job is sure to take `class_loss: balanced`, which is part of the batched losses."""
        if self.architecture in _OUR_DETECTORS:
            return True
        training = self.job.training
        # A user's code may replace a part of the model or of its losses, and then the model keeps its own losses.
        may_be_patched = self.job.user_modules or (self.is_lazy and os.path.isabs(self.job.model.config))
        if training.batched_losses is False or (may_be_patched and training.batched_losses is not True):
            return False
        if flatten(self.job.model.overrides).get("VIS_PERIOD"):
            return False
        return self.architecture in _DENSE or (self.architecture == "GeneralizedRCNN" and self._has_standard_heads)

    @property
    def drops_background_images(self) -> bool:
        """Whether training leaves out the images without objects."""
        if chosen := self.job.data.background_images:
            return chosen == "drop"
        if self.is_lazy:
            return bool(self.config.get("dataloader.train.dataset.filter_empty", True))
        key = "DATALOADER.FILTER_EMPTY_ANNOTATIONS"
        is_ours = self.job.model.config.startswith(("raydet/", "transformers/"))
        if is_ours and key not in flatten(self.job.model.overrides):
            return False
        return bool(self.config.get(key))

    @property
    def _has_standard_heads(self) -> bool:
        if self.is_lazy:
            heads = self._class_of("model.roi_heads")
            rpn = self._class_of("model.proposal_generator")
        else:
            heads = self.config.get("MODEL.ROI_HEADS.NAME")
            rpn = self.config.get("MODEL.PROPOSAL_GENERATOR.NAME")
        switches = r"(?i).*\.(keypoint_on|keypoint_head\._target_|train_on_pred_boxes|use_fed_loss|use_sigmoid_ce)"
        is_switched = any(self.config[key] for key in self._keys_like(switches))
        poolers = {self.config[key] for key in self._keys_like(r"(?i).*\.pooler_type")}
        return heads == "StandardROIHeads" and rpn == "RPN" and not is_switched and "ROIPool" not in poolers

    @property
    def _scores_with_its_configs_mapper(self) -> bool:
        data = self.job.data
        return not (data.mapper or data.test_mapper or self.has_trainers_mapper)

    def _resize_keys(self, side: str) -> list[str]:
        """For `train` or `test`: the key of the shorter side, and then that of the limit on the longer."""
        if not self.is_lazy:
            keys = [f"INPUT.MIN_SIZE_{side.upper()}", f"INPUT.MAX_SIZE_{side.upper()}"]
            return [key for key in keys if key in self.config]
        shorter = self._keys_like(_LAZY_RESIZE.format(side=side, argument=r"short_edge_length(\.0)?"))
        if not shorter:
            return []
        return [shorter[0].removesuffix(".0"), *self._keys_like(_LAZY_RESIZE.format(side=side, argument="max_size"))]

    def _keys_like(self, pattern: str) -> list[str]:
        return [key for key in self.config if re.fullmatch(pattern, key)]

    def _class_of(self, section: str) -> str | None:
        """What a LazyConfig builds there."""
        return str(self.config.get(f"{section}._target_") or "").rpartition(".")[2] or None


def without_folders(name: str) -> str:
    """A config or weights as a reader elsewhere would know them: a local file without the folders above it."""
    if not os.path.isabs(name):
        return paths.address(name)
    if re.fullmatch(r"model_(best|final).*\.pth", paths.name(name)):  # every run has files of these names
        return f"{paths.name(paths.parent(name))}/{paths.name(name)}"
    return paths.name(name)


def _rare_classes_of(record: ResolvedRun) -> list[str]:
    """For a run of an earlier release, from the counts in its run.json."""
    classes = record.facts["classes"]
    boxes = [record.sampling.get("classes", {}).get(name, 0) for name in classes]
    return rare_by_counts(classes, boxes, record.facts["images_per_class"], record.training["images"])
