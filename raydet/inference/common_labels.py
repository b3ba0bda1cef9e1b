"""The labels that several runs are compared on: those of one run's job, on the images that no run has seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from raydet.config.builder import Builder
from raydet.data import metadata
from raydet.data.checks.problems import raise_fatal
from raydet.data.datasets import Datasets
from raydet.data.metadata import detections_needed
from raydet.data.splits.leakage import SEEN, are_too_few
from raydet.data.splits.seen_by_others import seen_images
from raydet.data.validation import ValSet, has_changed
from raydet.evaluation.compared_run import ComparedRun
from raydet.evaluation.rules import ScoringRules
from raydet.inference.saved_run import SavedRun
from raydet.job.schema import Data
from raydet.run.ancestry import seen_by
from raydet.run.resolve import require_objects
from raydet.tasks import BoxTask, object_tasks
from raydet.tasks.base import COCO_LIMIT
from raydet.utils.errors import InputError, counted

_WORTH_A_NOTE = ("unlisted_class", "may_be_seen")  # of the data's problems


class NoImagesLeft(InputError):
    """The runs have seen all the images that have objects."""


@dataclass(frozen=True)
class CommonLabels:
    """They are read as `raydet eval` reads them, so from the files as they are now, and with any corrections."""

    owner: ComparedRun  # whose job names them. They are in its classes.
    datasets: Datasets
    rules: ScoringRules  # the same for every run
    is_unchanged: bool  # since the owner was validated on them
    notes: list[str]  # whose they are, and what was left out

    @classmethod
    @metadata.lending_names()
    def read(cls, owner: ComparedRun, runs: Sequence[ComparedRun], overrides: Mapping[str, Any], test: bool) -> Self:
        """`runs` are all that are compared, from the oldest to the newest."""
        job, builder, datasets = SavedRun.open(owner.folder).read_scored_sets(overrides, test)
        # Images that were seen are left out below, however few remain.
        raise_fatal([problem for problem in datasets.problems if problem.kind != SEEN])
        require_objects(datasets, builder.config.traits.tasks, are_chosen=True)
        is_changed = has_changed(datasets.val, builder.needs, owner.record.validation_parts)
        others = [run for run in runs if run is not owner]
        sets, left_out = _unseen(datasets.val, others, builder, job.data, test)

        kind = "test" if test else "validation"
        which = "the newest run" if owner is runs[-1] else f"the newest run that has {kind} data"
        whose = f"the {kind} labels of {owner.name}, {which}, as its files have them now"
        if overrides:
            whose = f"the {kind} labels that the command names, in the classes of {owner.name}"
        elif is_changed and not test:
            whose += f" (they have changed since {owner.name} was scored)"
        images = sum(len(val.records) for val in sets)
        notes = [f"The scores are on {whose}: {counted(images, 'image')}.", *left_out]
        notes += [str(problem) for problem in datasets.problems if problem.kind in _WORTH_A_NOTE]
        is_unchanged = not is_changed and images == sum(len(val.records) for val in datasets.val)
        rules = _rules(owner, runs, builder)
        if rules.main_task != _main_task(owner):
            notes.append("The runs do not all predict the same shapes, so their boxes are compared.")
        return cls(owner, replace(datasets, val=sets, problems=()), rules, is_unchanged, notes)

    @property
    def task(self) -> str:
        """The one whose AP is compared."""
        return self.rules.main_task

    @property
    def needs_only_boxes(self) -> bool:
        """Whether a detection's box is all that is scored. Runs keep no other shape."""
        return self.task == BoxTask.name

    @property
    def images(self) -> int:
        """How many are scored."""
        return sum(len(val.records) for val in self.datasets.val)

    def are_as_stored_by(self, runs: Sequence[ComparedRun]) -> bool:
        """Whether every run has been scored to its end on just these, by the same rules."""
        stored = self.owner.record.validation_parts
        have_ended = all(run.result.is_over for run in runs)
        are_alike = all(run.record.validation_parts == stored for run in runs)
        return self.is_unchanged and "pixels" in stored and have_ended and are_alike


def _unseen(
    sets: Sequence[ValSet], others: Sequence[ComparedRun], builder: Builder, data: Data, test: bool
) -> tuple[tuple[ValSet, ...], list[str]]:
    """The owner's sets less what any run has seen, and sentences that say so. A set may be left out whole."""
    seen = [seen_by(run.folder, builder.needs) for run in others]
    kept = []
    shared = unsure = 0
    for val in sets:
        is_seen = val.leakage.was_trained.copy()  # a job that names one set on both sides still has those
        is_shared = val.leakage.is_shared.copy()
        may_be_seen = np.zeros(len(val.records), bool)
        for found in (seen_images(val.records, own, data) for own in seen):
            is_seen |= found.was_trained
            if test:  # unless the job names its validation set as its test set
                is_seen |= found.is_in_validation & ~val.leakage.is_in_validation
            is_shared |= found.is_shared
            may_be_seen |= found.may_be_trained
        if not is_seen.all() and (rest := val.without(is_seen)).records.boxes_per_class().any():
            kept.append(rest)
            shared += int((is_shared & ~is_seen).sum())
            unsure += int((may_be_seen & ~is_seen).sum())

    whole = sum(len(val.records) + val.leakage.left_out for val in sets)
    left = sum(len(val.records) for val in kept)
    use = "trained or validated" if test else "trained"
    cause = f"one of the runs, or weights that it started from, was {use} on"
    if not kept:
        raise NoImagesLeft(f"No image with an object is left of the {whole:,}, as {cause} them or on near-duplicates.")
    notes = []
    if left < whole:
        notes.append(
            f"That leaves out {counted(whole - left, 'image')} of {whole:,}, as {cause} them or on near-duplicates."
        )
    for run, own in zip(others, seen, strict=True):
        if not len(own):
            notes.append(
                f"{run.name} kept no list of its training images, and they are gone, so it may have seen these."
            )
    if are_too_few(left, whole):
        notes.append("So few images may not stand for the whole set.")
    if shared:
        notes.append(f"A run was trained on the video, scene or group of {counted(shared, 'image')}, which favours it.")
    if unsure:
        notes.append(
            f"A run may have seen near-duplicates of {counted(unsure, 'image')}: it was trained on images of the same "
            "Roboflow names, which are not available to compare."
        )
    return tuple(kept), notes


def _main_task(run: ComparedRun) -> str:
    return ScoringRules(tuple(run.record.tasks or ()), run.job.evaluation, run.data_metadata, ()).main_task


def _rules(owner: ComparedRun, runs: Sequence[ComparedRun], builder: Builder) -> ScoringRules:
    """For the owner's task if every run has it, and otherwise for boxes. They cut off no run's detections."""
    task = _main_task(owner)
    for run in runs:
        has_task = task in [own.name for own in object_tasks(run.record.tasks or ())]
        if not has_task or run.data_metadata.keypoints not in (0, owner.data_metadata.keypoints):
            task = BoxTask.name
    limits = [run.job.evaluation.max_detections for run in runs]
    limit = None
    if any(limits):
        automatic = max(COCO_LIMIT, detections_needed(builder.data_metadata.most_objects))
        limit = max(own or automatic for own in limits)
    settings = owner.job.evaluation.model_copy(update={"max_detections": limit})
    return ScoringRules((task,), settings, builder.data_metadata, builder.oks_sigmas)
