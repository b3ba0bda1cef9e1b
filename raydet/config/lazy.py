"""Opens a LazyConfig: detectron2's .py files, laid out as its `lazyconfig_train_net.py` expects."""

import ast
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from detectron2.config import LazyConfig, instantiate
from detectron2.data import DatasetMapper
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import nn

from raydet.config.base import (
    Config,
    Defaults,
    Loading,
    ScriptSettings,
    with_the_jobs_needs,
)
from raydet.config.project_trainer import ProjectTrainer
from raydet.config.traits import ModelTraits
from raydet.config.unread_keys import unread_note
from raydet.data.requirements import DataRequirements
from raydet.job import targets
from raydet.job.schema import Job, flatten
from raydet.model.losses import only_boxes
from raydet.model.speed import tuning
from raydet.tasks import ShapeTask, shape_tasks
from raydet.tasks.base import COCO_LIMIT
from raydet.tasks.choosing import tasks_of, with_shapes
from raydet.utils.errors import InputError, suggest

_SECTIONS = ("model", "optimizer", "lr_multiplier", "train", "dataloader.train", "dataloader.test")
_FREE_ON_RESUME = ("train.", "dataloader.test", "dataloader.evaluator", "dataloader.train.num_workers")
_LIMITS = (".max_detections_per_image", ".test_topk_per_image")
# What detectron2's own configs build their training loader from, beside the mapper.
_PLAIN_LOADER = {
    *("build_detection_train_loader", "get_detection_dataset_dicts", "TrainingSampler"),
    *("RepeatFactorTrainingSampler", "repeat_factors_from_category_frequency"),
}
_PLAIN_EVALUATOR = {"_target_", "dataset_name", "output_dir"}
# The keys of `train` that raydet follows, or that a key of the job replaces.
_HONOURED = tuple(
    f"train.{name}"
    for name in (
        *("max_iter", "init_checkpoint", "output_dir", "eval_period", "log_period", "checkpointer.", "device", "seed"),
        *("amp.enabled", "clip_grad.", "cudnn_benchmark", "ddp.find_unused_parameters"),
    )
)


class LazyFile(Config):
    """A LazyConfig, with the text of its file and of those that it imports."""

    def __init__(self, path: str, job: Job) -> None:
        model = job.model
        if model.trainer:
            raise InputError("model.trainer is for .yaml configs. A LazyConfig names its own parts: remove the key.")
        self.project = ProjectTrainer(model)
        cfg = self.cfg = LazyConfig.load(path)
        if missing := [name for name in _SECTIONS if OmegaConf.select(cfg, name) is None]:
            raise InputError(f"{path} does not define {', '.join(missing)}. A LazyConfig for training needs them.")
        for setup in model.setups:
            targets.call(setup, cfg)
        chosen = flatten(model.overrides)
        for key, value in chosen.items():
            _set(cfg, key, value)
        self.sources = {file: file.read_bytes() for file in _with_imports(Path(path).absolute(), set())}
        described = flatten(_describe(OmegaConf.to_container(cfg)))
        self.settings = {key: value for key, value in described.items() if not key.startswith(_FREE_ON_RESUME)}
        self.scoring_settings = {key: described[key] for key in described if key.startswith("dataloader.test.mapper.")}

        loader = cfg.dataloader.train
        self.has_own_loader = not _is_plain(loader)
        limits = [value for key, value in described.items() if key.endswith(_LIMITS) and type(value) is int]
        self.defaults = Defaults(
            steps=cfg.train.max_iter,
            batch_size=loader.get("total_batch_size", 1),
            lr=cfg.optimizer.get("lr", 0.001),
            weights=cfg.train.get("init_checkpoint", ""),
            train_sets=_set_names(loader),
            val_sets=_set_names(cfg.dataloader.test),
            eval_every=cfg.train.get("eval_period", 0),
            checkpoint_every=OmegaConf.select(cfg, "train.checkpointer.period", default=0),
            repeat_threshold=OmegaConf.select(loader, "sampler.repeat_factors.repeat_thresh", default=0),
            clip_norm=self._clip_norm(),
            seed=max(cfg.train.get("seed") or 0, 0),
            max_detections=max(limits, default=COCO_LIMIT),
            is_max_detections_chosen=any(key.endswith(_LIMITS) for key in chosen),
        )
        processes_are_chosen = "dataloader.train.num_workers" in chosen
        self.loading = Loading(
            loader.get("aspect_ratio_grouping", True), loader.get("num_workers", 0), processes_are_chosen
        )
        self.image_format = cfg.dataloader.test.mapper.get("image_format", "BGR")
        self.chosen_counts = {key: value for key, value in chosen.items() if key.endswith(".num_classes")}
        self.script = self._script_settings(chosen)
        self._read_the_model(job)

    def _script_settings(self, chosen: dict[str, Any]) -> ScriptSettings:
        """What detectron2's `lazyconfig_train_net.py` acts on."""
        cfg = self.cfg
        amp = bool(OmegaConf.select(cfg, "train.amp.enabled"))
        return ScriptSettings(
            amp=amp if amp or "train.amp.enabled" in chosen else None,
            cudnn_benchmark=cfg.train.get("cudnn_benchmark"),
            clip_norm_type=float(OmegaConf.select(cfg, "train.clip_grad.params.norm_type", default=2)),
            has_loss_without_objects=target_name(cfg.model._target_) != "FCOS",  # in 0.6 it fails on such an image
        )

    def _read_the_model(self, job: Job) -> None:
        """Sets `traits`, and what the model `needs` of its data."""
        cfg, loader, target = self.cfg, self.cfg.dataloader.train, self.cfg.model._target_
        nodes = [node for _, node in nodes_in(cfg.model)]
        parts = {key for node in nodes for key, value in node.items_ex(resolve=False) if value is not None}
        has_boxes = target_name(target) != "SemanticSegmentor"
        # Whichever backbone it has, the rest of a model decides what it reads and returns.
        is_foreign = any(_is_foreign(node) for path, node in nodes_in(cfg.model) if "backbone" not in path)
        classes = {target_name(node.get("_target_")) for node in nodes}
        guessed = tasks_of({*classes, *map(str, parts)})  # a project's model is then asked
        heads = (OmegaConf.select(cfg.model, f"{part}._target_") for part in ("roi_heads", "roi_heads.mask_head"))
        needs = DataRequirements(
            tasks=with_shapes(guessed, _shapes_read(loader, is_foreign)),
            supports_box_only=not is_foreign and only_boxes.supports_heads(*map(target_name, heads)),
            min_keypoints=OmegaConf.select(loader, "dataset.min_keypoints", default=0),
            filter_empty=OmegaConf.select(loader, "dataset.filter_empty", default=True) and has_boxes,
            keeps_declared_classes=is_foreign or bool(job.model.setups),
        )
        has_own_mapper = OmegaConf.select(loader, "mapper._target_") is not DatasetMapper
        self.needs = with_the_jobs_needs(needs, job, has_boxes, has_own_mapper or self.has_own_loader)
        evaluator = cfg.dataloader.get("evaluator")
        # raydet's own scores are a plain COCOEvaluator's, and come sooner.
        is_plain = isinstance(evaluator, DictConfig) and target_name(evaluator.get("_target_")) == "COCOEvaluator"
        has_evaluator = evaluator is not None and not (is_plain and {*evaluator.keys()} <= _PLAIN_EVALUATOR)
        self.traits = ModelTraits(guessed, is_foreign, has_evaluator)

    def unhonoured(self) -> list[str]:
        """Sentences on the keys of `train` that raydet does not follow."""
        settings = flatten(_describe(OmegaConf.to_container(self.cfg.train)), "train")
        unused = [key for key, value in settings.items() if value and not key.startswith(_HONOURED)]
        return unread_note(unused, settings)

    def _clip_norm(self) -> float:
        """Where detrex keeps it."""
        clipping = self.cfg.train.get("clip_grad")
        return float(clipping.params.max_norm) if clipping and clipping.get("enabled") else 0.0

    def model_from(self, cfg: DictConfig, device: torch.device, may_download: bool = False) -> nn.Module:
        cfg = copy.deepcopy(cfg)
        cfg.train.device = str(device)
        for _, node in nodes_in(cfg.model):
            if isinstance(node.get("device"), str):  # the job's workers decide it, as with MODEL.DEVICE
                node.device = str(device)
        model: nn.Module = instantiate(cfg.model)
        return model.to(device)


def _is_foreign(node: DictConfig) -> bool:
    """Whether a section is built by a project's code."""
    target = node.get("_target_")
    return bool(target) and tuning.is_foreign(str(getattr(target, "__module__", target)))


def _shapes_read(loader: DictConfig, is_foreign: bool) -> list[ShapeTask]:
    """Those that the training mapper is told to read, unless that cannot change what the model learns."""
    mapper = loader.get("mapper")
    if not isinstance(mapper, DictConfig):
        return []
    can_matter = is_foreign or _is_foreign(mapper) or mapper.get("recompute_boxes")
    return [task for task in shape_tasks() if can_matter and mapper.get(task.mapper_switch)]


def _with_imports(file: Path, seen: set[Path]) -> Iterator[Path]:
    """A config file, and then those that it imports relatively."""
    seen.add(file)
    yield file
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level and node.module:
            imported = file.parents[node.level - 1] / f"{node.module.replace('.', '/')}.py"
            if imported not in seen and imported.is_file():
                yield from _with_imports(imported, seen)


def nodes_in(node: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], DictConfig]]:
    """Every section, with the keys that lead to it."""
    if isinstance(node, DictConfig):
        yield path, node
        for key, child in node.items_ex(resolve=False):
            yield from nodes_in(child, (*path, key))
    elif isinstance(node, ListConfig):
        for child in node:
            yield from nodes_in(child, path)


def target_name(target: Any) -> str:
    """The bare name of a `_target_`, which may be a class or a dotted path."""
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
    names: Any = next((node.names for node in naming_sets(loader)), [])
    return [names] if isinstance(names, str) else list(names)


def naming_sets(loader: DictConfig) -> list[DictConfig]:
    """The sections of its `dataset` that name sets in the catalog, which may lie inside a wrapper such as a mosaic."""
    return [node for path, node in nodes_in(loader) if path[:1] == ("dataset",) and "names" in node]


def keeps_its_dataset(loader: DictConfig) -> bool:
    """A `dataset` that only lists records for the mapper, from no set in the catalog, gives way to the job's."""
    return bool(naming_sets(loader)) or not loader.get("mapper")


def _is_plain(loader: DictConfig) -> bool:
    """Whether raydet's loader gives the same batches with this one's mapper."""
    passed_over = ("mapper",) if keeps_its_dataset(loader) else ("mapper", "dataset")
    parts = [node for path, node in nodes_in(loader) if "_target_" in node and not (path and path[0] in passed_over)]
    if any(target_name(part._target_) not in _PLAIN_LOADER or _is_foreign(part) for part in parts):
        return False
    repeats = OmegaConf.select(loader, "sampler.repeat_factors")
    has_plain_repeats = repeats is None or (isinstance(repeats, DictConfig) and "repeat_thresh" in repeats)
    return has_plain_repeats and not loader.get("collate_fn")
