"""Reads all of a job's datasets, once, into one training set and its validation sets."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, islice, pairwise
from typing import Any

import numpy as np

from raydet.data import labels, unlabelled
from raydet.data.checks import cleaning
from raydet.data.checks.fingerprint import Fingerprint
from raydet.data.checks.image_checks import check_images
from raydet.data.checks.label_files import drop_images_without_label_file
from raydet.data.checks.label_maps import check_label_maps
from raydet.data.checks.model_labels import check_model_labels
from raydet.data.checks.pictures import with_pictures
from raydet.data.checks.problems import Problem, Problems
from raydet.data.checks.repeated_images import read_each_image_once
from raydet.data.checks.shapes import Shapes, inspect_shapes, require_some
from raydet.data.checks.shifts import report_shifts
from raydet.data.corrections.applying import Corrections, correct
from raydet.data.images.pixel_range import find_scaling
from raydet.data.records import Records
from raydet.data.requirements import DataRequirements
from raydet.data.sets import LabelledSet, read_set, set_names
from raydet.data.skeletons import Skeleton, find_skeletons, keypoint_metadata, with_skeletons
from raydet.data.splits.partition import Partition, partition
from raydet.data.splits.seen import Seen
from raydet.data.splits.stored_split import StoredSplit
from raydet.data.transforms.mirror import Mirror, find_mirror
from raydet.data.validation import ValSet, on_unseen_images, val_fingerprint
from raydet.job.schema import Data
from raydet.tasks import SemanticTask
from raydet.utils.class_ids import ClassId, unique_ids
from raydet.utils.errors import InputError, some
from raydet.utils.imports import without_collection


@dataclass(frozen=True)
class TrainSet:
    """One of the sets that the training records are joined from."""

    name: str
    catalog: str | None
    images: range  # its place among them


@dataclass(frozen=True)
class Datasets:
    train: Records
    train_sets: tuple[TrainSet, ...]
    val: tuple[ValSet, ...]
    class_ids: tuple[ClassId, ...]  # each class's id in the first of the user's files that has one, if that is free
    catalog: str | None  # the first set's name, if it is in `DatasetCatalog`
    metadata: dict[str, Any]  # the first set's
    has_rle: bool
    problems: tuple[Problem, ...]
    counts: tuple[dict[str, Any], ...]  # each set as its files and `data.corrections` state it
    classes_by_id: tuple[str, ...]  # all that the first file declares, in the order that stock detectron2 uses
    mirror: Mirror
    held_out: dict[str, list[str]]  # the images, by training set
    left_out: dict[str, dict[str, str]]  # by training set and image: the scored image that it is too like
    folds: dict[str, list[list[str]]]  # the images, by training set and fold, where `data.fold` has dealt them
    seen: Seen  # by the weights, once they are trained on this
    train_fingerprint: Fingerprint | None  # None where the data is not loaded for training
    val_fingerprint: dict[str, str]  # checksums, by what they are of
    embedded_images: dict[str, str]  # every machine unpacks these for itself
    corrections: Corrections = field(default_factory=Corrections)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.train.classes

    @property
    def all_records(self) -> list[Records]:
        """The training set, if there is one, and each validation set."""
        return [records for records in (self.train, *(val.records for val in self.val)) if len(records)]

    @property
    def has_only_label_maps(self) -> bool:
        """Whether there is no object in any set."""
        return all(records.label_map_keys and not len(records.objects.label) for records in self.all_records)


_NOTHING_SETTLED = StoredSplit()
_ID_MAP = "thing_dataset_id_to_contiguous_id"


@dataclass
class _Part:
    """One set on its way through `load`, whose steps replace its fields."""

    role: str  # train, fold, val or test. The test sets have no say in what is settled.
    item: LabelledSet  # in the classes of its own files
    records: Records  # as far as they have been cleaned
    shapes: Shapes = field(default_factory=Shapes)


def _only(parts: Sequence[_Part], *roles: str) -> list[_Part]:
    return [part for part in parts if part.role in roles]


@without_collection()
def load(
    data: Data,
    needs: DataRequirements,
    thorough: bool = False,
    settled: StoredSplit = _NOTHING_SETTLED,
    for_training: bool = True,
) -> Datasets:
    """Reads, checks and splits a job's `data`, for a model that `needs` these labels.

    `thorough` decodes every image. `settled` is what an earlier run or the starting weights have fixed. A test set is
    checked `for_training`, and is scored only when it is named as the validation set. Faults in the images are
    collected in `problems`, so that the user hears of all of them at once.
    """
    problems = Problems()
    if not for_training:
        data, needs = data.model_copy(update={"test": ()}), replace(needs, learns_from_boxes=True)
    read = {role: _read_uncorrected(data, role, needs, problems) for role in ("train", "val", "test")}
    has_every_set = for_training and not data.fold  # an audit's folds do without the validation and test sets
    every_set, corrections = correct(list(chain(*read.values())), data, needs, problems, has_every_set)
    in_order = iter(every_set)
    read = {role: list(islice(in_order, len(sets))) for role, sets in read.items()}
    _require_one_numbering(every_set)
    if all(item.has_only_label_maps for item in (*read["train"], *read["val"])):
        needs = replace(needs, tasks=(SemanticTask.name,), filter_empty=False)
    split = partition(read, data, settled, for_training, problems)
    by_role = {"train": split.train, "fold": split.fold, "val": split.val, "test": split.test}
    parts = [_Part(role, item, item.records) for role, sets in by_role.items() for item in sets]
    used = _only(parts, "train", "fold", "val")

    _check_images_and_boxes(parts, data, needs, thorough, problems)
    classes = _classes(data, [part.item for part in used], [part.records for part in used], needs, settled)
    _relabel(parts, classes, split, needs, settled, for_training, problems)
    skeletons = _check_labels(parts, needs, settled, for_training, problems)
    train, train_sets = _training_set(parts, needs, for_training, problems)

    class_ids = _class_ids(used, classes)
    val_sets = _val_sets(split, _only(parts, "fold", "val"), class_ids)
    val_sets, seen = on_unseen_images(val_sets, split, train if for_training else None, settled, needs, problems)
    if for_training and any(entry.holdout for entry in data.train):
        labels.report_unscored(train, [val.records for val in val_sets], problems)

    first = used[0].item
    metadata = _metadata(first, classes, class_ids) | keypoint_metadata(skeletons, classes)
    mirror = find_mirror(data.mirror if split.train else (), train, metadata, skeletons, needs.label_maps)
    if used[0].shapes.keypoints_per_class and (names := metadata.get("keypoint_names")):
        swaps = mirror.flips["horizontal"].shared_keypoints or ()
        metadata["keypoint_flip_map"] = [(names[one], names[other]) for one, other in swaps]
    return Datasets(
        train=train,
        train_sets=train_sets,
        val=val_sets,
        class_ids=class_ids,
        catalog=first.entry.catalog,
        metadata=metadata,
        has_rle=any(part.shapes.has_rle for part in used),
        problems=tuple(
            with_pictures(problem, every_set) if thorough else problem for problem in dict.fromkeys(problems)
        ),
        counts=tuple(_count(item, role) for role, sets in read.items() for item in sets),
        classes_by_id=first.class_order if first.annotations.class_ids else (),
        mirror=mirror,
        held_out=split.held_out,
        left_out=split.left_out,
        folds=split.folds,
        seen=seen,
        train_fingerprint=Fingerprint.of(train, needs, is_scored=False) if for_training else None,
        val_fingerprint=val_fingerprint(val_sets, needs) if for_training else {},
        embedded_images={image: file for part in used for image, file in part.item.annotations.embedded_images.items()},
        corrections=corrections,
    )


def _check_images_and_boxes(
    parts: list[_Part], data: Data, needs: DataRequirements, thorough: bool, problems: Problems
) -> None:
    """Gives the records their sizes and their pixel range, and mends or drops bad boxes."""
    deep: dict[str, list[str]] = defaultdict(list)  # files of more than 8 bits, by role
    for part in parts:
        origin = part.item.origin
        is_training = part.role == "train"
        wanted = needs if is_training else replace(needs, skips_bad_images=False)
        records, deep_files = check_images(part.records, origin, wanted, problems, thorough)
        deep[part.role] += deep_files
        records = cleaning.mend_boxes(records, origin, problems)
        labels.report_crowds(records, origin, problems, is_needed=is_training and needs.filter_empty)
        part.item = replace(part.item, records=records)
    scaling = find_scaling(data.pixel_range, deep["train"], deep["fold"] + deep["val"], needs, problems)
    for part in parts:
        part.records = replace(cleaning.clean_boxes(part.item.records, part.item.origin, problems), scaling=scaling)


def _relabel(
    parts: list[_Part],
    classes: tuple[str, ...],
    split: Partition,
    needs: DataRequirements,
    settled: StoredSplit,
    for_training: bool,
    problems: Problems,
) -> None:
    """Puts the records in the job's classes, and marks those that each image leaves unlabelled."""
    if not classes and not needs.label_maps:
        causes = "".join(f"\n{problem}" for problem in problems) or " Check that the export includes annotations."
        raise InputError(f"{parts[0].item.origin} has no boxes.{causes}")
    taught = unlabelled.taught_labels(split.train, classes) if for_training else set(range(len(classes)))
    has_unlabelled = settled.has_unlabelled or any(part.item.entry.unlabelled for part in parts if part.role != "test")
    if for_training:
        has_unlabelled |= any(unlabelled.undeclared(item, classes, taught) for item in split.train)
    for part in parts:
        part.records = labels.relabel(part.records, classes, part.item.origin, problems)
        if has_unlabelled:
            part.records = unlabelled.mark_unlabelled(part.records, part.item, taught, problems)
        if has_unlabelled and part.role != "train" and part.item.entry.unlabelled != "lvis":
            part.records = _without_unlabelled_objects(part.records)


def _without_unlabelled_objects(records: Records) -> Records:
    """A correction may add a box of a class that the set leaves unlabelled. No detection of that class is scored."""
    objects = records.objects
    is_unlabelled = objects.is_single()
    is_unlabelled[is_unlabelled] = records.unlabelled()[objects.image[is_unlabelled], objects.label[is_unlabelled]]
    return records.keep_objects(~is_unlabelled)


def _check_labels(
    parts: list[_Part], needs: DataRequirements, settled: StoredSplit, for_training: bool, problems: Problems
) -> tuple[Skeleton, ...]:
    """Checks the shapes and label maps that the model trains on, and returns each class's skeleton."""
    for part in parts:
        part.shapes = inspect_shapes(part.records, part.item.origin, needs, problems)
    counts = [part.shapes.keypoints_per_class for part in parts]
    skeletons = find_skeletons([part.item for part in parts], counts, parts[0].records.classes)
    for part in parts:
        part.records = with_skeletons(part.records, skeletons, settled.keypoint_count)
    sides = [_only(parts, "train"), _only(parts, "fold", "val"), _only(parts, "test")]
    train, val, test = ([(part.item, part.records) for part in side] for side in sides)
    if for_training:
        optional = needs.project_shapes if needs.learns_from_boxes else []
        require_some(train, [part.shapes for part in sides[0]], optional, problems)
        require_some(val, [part.shapes for part in sides[1]], needs.project_shapes, problems)
    if needs.label_maps:
        check_label_maps(train, val, test, needs, problems)
    return skeletons


def _training_set(
    parts: list[_Part], needs: DataRequirements, for_training: bool, problems: Problems
) -> tuple[Records, tuple[TrainSet, ...]]:
    """The images that can be trained on, as one set. It reports how the other sets differ from it."""
    training = _only(parts, "train")
    if not training:
        return parts[0].records.take(np.arange(0)), ()
    trainable = [
        cleaning.drop_untrainable_images(
            part.records, part.item.origin, needs, part.shapes, _is_background(part), problems
        )
        for part in training
    ]
    if for_training and not needs.label_maps:
        as_labelled = Records.join([part.records for part in training])
        for part in _only(parts, "val", "test"):
            report_shifts(as_labelled, part.records, part.item.origin, problems)
    joined = Records.join(trainable)
    if not all(part.item.has_only_label_maps for part in parts if part.role != "test"):
        labels.report_gaps(joined, [part.records for part in _only(parts, "fold", "val")], problems)
    places = (range(*ends) for ends in pairwise(accumulate(map(len, trainable), initial=0)))
    sets = (TrainSet(part.item.name, part.item.entry.catalog, own) for part, own in zip(training, places, strict=True))
    return joined, tuple(own for own in sets if own.images)


def _class_ids(parts: list[_Part], classes: tuple[str, ...]) -> tuple[ClassId, ...]:
    ids = {label: class_id for part in reversed(parts) for class_id, label in part.item.labels_by_id(classes).items()}
    return tuple(unique_ids([ids.get(label) for label in range(len(classes))]))


def _val_sets(split: Partition, scored: list[_Part], class_ids: Sequence[ClassId]) -> tuple[ValSet, ...]:
    """A fold is one set, since a part of a small one may have nothing to score."""
    pairs = zip([*split.fold, *split.val], scored, strict=True)
    sets = [_val_set(item, part.records, class_ids) for item, part in pairs]
    if fold := sets[: len(split.fold)]:
        records = Records.join([val.records for val in fold])
        sets[: len(fold)] = [replace(fold[0], name="fold", records=records, is_held_out=True)]
    return tuple(sets)


def read_sets(data: Data, role: str, needs: DataRequirements, problems: Problems) -> list[LabelledSet]:
    """Those of `train`, `val` or `test`, with `data.corrections` applied."""
    return correct(_read_uncorrected(data, role, needs, problems), data, needs, problems)[0]


def _read_uncorrected(data: Data, role: str, needs: DataRequirements, problems: Problems) -> list[LabelledSet]:
    """Validation sets are scored apart, so two of them may share an image."""
    entries = getattr(data, role)
    sets = [read_set(entry, name, role, needs) for entry, name in zip(entries, set_names(entries, role), strict=True)]
    for item in sets:
        problems += item.annotations.problems
    sets = [drop_images_without_label_file(item, data.background_images, problems) for item in sets]
    groups = [sets] if role == "train" else [[item] for item in sets]
    sets = [item for group in groups for item in read_each_image_once(group, needs, problems)]
    return [check_model_labels(item, role, problems) for item in sets]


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
    data: Data, sets: list[LabelledSet], cleaned: list[Records], needs: DataRequirements, settled: StoredSplit
) -> tuple[str, ...]:
    painted = [item for item in sets if item.has_only_label_maps]
    if painted and "pan_seg_file_name" in painted[0].records.label_map_keys:
        declared = painted[0].records.classes
        if data.classes is not None and tuple(data.classes) != declared:
            raise InputError(
                f"{painted[0].origin} numbers its classes in its label maps, which are not renumbered.\n"
                f"So the classes must be its own ({some(declared, 8)}): remove data.classes, or name another set."
            )
        return declared
    if data.classes is not None:
        return labels.chosen_classes(data.classes)
    orders = [item.class_order_without_parent for item in sets]
    if settled.has_begun:
        return labels.label_space(cleaned, orders, settled.classes)
    found = labels.label_space(cleaned, orders)
    is_inherited = any(label is not None for label in labels.positions_in(settled.classes, found))
    first = settled.classes if is_inherited else ()
    if needs.keeps_declared_classes:
        declared = sets[0].class_order_with_parent
        places = labels.positions_in(first, declared)
        first += tuple(name for name, place in zip(declared, places, strict=True) if place is None)
    return labels.label_space(cleaned, orders, first)


def _is_background(part: _Part) -> np.ndarray:
    """For each image: whether its annotations have nothing of the job's classes, not even a crowd or a bad box."""
    objects = part.item.records.objects
    in_job = labels.positions_in(part.records.classes, part.item.records.classes)
    counts = np.array([*(label is not None for label in in_job), True])  # the last is for IGNORED
    shown = counts[objects.label] | objects.crowd
    return np.bincount(objects.image[shown], minlength=len(part.records)) == 0


def _val_set(item: LabelledSet, records: Records, class_ids: Sequence[ClassId]) -> ValSet:
    annotations = item.annotations
    named = zip(annotations.records.classes, item.labels_in(records.classes), strict=True)
    stated = annotations.frequencies
    frequencies = {label: stated[name] for name, label in named if label is not None and name in stated}
    by_id = item.labels_by_id(records.classes)
    metadata = _metadata(item, records.classes, class_ids)
    if not item.has_only_label_maps:
        metadata.pop("json_file", None)  # it may hold other images and classes; an evaluator gets a file of the run's
    val = ValSet(item.name, records, by_id, annotations.lvis, frequencies, metadata)
    return replace(val, catalog=item.entry.catalog, is_held_out=bool(item.entry.holdout))


def _metadata(item: LabelledSet, classes: tuple[str, ...], class_ids: Sequence[ClassId]) -> dict[str, Any]:
    """All of the set's own metadata. What describes its numbering of the classes follows the run's numbering."""
    if not classes:
        return {"thing_classes": []} | item.annotations.metadata
    metadata = item.annotations.metadata | {"thing_classes": list(classes)}
    if item.declared_classes != classes:
        metadata.pop("class_image_count", None)
        colours = dict(zip(item.labels_in(classes), metadata.pop("thing_colors", ()), strict=False))
        if colours:
            metadata["thing_colors"] = [colours.get(label, (128, 128, 128)) for label in range(len(classes))]
        if metadata.pop(_ID_MAP, None) and "panoptic_json" in metadata:
            metadata[_ID_MAP] = item.labels_by_id(classes)
    if class_ids and all(isinstance(class_id, int) for class_id in class_ids):
        metadata.setdefault(_ID_MAP, {class_id: label for label, class_id in enumerate(class_ids)})
    return metadata
