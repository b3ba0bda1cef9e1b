"""Keeps all trials of a resumed sweep on the recipe that it began with, so that their scores compare."""

from dataclasses import dataclass
from typing import Self

from raydet.config import presets
from raydet.job import jobfile, roles
from raydet.job.schema import Job, Recipe, flatten
from raydet.run.earlier import EarlierRun
from raydet.run.recipe import with_recipe
from raydet.run.recipe_migration import with_backbone, with_sweeps_values
from raydet.run.resolve import Resolver
from raydet.store.run import differences
from raydet.store.sweep import SweepResult
from raydet.utils.errors import InputError


@dataclass(frozen=True)
class SweepRecipes:
    """A sweep has one recipe for each preset and backbone that it tries. A new sweep has none yet."""

    stored: tuple[Recipe, ...] = ()
    migrated: tuple[Recipe, ...] = ()  # those from before a preset's values depended on its backbone
    has_changed: bool = False  # whether today's are others, so that a model which has none cannot join

    @classmethod
    def of(cls, state: SweepResult, begun: list[tuple[Job, EarlierRun]], resolver: Resolver) -> Self:
        """`begun` has each run that has saved a step, after the job that the sweep now makes for it."""
        # An override hides the preset's value in an earlier release's record, so the run with the fewest knows most.
        runs = sorted((run for _, run in begun), key=lambda run: len(flatten(run.job.model.overrides)))
        stated = [*(Recipe(**recipe) for recipe in state.recipes), *(run.job.recipe for run in runs if run.job.recipe)]
        earlier = [with_sweeps_values(run.recipe, state.own_values) for run in runs if not run.job.recipe]
        sweeps_models = any(key.startswith("model") for key in state.swept_keys)
        has_changed = sweeps_models and not all(_is_todays(job, run, resolver) for job, run in begun)
        return cls((*stated, *earlier), tuple(earlier), has_changed)

    def for_trial(self, job: Job, own: Recipe | None) -> Job:
        """The job with its recipe. `own` is that of its run, if that has begun."""
        recipes = [own, *self.stored]
        if backbone := presets.chosen_backbone(job):
            recipes += [with_backbone(recipe, backbone) for recipe in self.migrated]
        if self.has_changed and presets.preset_of(job) and not presets.recipe_for(job, *recipes):
            raise InputError(
                "the sweep began with an earlier release's recipe, and has none for this model, so their scores would "
                "not compare.\nLeave this choice out to resume, or use --fresh or another `name` to start over."
            )
        return with_recipe(job, *recipes)


def _is_todays(job: Job, run: EarlierRun, resolver: Resolver) -> bool:
    """Whether today's presets and defaults would give the same run."""
    try:
        now = resolver(with_recipe(jobfile.override(job, {"recipe": None})), run)
    except InputError:  # the job's overrides may not fit today's preset
        return False
    return not differences(run.resolved, now.run, roles.blocks_resume, now.builder.config.is_library_key)
