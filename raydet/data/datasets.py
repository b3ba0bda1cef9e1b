"""Reads all of a job's datasets, once, into one training set and its validation sets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydet.data import labels, unlabelled
from raydet.data.checks import cleaning
from raydet.data.checks.fingerprint import Fingerprint
from raydet.data.checks.image_checks import check_images
from raydet.data.checks.label_files import drop_images_without_label_file
from raydet.data.checks.label_maps import check_label_maps
from raydet.data.checks.pictures import with_pictures
from raydet.data.checks.problems import Problem, Problems
from raydet.data.checks.repeated_images import read_each_image_once
from raydet.data.checks.shapes import inspect_shapes, require_some
from raydet.data.checks.shifts import report_shifts
from raydet.data.images.pixel_range import find_scaling
from raydet.data.needs import Needs
from raydet.data.records import Records
from raydet.data.sets import LabelledSet, read_set, set_names
from raydet.data.skeletons import find_skeletons, keypoint_metadata, with_skeletons
from raydet.data.splits.partition import partition
from raydet.data.splits.seen import Seen
from raydet.data.splits.settled import Settled
from raydet.data.transforms.mirror import Mirror, find_mirror
from raydet.data.validation import ValSet, on_unseen_images, val_fingerprint
from raydet.job.schema import Data
from raydet.utils.class_ids import ClassId, unique_ids
from raydet.utils.errors import InputError, some
from raydet.utils.imports import without_collection


@dataclass(frozen=True)
class Datasets:
    train: Records
    val: tuple[ValSet, ...]
    class_ids: tuple[ClassId, ...]  # each class's id in the first of the user's files that has one, if that is free
    catalog: str | None  # the first set's name, if it is in `DatasetCatalog`
    metadata: dict[str, Any]  # the first set's
    has_rle: bool
    problems: tuple[Problem, ...]
    counts: tuple[dict[str, Any], ...]  # each set as its files state it
    classes_by_id: tuple[str, ...]  # all that the first file declares, in the order that stock detectron2 uses
    mirror: Mirror
    held_out: dict[str, list[str]]  # the images, by training set
    left_out: dict[str, dict[str, str]]  # by training set and image: the scored image that it is too like
    folds: dict[str, list[list[str]]]  # the images, by training set and fold, where `data.fold` has dealt them
    seen: Seen  # by the weights, once they are trained on this
    train_fingerprint: Fingerprint | None  # None where the data is not loaded for training
    val_fingerprint: dict[str, str]  # checksums, by what they are of
    embedded_images: dict[str, str]  # every machine unpacks these for itself

    @property
    def classes(self) -> tuple[str, ...]:
        return self.train.classes

    @property
    def all_records(self) -> list[Records]:
        """The training set, if there is one, and each validation set."""
        return [records for records in (self.train, *(val.records for val in self.val)) if len(records)]


_NOTHING_SETTLED = Settled()
_ID_MAP = "thing_dataset_id_to_contiguous_id"


@without_collection()
def load(
    data: Data, needs: Needs, thorough: bool = False, settled: Settled = _NOTHING_SETTLED, for_training: bool = True
) -> Datasets:
    """Faults in the images are collected in `problems`, so that the user hears of all of them at once."""
    problems = Problems()
    roles = ("train", "val", "test")
    # A test set is checked before training, and is scored only when it is named as the validation set.
    data = data if for_training else data.model_copy(update={"test": ()})
    read = {role: read_sets(data, role, needs, problems) for role in roles}
    counts = tuple(_count(item, role) for role in roles for item in read[role])
    every_set = [item for role in roles for item in read[role]]
    _require_one_numbering(every_set)
    if all(item.has_only_label_maps for item in (*read["train"], *read["val"])):
        needs = replace(needs, semantic=True, masks=False, keypoints=False, filter_empty=False)
    split = partition(read, data, settled, for_training, problems)
    scored = [*split.fold, *split.val]
    used = len(split.train) + len(scored)  # the test sets come after these, and have no say in what is settled
    sets = [*split.train, *scored, *split.test]
    is_training = [place < len(split.train) for place in range(len(sets))]

    deep_files: dict[bool, list[str]] = {True: [], False: []}  # by whether they are trained on
    for place, item in enumerate(sets):
        wanted = needs if is_training[place] else replace(needs, skips_bad_images=False)
        records, deep = check_images(item.records, item.origin, wanted, problems, thorough)
        if place < used:
            deep_files[is_training[place]] += deep
        records = cleaning.mend_boxes(records, item.origin, problems)
        labels.report_crowds(records, item.origin, problems, is_needed=is_training[place] and needs.filter_empty)
        sets[place] = replace(item, records=records)
    scaling = find_scaling(data.pixel_range, deep_files[True], deep_files[False], needs, problems)
    cleaned = [cleaning.clean_boxes(item.records, item.origin, problems) for item in sets]
    classes = _classes(data, sets[:used], cleaned[:used], needs, settled)
    if not classes and not needs.semantic:
        causes = "".join(f"\n{problem}" for problem in problems) or " Check that the export includes annotations."
        raise InputError(f"{sets[0].origin} has no boxes.{causes}")

    taught = unlabelled.taught_labels(split.train, classes) if for_training else set(range(len(classes)))
    has_unlabelled = settled.has_unlabelled or any(item.entry.unlabelled for item in sets[:used])
    if for_training:
        has_unlabelled |= any(unlabelled.undeclared(item, classes, taught) for item in split.train)
    as_labelled = []
    for item, records in zip(sets, cleaned, strict=True):
        records = labels.relabel(replace(records, scaling=scaling), classes, item.origin, problems)
        if has_unlabelled:
            records = unlabelled.mark_unlabelled(records, item, taught, problems)
        if needs.semantic and not records.label_map_keys:
            raise InputError(f"{item.origin} has no `sem_seg_file_name`. Use a DatasetCatalog set that has label maps.")
        as_labelled.append(records)
    shapes = [inspect_shapes(own, item.origin, needs, problems) for item, own in zip(sets, as_labelled, strict=True)]
    skeletons = find_skeletons(sets, [found.keypoints_per_class for found in shapes], classes)
    as_labelled = [with_skeletons(records, skeletons, settled.keypoint_count) for records in as_labelled]
    trained, validated = slice(len(split.train)), slice(len(split.train), used)
    if for_training:
        for side in (trained, validated):
            require_some(sets[side], as_labelled[side], shapes[side], problems)
    if needs.semantic:
        pairs = list(zip(sets, as_labelled, strict=True))
        check_label_maps(pairs[trained], pairs[validated], pairs[used:], needs, problems)
    fitted = list(as_labelled)
    for place, item in enumerate(sets[trained]):
        is_background = _is_background(item, classes)
        fitted[place] = cleaning.drop_untrainable_images(
            fitted[place], item.origin, needs, shapes[place], is_background, problems
        )

    if for_training and split.train and not needs.semantic:
        training_set = Records.join(as_labelled[: len(split.train)])
        for item, records in list(zip(sets, as_labelled, strict=True))[len(split.train) + len(split.fold) :]:
            report_shifts(training_set, records, item.origin, problems)
    sets, shapes = sets[:used], shapes[:used]
    parts, val_parts = fitted[: len(split.train)], fitted[len(split.train) : used]
    joined = Records.join(parts) if parts else val_parts[0].take(np.arange(0))
    if parts and not all(item.has_only_label_maps for item in sets):
        labels.report_gaps(joined, val_parts, problems)
    file_ids = {label: class_id for item in reversed(sets) for class_id, label in item.labels_by_id(classes).items()}
    class_ids = tuple(unique_ids([file_ids.get(label) for label in range(len(classes))]))
    val_sets = tuple(_val_set(item, records, class_ids) for item, records in zip(scored, val_parts, strict=True))
    if split.fold:  # one set, since a part of a small one may have nothing to score
        whole_fold = replace(val_sets[0], name="fold", records=Records.join(val_parts[: len(split.fold)]))
        val_sets = (whole_fold, *val_sets[len(split.fold) :])
    val_sets, seen = on_unseen_images(val_sets, split, joined if for_training else None, settled, needs, problems)
    if for_training and any(entry.holdout for entry in data.train):
        labels.report_unscored(joined, [val.records for val in val_sets], problems)
    metadata = _metadata(sets[0], classes, class_ids) | keypoint_metadata(skeletons, classes)
    mirror = find_mirror(data.mirror if parts else (), joined, metadata, skeletons, needs.semantic)
    if needs.keypoints and (names := metadata.get("keypoint_names")):
        swaps = mirror.flips["horizontal"].shared_keypoints or ()
        metadata["keypoint_flip_map"] = [(names[one], names[other]) for one, other in swaps]
    return Datasets(
        train=joined,
        val=val_sets,
        class_ids=class_ids,
        catalog=sets[0].entry.catalog,
        metadata=metadata,
        has_rle=any(found.has_rle for found in shapes),
        problems=tuple(
            with_pictures(problem, every_set) if thorough else problem for problem in dict.fromkeys(problems)
        ),
        counts=counts,
        classes_by_id=sets[0].class_order if sets[0].annotations.class_ids else (),
        mirror=mirror,
        held_out=split.held_out,
        left_out=split.left_out,
        folds=split.folds,
        seen=seen,
        train_fingerprint=Fingerprint.of(joined, needs, is_scored=False) if for_training else None,
        val_fingerprint=val_fingerprint(val_sets, needs) if for_training else {},
        embedded_images={image: file for item in sets for image, file in item.annotations.embedded_images.items()},
    )


def read_sets(data: Data, role: str, needs: Needs, problems: Problems) -> list[LabelledSet]:
    """Those of `train`, `val` or `test`. Validation sets are scored apart, so two of them may share an image."""
    entries = getattr(data, role)
    sets = [read_set(entry, name, role, needs) for entry, name in zip(entries, set_names(entries, role), strict=True)]
    for item in sets:
        problems += item.annotations.problems
    sets = [drop_images_without_label_file(item, data.background_images, problems) for item in sets]
    groups = [sets] if role == "train" else [[item] for item in sets]
    return [item for group in groups for item in read_each_image_once(group, needs, problems)]


def _require_one_numbering(sets: Sequence[LabelledSet]) -> None:
    """The numbers in label maps are used as they are, so they must mean the same in every set."""
    with_maps = [item for item in sets if item.records.label_map_keys and "stuff_classes" in item.annotations.metadata]
    for item in with_maps[1:]:
        first, other = (list(each.annotations.metadata["stuff_classes"]) for each in (with_maps[0], item))
        if first != other:
            raise InputError(
                f"{with_maps[0].origin} and {item.origin} have different `stuff_classes` ({some(first)}; "
                f"{some(other)}). Give their label maps one numbering."
            )


def _count(item: LabelledSet, role: str) -> dict[str, Any]:
    boxes = Counter[str]()
    for name, count in zip(item.records.classes, item.records.boxes_per_class().tolist(), strict=True):
        boxes[name] += count
    return {"name": item.name, "role": role, "images": len(item.records), "boxes": boxes.total(), "classes": {**+boxes}}


def _classes(
    data: Data, sets: list[LabelledSet], cleaned: list[Records], needs: Needs, settled: Settled
) -> tuple[str, ...]:
    painted = [item for item in sets if item.has_only_label_maps]
    if painted and "pan_seg_file_name" in painted[0].records.label_map_keys:
        declared = painted[0].records.classes
        if data.classes is not None and tuple(data.classes) != declared:
            raise InputError(
                f"{painted[0].origin} numbers its classes in its label maps, which are not renumbered. "
                f"So the classes must be its own ({some(declared, 8)}): remove data.classes, or name another set."
            )
        return declared
    if data.classes is not None:
        return labels.chosen_classes(data.classes)
    orders = [item.class_order_without_parent for item in sets]
    found = labels.label_space(cleaned, orders)
    if settled.has_begun or any(label is not None for label in labels.positions_in(settled.classes, found)):
        return labels.label_space(cleaned, orders, settled.classes)
    # A table of the project's own has a row for each declared class, whether or not that has a box.
    declared = sets[0].class_order
    if needs.project_class_counts and (sets[0].entry.catalog or len(declared) in needs.project_class_counts):
        return labels.label_space(cleaned, orders, declared)
    return found


def _is_background(item: LabelledSet, classes: tuple[str, ...]) -> np.ndarray:
    """For each image: whether its annotations have nothing of the job's classes, not even a crowd or a bad box."""
    objects = item.records.objects
    counts = np.array([*(label is not None for label in item.labels_in(classes)), True])  # the last is for IGNORED
    shown = counts[objects.label] | objects.crowd
    return np.bincount(objects.image[shown], minlength=len(item.records)) == 0


def _val_set(item: LabelledSet, records: Records, class_ids: Sequence[ClassId]) -> ValSet:
    annotations = item.annotations
    named = zip(annotations.records.classes, item.labels_in(records.classes), strict=True)
    stated = annotations.frequencies
    frequencies = {label: stated[name] for name, label in named if label is not None and name in stated}
    by_id = item.labels_by_id(records.classes)
    metadata = _metadata(item, records.classes, class_ids)
    if not item.has_only_label_maps:
        metadata.pop("json_file", None)  # it may hold other images and classes; an evaluator gets a file of the run's
    return ValSet(item.name, records, by_id, annotations.lvis, frequencies, metadata)


def _metadata(item: LabelledSet, classes: tuple[str, ...], class_ids: Sequence[ClassId]) -> dict[str, Any]:
    """All of the set's own metadata. What describes its numbering of the classes follows the run's numbering."""
    if not classes:
        return {"thing_classes": []} | item.annotations.metadata
    metadata = item.annotations.metadata | {"thing_classes": list(classes)}
    if item.records.classes != classes:
        metadata.pop("class_image_count", None)
        colours = dict(zip(item.labels_in(classes), metadata.pop("thing_colors", ()), strict=False))
        if colours:
            metadata["thing_colors"] = [colours.get(label, (128, 128, 128)) for label in range(len(classes))]
        if metadata.pop(_ID_MAP, None) and "panoptic_json" in metadata:
            metadata[_ID_MAP] = item.labels_by_id(classes)
    if class_ids and all(isinstance(class_id, int) for class_id in class_ids):
        metadata.setdefault(_ID_MAP, {class_id: label for label, class_id in enumerate(class_ids)})
    return metadata
