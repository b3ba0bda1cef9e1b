"""Opens a yacs config: detectron2's .yaml files, and our presets."""

import os
import re
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, build_model, roi_heads
from torch import nn

from raydet.config import config_reads, safe_yaml, zoo
from raydet.config.base import (
    OPTIMIZERS,
    Config,
    Defaults,
    Loading,
    ScriptSettings,
    group_norm,
    with_the_jobs_needs,
)
from raydet.config.project_trainer import ProjectTrainer
from raydet.config.traits import ModelTraits
from raydet.config.unread_keys import unread_note
from raydet.data.checks.omni3d_filter import Omni3dFilter
from raydet.data.requirements import DataRequirements
from raydet.job import targets
from raydet.job.schema import Job, flatten
from raydet.model import PRESETS, muon, schedule
from raydet.model.losses import only_boxes
from raydet.model.speed import tuning
from raydet.tasks.choosing import tasks_of
from raydet.utils import yamlio
from raydet.utils.errors import InputError, suggest

SAMPLERS = ("TrainingSampler", "RepeatFactorTrainingSampler")
_CLASS_COUNT = re.compile(r"(NUM|N)_(CLASS|CLASSES|THING_CLASSES|CATEGORIES)")
_HEADS = {
    "ROI_HEADS": roi_heads.ROI_HEADS_REGISTRY,
    "ROI_BOX_HEAD": roi_heads.ROI_BOX_HEAD_REGISTRY,
    "ROI_MASK_HEAD": roi_heads.ROI_MASK_HEAD_REGISTRY,
    "ROI_KEYPOINT_HEAD": roi_heads.ROI_KEYPOINT_HEAD_REGISTRY,
}
# Keys that many projects add in the same way, and that raydet honours without a setup function.
_COMMON_KEYS = {"OPTIMIZER": "SGD", "BACKBONE_MULTIPLIER": 1.0}
_REPLACED_BY_THE_JOB = ("VERSION", "OUTPUT_DIR", "MODEL.DEVICE", "MODEL.WEIGHTS", "DATASETS.TRAIN", "DATASETS.TEST")
_FREE_ON_RESUME = (
    *("SOLVER.MAX_ITER", "SOLVER.CHECKPOINT_PERIOD", "SOLVER.AMP", "DATALOADER.NUM_WORKERS", "DATASETS.", "TEST."),
    *("MODEL.DEVICE", "MODEL.WEIGHTS", "OUTPUT_DIR", "VIS_PERIOD"),
    "MODEL.TRANSFORMERS",  # its text changes with that library's version
)


class YacsConfig(Config):
    """It also keeps account of the keys that are read, to name those that have no effect."""

    def __init__(self, path: str, values: dict[str, Any], job: Job) -> None:
        self._job = job
        self.is_preset = Path(path).parent == PRESETS
        self.project = ProjectTrainer(job.model)
        self.chosen = flatten(job.model.overrides)
        self._stated = {*flatten(values), *self.chosen}
        self._preset_keys = set(flatten(values)) if self.is_preset else set()
        self._reads: set[str] = set()
        balance = self._load(path, values)
        self.settings = {key: value for key, value in flatten(self.cfg).items() if not key.startswith(_FREE_ON_RESUME)}
        self.chosen_counts = {
            key: value for key, value in self.chosen.items() if is_count(value) and counts_classes(key)
        }
        with self.recording_reads(self.cfg):
            _refuse_what_cannot_work(self.cfg, self.project.overrides("build_train_loader"))
            self._read_settings(balance)
            self.script = self._script_settings()
            self._read_the_model()

    def _known_keys(self) -> CfgNode:
        return get_cfg()

    def _load(self, path: str, values: dict[str, Any]) -> bool:
        """Returns Omni3D's BALANCE_DATASETS, which any config may set."""
        cfg = self.cfg = self._known_keys()
        for setup in self._job.model.setups:
            targets.call(setup, cfg)
        for name, value in _COMMON_KEYS.items():
            if f"SOLVER.{name}" in self._stated:
                cfg.SOLVER.setdefault(name, value)
        # A setup function may also change one of detectron2's own keys.
        defaults = flatten(cfg.clone()) | flatten(get_cfg())
        is_omni3ds = "BALANCE_DATASETS" in cfg.DATALOADER
        cfg.DATALOADER.setdefault("BALANCE_DATASETS", False)
        try:
            safe_yaml.merge(cfg, values, path)
        except KeyError as error:
            raise InputError(f"{path}: {error.args[0]}. Name the function that adds it in model.setup.") from None
        for key, value in self.chosen.items():
            _set(cfg, key, value)
        balance = bool(cfg.DATALOADER.BALANCE_DATASETS)
        if not is_omni3ds:
            del cfg.DATALOADER["BALANCE_DATASETS"]  # stock detectron2 could not read it back
        self._changed = {
            key: value for key, value in flatten(cfg.clone()).items() if _plain(value) != _plain(defaults.get(key))
        }
        return balance

    def _read_settings(self, balance: bool) -> None:
        cfg, is_preset = self.cfg, self.is_preset
        solver, loader = cfg.SOLVER, cfg.DATALOADER
        clip_norm = 5.0 if is_preset and not solver.CLIP_GRADIENTS.ENABLED else 0.0
        # DETR's convention. The trainer does it, so no optimizer is asked to.
        self.clips_whole_model = solver.CLIP_GRADIENTS.ENABLED and solver.CLIP_GRADIENTS.CLIP_TYPE == "full_model"
        if self.clips_whole_model:
            clip_norm, solver.CLIP_GRADIENTS.ENABLED = solver.CLIP_GRADIENTS.CLIP_VALUE, False
        self.defaults = Defaults(
            steps=solver.MAX_ITER,
            batch_size=solver.IMS_PER_BATCH,
            lr=solver.BASE_LR,
            weights=str(cfg.MODEL.WEIGHTS),
            train_sets=cfg.DATASETS.TRAIN,
            val_sets=cfg.DATASETS.TEST,
            eval_every=cfg.TEST.EVAL_PERIOD,
            checkpoint_every=solver.CHECKPOINT_PERIOD,
            repeat_threshold=loader.REPEAT_THRESHOLD if SAMPLERS[1] == loader.SAMPLER_TRAIN else 0,
            balance=balance,
            optimizer=self._default_optimizer(),
            # Not in the preset's file, with which stock detectron2 must be able to train.
            scheduler={"target": schedule.TRAPEZOID, "decay": schedule.DECAY} if is_preset else None,
            is_schedule_chosen="SOLVER.LR_SCHEDULER_NAME" in self.chosen
            or self.project.overrides("build_lr_scheduler"),
            seed=max(cfg.SEED, 0),
            max_detections=cfg.TEST.DETECTIONS_PER_IMAGE,
            is_max_detections_chosen="TEST.DETECTIONS_PER_IMAGE" in self.chosen,
            clip_norm=clip_norm,
        )
        self.loading = Loading(
            loader.ASPECT_RATIO_GROUPING, loader.NUM_WORKERS, "DATALOADER.NUM_WORKERS" in self.chosen
        )
        self.image_format = cfg.INPUT.FORMAT

    def _script_settings(self) -> ScriptSettings:
        """What detectron2's `train_net.py` and `DefaultTrainer` act on."""
        cfg = self.cfg
        return ScriptSettings(
            amp=self._if_stated("SOLVER.AMP.ENABLED", cfg.SOLVER.AMP.ENABLED),
            cudnn_benchmark=self._if_stated("CUDNN_BENCHMARK", cfg.CUDNN_BENCHMARK),
            precise_bn_steps=cfg.TEST.PRECISE_BN.NUM_ITER if cfg.TEST.PRECISE_BN.ENABLED else 0,
            oks_sigmas=tuple(cfg.TEST.KEYPOINT_OKS_SIGMAS),
            shares_batch_norm=self._is_ours,
        )

    def _if_stated(self, key: str, is_on: bool) -> bool | None:
        """None for a switch that is off only because detectron2's default is."""
        return is_on if is_on or key in self._stated else None

    def _read_the_model(self) -> None:
        """Sets `traits`, and what the model `needs` of its data."""
        cfg, architecture = self.cfg, self.cfg.MODEL.META_ARCHITECTURE
        has_boxes = architecture != "SemanticSegmentor"
        module = META_ARCH_REGISTRY.get(architecture).__module__ if architecture in META_ARCH_REGISTRY else ""
        is_foreign = tuning.is_foreign(module) or self.project.overrides("build_model")
        names = flatten(cfg.clone())  # which does not count as reading them
        is_a_projects = (
            is_foreign or bool(self._job.model.setups or self._job.model.trainer) or _has_foreign_heads(names)
        )
        parts = [names[f"MODEL.{section}.NAME"] for section in ("ANCHOR_GENERATOR", "PROPOSAL_GENERATOR", "ROI_HEADS")]
        heads = {
            "mask_head": cfg.MODEL.MASK_ON and has_boxes,
            "keypoint_head": cfg.MODEL.KEYPOINT_ON,
            "sem_seg_head": architecture in ("SemanticSegmentor", "PanopticFPN"),
        }
        needs = DataRequirements(
            tasks=tasks_of({architecture, *filter(heads.get, heads), *parts}),
            supports_box_only=not is_foreign and (architecture == "RotatedDetector" or self._has_stock_mask_heads()),
            min_keypoints=cfg.MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE,
            filter_empty=cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS and has_boxes,
            keeps_background=self._is_ours and "DATALOADER.FILTER_EMPTY_ANNOTATIONS" not in self._stated,
            keeps_declared_classes=is_a_projects,
            omni3d=Omni3dFilter.of_config(cfg.DATASETS),
        )
        self.needs = with_the_jobs_needs(needs, self._job, has_boxes, self.project.overrides("build_train_loader"))
        self.traits = ModelTraits(
            needs.tasks,
            has_foreign_architecture=is_foreign,
            has_evaluator=self.project.overrides("build_evaluator"),
            has_test_augmentation=cfg.TEST.AUG.ENABLED,
        )

    def _has_stock_mask_heads(self) -> bool:
        model = self.cfg.MODEL
        return model.MASK_ON and only_boxes.supports_heads(model.ROI_HEADS.NAME, model.ROI_MASK_HEAD.NAME)  # type: ignore[no-any-return]

    @property
    def _is_ours(self) -> bool:
        """Whether raydet wrote the config."""
        return self.is_preset

    def is_library_key(self, key: str) -> bool:
        return key.isupper() and key not in self._stated and key.removeprefix("SOLVER.") not in _COMMON_KEYS

    def _default_optimizer(self) -> str | dict[str, Any] | None:
        if self.project.overrides("build_optimizer"):
            return None
        if "OPTIMIZER" not in self.cfg.SOLVER:
            return {"target": "muon", **muon.RATES} if self.is_preset else "sgd"
        if (name := str(self.cfg.SOLVER.OPTIMIZER)).lower() not in OPTIMIZERS:
            if self._job.training.optimizer:
                return None
            raise InputError(
                f"SOLVER.OPTIMIZER is '{name}', and raydet builds SGD, ADAM, ADAMW and MUON. "
                "Name the project's class in model.trainer, or its function in training.optimizer."
            )
        return name.lower()

    def recording_reads(self, cfg: CfgNode) -> AbstractContextManager[None]:
        """Notes which keys of this config, or of a fitted copy, are read during a block."""
        return config_reads.recording(cfg, self._reads)

    def unhonoured(self, source: str) -> list[str]:
        """Sentences on the keys that are set, that nothing has read so far, and that this `source` does not name."""
        changed = [key for key in self._changed if key not in _REPLACED_BY_THE_JOB and self._is_the_users(key)]
        changed = [key for key in changed if not re.search(rf"\.{re.escape(key)}\b", source)]
        notes = []
        if "SOLVER.REFERENCE_WORLD_SIZE" in changed:
            changed.remove("SOLVER.REFERENCE_WORLD_SIZE")
            notes.append("SOLVER.REFERENCE_WORLD_SIZE is not used: batch size and lr do not depend on the workers.")
        return notes + unread_note(config_reads.unread(changed, self._reads), flatten(self.cfg.clone()))

    def _is_the_users(self, key: str) -> bool:
        """Whether the user has changed the key, and not the recipe or a config that the user's is based on."""
        is_inherited = key in self._preset_keys or (key, _plain(self._changed[key])) in _base_values()
        return key in self.chosen or not is_inherited

    def model_from(self, cfg: CfgNode, device: torch.device, may_download: bool = False) -> nn.Module:
        cfg = cfg.clone()
        cfg.MODEL.DEVICE = str(device)
        # Some backbones take an empty MODEL.WEIGHTS as the sign to fetch ImageNet's.
        cfg.MODEL.WEIGHTS = "" if may_download else cfg.MODEL.WEIGHTS or "none"
        if cfg.MODEL.RETINANET.NORM == "GN":
            cfg.MODEL.RETINANET["NORM"] = group_norm
        is_own = self.project.overrides("build_model")
        model: nn.Module = self.project.call("build_model", cfg) if is_own else build_model(cfg)
        return model


def _has_foreign_heads(names: dict[str, Any]) -> bool:
    """Whether a flattened config names ROI heads, or one head of them, that a project has registered."""
    return any(
        (name := names[f"MODEL.{section}.NAME"]) in registry and tuning.is_foreign(registry.get(name).__module__)
        for section, registry in _HEADS.items()
    )


def counts_classes(key: str) -> bool:
    """Whether it is named like NUM_CLASSES."""
    return bool(_CLASS_COUNT.fullmatch(key.rpartition(".")[2]))


def is_count(value: Any) -> bool:
    """A whole number, and not a flag."""
    return type(value) is int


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


def _refuse_what_cannot_work(cfg: CfgNode, has_own_loader: bool) -> None:
    if (sampler := cfg.DATALOADER.SAMPLER_TRAIN) not in SAMPLERS and not has_own_loader:
        raise InputError(f"DATALOADER.SAMPLER_TRAIN is '{sampler}'. Use {' or '.join(SAMPLERS)}.")
    if cfg.MODEL.LOAD_PROPOSALS:
        raise InputError("MODEL.LOAD_PROPOSALS: precomputed proposals are not read. Use a config that has an RPN.")
    if cfg.MODEL.META_ARCHITECTURE == "ProposalNetwork":
        raise InputError("A ProposalNetwork predicts no classes, so it cannot be scored. Use a Faster R-CNN config.")
    if (backbone := cfg.MODEL.BACKBONE.NAME) not in BACKBONE_REGISTRY:
        nearest = suggest(backbone, (name for name, _ in BACKBONE_REGISTRY))
        raise InputError(f"MODEL.BACKBONE.NAME '{backbone}' is not registered; list its module in `imports`. {nearest}")
