"""Finds the config that a job names: a preset, a model-zoo name or a path."""

from collections.abc import Callable
from dataclasses import replace

from raydet.job.schema import Job
from raydet.job.targets import blame
from raydet.model import PRESETS, hub_models, safe_yaml, zoo
from raydet.model.lazy import LazyRecipe
from raydet.model.recipe import Recipe
from raydet.model.tasks import object_tasks
from raydet.model.yacs import YacsRecipe
from raydet.utils import downloads, paths
from raydet.utils.errors import InputError, suggest


def open_recipe(job: Job) -> Recipe:
    """Loads the job's config, with its setup functions and overrides applied."""
    path = find_config(job.model.config)
    with blame(f"{job.model.config} cannot be loaded"):
        recipe = _kind_of(path)(path, job)
    recipe.needs = replace(
        recipe.needs, own_mapper=recipe.has_own_mapper, skips_bad_images=job.data.on_bad_image == "skip"
    )
    if background := job.data.background_images:
        has_objects = bool(object_tasks(recipe.tasks))
        recipe.needs = replace(recipe.needs, filter_empty=has_objects, keeps_background=background == "keep")
    return recipe


def _kind_of(path: str) -> Callable[[str, Job], Recipe]:
    if paths.suffix(path) == ".py":
        return LazyRecipe
    is_from_hub = "TRANSFORMERS" in safe_yaml.load(path).get("MODEL", {})
    return hub_models.TransformersRecipe if is_from_hub else YacsRecipe


def find_config(name: str) -> str:
    if paths.is_file(name):
        return downloads.local_copy(name)
    if name.startswith(hub_models.PREFIX):
        return hub_models.config_file(name.removeprefix(hub_models.PREFIX))
    known = {f"raydet/{file.stem}": file for file in sorted(PRESETS.glob("*.yaml")) if "_" in file.stem}
    known |= zoo.configs()
    for spelling in (name, f"{name}.yaml", f"{name}.py", name.removesuffix(".yaml")):
        if spelling in known:
            return str(known[spelling])
    raise InputError(f"model.config: '{name}' is not a file, a preset or a model-zoo name. {suggest(name, known)}")
