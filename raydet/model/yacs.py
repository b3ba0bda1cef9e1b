"""A yacs config: detectron2's .yaml files, and our presets."""

import os
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data.detection_utils import build_augmentation
from detectron2.modeling import BACKBONE_REGISTRY, build_model
from detectron2.solver import build_lr_scheduler, get_default_optimizer_params
from detectron2.solver.build import maybe_add_gradient_clipping
from torch import nn

from raydet.data.cleaning import Needs
from raydet.data.loader import Mapper
from raydet.data.metadata import TRAIN_NAME, val_name
from raydet.job import targets
from raydet.job.schema import Model, Target, flatten
from raydet.model.mapper import FastMapper
from raydet.model.recipe import Defaults, Loading, Recipe, group_norm, tasks_of
from raydet.model.timm_backbone import PREFIX
from raydet.utils import paths, yamlio
from raydet.utils.errors import InputError, suggest

_SAMPLERS = ("TrainingSampler", "RepeatFactorTrainingSampler")
_OPTIMIZERS = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}
_FREE_ON_RESUME = (
    *("SOLVER.MAX_ITER", "SOLVER.CHECKPOINT_PERIOD", "SOLVER.AMP", "DATALOADER.NUM_WORKERS", "DATASETS.", "TEST."),
    *("MODEL.DEVICE", "MODEL.WEIGHTS", "OUTPUT_DIR", "VIS_PERIOD"),
)


class YacsRecipe(Recipe):
    def __init__(self, path: str, model: Model, is_preset: bool) -> None:
        cfg = self.cfg = get_cfg()
        if model.setup:
            targets.call(model.setup, cfg)
        is_omni3ds = "BALANCE_DATASETS" in cfg.DATALOADER
        cfg.DATALOADER.setdefault("BALANCE_DATASETS", False)
        try:
            cfg.merge_from_file(path)
        except KeyError as error:
            raise InputError(f"{path}: {error.args[0]}. Name the function that adds it in model.setup.") from None
        self._chosen = flatten(model.overrides)
        for key, value in self._chosen.items():
            _set(cfg, key, value)
        balance = bool(cfg.DATALOADER.BALANCE_DATASETS)
        if not is_omni3ds:
            del cfg.DATALOADER["BALANCE_DATASETS"]  # stock detectron2 could not read it back
        _refuse_what_cannot_work(cfg)
        self._is_preset = is_preset
        self.settings = {key: value for key, value in flatten(cfg).items() if not key.startswith(_FREE_ON_RESUME)}

        solver, loader, architecture = cfg.SOLVER, cfg.DATALOADER, cfg.MODEL.META_ARCHITECTURE
        clip_norm = 5.0 if is_preset and not solver.CLIP_GRADIENTS.ENABLED else 0.0
        if solver.CLIP_GRADIENTS.ENABLED and solver.CLIP_GRADIENTS.CLIP_TYPE == "full_model":  # DETR's convention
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
            optimizer={"target": "adamw", "betas": [0.9, 0.99]} if is_preset else "sgd",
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
        )
        self.tasks = tasks_of(self.needs, has_boxes)
        self.image_format, self.oks_sigmas = cfg.INPUT.FORMAT, list(cfg.TEST.KEYPOINT_OKS_SIGMAS)

    def _default_weights(self) -> str:
        """A preset that is given another timm backbone starts from that one's weights."""
        backbone = self.cfg.MODEL.BACKBONE.NAME
        if self._is_preset and backbone != f"{PREFIX}resnet18" and "MODEL.WEIGHTS" not in self._chosen:
            return backbone.replace(PREFIX, "timm://") if backbone.startswith(PREFIX) else ""  # type: ignore[no-any-return]
        return str(self.cfg.MODEL.WEIGHTS)

    def _fit(self) -> None:
        cfg, job, data_metadata = self.cfg, self.job, self.data_metadata
        self._scale_schedule(job.training.steps or cfg.SOLVER.MAX_ITER)
        cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.BASE_LR = job.training.batch_size, job.training.lr
        cfg.SOLVER.REFERENCE_WORLD_SIZE = 0
        cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (TRAIN_NAME,), tuple(map(val_name, data_metadata.val_names))
        cfg.MODEL.DEVICE = "cuda" if job.scaling.gpus_per_worker == 1 else "cpu"
        cfg.OUTPUT_DIR = job.folder
        cfg.MODEL.WEIGHTS = paths.join(job.folder, "model_best.pth" if data_metadata.val_names else "model_final.pth")
        for key in flatten(cfg.MODEL, "MODEL"):
            if key.endswith(".NUM_CLASSES"):
                classes = (
                    data_metadata.stuff_classes if key == "MODEL.SEM_SEG_HEAD.NUM_CLASSES" else data_metadata.classes
                )
                if classes:
                    _set(cfg, key, len(classes))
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
            solver.WARMUP_ITERS = max(round(solver.WARMUP_ITERS * ratio), 1)
        solver.MAX_ITER, solver.WARMUP_ITERS = steps, min(solver.WARMUP_ITERS, steps - 1)

    def build_model(self, device: torch.device) -> nn.Module:
        cfg = self.cfg.clone()
        cfg.MODEL.DEVICE = str(device)
        if cfg.MODEL.RETINANET.NORM == "GN":
            cfg.MODEL.RETINANET["NORM"] = group_norm
        model: nn.Module = build_model(cfg)
        return model

    def _optimizer(self, model: nn.Module, built_in: Target | None) -> torch.optim.Optimizer:
        solver = self.cfg.SOLVER
        name, arguments = (built_in.target, built_in.arguments) if built_in else ("sgd", {})
        groups = get_default_optimizer_params(
            model,
            base_lr=solver.BASE_LR,
            weight_decay_norm=solver.WEIGHT_DECAY_NORM,
            bias_lr_factor=solver.BIAS_LR_FACTOR,
            weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
        )
        settings = {"lr": solver.BASE_LR, "weight_decay": solver.WEIGHT_DECAY, "fused": True}
        if name == "sgd":
            settings |= {"momentum": solver.MOMENTUM, "nesterov": solver.NESTEROV}
        optimizer = maybe_add_gradient_clipping(self.cfg, _OPTIMIZERS[name])
        return optimizer(groups, **settings | arguments)  # type: ignore[no-any-return]

    def build_schedule(self, optimizer: torch.optim.Optimizer) -> Any:
        return build_lr_scheduler(self.cfg, optimizer)

    def _mapper(self, is_train: bool) -> Mapper:
        return FastMapper(self.cfg, is_train)

    def test_augmentations(self) -> list[Any]:
        return list(build_augmentation(self.cfg, is_train=False))

    def files(self) -> dict[str, bytes]:
        return {"config.yaml": self.cfg.dump().encode()}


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
