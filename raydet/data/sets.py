"""One entry of `data.train`, `data.val` or `data.test`, as read, before the sets are brought into one label space."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from raydet.data import labels, readers
from raydet.data.readers import dota_layout, yolo_layout
from raydet.data.readers.annotations import Annotations
from raydet.data.records import Records
from raydet.data.requirements import DataRequirements
from raydet.data.splits.names import are_listed
from raydet.job.schema import Dataset
from raydet.utils import paths
from raydet.utils.class_ids import ClassId
from raydet.utils.errors import InputError

_WHAT_IS_READ = ("path", "catalog", "split", "images", "reader")


@dataclass(frozen=True)
class LabelledSet:
    name: str
    origin: str  # how a message names it
    entry: Dataset
    annotations: Annotations  # all that its files state
    records: Records  # the part of that which is used, with the classes renamed and `data.corrections` applied

    @classmethod
    def of_records(cls, records: Records) -> Self:
        """A nameless set, for images that no entry of a job names."""
        return cls("", "", Dataset(path=""), Annotations(records, ()), records)

    def is_one_of(self, sets: Iterable["LabelledSet | Dataset"]) -> bool:
        """Whether one of them is named as it is, or states the same boxes on the same images."""
        ours = self.annotations.records
        for other in sets:
            entry = other.entry if isinstance(other, LabelledSet) else other
            if all(getattr(entry, key) == getattr(self.entry, key) for key in _WHAT_IS_READ):
                return True
            if isinstance(other, LabelledSet):
                theirs = other.annotations.records
                if np.array_equal(ours.objects.box, theirs.objects.box) and ours.files() == theirs.files():
                    return True
        return False

    def take(self, wanted: np.ndarray) -> Self:
        """Only the images where `wanted` is true."""
        return replace(self, records=self.records.take(np.flatnonzero(wanted)))

    def without(self, listed: Iterable[str]) -> Self:
        """Less the images that a run has listed by their short names."""
        return self.take(~are_listed(self.records.files(), listed)) if listed else self

    def first(self, count: int | None) -> Self:
        """Only so many images, or with None all of them."""
        return self.take(np.arange(len(self.records)) < count) if count else self

    @property
    def declared_classes(self) -> tuple[str, ...]:
        """Those of its files, renamed. `records` may have more, which only a correction has given a box."""
        return self.records.classes[: len(self.annotations.records.classes)]

    def labels_class(self, name: str) -> bool:
        """Whether an object of this class would have a box here."""
        key, unlabelled = labels.class_key(name), self.entry.unlabelled
        if unlabelled is None:
            return self.is_background or key in map(labels.class_key, self.declared_classes)
        if unlabelled == "others":
            return key in map(labels.class_key, self.classes_with_boxes)
        return unlabelled != "lvis" and key not in map(labels.class_key, unlabelled)

    def labels_in(self, classes: tuple[str, ...]) -> list[int | None]:
        """Where each of its `declared_classes` is among `classes`."""
        return labels.positions_in(classes, self.declared_classes)

    def labels_by_id(self, classes: tuple[str, ...]) -> dict[ClassId, int]:
        """The same, by the category ids of the user's file."""
        pairs = zip(self.annotations.class_ids, self.labels_in(classes), strict=False)
        return {class_id: label for class_id, label in pairs if label is not None}

    @property
    def has_only_label_maps(self) -> bool:
        """As a semantic set has, and one of `register_coco_panoptic`."""
        return bool(self.records.label_map_keys) and not len(self.annotations.records.objects.label)

    @property
    def is_background(self) -> bool:
        """Whether its files have nothing of any class. It is then there to show that no class is in its images."""
        return not (self.annotations.records.objects.label >= 0).any() and not self.records.label_map_keys

    @property
    def classes_with_boxes(self) -> list[str]:
        """In its files, whichever part of them is used."""
        return labels.used_classes(replace(self.annotations.records, classes=self.declared_classes))

    @property
    def label_order(self) -> list[int]:
        """The places of its `declared_classes`, as detectron2 would order them. A format with no order is sorted."""
        names = self.declared_classes
        ids = self.annotations.class_ids
        places = range(len(names))
        if self.annotations.is_in_model_order:
            return list(places)
        if not ids:
            return sorted(places, key=lambda place: names[place])
        return sorted(places, key=lambda place: (isinstance(ids[place], str), ids[place]))

    @property
    def class_order(self) -> tuple[str, ...]:
        """All that it declares, in `label_order`."""
        names = self.declared_classes
        return tuple(names[label] for label in self.label_order)

    @property
    def class_order_without_parent(self) -> tuple[str, ...]:
        """`class_order`, less Roboflow's empty parent category, which comes first and may have a real class's name."""
        order, boxes = self.class_order, self.annotations.records.boxes_per_class(with_crowds=True)
        has_parent = bool(order) and order[0] in order[1:] and not boxes[self.records.classes.index(order[0])]
        return order[1:] if has_parent else order

    @property
    def class_order_with_parent(self) -> tuple[str, ...]:
        """`class_order`, in which such a parent has a name of its own, so that it keeps its number."""
        order, real = self.class_order, self.class_order_without_parent
        is_merged = bool(order) and order[0] in self.entry.rename.values()
        return order if order == real or is_merged else (f"{order[0]} (parent)", *real)


def set_names(datasets: tuple[Dataset, ...], role: str) -> list[str]:
    """Each set's `name`, or else the shortest end of its path that tells it from the others."""

    def default(dataset: Dataset, depth: int) -> str:
        parts = paths.address(str(dataset.path or dataset.catalog)).removesuffix(".json").split("/")
        parts = [part for part in parts if not re.match(r"_annotations|(data|obj)\.", part)]
        return "-".join([*parts[-depth:], *filter(None, [None if role == "train" else dataset.split])])

    for depth in (1, 2, 3):
        names = [
            dataset.name or (role != "train" and dataset.source) or default(dataset, depth) for dataset in datasets
        ]
        if len(set(names)) == len(names):
            break
    return names


def named(train: tuple[Dataset, ...]) -> list[Dataset]:
    """The training sets with their names written out, so that some of them can be used without the others."""
    names = set_names(train, "train")
    return [entry.model_copy(update={"name": name}) for entry, name in zip(train, names, strict=True)]


def with_default_split(dataset: Dataset, role: str) -> Dataset:
    """A YOLO or DOTA set that is named for `val` or `test`, with no `split`, means its split of that name."""
    if dataset.path and not dataset.split:
        readers.require(dataset)
        kind = dataset.format or readers.detect_format(dataset.path)
        if kind == "dota" and any(dota_layout.splits(dataset.path)):
            return dataset.model_copy(update={"split": role})
        if kind == "yolo":
            description = yolo_layout.description_in(dataset.path) if paths.is_folder(dataset.path) else dataset.path
            if not (description and yolo_layout.is_one_folder(description)):
                return dataset.model_copy(update={"split": role})
    return dataset


def read_set(dataset: Dataset, name: str, role: str, needs: DataRequirements) -> LabelledSet:
    """`role` is `train`, `val` or `test`."""
    origin = str(dataset.path or dataset.catalog) + (f" ({dataset.split})" if dataset.split else "")
    if role != "train":
        dataset = with_default_split(dataset, role)
    annotations = readers.read(dataset, dataset.source or name, needs)
    records = annotations.records
    if not len(records):
        raise InputError(f"{origin} has no images. Remove it from data.{role}, or correct its path or split.")
    names = labels.renamed(records.classes, dataset.rename, origin)
    return LabelledSet(name, origin, dataset, annotations, replace(records, classes=names))
