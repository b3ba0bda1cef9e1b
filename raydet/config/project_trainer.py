"""A project's `DefaultTrainer` subclass, as a source of parts. Its loop is never run."""

import copy
import inspect
import operator
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

from detectron2.data import DatasetCatalog, DatasetFromList, DatasetMapper, MetadataCatalog
from detectron2.data.build import trivial_batch_collator
from detectron2.engine import DefaultTrainer
from detectron2.utils import comm
from torch import nn

from raydet.config.project_sampling import OwnSampling, read_sampling
from raydet.data import metadata
from raydet.data.loader import Mapper, Sample
from raydet.data.records import Records
from raydet.data.transforms.mapper import FastMapper
from raydet.job import targets
from raydet.job.schema import Target
from raydet.utils import private
from raydet.utils.errors import InputError, some
from raydet.utils.seeds import seeded

_USED = (
    *("build_model", "build_optimizer", "build_lr_scheduler"),
    *("build_train_loader", "build_test_loader", "build_evaluator"),
)
_REPLACED_BY = {
    "__init__": "model.setup and hooks",
    "build_hooks": "hooks, and training.ema for a moving average",
    "build_writers": "loggers",
    "run_step": "training.step, training.accumulate, training.clip_norm and training.precision",
    "test": "evaluation.evaluator",
    "resume_or_load": "model.weights",
    "auto_scale_workers": "training.batch_size and training.lr",
}
_STOCK_SAMPLERS = ("TrainingSampler", "RepeatFactorTrainingSampler", "RandomSubsetTrainingSampler")


class ProjectTrainer:
    """The class that `model.trainer` names. With no target, it overrides nothing."""

    def __init__(self, target: Target | None) -> None:
        self._target = target
        self._mappers: dict[bool, Mapper | None] = {}
        self.loader_notes: list[str] = []
        if target and not (inspect.isclass(self._class) and issubclass(self._class, DefaultTrainer)):
            raise InputError(f"model.trainer: '{target.target}' is not a subclass of detectron2's DefaultTrainer.")
        if target and target.arguments:
            raise InputError("model.trainer takes no arguments, as the class is never instantiated. Remove them.")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_mappers": {}}  # a project's mapper need not survive pickling

    @property
    def _class(self) -> Any:
        return targets.find(self._target) if self._target else DefaultTrainer

    def overrides(self, method: str) -> bool:
        """Whether the project, and not detectron2's engine, defines the method."""
        owner = next((base for base in self._class.__mro__ if method in vars(base)), DefaultTrainer)
        return owner not in DefaultTrainer.__mro__

    def call(self, method: str, cfg: Any, *arguments: Any, **offered: Any) -> Any:
        """Calls one of the class's builders. An instance method gets an object that has only `cfg`."""
        trainer = self._class.__new__(self._class)
        trainer.cfg = cfg
        function = getattr(trainer, method)
        with targets.blame(f"model.trainer: {method} failed"):
            return function(cfg, *arguments, **targets.accepted_by(function, offered))

    def mapper(self, cfg: Any, is_train: bool) -> Mapper | None:
        """The mapper inside the project's own loader, or None if it has none of its own."""
        method = "build_train_loader" if is_train else "build_test_loader"
        if self.overrides(method) and is_train not in self._mappers:
            self._mappers[is_train] = self._mapper_of(self._loader(method, cfg), method)
        return copy.copy(self._mappers.get(is_train))

    def sampling(self, cfg: Any, records: Records, repeat_threshold: float) -> OwnSampling | None:
        """Which of the training images the project's own loader draws, and how often."""
        method = "build_train_loader"
        if not self.overrides(method):
            return None
        loader = self._loader(method, cfg)
        self._mappers[True] = self._mapper_of(loader, method)
        layers = list(_layers(loader))
        if not isinstance(layers[-1], DatasetFromList | list):
            return None
        samplers = [getattr(layer, "sampler", None) for layer in layers]
        stock = next((sampler for sampler in samplers if type(sampler).__name__ in _STOCK_SAMPLERS), None)
        with targets.blame(f"model.trainer: the dataset of {method} cannot be read"):
            found = read_sampling(layers[-1], stock, records, repeat_threshold)
        self.loader_notes += found.notes
        return found

    def _loader(self, method: str, cfg: Any) -> Any:
        cfg = cfg.clone()
        cfg.SOLVER.IMS_PER_BATCH, cfg.DATALOADER.NUM_WORKERS = comm.get_world_size(), 0
        is_train = method == "build_train_loader"
        name = next(iter(cfg.DATASETS.TRAIN if is_train else cfg.DATASETS.TEST), "")
        with ExitStack() as stack, seeded(0):
            if name not in DatasetCatalog or MetadataCatalog.get(name).get("is_empty", True):
                name = stack.enter_context(metadata.stand_in_set(name))
                cfg.DATASETS.TRAIN = (name,) if is_train else cfg.DATASETS.TRAIN
            return self.call(method, cfg, *([] if is_train else [name]))

    def _mapper_of(self, loader: Any, method: str) -> Mapper | None:
        layers = list(_layers(loader))
        samplers = [getattr(layer, "sampler", None) for layer in layers] + [
            getattr(layer, "batch_sampler", None) for layer in layers
        ]
        own = {type(sampler).__name__ for sampler in samplers if sampler is not None and not _is_stock(sampler)}
        if own:
            self.loader_notes.append(f"The sampler of {method} ({some(sorted(own))}) is not used. Set `sampling`.")
        collators = [layer.collate_fn for layer in layers if hasattr(layer, "collate_fn")]
        if any(own is not trivial_batch_collator and not isinstance(own, operator.itemgetter) for own in collators):
            self.loader_notes.append(f"The collate_fn of {method} is not used: the model gets a list of samples.")
        mappers = [mapper for layer in reversed(layers) for mapper in private.mappers_in(layer)]
        if not mappers:
            key = "data.train_mapper" if method == "build_train_loader" else "data.test_mapper"
            self.loader_notes.append(f"{method} has no detectron2 MapDataset, so the stock mapper is used. Set {key}.")
            return None
        if len(mappers) > 1:
            return partial(_in_turn, mappers)
        if type(mappers[0]) is DatasetMapper:
            mappers[0].__class__ = FastMapper
        return mappers[0]  # type: ignore[no-any-return]

    def with_test_augmentation(self, cfg: Any, model: nn.Module) -> nn.Module:
        """The wrapped model that the project's `test_with_TTA` hands to `test`."""
        wrapped = []

        def test(cfg: Any, model: nn.Module, evaluators: Any = None) -> dict[str, Any]:
            wrapped.append(model)
            return {}

        replaced = {"test": staticmethod(test), "build_evaluator": staticmethod(lambda *arguments, **options: None)}
        with targets.blame("model.trainer: test_with_TTA failed"):
            type("Trainer", (self._class,), replaced).test_with_TTA(cfg, model)  # type: ignore[attr-defined]
            return wrapped[0]

    def unhonoured(self, changed_keys: Iterable[str]) -> list[str]:
        """A sentence for each method of the loop that the project overrides, with the config keys that it mentions."""
        notes = []
        for method in sorted(name for name in dir(DefaultTrainer) if name not in _USED and self.overrides(name)):
            if callable(function := getattr(self._class, method)):
                source = targets.source_of(function)
                keys = some([key for key in changed_keys if f".{key}" in source], 8)
                reads = f" (it reads {keys})" if keys else ""
                notes.append(
                    f"model.trainer overrides {method}, which is not run{reads}. "
                    f"In its place use {_REPLACED_BY.get(method, 'hooks')}."
                )
        return notes + [f"model.trainer: {note}" for note in dict.fromkeys(self.loader_notes)]


def _layers(loader: Any) -> Iterator[Any]:
    while loader is not None:
        yield loader
        loader = private.inner_dataset(loader)


def _is_stock(sampler: Any) -> bool:
    """torch adds these of its own to every loader."""
    neutral = ("InferenceSampler", "BatchSampler", "SequentialSampler", "_InfiniteConstantSampler")
    return type(sampler).__name__ in (*_STOCK_SAMPLERS, *neutral)


def _in_turn(mappers: list[Mapper], record: Sample) -> Sample:
    return reduce(lambda sample, mapper: mapper(sample), mappers, record)
