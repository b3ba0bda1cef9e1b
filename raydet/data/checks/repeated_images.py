"""An image that is listed twice, in one set or in two, is read once. Listings that disagree are refused."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pycocotools import mask as rle

from raydet.data.checks.model_labels import drop_note_on_scores
from raydet.data.checks.problems import Problems
from raydet.data.images.hashes import index_images
from raydet.data.labels import class_key
from raydet.data.marks import MODEL_LABELLED
from raydet.data.requirements import DataRequirements
from raydet.data.sets import LabelledSet
from raydet.utils import paths
from raydet.utils.errors import InputError

Box = tuple[str, tuple[float, ...], bool]  # its class, its place, and whether it is a crowd
_SAME_MASK_IOU = 0.98
_SAME_POINT = 0.1  # pixels


class _Set:
    """One set, and which of its images are still to be read."""

    def __init__(self, item: LabelledSet) -> None:
        self.item = item
        self.files = item.records.files()
        self.repeated: list[int] = []
        self.superseded: list[int] = []

    @cached_property
    def models_classes(self) -> set[str]:
        """Those that a model has filled in, as `raydet label` does."""
        if not self.item.annotations.model_labelled:
            return set()
        records = self.item.records
        rows = np.flatnonzero(records.objects.label >= 0).tolist()
        marked = {records.objects.label[row] for row in rows if records.objects.extra.fields(row).get(MODEL_LABELLED)}
        return {class_key(records.classes[label]) for label in marked}


@dataclass(frozen=True)
class _Listing:
    """One image of a set."""

    owner: _Set
    index: int

    @property
    def file(self) -> str:
        return self.owner.files[self.index]

    @property
    def annotation_file(self) -> str:
        files = self.owner.item.annotations.files
        return files[self.index] if files else self.owner.item.origin

    @property
    def is_reviewed(self) -> bool:
        return self.owner.item.annotations.is_reviewed

    @property
    def is_prelabelled(self) -> bool:
        """Whether only a model has looked at it."""
        return bool(self.owner.item.records.images.extra.fields(self.index).get(MODEL_LABELLED))

    def boxes(self) -> dict[Box, list[int]]:
        """With the rows that have each."""
        records = self.owner.item.records
        objects, boxes = records.objects, defaultdict(list)
        for row in records.rows(self.index):
            if objects.label[row] >= 0:
                name = class_key(records.classes[objects.label[row]])
                boxes[name, tuple(objects.box[row].round(1).tolist()), bool(objects.crowd[row])].append(row)
        return boxes

    def labels(self, name: str) -> bool:
        """Whether people would have given an object of this class a box here."""
        item = self.owner.item
        if name in self.owner.models_classes:
            return False
        return item.entry.unlabelled == "lvis" or item.labels_class(name)

    @property
    def is_exhaustive(self) -> bool:
        """LVIS leaves objects out on purpose."""
        return not self.owner.item.annotations.lvis and self.owner.item.entry.unlabelled != "lvis"


def read_each_image_once(sets: Sequence[LabelledSet], needs: DataRequirements, problems: Problems) -> list[LabelledSet]:
    """Two sets may still label different classes in one image. A set that only repeats others is left out.

    A model's labels give way to people's, in whichever order the two are listed.
    """
    states = [_Set(item) for item in sets]
    by_image: dict[str | int, list[_Listing]] = defaultdict(list)
    for state, identities in zip(states, _identities(states), strict=True):
        for index, identity in enumerate(identities):
            _add(_Listing(state, index), by_image[identity], needs)
    kept = []
    for state in states:
        names = {index: paths.name(state.files[index]) for index in (*state.repeated, *state.superseded)}
        message = "{n} [image is|images are] listed a second time with the same boxes, and [is|are] read once"
        problems.add("repeated_image", state.item.origin, message, [names[index] for index in state.repeated])
        message = "{n} model-labelled [image has|images have] people's labels in another set, and only those are read"
        problems.add("reviewed_image", state.item.origin, message, [names[index] for index in state.superseded])
        if state.superseded:
            drop_note_on_scores(state.item, problems)
        if len(names) < len(state.files):
            kept.append(state.item.take(~np.isin(np.arange(len(state.files)), list(names))))
    return kept


def _identities(states: Sequence[_Set]) -> list[Sequence[str | int]]:
    """For each set, a value that is equal for one image. A tool's export often has its own copies of the images."""
    has_marks = any(state.item.annotations.is_reviewed or state.item.annotations.model_labelled for state in states)
    if len(states) < 2 or not has_marks:
        return [state.files for state in states]
    checksums = [index_images(state.files)["checksum"].tolist() for state in states]
    return [
        [checksum or file for checksum, file in zip(own, state.files, strict=True)]
        for own, state in zip(checksums, states, strict=True)
    ]


def _add(later: _Listing, kept: list[_Listing], needs: DataRequirements) -> None:
    """Adds a listing to those of its image that are read, unless one of them stands for it."""
    for earlier in [other for other in kept if _are_one_sample(other, later, needs)]:
        differing = _differing_classes(earlier, later)
        if _gives_way(later, earlier, differing):
            later.owner.superseded.append(later.index)
            return
        if _gives_way(earlier, later, differing):
            earlier.owner.superseded.append(earlier.index)
            kept.remove(earlier)
        elif not differing:
            later.owner.repeated.append(later.index)
            return
        elif _contradict(earlier, later, differing):
            raise _contradiction(earlier, later)
    kept.append(later)


def _are_one_sample(earlier: _Listing, later: _Listing, needs: DataRequirements) -> bool:
    are_versions = earlier.owner is not later.owner and any(
        listing.is_reviewed or listing.is_prelabelled for listing in (earlier, later)
    )
    if are_versions:
        return True
    if earlier.owner.item.entry.catalog or later.owner.item.entry.catalog:
        return False  # the user's code made these records, and may mean several things by one file
    if needs.own_mapper and earlier.annotation_file == later.annotation_file:
        return False  # their other fields may make them two samples, such as two frames or crops
    return earlier.file == later.file


def _differing_classes(one: _Listing, other: _Listing) -> set[str]:
    """Those of the objects that only one of them has, or to which they give different masks or keypoints."""
    ours, theirs = one.boxes(), other.boxes()
    differing = {name for name, *_ in ours.keys() ^ theirs.keys()}
    records, other_records = one.owner.item.records, other.owner.item.records
    size = records.images.size[one.index].tolist()
    for box in ours.keys() & theirs.keys():
        candidates = [other_records.annotation(row) for row in theirs[box]]
        for row in ours[box]:
            if not any(_shapes_agree(records.annotation(row), candidate, size) for candidate in candidates):
                differing.add(box[0])
    return differing


def _shapes_agree(one: dict[str, Any], other: dict[str, Any], size: list[int]) -> bool:
    """Only a shape that both have can differ. A tool may round it, or turn a polygon into pixels."""
    points = [np.array(item.get("keypoints", ()), float) for item in (one, other)]
    if all(own[2::3].any() for own in points) and len(points[0]) == len(points[1]):
        is_labelled = np.repeat(points[0][2::3] + points[1][2::3] > 0, 3)[: len(points[0])]
        if not np.allclose(points[0][is_labelled], points[1][is_labelled], atol=_SAME_POINT, rtol=0):
            return False
    masks = [item.get("segmentation") for item in (one, other)]
    if not all(masks) or masks[0] == masks[1] or not all(size):
        return True
    first, second = (mask if isinstance(mask, dict) else rle.merge(rle.frPyObjects(mask, *size)) for mask in masks)
    return bool(rle.iou([first], [second], [False])[0, 0] >= _SAME_MASK_IOU)


def _gives_way(listing: _Listing, other: _Listing, differing: set[str]) -> bool:
    """Whether the two differ only in what a model made of the first, and people have labelled that in the other."""
    if listing.is_prelabelled or other.is_prelabelled:
        return not other.is_prelabelled
    is_the_models = bool(differing) and differing <= listing.owner.models_classes
    classes = map(class_key, listing.owner.item.classes_with_boxes)
    return is_the_models and other.is_exhaustive and all(map(other.labels, classes))


def _contradict(one: _Listing, other: _Listing, differing: set[str]) -> bool:
    if one.is_prelabelled and other.is_prelabelled:
        return True
    must_agree = (one.is_exhaustive and other.is_exhaustive) or one.is_reviewed or other.is_reviewed
    return must_agree and any(one.labels(name) and other.labels(name) for name in differing)


def _contradiction(earlier: _Listing, later: _Listing) -> InputError:
    if earlier.annotation_file == later.annotation_file:
        return InputError(f"{later.annotation_file} lists {later.file} twice, with different boxes. Keep one of them.")
    image = later.file if later.file == earlier.file else f"{earlier.file} (or its copy, {later.file})"
    way_on = "Keep one of them"
    if earlier.is_reviewed or later.is_reviewed:
        way_on += ": list a reviewed file in place of the one that it was made from"
    return InputError(
        f"{earlier.annotation_file} and {later.annotation_file} both label {image}, with different boxes or shapes. "
        f"{way_on}."
    )
