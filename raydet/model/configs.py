"""Finds the config that a job names: a preset, a model-zoo name or a path."""

from dataclasses import replace

from raydet.job.schema import Job
from raydet.job.targets import blame
from raydet.model import PRESETS, zoo
from raydet.model.lazy import LazyRecipe
from raydet.model.recipe import Recipe
from raydet.model.yacs import YacsRecipe
from raydet.utils import downloads, paths, revisions
from raydet.utils.errors import InputError, suggest


def open_recipe(job: Job, revision: int = revisions.CURRENT) -> Recipe:
    """Loads the job's config, with its setup functions and overrides applied."""
    path = find_config(job.model.config)
    with blame(f"{job.model.config} cannot be loaded"):
        recipe = (LazyRecipe if paths.suffix(path) == ".py" else YacsRecipe)(path, job, revision)
    recipe.needs = replace(
        recipe.needs, own_mapper=recipe.has_own_mapper, skips_bad_images=job.data.on_bad_image == "skip"
    )
    return recipe


def find_config(name: str) -> str:
    if paths.is_file(name):
        return downloads.local_copy(name)
    known = {f"raydet/{file.stem}": file for file in sorted(PRESETS.glob("*.yaml")) if file.stem != "base"}
    known |= zoo.configs()
    for spelling in (name, f"{name}.yaml", f"{name}.py", name.removesuffix(".yaml")):
        if spelling in known:
            return str(known[spelling])
    raise InputError(f"model.config: '{name}' is not a file, a preset or a model-zoo name. {suggest(name, known)}")
