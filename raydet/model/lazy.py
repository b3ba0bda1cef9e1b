"""A LazyConfig: detectron2's .py files, laid out as its `lazyconfig_train_net.py` expects."""

import ast
import copy
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import LazyConfig, instantiate
from detectron2.data import DatasetMapper
from detectron2.data.detection_utils import create_keypoint_hflip_indices
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import nn

from raydet.data.loader import Mapper
from raydet.data.metadata import TRAIN_NAME
from raydet.data.needs import Needs
from raydet.job import targets
from raydet.job.schema import Job, Target, flatten
from raydet.model import tuning
from raydet.model.mapper import FastMapper
from raydet.model.recipe import (
    COCO_LIMIT,
    OPTIMIZERS,
    Defaults,
    Loading,
    Recipe,
    group_norm,
    shortest_warm_up,
)
from raydet.model.tasks import tasks_of
from raydet.model.unread_keys import unread_note
from raydet.utils.errors import InputError, suggest
from raydet.utils.secrets import redact

_SECTIONS = ("model", "optimizer", "lr_multiplier", "train", "dataloader.train", "dataloader.test")
_FREE_ON_RESUME = ("train.", "dataloader.test", "dataloader.evaluator", "dataloader.train.num_workers")
_LIMITS = (".max_detections_per_image", ".test_topk_per_image")
_PLAIN_EVALUATOR = {"_target_", "dataset_name", "output_dir"}
# The keys of `train` that raydet follows, or that a key of the job replaces.
_HONOURED = tuple(
    f"train.{name}"
    for name in (
        *("max_iter", "init_checkpoint", "output_dir", "eval_period", "log_period", "checkpointer.", "device", "seed"),
        *("amp.enabled", "clip_grad.", "cudnn_benchmark", "ddp.find_unused_parameters"),
    )
)


class LazyRecipe(Recipe):
    def __init__(self, path: str, job: Job) -> None:
        super().__init__(job)
        model = job.model
        if model.trainer:
            raise InputError("model.trainer is for .yaml configs. A LazyConfig names its own parts: remove the key.")
        cfg = self.cfg = LazyConfig.load(path)
        if missing := [name for name in _SECTIONS if OmegaConf.select(cfg, name) is None]:
            raise InputError(f"{path} does not define {', '.join(missing)}. A LazyConfig for training needs them.")
        for setup in model.setups:
            targets.call(setup, cfg)
        chosen = flatten(model.overrides)
        for key, value in chosen.items():
            _set(cfg, key, value)
        self._sources = {file: file.read_bytes() for file in _with_imports(Path(path).absolute(), set())}
        described = flatten(_describe(OmegaConf.to_container(cfg)))
        self.settings = {key: value for key, value in described.items() if not key.startswith(_FREE_ON_RESUME)}

        loader = cfg.dataloader.train
        limits = [value for key, value in described.items() if key.endswith(_LIMITS) and type(value) is int]
        self.defaults = Defaults(
            steps=cfg.train.max_iter,
            batch_size=loader.total_batch_size,
            lr=cfg.optimizer.get("lr", 0.001),
            weights=cfg.train.get("init_checkpoint", ""),
            train_sets=_set_names(loader),
            val_sets=_set_names(cfg.dataloader.test),
            eval_every=cfg.train.get("eval_period", 0),
            checkpoint_every=OmegaConf.select(cfg, "train.checkpointer.period", default=0),
            repeat_threshold=_repeat_threshold(loader.get("sampler")),
            clip_norm=self._clip_norm(),
            seed=max(cfg.train.get("seed") or 0, 0),
            max_detections=max(limits, default=COCO_LIMIT),
            is_max_detections_chosen=any(key.endswith(_LIMITS) for key in chosen),
        )
        processes_are_chosen = "dataloader.train.num_workers" in chosen
        self.loading = Loading(
            loader.get("aspect_ratio_grouping", True), loader.get("num_workers", 0), processes_are_chosen
        )
        parts = {
            key for _, node in _nodes(cfg.model) for key, value in node.items_ex(resolve=False) if value is not None
        }
        has_boxes = _name(cfg.model._target_) != "SemanticSegmentor"
        self.needs = Needs(
            masks="mask_head" in parts,
            keypoints="keypoint_head" in parts,
            min_keypoints=OmegaConf.select(loader, "dataset.min_keypoints", default=0),
            semantic="sem_seg_head" in parts,
            filter_empty=OmegaConf.select(loader, "dataset.filter_empty", default=True) and has_boxes,
        )
        self.tasks = tasks_of(self.needs, has_boxes)
        self.has_loss_without_objects = _name(cfg.model._target_) != "FCOS"  # in 0.6 it fails on such an image
        self.image_format = cfg.dataloader.test.mapper.get("image_format", "BGR")
        self._read_script_settings(chosen)

    def _read_script_settings(self, chosen: dict[str, Any]) -> None:
        """What detectron2's `lazyconfig_train_net.py` acts on."""
        cfg = self.cfg
        self.amp = OmegaConf.select(cfg, "train.amp.enabled") or (False if "train.amp.enabled" in chosen else None)
        self.clip_norm_type = float(OmegaConf.select(cfg, "train.clip_grad.params.norm_type", default=2))
        self.stored_values = {key: value for key, value in chosen.items() if key.endswith(".num_classes")}
        self.cudnn_benchmark = cfg.train.get("cudnn_benchmark")
        evaluator = cfg.dataloader.get("evaluator")
        # raydet's own scores are a plain COCOEvaluator's, and come sooner.
        is_plain = isinstance(evaluator, DictConfig) and _name(evaluator.get("_target_")) == "COCOEvaluator"
        self.has_evaluator = evaluator is not None and not (is_plain and {*evaluator.keys()} <= _PLAIN_EVALUATOR)
        target = cfg.model._target_
        module = target if isinstance(target, str) else target.__module__
        self.has_foreign_architecture = tuning.is_foreign(module)
        if self.has_foreign_architecture:
            counts = [node.num_classes for _, node in _nodes(cfg.model) if "num_classes" in node]
            self.needs = replace(self.needs, project_class_counts=tuple(counts) or (0,))

    @property
    def has_own_mapper(self) -> bool:
        return super().has_own_mapper or self.cfg.dataloader.train.mapper.get("_target_") is not DatasetMapper

    def unhonoured(self) -> list[str]:
        settings = flatten(_describe(OmegaConf.to_container(self.cfg.train)), "train")
        unused = [key for key, value in settings.items() if value and not key.startswith(_HONOURED)]
        return unread_note(unused, settings)

    def build_evaluator(self, dataset_name: str, folder: str) -> Any:
        settings = copy.deepcopy(self.cfg).dataloader.evaluator
        for _, node in _nodes(settings):
            for key, value in (("dataset_name", dataset_name), ("output_dir", folder)):
                if key in node.keys():  # noqa: SIM118 (`in` would resolve the value)
                    node[key] = value
        return instantiate(settings)

    def _clip_norm(self) -> float:
        """Where detrex keeps it."""
        clipping = self.cfg.train.get("clip_grad")
        return float(clipping.params.max_norm) if clipping and clipping.get("enabled") else 0.0

    def _fit(self) -> None:
        # `lr_multiplier` is a function of the share of the run that is done, so it scales by itself.
        cfg, training, data_metadata = self.cfg, self.job.training, self.data_metadata
        cfg.train.max_iter, cfg.train.output_dir = training.steps, self.job.folder
        cfg.optimizer.lr, cfg.dataloader.train.total_batch_size = training.lr, training.batch_size
        for path, node in _nodes(cfg.model):
            semantic = "sem_seg_head" in path
            counts = {
                "num_classes": len(data_metadata.map_classes if semantic else data_metadata.classes),
                "num_keypoints": data_metadata.keypoints,
            }
            for key, count in counts.items():
                # A backbone's `num_classes` is ImageNet's.
                if key in node and count and "backbone" not in path:
                    node[key] = count
            if _name(node.get("_target_")) in ("RetinaNetHead", "FCOSHead") and node.get("norm") == "GN":
                node.norm = group_norm
            if semantic and "ignore_value" in node:
                node.ignore_value = data_metadata.ignore_label
        for key, value in self.stored_values.items():
            if key.startswith("model."):
                OmegaConf.update(cfg, key, value, merge=False)
        mapper = cfg.dataloader.train.mapper
        if "use_instance_mask" in mapper and not self.needs.masks:
            mapper.use_instance_mask = mapper.recompute_boxes = False
        if data_metadata.has_rle and mapper.get("use_instance_mask"):
            mapper.instance_mask_format = "bitmask"

    def build_model(self, device: torch.device, may_download: bool = False) -> nn.Module:
        cfg = copy.deepcopy(self.cfg)
        cfg.train.device = str(device)
        for _, node in _nodes(cfg.model):
            if isinstance(node.get("device"), str):  # the job's workers decide it, as with MODEL.DEVICE
                node.device = str(device)
        model: nn.Module = instantiate(cfg.model)
        return model.to(device)

    def _optimizer(self, model: nn.Module, built_in: Target | None) -> torch.optim.Optimizer:
        settings = copy.deepcopy(self.cfg).optimizer
        settings.params.model = model
        if built_in:
            settings._target_ = OPTIMIZERS[built_in.target]
            for key in ("betas",) if built_in.target == "sgd" else ("momentum", "nesterov"):
                settings.pop(key, None)
            settings.update(built_in.arguments)
        if settings._target_ in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW) and "foreach" not in settings:
            settings.setdefault("fused", True)
        optimizer: torch.optim.Optimizer = instantiate(settings)
        # OmegaConf's lists would keep a checkpoint from loading without pickle.
        for group in optimizer.param_groups:
            group.update({key: tuple(value) for key, value in group.items() if isinstance(value, ListConfig)})
        return optimizer

    def _schedule(self, optimizer: torch.optim.Optimizer) -> Any:
        settings, steps = copy.deepcopy(self.cfg).lr_multiplier, self.cfg.train.max_iter
        is_chosen = "lr_multiplier.warmup_length" in flatten(self.job.model.overrides)
        if settings.get("warmup_length") and not is_chosen:
            least = shortest_warm_up(settings.warmup_length * self.defaults.steps, steps) / steps
            settings.warmup_length = max(settings.warmup_length, least)
        return instantiate(settings)

    def _mapper(self, is_train: bool) -> Mapper:
        settings = copy.deepcopy(self.cfg).dataloader["train" if is_train else "test"].mapper
        if settings._target_ is DatasetMapper:
            settings._target_ = FastMapper
        if settings.get("use_keypoint"):
            settings.keypoint_hflip_indices = create_keypoint_hflip_indices(TRAIN_NAME)
        mapper: Mapper = instantiate(settings)
        return mapper

    def test_augmentations(self) -> list[Any]:
        mapper = self.cfg.dataloader.test.mapper
        return list(instantiate(mapper.get("augmentations") or mapper.get("augmentation") or []))

    def files(self) -> dict[str, bytes]:
        root = os.path.commonpath([file.parent for file in self._sources])
        return {
            f"config/{file.relative_to(root).as_posix()}": redact(content.decode("latin-1")).encode("latin-1")
            for file, content in self._sources.items()
        }


def _with_imports(file: Path, seen: set[Path]) -> Iterator[Path]:
    """A config file, and then those that it imports relatively."""
    seen.add(file)
    yield file
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level and node.module:
            imported = file.parents[node.level - 1] / f"{node.module.replace('.', '/')}.py"
            if imported not in seen and imported.is_file():
                yield from _with_imports(imported, seen)


def _nodes(node: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], DictConfig]]:
    if isinstance(node, DictConfig):
        yield path, node
        for key, child in node.items_ex(resolve=False):
            yield from _nodes(child, (*path, key))
    elif isinstance(node, ListConfig):
        for child in node:
            yield from _nodes(child, path)


def _name(target: Any) -> str:
    return str(getattr(target, "__name__", target)).rpartition(".")[2]


def _describe(value: Any) -> Any:
    """Plain values that are the same in every process, as an object's `repr` is not."""
    if isinstance(value, dict):
        return {str(key): _describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return {str(position): _describe(item) for position, item in enumerate(value)}
    if isinstance(value, str | int | float | None):
        return value
    return getattr(value, "__name__", type(value).__name__)


def _set(cfg: DictConfig, key: str, value: Any) -> None:
    """A new key may be an argument that was left at its default, so only its section must exist."""
    section, _, name = key.rpartition(".")
    node = OmegaConf.select(cfg, section) if section else None
    if not isinstance(node, ListConfig) and not (isinstance(node, DictConfig) and {"_target_", name} & {*node.keys()}):
        known = flatten(_describe(OmegaConf.to_container(cfg)))
        raise InputError(f"model.overrides: the config has no key '{key}'. {suggest(key, known)}")
    OmegaConf.update(cfg, key, value, merge=False)


def _set_names(loader: DictConfig) -> list[str]:
    names = OmegaConf.select(loader, "dataset.names", default=[])
    return [names] if isinstance(names, str) else list(names)


def _repeat_threshold(sampler: DictConfig | None) -> float:
    if sampler is None or (name := _name(sampler._target_)) == "TrainingSampler":
        return 0
    threshold = OmegaConf.select(sampler, "repeat_factors.repeat_thresh")
    if name != "RepeatFactorTrainingSampler" or threshold is None:
        raise InputError(
            f"dataloader.train.sampler is a {name}. Use TrainingSampler, or RepeatFactorTrainingSampler with a "
            "repeat_thresh, or remove it and use the job's `sampling`."
        )
    return float(threshold)
