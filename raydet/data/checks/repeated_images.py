"""An image that is listed twice, in one set or in two, is read once. Listings that disagree are refused."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.labels import class_key
from raydet.data.requirements import DataRequirements
from raydet.data.sets import LabelledSet
from raydet.utils import paths
from raydet.utils.errors import InputError

Box = tuple[str, tuple[float, ...]]


@dataclass(frozen=True)
class _Listing:
    """One image of a set that is still whole."""

    owner: LabelledSet
    index: int

    @property
    def annotation_file(self) -> str:
        files = self.owner.annotations.files
        return files[self.index] if files else self.owner.origin

    @property
    def is_exhaustive(self) -> bool:
        """LVIS leaves objects out on purpose, and a model's boxes, as `raydet label` adds them, are never exact."""
        annotations = self.owner.annotations
        return not annotations.lvis and all(problem.kind != "scored_box" for problem in annotations.problems)

    def boxes(self) -> set[Box]:
        records = self.owner.records
        rows = [row for row in records.rows(self.index) if records.objects.label[row] >= 0]
        return {
            (class_key(records.classes[records.objects.label[row]]), tuple(records.objects.box[row].round(1).tolist()))
            for row in rows
        }

    def labels(self, name: str) -> bool:
        """Whether an object of this class would have a box here."""
        unlabelled = self.owner.entry.unlabelled
        if unlabelled is None:
            return self.owner.is_background or name in map(class_key, self.owner.records.classes)
        if unlabelled == "others":
            return name in map(class_key, self.owner.classes_with_boxes)
        return unlabelled != "lvis" and name not in map(class_key, unlabelled)


def read_each_image_once(sets: Sequence[LabelledSet], needs: DataRequirements, problems: Problems) -> list[LabelledSet]:
    """Two sets may still label different classes in one image. A set that only repeats others is left out."""
    first: dict[str, _Listing] = {}
    kept = []
    for item in sets:
        if item.entry.catalog:  # the user's code made these records, and may mean several things by one file
            kept.append(item)
            continue
        files, is_new = item.records.files(), np.ones(len(item.records), bool)
        for index, file in enumerate(files):
            listing = _Listing(item, index)
            if (earlier := first.setdefault(file, listing)) is not listing:
                is_new[index] = not _repeats(earlier, listing, file, needs)
        message = "{n} [image is|images are] listed a second time with the same boxes, and [is|are] read once"
        repeated = [paths.name(files[index]) for index in np.flatnonzero(~is_new)]
        problems.add("repeated_image", item.origin, message, repeated)
        if is_new.any():
            kept.append(item.take(is_new))
    return kept


def _repeats(earlier: _Listing, later: _Listing, file: str, needs: DataRequirements) -> bool:
    if needs.own_mapper and earlier.annotation_file == later.annotation_file:
        return False  # their other fields may make them two samples, such as two frames or crops
    differing = earlier.boxes() ^ later.boxes()
    is_contradiction = any(earlier.labels(name) and later.labels(name) for name, _ in differing)
    if is_contradiction and earlier.is_exhaustive and later.is_exhaustive:
        if earlier.annotation_file == later.annotation_file:
            raise InputError(f"{later.annotation_file} lists {file} twice, with different boxes. Keep one of them.")
        raise InputError(
            f"{earlier.annotation_file} and {later.annotation_file} both label {file}, with different boxes. "
            "Keep one of them."
        )
    return not differing
