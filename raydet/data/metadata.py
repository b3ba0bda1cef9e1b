"""What a model must know about its data, and how detectron2's catalogs hear of it."""

import ast
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from raydet.data.checks.label_maps import MapClasses
from raydet.data.datasets import Datasets, TrainSet
from raydet.data.validation import ValSet

TRAIN_NAME = "train@raydet"
_RENUMBERED = ("name", "thing_classes", "thing_colors", "class_image_count", "thing_dataset_id_to_contiguous_id")
STORED_METADATA = ("keypoint_names", "keypoint_flip_map", "stuff_classes", "ignore_label")
_LOANS: ContextVar[ExitStack | None] = ContextVar("loans", default=None)


@dataclass(frozen=True)
class DataMetadata:
    """Plain values, kept in the run folder so that the model can be built again without the data."""

    classes: list[str]
    class_ids: list[int | str]
    images_per_class: list[int]
    has_rle: bool
    val_names: list[str]  # as in `cfg.DATASETS.TEST`
    metadata: dict[str, Any]
    pixel_range: list[float] | None = None  # for images of more than 8 bits
    has_unlabelled: bool = False
    most_objects: int = 0  # in one image
    catalog: str | None = None  # the training set's name in `MetadataCatalog`
    # The rest of its metadata, as Python literals, since JSON would turn a dict's whole-number keys into text.
    literals: dict[str, str] = field(default_factory=dict)
    boxes_per_class: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, datasets: Datasets) -> Self:
        return cls(
            classes=list(datasets.classes),
            class_ids=list(datasets.class_ids),
            images_per_class=datasets.train.images_per_class().tolist(),
            has_rle=datasets.has_rle,
            val_names=_val_names(datasets),
            metadata={key: datasets.metadata[key] for key in STORED_METADATA if key in datasets.metadata},
            pixel_range=list(datasets.train.scaling.range or ()) or None,
            has_unlabelled=any(records.has_unlabelled for records in datasets.all_records),
            most_objects=max((int(records.objects_per_image().max()) for records in datasets.all_records), default=0),
            catalog=datasets.catalog,
            literals=_literals(datasets.metadata),
            boxes_per_class=datasets.train.boxes_per_class().tolist(),
        )

    @property
    def catalog_metadata(self) -> dict[str, Any]:
        """All that is stored of the training set's metadata."""
        return {key: ast.literal_eval(text) for key, text in self.literals.items()} | self.metadata

    @property
    def map_classes(self) -> list[str]:
        """The name of each number in a semantic label map. A panoptic set may number its things there too."""
        return list(MapClasses.of(self.catalog_metadata, self.classes).names)

    @property
    def keypoints(self) -> int:
        return len(self.metadata.get("keypoint_names", ()))

    @property
    def ignore_label(self) -> int:
        return int(self.metadata.get("ignore_label", 255))


def detections_needed(most_objects: int) -> int:
    """For an image with so many objects: one for each, and as many again as room for false alarms."""
    return 2 * int(most_objects)


def _literals(metadata: dict[str, Any]) -> dict[str, str]:
    """Those values that can be read back without running code."""
    texts = {}
    for key in metadata.keys() - set(STORED_METADATA):
        with suppress(ValueError, SyntaxError):
            ast.literal_eval(text := repr(metadata[key]))
            texts[key] = text
    return dict(sorted(texts.items()))


def _private_name(val: ValSet) -> str:
    return f"{val.name}@raydet-val"


def _val_names(datasets: Datasets) -> list[str]:
    """A holdout does not take its set's name, under which a project's loader may look for the training images."""
    names: list[str] = []
    for val in datasets.val:
        own = None if val.is_held_out or val.catalog in names else val.catalog
        names.append(own or _private_name(val))
    return names


@contextmanager
def lending_names() -> Iterator[None]:
    """During the block, `register` serves the run's sets under the user's own names too.

    A project's code may choose by a set's name. Afterwards, what the user has registered is back as it was.
    """
    token = _LOANS.set(loans := ExitStack())
    try:
        with loans:
            yield
    finally:
        _LOANS.reset(token)


@contextmanager
def under_its_own_name(val: ValSet) -> Iterator[str]:
    """The name that a project's evaluator knows a registered set by. For the block, the catalogs serve it there."""
    private = _private_name(val)
    if not val.catalog:
        yield private
        return
    with _lent(val.catalog, DatasetCatalog[private], MetadataCatalog.get(private).as_dict()):
        yield val.catalog


@contextmanager
def _lent(name: str, load: Callable[[], list[dict[str, Any]]], metadata: dict[str, Any]) -> Iterator[None]:
    before = [(catalog, catalog.data.get(name)) for catalog in (DatasetCatalog, MetadataCatalog)]
    _replace(name, load, metadata | {"name": name})
    try:
        yield
    finally:
        for catalog, entry in before:
            catalog.data.pop(name, None)
            if entry is not None:
                catalog.data[name] = entry


def register(data_metadata: DataMetadata, datasets: Datasets | None = None) -> None:
    """Puts the sets in the catalogs, in the run's label space, for code that looks up `cfg.DATASETS`."""
    described = _describe(data_metadata)
    # A project's `build_evaluator` chooses by this, and every set of ours can be scored as a COCO set.
    kind = {"evaluator_type": "coco" if data_metadata.classes else "sem_seg"}
    is_trained_on = bool(datasets and len(datasets.train))
    train_metadata = datasets.metadata if datasets and is_trained_on else _without_the_data(data_metadata)
    _replace(
        TRAIN_NAME,
        lambda: list(datasets.train) if datasets else [],
        kind | described | train_metadata | data_metadata.metadata | {"is_empty": not is_trained_on},
    )
    if datasets and is_trained_on:
        _register_training_sets(datasets, described)
    for val, name in zip(datasets.val, _val_names(datasets), strict=True) if datasets else ():
        val_metadata = kind | val.metadata | described | {"is_empty": False}
        if val_metadata["evaluator_type"] in ("lvis", "pascal_voc"):  # their evaluators read the original files
            val_metadata |= kind
        _replace(_private_name(val), lambda val=val: list(val.records), val_metadata)  # type: ignore[misc]
        if name == val.catalog and (loans := _LOANS.get()):
            loans.enter_context(under_its_own_name(val))


def _register_training_sets(datasets: Datasets, described: dict[str, Any]) -> None:
    """Each by itself. Under a name of the user's it has no held-out image, whatever code looks it up."""
    joined = MetadataCatalog.get(TRAIN_NAME)
    shared = {key: value for key, value in joined.as_dict().items() if key != "name"}
    taken = set(_val_names(datasets))
    names = []
    for own in datasets.train_sets:
        load = partial(_records_of, datasets, own)
        private = TRAIN_NAME if len(datasets.train_sets) == 1 else f"{own.name}@raydet-train"
        if private != TRAIN_NAME:
            _replace(private, load, shared)
        lent = own.catalog if own.catalog not in taken else None
        if lent and (loans := _LOANS.get()):
            taken.add(lent)
            kept = {key: value for key, value in MetadataCatalog.get(lent).as_dict().items() if key not in _RENUMBERED}
            loans.enter_context(_lent(lent, load, shared | kept | described | {"is_empty": False}))
        names.append((lent, private))
    joined.set(raydet_sets=names)


def _records_of(datasets: Datasets, own: TrainSet) -> list[dict[str, Any]]:
    return datasets.train[own.images.start : own.images.stop]


def training_set_names() -> tuple[str, ...]:
    """What a project's loader finds in `cfg.DATASETS.TRAIN`: a name for each set, the user's own while that is lent."""
    names = MetadataCatalog.get(TRAIN_NAME).get("raydet_sets", [(None, TRAIN_NAME)])
    return tuple(own if own and MetadataCatalog.get(own).get("is_empty") is False else ours for own, ours in names)


def _without_the_data(data_metadata: DataMetadata) -> dict[str, Any]:
    """What could not be stored, such as an array, comes from the project's own registration, where that has run."""
    name = data_metadata.catalog
    registered = MetadataCatalog.get(name).as_dict() if name in MetadataCatalog else {}
    return {key: value for key, value in registered.items() if key not in _RENUMBERED} | data_metadata.catalog_metadata


def _describe(data_metadata: DataMetadata) -> dict[str, Any]:
    # Federated loss sorts these by an id that counts from 1.
    counts = [{"id": label, "image_count": count} for label, count in enumerate(data_metadata.images_per_class, 1)]
    return data_metadata.metadata | {"thing_classes": data_metadata.classes, "class_image_count": counts}


@contextmanager
def described_as(data_metadata: DataMetadata) -> Iterator[None]:
    """For the block, the training set's metadata lists other classes."""
    before = MetadataCatalog.get(TRAIN_NAME)
    MetadataCatalog.remove(TRAIN_NAME)
    MetadataCatalog.get(TRAIN_NAME).set(**before.as_dict() | _describe(data_metadata))
    try:
        yield
    finally:
        MetadataCatalog[TRAIN_NAME] = before


@contextmanager
def stand_in_set(name: str = "") -> Iterator[str]:
    """A set of this `name` with one blank record, for a loader that is built only to be asked for its mapper."""
    box = {"bbox": [0, 0, 1, 1], "bbox_mode": BoxMode.XYWH_ABS, "category_id": 0, "keypoints": [1, 1, 2] * 20}
    record = {"file_name": "", "height": 1, "width": 1, "image_id": 0, "annotations": [box]}
    name = name or "stand-in@raydet"
    with _lent(name, lambda: [record], MetadataCatalog.get(TRAIN_NAME).as_dict()):
        yield name


def _replace(name: str, load: Callable[[], list[dict[str, Any]]], metadata: dict[str, Any]) -> None:
    for catalog in (DatasetCatalog, MetadataCatalog):
        if name in catalog:
            catalog.remove(name)
    DatasetCatalog.register(name, load)
    MetadataCatalog.get(name).set(**metadata)
