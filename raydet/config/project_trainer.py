"""The class that `model.trainer` names: what it overrides, and the parts that it builds."""

import ast
import copy
import inspect
from contextlib import ExitStack
from typing import Any, get_args

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.utils import comm
from torch import nn

from raydet.config.project_loader import mapper_of
from raydet.data import metadata
from raydet.data.loader import Mapper
from raydet.job import targets
from raydet.job.schema import LoopMethod, Model
from raydet.utils.errors import InputError
from raydet.utils.seeds import seeded


def own_classes(kind: type) -> list[type]:
    """A trainer's or a hook's class and its bases, less those of detectron2's engine."""
    return [base for base in kind.__mro__[:-1] if not base.__module__.startswith("detectron2.engine.")]


def is_own(kind: type, method: str) -> bool:
    """Whether a project defines this method of a class, and not detectron2's engine."""
    owner = next((base for base in kind.__mro__ if method in vars(base)), object)
    return owner in own_classes(kind)


class ProjectTrainer:
    """Any class that has `build_model`. Where the job names none, it overrides nothing."""

    def __init__(self, model: Model) -> None:
        self.target = target = model.trainer
        self.waived = model.waive
        self._mappers: dict[bool, Mapper | None] = {}
        if target and not (inspect.isclass(self.trainer_class) and hasattr(self.trainer_class, "build_model")):
            raise InputError(
                f"model.trainer: '{target.target}' is not a class that has build_model.\nName the class that your "
                "script trains with. If it has no such method, derive one that has: `build_model(cls, cfg)`."
            )
        if target and target.arguments and "__init__" not in self.loop_methods:
            raise InputError("model.trainer: arguments go to the class's own __init__, and it has none. Remove them.")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_mappers": {}}  # a project's mapper need not survive pickling

    @property
    def trainer_class(self) -> Any:
        """The class itself."""
        return targets.find(self.target) if self.target else object

    def overrides(self, method: str) -> bool:
        """Whether the project defines the method, be it waived or not."""
        return is_own(self.trainer_class, method)

    @property
    def loop_methods(self) -> list[str]:
        """Those of its own that only an instance can run, less what the job waives."""
        return [name for name in get_args(LoopMethod) if self.overrides(name) and name not in self.waived]

    def hooks_outside_the_class(self) -> str | None:
        """The place where the class's own script registers a hook, other than the one for TEST.AUG."""
        module = inspect.getmodule(self.trainer_class) if self.target else None
        statements = ast.parse(targets.source_of(module)).body
        for node in (node for part in statements if not isinstance(part, ast.ClassDef) for node in ast.walk(part)):
            if not (isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "register_hooks"):
                continue
            if "test_with_TTA" not in ast.unparse(node):
                return f"{inspect.getfile(self.trainer_class)}, line {node.lineno},"
        return None

    def call(self, method: str, cfg: Any, *arguments: Any, **offered: Any) -> Any:
        """Calls one of the class's builders. An instance method gets an object that has only `cfg`."""
        trainer = self.trainer_class.__new__(self.trainer_class)
        trainer.cfg = cfg
        function = getattr(trainer, method)
        with targets.blame(f"model.trainer: {method} failed"):
            return function(cfg, *arguments, **targets.accepted_by(function, offered))

    def mapper(self, cfg: Any, is_train: bool) -> Mapper | None:
        """The mapper inside the project's own loader, or None if it shows none."""
        method = "build_train_loader" if is_train else "build_test_loader"
        if self.overrides(method) and is_train not in self._mappers:
            self._mappers[is_train] = mapper_of(self._loader(method, cfg))
        return copy.copy(self._mappers.get(is_train))

    def _loader(self, method: str, cfg: Any) -> Any:
        cfg = cfg.clone()
        cfg.SOLVER.IMS_PER_BATCH *= comm.get_world_size()  # so that any number of workers divides it
        cfg.DATALOADER.NUM_WORKERS = 0
        cfg.DATASETS.TRAIN = metadata.training_set_names()
        is_train = method == "build_train_loader"
        name = next(iter(cfg.DATASETS.TRAIN if is_train else cfg.DATASETS.TEST), "")
        with ExitStack() as stack, seeded(0):
            if name not in DatasetCatalog or MetadataCatalog.get(name).get("is_empty", True):
                name = stack.enter_context(metadata.stand_in_set(name))
                cfg.DATASETS.TRAIN = (name,) if is_train else cfg.DATASETS.TRAIN
            return self.call(method, cfg, *([] if is_train else [name]))

    def with_test_augmentation(self, cfg: Any, model: nn.Module) -> nn.Module:
        """The wrapped model that the project's `test_with_TTA` hands to `test`."""
        wrapped = []

        def test(cfg: Any, model: nn.Module, evaluators: Any = None) -> dict[str, Any]:
            wrapped.append(model)
            return {}

        replaced = {"test": staticmethod(test), "build_evaluator": staticmethod(lambda *arguments, **options: None)}
        with targets.blame("model.trainer: test_with_TTA failed"):
            type("Trainer", (self.trainer_class,), replaced).test_with_TTA(cfg, model)  # type: ignore[attr-defined]
            return wrapped[0]

    def unhonoured(self) -> list[str]:
        """Sentences on what the class does to score and to log, and raydet does not. None of it changes the weights."""
        notes = []
        if self.overrides("build_test_loader") and self._mappers.get(False, True) is None:
            notes.append("build_test_loader has no MapDataset, so the stock mapper scores. Set data.test_mapper.")
        if replaced := [f"{method}()" for method in ("test", "build_writers") if self.overrides(method)]:
            notes.append(f"raydet scores and logs by itself, and does not use your {' and '.join(replaced)} for that.")
        return notes
