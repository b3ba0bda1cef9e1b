"""What changed from one run to a later one: images, labels, classes and settings."""

import os
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from raydet.data.labels import as_spelled_in
from raydet.evaluation.compared_run import ComparedRun
from raydet.evaluation.label_changes import ImageChange, LabelChange, MatchedLabels
from raydet.job import jobfile, keys
from raydet.job.roles import Effect
from raydet.job.schema import flatten
from raydet.store.run import CLASSES
from raydet.utils import paths

_NEARLY_ALL = 0.9  # of a class's objects. The others may have been mended.


@dataclass(frozen=True)
class RunChanges:
    """From `old` to `new`, by what their folders hold."""

    old: ComparedRun
    new: ComparedRun

    @property
    def knows_classes(self) -> bool:
        """Whether both runs have kept the class of each box."""
        return bool(self.old.labels and self.new.labels)

    @cached_property
    def _matched(self) -> MatchedLabels | None:
        if self.old.labels and self.new.labels:
            return MatchedLabels.of(self.old.labels, self.new.labels)
        return MatchedLabels.of(self.old.boxes, self.new.boxes) if self.old.boxes and self.new.boxes else None

    @cached_property
    def images(self) -> dict[str, ImageChange] | None:
        """For training and for validation. None where a run has kept no list of its images."""
        return self._matched.images() if self._matched else None

    @cached_property
    def labels(self) -> dict[str, LabelChange] | None:
        """By class, or for one nameless class unless it `knows_classes`. None where a run has kept no boxes."""
        return self._matched.labels(self.new_names) if self._matched else None

    @property
    def changed_labels(self) -> dict[str, LabelChange]:
        """Those of `labels` in which anything differs."""
        rows = (self.labels or {}).items()
        return {name: row for name, row in rows if row != LabelChange(row.before, row.before, 0, 0, 0, 0, 0)}

    @property
    def has_other_shapes(self) -> bool:
        """Whether the boxes are the same, and masks, keypoints or other fields of the labels are not."""
        if self.old.record.tasks != self.new.record.tasks:
            return False
        old, new = self.old.record, self.new.record
        sides = ((old.training, new.training), (old.validation_parts, new.validation_parts))
        return any(
            one.get("boxes") == other.get("boxes") and one["fields"] != other["fields"]
            for one, other in sides
            if "fields" in one and "fields" in other
        )

    @cached_property
    def new_names(self) -> dict[str, str]:
        """For each class of the old run that the new one has: its name there."""
        shown = self._shown_by_the_labels()
        in_models = _renamed_in_the_models(self.old, self.new)
        stated = self._renamed_in_the_data() | in_models
        wanted = {name: shown.get(name) or stated.get(name) for name in self.old.classes}
        dropped = {name for name, new_name in stated.items() if new_name is None}
        is_in_use = dict(zip(self.new.classes, self._has_boxes(), strict=True))
        found = {}
        for name in self.old.classes:
            same = as_spelled_in(self.new.classes, name)
            other = as_spelled_in(self.new.classes, wanted[name])
            # While its name still has boxes, a class is renamed only in a swap, or where `model.rename` says so.
            is_free = same is None or not is_in_use[same] or name in wanted.values()
            is_stated = name in in_models and other not in self.old.classes
            if other and (is_free or is_stated) and name not in dropped:
                found[name] = other
            elif same:
                found[name] = same
        return found

    def _has_boxes(self) -> list[bool]:
        """For each class of the new run."""
        if self.new.labels:
            used = set(self.new.labels.label.tolist())
            return [label in used for label in range(len(self.new.classes))]
        return [count > 0 for count in self.new.data_metadata.images_per_class]

    def _shown_by_the_labels(self) -> dict[str, str]:
        """The class that nearly all the boxes of an old one have now. It finds a name that was changed in the files."""
        if not (self._matched and self.knows_classes):
            return {}
        shown = {}
        for name, counts in self._matched.successors().items():
            ((successor, count),) = counts.most_common(1)
            if count >= _NEARLY_ALL * counts.total():
                shown[name] = successor
        return shown

    def _renamed_in_the_data(self) -> dict[str, str | None]:
        """By the `rename` of the sets that both jobs read. A class that was split has no one new name."""
        new_names = defaultdict[str, set[str]](set)
        old_sets, new_sets = ((*run.job.data.train, *run.job.data.val) for run in (self.old, self.new))
        for one in old_sets:
            for other in new_sets:
                if (one.path, one.catalog) == (other.path, other.catalog):
                    for name in {*one.rename, *other.rename}:
                        new_names[one.rename.get(name, name)].add(other.rename.get(name, name))
        return {name: names.pop() for name, names in new_names.items() if len(names) == 1}

    @property
    def renamed_classes(self) -> dict[str, str]:
        """The new name by the old."""
        return {name: new_name for name, new_name in self.new_names.items() if name != new_name}

    @property
    def added_classes(self) -> list[str]:
        """Those of the new model that no class of the old one has become."""
        return [name for name in self.new.classes if name not in self.new_names.values()]

    @property
    def gone_classes(self) -> list[str]:
        """Those of the old model that the new one lacks."""
        return [name for name in self.old.classes if name not in self.new_names]

    @cached_property
    def settings(self) -> dict[str, tuple[Any, Any]]:
        """The values before and after, by the job's keys. An unset one is None."""
        old, new = _settings(self.old), _settings(self.new)
        if self.old.job.model.config == self.new.job.model.config:  # the file itself may have been edited
            old |= _config_values(self.old, self.new)
            new |= _config_values(self.new, self.old)
        return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _renamed_in_the_models(old: ComparedRun, new: ComparedRun) -> dict[str, str | None]:
    """By the `model.rename` of the new run, and of the runs before it as far as their folders are still there."""
    renames = [new.job.model.rename]
    visited = {old.folder, new.folder}
    folder = _run_folder(str(new.job.model.weights))
    while folder and folder not in visited:
        visited.add(folder)
        job = jobfile.load_job(paths.join(folder, "job.yaml"))
        renames.insert(0, job.model.rename)
        folder = _run_folder(str(job.model.weights))
    names: dict[str, str | None] = {name: name for name in old.classes}
    for done, rename in pairwise([old.job.model.rename, *renames]):
        fresh = {name: new_name for name, new_name in rename.items() if (name, new_name) not in done.items()}
        for name, now in names.items():
            if key := as_spelled_in(list(fresh), now):
                names[name] = fresh[key]
    return {name: now for name, now in names.items() if now != name}


def _run_folder(weights: str) -> str | None:
    """Of a value of `model.weights`, if that is a local run or lies in one. A bucket may be out of reach."""
    if not paths.is_remote(weights):
        for folder in (weights, paths.parent(weights)):
            files = (paths.join(folder, name) for name in ("run.json", "job.yaml"))
            if os.path.isabs(folder) and all(map(paths.is_file, files)):
                return folder
    return None


def _settings(run: ComparedRun) -> dict[str, Any]:
    """Those of its job that can change the weights or the scores."""
    tree = run.job.without_secrets()
    for role in ("train", "val", "test"):
        tree["data"][role] = dict(enumerate(tree["data"][role]))
    schedule = tree["evaluation"].get("schedule", {})
    if schedule.get("every") == run.job.training.steps:  # the default, which only repeats the steps
        del schedule["every"]
    return {key: value for key, value in flatten(tree).items() if _matters(key)}


def _matters(key: str) -> bool:
    has_effect = any(role.effect in (Effect.WEIGHTS, Effect.SCORES) for role in keys.roles_of(key))
    return has_effect and key not in ("python_path", "training.log_every")


def _config_values(run: ComparedRun, other: ComparedRun) -> dict[str, Any]:
    """The keys of its config that both runs have, less those that either job overrides."""
    overridden = tuple(key for each in (run, other) for key in flatten(each.job.model.overrides))
    left_out = {*keys.known_keys(), CLASSES}
    shared = (run.record.identity.keys() & other.record.identity.keys()) - left_out
    return {
        f"{key} (in the config)": value
        for key, value in run.record.identity.items()
        if key in shared and not key.startswith(overridden)
    }
