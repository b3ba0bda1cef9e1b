"""A yacs config: detectron2's .yaml files, and our presets."""

import math
import os
import re
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, reduce
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data.detection_utils import build_augmentation
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, GeneralizedRCNNWithTTA, build_model
from detectron2.solver import build_lr_scheduler, get_default_optimizer_params
from detectron2.solver.build import maybe_add_gradient_clipping
from torch import nn

from raydet.data.loader import Mapper
from raydet.data.metadata import TRAIN_NAME, val_name
from raydet.data.needs import Needs
from raydet.data.omni3d_filter import Omni3dFilter
from raydet.data.records import Records
from raydet.job import targets
from raydet.job.schema import Job, Target, flatten
from raydet.model import PRESETS, config_reads, safe_yaml, tuning, zoo
from raydet.model.mapper import FastMapper
from raydet.model.project_sampling import OwnSampling
from raydet.model.project_trainer import ProjectTrainer
from raydet.model.recipe import OPTIMIZERS, Defaults, Loading, Recipe, group_norm, shortest_warm_up
from raydet.model.tasks import tasks_of
from raydet.model.timm_backbone import PREFIX
from raydet.model.unread_keys import unread_note
from raydet.utils import paths, yamlio
from raydet.utils.errors import InputError, suggest
from raydet.utils.secrets import redact

_SAMPLERS = ("TrainingSampler", "RepeatFactorTrainingSampler")
_CLASS_COUNT = re.compile(r"(NUM|N)_(CLASS|CLASSES|THING_CLASSES|CATEGORIES)")
# Keys that many projects add in the same way, and that raydet honours without a setup function.
_COMMON_KEYS = {"OPTIMIZER": "SGD", "BACKBONE_MULTIPLIER": 1.0}
_REPLACED_BY_THE_JOB = ("VERSION", "OUTPUT_DIR", "MODEL.DEVICE", "MODEL.WEIGHTS", "DATASETS.TRAIN", "DATASETS.TEST")
_FREE_ON_RESUME = (
    *("SOLVER.MAX_ITER", "SOLVER.CHECKPOINT_PERIOD", "SOLVER.AMP", "DATALOADER.NUM_WORKERS", "DATASETS.", "TEST."),
    *("MODEL.DEVICE", "MODEL.WEIGHTS", "OUTPUT_DIR", "VIS_PERIOD"),
    "MODEL.TRANSFORMERS",  # its text changes with that library's version
)


class YacsRecipe(Recipe):
    def __init__(self, path: str, job: Job) -> None:
        super().__init__(job)
        self._is_preset = Path(path).parent == PRESETS
        self._project = ProjectTrainer(job.model.trainer)
        self._chosen = flatten(job.model.overrides)
        self._stated = {*flatten(safe_yaml.load(path)), *self._chosen}
        self._reads: set[str] = set()
        balance = self._load(path)
        self.settings = {key: value for key, value in flatten(self.cfg).items() if not key.startswith(_FREE_ON_RESUME)}
        self.stored_values = {
            key: value for key, value in self._chosen.items() if _is_count(value) and _counts_classes(key)
        }
        with self.recording_reads():
            _refuse_what_cannot_work(self.cfg)
            self._read_settings(balance)
            self._read_script_settings()

    def _known_keys(self) -> CfgNode:
        return get_cfg()

    def _load(self, path: str) -> bool:
        """Returns Omni3D's BALANCE_DATASETS, which any config may set."""
        cfg = self.cfg = self._known_keys()
        for setup in self.job.model.setups:
            targets.call(setup, cfg)
        for name, value in _COMMON_KEYS.items():
            if f"SOLVER.{name}" in self._stated:
                cfg.SOLVER.setdefault(name, value)
        # A setup function may also change one of detectron2's own keys.
        defaults = flatten(cfg.clone()) | flatten(get_cfg())
        is_omni3ds = "BALANCE_DATASETS" in cfg.DATALOADER
        cfg.DATALOADER.setdefault("BALANCE_DATASETS", False)
        try:
            safe_yaml.merge(cfg, path)
        except KeyError as error:
            raise InputError(f"{path}: {error.args[0]}. Name the function that adds it in model.setup.") from None
        for key, value in self._chosen.items():
            _set(cfg, key, value)
        balance = bool(cfg.DATALOADER.BALANCE_DATASETS)
        if not is_omni3ds:
            del cfg.DATALOADER["BALANCE_DATASETS"]  # stock detectron2 could not read it back
        self._changed = {
            key: value for key, value in flatten(cfg.clone()).items() if _plain(value) != _plain(defaults.get(key))
        }
        return balance

    def _read_settings(self, balance: bool) -> None:
        cfg, is_preset = self.cfg, self._is_preset
        solver, loader, architecture = cfg.SOLVER, cfg.DATALOADER, cfg.MODEL.META_ARCHITECTURE
        clip_norm = 5.0 if is_preset and not solver.CLIP_GRADIENTS.ENABLED else 0.0
        # DETR's convention. The trainer does it, so no optimizer is asked to.
        self._clips_whole_model = solver.CLIP_GRADIENTS.ENABLED and solver.CLIP_GRADIENTS.CLIP_TYPE == "full_model"
        if self._clips_whole_model:
            clip_norm, solver.CLIP_GRADIENTS.ENABLED = solver.CLIP_GRADIENTS.CLIP_VALUE, False
        self.defaults = Defaults(
            steps=solver.MAX_ITER,
            batch_size=solver.IMS_PER_BATCH,
            lr=solver.BASE_LR,
            weights=self._default_weights(),
            train_sets=cfg.DATASETS.TRAIN,
            val_sets=cfg.DATASETS.TEST,
            eval_every=cfg.TEST.EVAL_PERIOD,
            checkpoint_every=solver.CHECKPOINT_PERIOD,
            repeat_threshold=loader.REPEAT_THRESHOLD if _SAMPLERS[1] == loader.SAMPLER_TRAIN else 0,
            balance=balance,
            optimizer=self._default_optimizer(),
            seed=max(cfg.SEED, 0),
            max_detections=cfg.TEST.DETECTIONS_PER_IMAGE,
            is_max_detections_chosen="TEST.DETECTIONS_PER_IMAGE" in self._chosen,
            clip_norm=clip_norm,
        )
        self.loading = Loading(
            loader.ASPECT_RATIO_GROUPING, loader.NUM_WORKERS, "DATALOADER.NUM_WORKERS" in self._chosen
        )
        has_boxes = architecture != "SemanticSegmentor"
        self.needs = Needs(
            masks=cfg.MODEL.MASK_ON and has_boxes,
            keypoints=cfg.MODEL.KEYPOINT_ON,
            min_keypoints=cfg.MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE,
            semantic=architecture in ("SemanticSegmentor", "PanopticFPN"),
            filter_empty=loader.FILTER_EMPTY_ANNOTATIONS and has_boxes,
            keeps_background=self._is_ours and "DATALOADER.FILTER_EMPTY_ANNOTATIONS" not in self._stated,
        )
        self.tasks = tasks_of(self.needs, has_boxes)
        self.image_format, self.oks_sigmas = cfg.INPUT.FORMAT, list(cfg.TEST.KEYPOINT_OKS_SIGMAS)

    def _read_script_settings(self) -> None:
        """What detectron2's `train_net.py` and `DefaultTrainer` act on."""
        cfg = self.cfg
        self.amp = cfg.SOLVER.AMP.ENABLED or (False if "SOLVER.AMP.ENABLED" in self._stated else None)
        self.cudnn_benchmark = cfg.CUDNN_BENCHMARK or (False if "CUDNN_BENCHMARK" in self._stated else None)
        self.has_test_augmentation, self.shares_batch_norm = cfg.TEST.AUG.ENABLED, self._is_ours
        self.precise_bn_steps = cfg.TEST.PRECISE_BN.NUM_ITER if cfg.TEST.PRECISE_BN.ENABLED else 0
        self.needs = replace(self.needs, omni3d=Omni3dFilter.of_config(cfg.DATASETS))
        self.has_evaluator = self._project.overrides("build_evaluator")
        name = cfg.MODEL.META_ARCHITECTURE
        module = META_ARCH_REGISTRY.get(name).__module__ if name in META_ARCH_REGISTRY else ""
        self.has_foreign_architecture = tuning.is_foreign(module) or self._project.overrides("build_model")
        if self.has_foreign_architecture or self.job.model.setups:
            counts = [value for key, value in flatten(cfg).items() if _counts_classes(key)]
            self.needs = replace(self.needs, project_class_counts=tuple(filter(_is_count, counts)))

    @property
    def _is_ours(self) -> bool:
        """Whether raydet wrote the config."""
        return self._is_preset

    def is_library_key(self, key: str) -> bool:
        return key.isupper() and key not in self._stated and key.removeprefix("SOLVER.") not in _COMMON_KEYS

    def _default_optimizer(self) -> str | dict[str, Any] | None:
        if self.job.training.optimizer or self._project.overrides("build_optimizer"):
            return None
        if "OPTIMIZER" not in self.cfg.SOLVER:
            return {"target": "adamw", "betas": [0.9, 0.99]} if self._is_preset else "sgd"
        if (name := str(self.cfg.SOLVER.OPTIMIZER)).lower() not in OPTIMIZERS:
            raise InputError(
                f"SOLVER.OPTIMIZER is '{name}', and raydet builds SGD, ADAM and ADAMW. "
                "Name the project's class in model.trainer, or its function in training.optimizer."
            )
        return name.lower()

    @property
    def has_own_mapper(self) -> bool:
        return super().has_own_mapper or self._project.overrides("build_train_loader")

    def recording_reads(self) -> AbstractContextManager[None]:
        return config_reads.recording(self.cfg, self._reads)

    def unhonoured(self) -> list[str]:
        changed = [
            key
            for key, value in self._changed.items()
            if key not in _REPLACED_BY_THE_JOB and (key in self._chosen or (key, _plain(value)) not in _base_values())
        ]
        notes = self._project.unhonoured(changed)
        if "SOLVER.REFERENCE_WORLD_SIZE" in changed:
            changed.remove("SOLVER.REFERENCE_WORLD_SIZE")
            notes.append("SOLVER.REFERENCE_WORLD_SIZE is not used: the batch and the rate are the same on any workers.")
        return notes + unread_note(config_reads.unread(changed, self._reads), flatten(self.cfg.clone()))

    def own_sampling(self, records: Records) -> OwnSampling | None:
        with self.recording_reads():
            return self._project.sampling(self.cfg, records, self.defaults.repeat_threshold)

    def _default_weights(self) -> str:
        """A preset that is given another timm backbone starts from that one's weights."""
        backbone = self.cfg.MODEL.BACKBONE.NAME
        if self._is_preset and backbone != f"{PREFIX}resnet18" and "MODEL.WEIGHTS" not in self._chosen:
            return backbone.replace(PREFIX, "timm://") if backbone.startswith(PREFIX) else ""  # type: ignore[no-any-return]
        return str(self.cfg.MODEL.WEIGHTS)

    def _fit(self) -> None:
        with self.recording_reads():
            self._fit_to_job()
        self._fit_to_data()

    def _fit_to_job(self) -> None:
        cfg, job, data_metadata = self.cfg, self.job, self.data_metadata
        self._scale_schedule(job.training.steps or cfg.SOLVER.MAX_ITER)
        cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.BASE_LR = job.training.batch_size, job.training.lr
        cfg.SOLVER.REFERENCE_WORLD_SIZE = 0
        cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (TRAIN_NAME,), tuple(map(val_name, data_metadata.val_names))
        cfg.MODEL.DEVICE = "cuda" if job.scaling.gpus_per_worker == 1 else "cpu"
        cfg.OUTPUT_DIR = job.folder
        if self.max_detections:
            cfg.TEST.DETECTIONS_PER_IMAGE = self.max_detections
        cfg.MODEL.WEIGHTS = paths.join(job.folder, "model_best.pth" if data_metadata.val_names else "model_final.pth")

    def _class_count(self, key: str) -> int:
        """What a key that counts classes should be, and 0 for any other key."""
        things, stuff = len(self.data_metadata.classes), len(self.data_metadata.map_classes)
        if key == "MODEL.SEM_SEG_HEAD.NUM_CLASSES":  # Mask2Former's instance models count their classes here
            return things if self.has_foreign_architecture and not self.needs.semantic else stuff
        return things if _counts_classes(key) else 0

    def _fit_to_data(self) -> None:
        cfg, data_metadata = self.cfg, self.data_metadata
        for key, value in flatten(cfg).items():
            if _is_count(value) and (count := self._class_count(key)):
                _put(cfg, key, count)
        for key in self.stored_values.keys() & flatten(cfg).keys():
            _put(cfg, key, self.stored_values[key])
        if self.needs.keeps_background or self.job.data.background_images:
            cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = not self.needs.keeps_background
        if self.mirror.flips["horizontal"].classes or self.mirror.flips["horizontal"].why_not:
            cfg.TEST.AUG.FLIP = False  # it would merge what it finds in the mirror image under the same class
        if self.needs.semantic:
            cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE = data_metadata.ignore_label
        if self.needs.keypoints:
            cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS = data_metadata.keypoints
            cfg.TEST.KEYPOINT_OKS_SIGMAS = list(self.oks_sigmas)
        if "FED_LOSS_NUM_CLASSES" in cfg.MODEL.ROI_BOX_HEAD:
            head = cfg.MODEL.ROI_BOX_HEAD
            head.FED_LOSS_NUM_CLASSES = min(head.FED_LOSS_NUM_CLASSES, len(data_metadata.classes))
        if data_metadata.has_rle:
            cfg.INPUT.MASK_FORMAT = "bitmask"

    def _scale_schedule(self, steps: int) -> None:
        """Warm-up and decay keep their share of the run, unless the job sets them itself."""
        solver = self.cfg.SOLVER
        ratio = steps / solver.MAX_ITER
        if "SOLVER.STEPS" not in self._chosen:
            scaled = {round(step * ratio) for step in solver.STEPS}
            solver.STEPS = tuple(sorted(step for step in scaled if 0 < step < steps))
        if "SOLVER.WARMUP_ITERS" not in self._chosen and solver.WARMUP_ITERS:
            least = 1 if self._is_preset else math.ceil(shortest_warm_up(solver.WARMUP_ITERS, steps))
            solver.WARMUP_ITERS = max(round(solver.WARMUP_ITERS * ratio), least)
        solver.MAX_ITER, solver.WARMUP_ITERS = steps, min(solver.WARMUP_ITERS, steps - 1)

    def build_model(self, device: torch.device, may_download: bool = False) -> nn.Module:
        cfg = self.cfg.clone()
        cfg.MODEL.DEVICE = str(device)
        # Some backbones take an empty MODEL.WEIGHTS as the sign to fetch ImageNet's.
        cfg.MODEL.WEIGHTS = "" if may_download else cfg.MODEL.WEIGHTS or "none"
        if cfg.MODEL.RETINANET.NORM == "GN":
            cfg.MODEL.RETINANET["NORM"] = group_norm
        is_own = self._project.overrides("build_model")
        model: nn.Module = self._project.call("build_model", cfg) if is_own else build_model(cfg)
        return model

    def _optimizer(self, model: nn.Module, built_in: Target | None) -> torch.optim.Optimizer:
        if not built_in and self._project.overrides("build_optimizer"):
            return self._project.call("build_optimizer", self.cfg, model)  # type: ignore[no-any-return]
        solver = self.cfg.SOLVER
        name, arguments = (built_in.target, built_in.arguments) if built_in else ("sgd", {})
        groups = get_default_optimizer_params(
            model,
            base_lr=solver.BASE_LR,
            weight_decay_norm=solver.WEIGHT_DECAY_NORM,
            bias_lr_factor=solver.BIAS_LR_FACTOR,
            weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
        )
        if (multiplier := solver.get("BACKBONE_MULTIPLIER", 1)) != 1:
            groups = _with_backbone_rate(groups, model, solver.BASE_LR, multiplier)
        settings = {"lr": solver.BASE_LR, "weight_decay": solver.WEIGHT_DECAY, "fused": True}
        if name == "sgd":
            settings |= {"momentum": solver.MOMENTUM, "nesterov": solver.NESTEROV}
        optimizer = maybe_add_gradient_clipping(self.cfg, OPTIMIZERS[name])
        return optimizer(groups, **settings | arguments)  # type: ignore[no-any-return]

    def _schedule(self, optimizer: torch.optim.Optimizer) -> Any:
        if self._project.overrides("build_lr_scheduler"):
            return self._project.call("build_lr_scheduler", self.cfg, optimizer)
        return build_lr_scheduler(self.cfg, optimizer)

    def schedule_name(self, scheduler: Any) -> str:
        return super().schedule_name(scheduler) if self.job.training.scheduler else self.cfg.SOLVER.LR_SCHEDULER_NAME

    def _mapper(self, is_train: bool) -> Mapper:
        return self._project.mapper(self.cfg, is_train) or FastMapper(self.cfg, is_train)

    def build_evaluator(self, dataset_name: str, folder: str) -> Any:
        cfg = self.cfg.clone()
        cfg.OUTPUT_DIR = folder
        return self._project.call("build_evaluator", cfg, dataset_name, output_folder=folder, output_dir=folder)

    def with_test_augmentation(self, model: nn.Module) -> nn.Module:
        if self._project.overrides("test_with_TTA"):
            return self._project.with_test_augmentation(self.cfg, model)
        wrapped: nn.Module = GeneralizedRCNNWithTTA(self.cfg, model)
        return wrapped

    def test_augmentations(self) -> list[Any]:
        return list(build_augmentation(self.cfg, is_train=False))

    def files(self) -> dict[str, bytes]:
        return {"config.yaml": redact(self._as_trained().dump()).encode()}

    def _as_trained(self) -> CfgNode:
        """With the settings that raydet's own loop applies in the config's place."""
        cfg, job = self.cfg.clone(), self.job
        cfg.SEED = job.seed
        if self._clips_whole_model and job.training.clip_norm:
            cfg.SOLVER.CLIP_GRADIENTS.ENABLED, cfg.SOLVER.CLIP_GRADIENTS.CLIP_VALUE = True, job.training.clip_norm
        if (job.sampling.repeat_threshold or 0) != self.defaults.repeat_threshold and self.image_factors is None:
            cfg.DATALOADER.REPEAT_THRESHOLD = float(job.sampling.repeat_threshold or 0)
            cfg.DATALOADER.SAMPLER_TRAIN = _SAMPLERS[bool(job.sampling.repeat_threshold)]
        return cfg


def _with_backbone_rate(groups: list[Any], model: nn.Module, lr: float, multiplier: float) -> list[dict[str, Any]]:
    """As in DETR's family, the backbone is every parameter with `backbone` in its name."""
    in_backbone = {parameter for name, parameter in model.named_parameters() if "backbone" in name}
    split = []
    for group in groups:
        for is_backbone in (True, False):
            if members := [parameter for parameter in group["params"] if (parameter in in_backbone) == is_backbone]:
                split.append(
                    group | {"params": members, "lr": group.get("lr", lr) * (multiplier if is_backbone else 1)}
                )
    return split


def _counts_classes(key: str) -> bool:
    return bool(_CLASS_COUNT.fullmatch(key.rpartition(".")[2]))


def _is_count(value: Any) -> bool:
    return type(value) is int


def _put(cfg: CfgNode, key: str, value: Any) -> None:
    """Sets a dotted key, without that counting as a read."""
    *sections, name = key.split(".")
    reduce(dict.__getitem__, sections, cfg)[name] = value


def _plain(value: Any) -> str:
    """Equal for values that yacs takes as equal: a tuple, a list, and either written as text."""
    return re.sub(r",?[)\]]", "]", re.sub(r"[\s'\"]", "", str(value)).replace("(", "["))


@cache
def _base_values() -> set[tuple[str, str]]:
    """What detectron2's base configs and our presets set for heads that a config built on them may not use."""
    files = [*zoo.ZOO.glob("Base-*.yaml"), *PRESETS.glob("*.yaml")]
    stated = (flatten(safe_yaml.load(str(file))) for file in files)
    return {(key, _plain(value)) for values in stated for key, value in values.items()}


def _set(cfg: CfgNode, key: str, value: Any) -> None:
    known = flatten(cfg)
    if key not in known:
        raise InputError(f"model.overrides: the config has no key '{key}'. {suggest(key, known)}")
    current = known[key]
    if isinstance(current, tuple | list) and isinstance(value, str) and value.startswith("("):
        value = yamlio.parse(value.replace("(", "[").replace(")", "]"), f"model.overrides.{key}")
    elif isinstance(current, tuple | list) and not isinstance(value, tuple | list):
        value = [value]
    elif isinstance(current, float) and type(value) is int:
        value = float(value)
    elif isinstance(current, str) and isinstance(value, os.PathLike):
        value = os.fspath(value)
    try:
        cfg.merge_from_list([key, value])
    except ValueError:
        raise InputError(f"model.overrides: {key} takes a value like {current!r}, not {value!r}.") from None


def _refuse_what_cannot_work(cfg: CfgNode) -> None:
    if (sampler := cfg.DATALOADER.SAMPLER_TRAIN) not in _SAMPLERS:
        raise InputError(f"DATALOADER.SAMPLER_TRAIN is '{sampler}'. Use {' or '.join(_SAMPLERS)}.")
    if cfg.MODEL.LOAD_PROPOSALS:
        raise InputError("MODEL.LOAD_PROPOSALS: precomputed proposals are not read. Use a config that has an RPN.")
    if cfg.MODEL.META_ARCHITECTURE == "ProposalNetwork":
        raise InputError("A ProposalNetwork predicts no classes, so it cannot be scored. Use a Faster R-CNN config.")
    if (backbone := cfg.MODEL.BACKBONE.NAME) not in BACKBONE_REGISTRY:
        nearest = suggest(backbone, (name for name, _ in BACKBONE_REGISTRY))
        raise InputError(f"MODEL.BACKBONE.NAME '{backbone}' is not registered; list its module in `imports`. {nearest}")
