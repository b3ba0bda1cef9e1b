"""Makes the mapper that a job names in `data.mapper`, `data.train_mapper` or `data.test_mapper`."""

import inspect
from functools import partial
from typing import Any

from raydet.data.loader import Mapper
from raydet.job import targets
from raydet.job.schema import Data


def own_mapper(data: Data, cfg: Any, is_train: bool) -> Mapper | None:
    """The job's mapper for this side, else the one for both sides. None if it names none that suits this side."""
    one_sided = data.train_mapper if is_train else data.test_mapper
    if not (target := one_sided or data.mapper):
        return None
    # One that cannot be told when it is scoring is for training alone, unless it is named for scoring.
    needs_flag = not is_train and not one_sided
    maker = targets.find(target)
    parameters = inspect.signature(maker).parameters
    if inspect.isfunction(maker) and not {"cfg", "config"} & {*parameters}:  # it is the mapper itself
        return None if needs_flag else partial(maker, **target.arguments)
    # detectron2 calls the flag `is_train`, and other projects have their own names for it.
    flags = [name for name in ("is_train", "is_training", "training", "train") if name in parameters]
    flags += ["is_train" for parameter in parameters.values() if parameter.kind == parameter.VAR_KEYWORD]
    if needs_flag and not flags:
        return None
    with targets.blame(f"'{target.target}' failed"):
        mapper: Mapper = maker(cfg, **dict.fromkeys(flags[:1], is_train) | target.arguments)
    return mapper
