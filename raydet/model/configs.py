"""Finds the config that a job names: a preset, a model-zoo name or a path."""

from pathlib import Path

import detectron2

from raydet.job.schema import Job
from raydet.job.targets import blame
from raydet.model import PRESETS
from raydet.model.lazy import LazyRecipe
from raydet.model.recipe import Recipe
from raydet.model.yacs import YacsRecipe
from raydet.utils import paths
from raydet.utils.errors import InputError, suggest

# Found by its path, because detectron2.model_zoo needs pkg_resources, which setuptools has dropped.
ZOO = Path(detectron2.__file__).parent / "model_zoo" / "configs"


def open_recipe(job: Job) -> Recipe:
    path = find_config(job.model.config)
    with blame(f"{job.model.config} cannot be loaded"):
        if paths.suffix(path) == ".py":
            return LazyRecipe(path, job.model)
        return YacsRecipe(path, job.model, is_preset=Path(path).parent == PRESETS)


def find_config(name: str) -> str:
    if paths.is_file(name):
        return paths.local_copy(name)
    known = {f"raydet/{file.stem}": file for file in sorted(PRESETS.glob("*.yaml")) if file.stem != "base"}
    for file in sorted([*ZOO.glob("*/*.yaml"), *ZOO.glob("*/*.py")]):
        known[file.relative_to(ZOO).as_posix()] = file
    for spelling in (name, f"{name}.yaml", f"{name}.py", name.removesuffix(".yaml")):
        if spelling in known:
            return str(known[spelling])
    raise InputError(f"model.config: '{name}' is not a file, a preset or a model-zoo name. {suggest(name, known)}")
