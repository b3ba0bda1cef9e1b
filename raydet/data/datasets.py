"""Reads all of a job's datasets, once, into one training set and its validation sets."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydet.data import cleaning, labels, readers
from raydet.data.cleaning import Shapes
from raydet.data.image_checks import check_images
from raydet.data.needs import Needs
from raydet.data.pixel_range import find_scaling
from raydet.data.problems import Problem, Problems
from raydet.data.readers.annotations import Annotations
from raydet.data.records import Records
from raydet.data.unlabelled import mark_unlabelled
from raydet.job.schema import Data, Dataset, Unlabelled
from raydet.utils import paths
from raydet.utils.errors import InputError
from raydet.utils.imports import without_collection


@dataclass(frozen=True)
class ValSet:
    name: str
    records: Records
    labels_by_id: dict[int | str, int]  # from the category ids of the user's file
    lvis: bool
    frequencies: dict[int, str]  # LVIS's own r, c or f, by label
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Datasets:
    train: Records
    val: tuple[ValSet, ...]
    class_ids: tuple[int | str, ...]  # each class's id in the first of the user's files that has one
    metadata: dict[str, Any]
    has_rle: bool
    problems: tuple[Problem, ...]
    counts: tuple[dict[str, Any], ...]  # each set as its files state it
    train_fingerprint: str
    val_fingerprint: str
    classes_by_id: tuple[str, ...] = ()  # all that the first file declares, in the order that stock detectron2 uses

    @property
    def classes(self) -> tuple[str, ...]:
        return self.train.classes


@dataclass(frozen=True)
class _Set:
    name: str
    origin: str
    annotations: Annotations
    records: Records
    merges_case: bool
    unlabelled: Unlabelled

    def labels_in(self, classes: tuple[str, ...]) -> list[int | None]:
        return labels.positions_in(classes, self.records.classes, self.merges_case)


@without_collection()
def load(data: Data, needs: Needs, thorough: bool = False) -> Datasets:
    """Faults in the images are collected in `problems`, so that the user hears of all of them at once."""
    problems = Problems()
    train: list[_Set] = []
    val: list[_Set] = []
    counts = []
    for role, sets, datasets in (("train", train, data.train), ("val", val, data.val)):
        for dataset, name in zip(datasets, set_names(datasets, role), strict=True):
            read = _read(dataset, name, role, needs)
            problems += read.annotations.problems
            boxes = dict(zip(read.records.classes, read.records.boxes_per_class().tolist(), strict=True))
            counts.append(
                {"name": name, "role": role, "images": len(read.records), "boxes": sum(boxes.values())}
                | {"classes": {label: count for label, count in boxes.items() if count}}
            )
            if dataset.holdout:
                read, held_out = _hold_out(read, dataset.holdout)
                val.append(held_out)
            sets.append(read)
    if twice := [name for name, count in Counter(item.name for item in val).items() if count > 1]:
        raise InputError(f"Two validation sets are named '{twice[0]}'. Give each a `name` of its own.")

    deep_files: dict[bool, list[str]] = {True: [], False: []}  # by whether they are trained on

    def clean(item: _Set, training: bool) -> _Set:
        records = item.records.take(np.arange(min(len(item.records), data.limit or len(item.records))))
        records, deep = check_images(
            records, item.origin, needs if training else replace(needs, skips_bad_images=False), problems, thorough
        )
        deep_files[training] += deep
        if not needs.reads_as_first_released:
            keep_duplicates = not training and item.annotations.is_scored_as_written
            records = cleaning.mend_boxes(records, item.origin, problems, keep_duplicates)
            labels.report_crowds(records, item.origin, problems, is_needed=training and needs.filter_empty)
        return replace(item, records=cleaning.clean_boxes(records, item.origin, problems))

    train, val = [clean(item, training=True) for item in train], [clean(item, training=False) for item in val]
    scaling = find_scaling(data.pixel_range, deep_files[True], deep_files[False], needs, problems)
    classes = labels.label_space((item.records for item in train + val), data.classes, needs.reads_as_first_released)
    if not classes and not needs.semantic:
        causes = "".join(f"\n{problem}" for problem in problems) or " Check that the export includes annotations."
        raise InputError(f"{(train + val)[0].origin} has no boxes.{causes}")
    shapes: list[Shapes] = []

    def fit(item: _Set, training: bool) -> Records:
        records = labels.relabel(
            replace(item.records, scaling=scaling), classes, item.origin, problems, item.merges_case
        )
        if any(dataset.unlabelled for dataset in data.train + data.val):
            records = mark_unlabelled(records, item.unlabelled, item.labels_in(classes), item.annotations, item.origin)
        records, found = cleaning.clean_shapes(records, item.origin, needs, problems)
        shapes.append(found)
        if needs.semantic and "sem_seg_file_name" not in records.images.extra.fields(0):
            raise InputError(f"{item.origin} has no `sem_seg_file_name`. Use a DatasetCatalog set that has label maps.")
        return cleaning.drop_untrainable_images(records, item.origin, needs, found, problems) if training else records

    parts = [fit(item, training=True) for item in train]
    val_sets = tuple(_val_set(item, fit(item, training=False)) for item in val)
    joined = Records.join(parts) if parts else val_sets[0].records.take(np.arange(0))
    if parts:
        labels.report_gaps(joined, (item.records for item in val_sets), problems)
        _report_overlap(joined, val_sets, problems, thorough)
    file_ids = {label: own for item in reversed(train + val) for own, label in _labels_by_id(item, classes).items()}
    first = (train + val)[0]
    return Datasets(
        train=joined,
        val=val_sets,
        class_ids=tuple(file_ids.get(label, label) for label in range(len(classes))),
        metadata=_metadata(first, classes) | _keypoint_metadata(first, shapes),
        has_rle=any(found.has_rle for found in shapes),
        problems=tuple(dict.fromkeys(problems)),
        counts=tuple(counts),
        train_fingerprint=joined.fingerprint(),
        val_fingerprint="-".join(item.records.fingerprint() for item in val_sets),
        classes_by_id=_classes_by_id(first),
    )


def set_names(datasets: tuple[Dataset, ...], role: str) -> list[str]:
    """Each set's `name`, or else the shortest end of its path that tells it from the others."""

    def default(dataset: Dataset, depth: int) -> str:
        parts = str(dataset.path or dataset.catalog).partition("?")[0].removesuffix(".json").split("/")
        parts = [part for part in parts if not re.match(r"_annotations|(data|obj)\.", part)]
        return "-".join([*parts[-depth:], *filter(None, [dataset.split if role == "val" else None])])

    for depth in (1, 2, 3):
        names = [dataset.name or (role == "val" and dataset.source) or default(dataset, depth) for dataset in datasets]
        if len(set(names)) == len(names):
            break
    return names


def _read(dataset: Dataset, name: str, role: str, needs: Needs) -> _Set:
    origin = str(dataset.path or dataset.catalog) + (f" ({dataset.split})" if dataset.split else "")
    if role == "val" and dataset.path and not dataset.split:
        readers.require(dataset)
        if (dataset.format or readers.detect_format(dataset.path)) == "yolo":
            dataset = dataset.model_copy(update={"split": "val"})
    annotations = readers.read(dataset, dataset.source or name, needs)
    records = annotations.records
    if not len(records):
        raise InputError(f"{origin} has no images. Remove it from data.{role}, or correct its path or split.")
    names = labels.renamed(records.classes, dataset.rename, origin, needs.reads_as_first_released)
    return _Set(
        name, origin, annotations, replace(records, classes=names), needs.reads_as_first_released, dataset.unlabelled
    )


def _hold_out(item: _Set, share: float) -> tuple[_Set, _Set]:
    records = item.records
    if len(records) < 2:
        raise InputError(f"{item.origin} has one image, so none can be held out. Remove `holdout`.")
    kept, held = hold_out(records, share)
    return replace(item, records=kept), replace(item, records=held, name=f"{item.name}-holdout")


def hold_out(records: Records, share: float) -> tuple[Records, Records]:
    """The images that are kept and those held out. A hash of each file's name decides, so no seed or order matters."""
    names = [paths.name(records.file(index)).encode(errors="replace") for index in range(len(records))]
    order = np.argsort([hashlib.sha256(name).hexdigest() for name in names], kind="stable")
    count = min(max(round(share * len(records)), 1), len(records) - 1)
    return records.take(np.sort(order[count:])), records.take(np.sort(order[:count]))


def _labels_by_id(item: _Set, classes: tuple[str, ...]) -> dict[int | str, int]:
    pairs = zip(item.annotations.class_ids, item.labels_in(classes), strict=False)
    return {own: label for own, label in pairs if label is not None}


def _classes_by_id(item: _Set) -> tuple[str, ...]:
    pairs = zip(item.annotations.class_ids, item.records.classes, strict=False)
    if item.annotations.is_in_model_order:
        return tuple(name for _, name in pairs)
    return tuple(name for _, name in sorted(pairs, key=lambda pair: (isinstance(pair[0], str), pair[0])))


def _val_set(item: _Set, records: Records) -> ValSet:
    annotations = item.annotations
    named = zip(annotations.records.classes, item.labels_in(records.classes), strict=True)
    stated = annotations.frequencies
    frequencies = {label: stated[name] for name, label in named if label is not None and name in stated}
    by_id = _labels_by_id(item, records.classes)
    return ValSet(item.name, records, by_id, annotations.lvis, frequencies, _metadata(item, records.classes))


def _metadata(item: _Set, classes: tuple[str, ...]) -> dict[str, Any]:
    """The set's own metadata, less whatever describes its own numbering of the classes."""
    stale = ("json_file", "thing_colors", "class_image_count", "thing_dataset_id_to_contiguous_id")
    metadata = {key: value for key, value in item.annotations.metadata.items() if key not in stale}
    if "panoptic_json" in metadata:
        metadata["thing_dataset_id_to_contiguous_id"] = _labels_by_id(item, classes)
    return metadata | {"thing_classes": list(classes)}


def _keypoint_metadata(first: _Set, shapes: list[Shapes]) -> dict[str, Any]:
    counts = {found.keypoint_count for found in shapes if found.visible_keypoints is not None} - {0}
    if not counts:
        return {}
    if len(counts) > 1:
        raise InputError(f"The datasets have {' and '.join(map(str, sorted(counts)))} keypoints. Use sets that agree.")
    count, stated = counts.pop(), first.annotations.metadata
    names = list(stated.get("keypoint_names", ()))
    if len(names) != count:
        names = [str(number) for number in range(count)]
    mirrored = [
        (name, other)
        for name in names
        for left, right in (("left", "right"), ("Left", "Right"), ("LEFT", "RIGHT"), ("L", "R"), (r"\bl_", "r_"))
        if (other := re.sub(left, right, name, count=1)) != name and other in names
    ]
    return {"keypoint_names": names, "keypoint_flip_map": stated.get("keypoint_flip_map", mirrored)}


def _report_overlap(train: Records, val: tuple[ValSet, ...], problems: Problems, by_content: bool) -> None:
    def identities(records: Records) -> list[str]:
        files = [records.file(index) for index in range(len(records))]
        return [_digest(file) if by_content and not paths.is_remote(file) else file for file in files]

    trained = set(identities(train)) if val else set()
    for item in val:
        shared = [index for index, identity in enumerate(identities(item.records)) if identity in trained]
        message = "{n} validation [image is|images are] also in the training set, which flatters the scores"
        problems.add("train_val_overlap", item.name, message, cleaning.file_names(item.records, np.array(shared)))


def _digest(file: str) -> str:
    try:
        return hashlib.sha256(paths.read_bytes(file)).hexdigest()
    except OSError:  # already reported as missing or unreadable
        return file
