"""What a model must know about its data, and how detectron2's catalogs hear of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from raydet.data.datasets import Datasets

TRAIN_NAME = "train@raydet"
STORED_METADATA = ("keypoint_names", "keypoint_flip_map", "stuff_classes", "ignore_label")


@dataclass(frozen=True)
class DataMetadata:
    """Plain values, kept in the run folder so that the model can be built again without the data."""

    classes: list[str]
    class_ids: list[int | str]
    images_per_class: list[int]
    has_rle: bool
    val_names: list[str]
    metadata: dict[str, Any]
    pixel_range: list[float] | None = None  # for images of more than 8 bits
    has_unlabelled: bool = False
    most_objects: int = 0  # in one image

    @classmethod
    def of(cls, datasets: Datasets) -> Self:
        return cls(
            classes=list(datasets.classes),
            class_ids=list(datasets.class_ids),
            images_per_class=datasets.train.images_per_class().tolist(),
            has_rle=datasets.has_rle,
            val_names=[val.name for val in datasets.val],
            metadata={key: datasets.metadata[key] for key in STORED_METADATA if key in datasets.metadata},
            pixel_range=list(datasets.train.scaling.range or ()) or None,
            has_unlabelled=any(own.has_unlabelled for own in (datasets.train, *(val.records for val in datasets.val))),
            most_objects=max(
                int(records.objects_per_image().max(initial=0))
                for records in (datasets.train, *(val.records for val in datasets.val))
            ),
        )

    @property
    def keypoints(self) -> int:
        return len(self.metadata.get("keypoint_names", ()))

    @property
    def stuff_classes(self) -> list[str]:
        return list(self.metadata.get("stuff_classes", ()))

    @property
    def ignore_label(self) -> int:
        return int(self.metadata.get("ignore_label", 255))


def val_name(name: str) -> str:
    return f"{name}@raydet-val"


def register(data_metadata: DataMetadata, datasets: Datasets | None = None) -> None:
    """Puts the sets in the catalogs, in the run's label space, for code that looks up `cfg.DATASETS`."""
    shared = _describe(data_metadata)
    # A project's `build_evaluator` chooses by this, and every set of ours can be scored as a COCO set.
    kind = {"evaluator_type": "coco" if data_metadata.classes else "sem_seg"}
    _replace(
        TRAIN_NAME,
        lambda: list(datasets.train) if datasets else [],
        kind | shared | {"is_empty": not (datasets and len(datasets.train))},
    )
    for val in datasets.val if datasets else ():
        own = kind | {key: value for key, value in val.metadata.items() if value not in ("lvis", "pascal_voc")}
        _replace(val_name(val.name), lambda val=val: list(val.records), own | shared)  # type: ignore[misc]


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
def stand_in_set() -> Iterator[str]:
    """The name of a set with one blank record, for a project's loader that is built only to be asked for its mapper."""
    box = {"bbox": [0, 0, 1, 1], "bbox_mode": BoxMode.XYWH_ABS, "category_id": 0, "keypoints": [1, 1, 2] * 20}
    record = {"file_name": "", "height": 1, "width": 1, "image_id": 0, "annotations": [box]}
    name, shared = "stand-in@raydet", MetadataCatalog.get(TRAIN_NAME).as_dict()
    _replace(name, lambda: [record], shared | {"name": name})
    try:
        yield name
    finally:
        DatasetCatalog.remove(name)


def _replace(name: str, load: Callable[[], list[dict[str, Any]]], metadata: dict[str, Any]) -> None:
    for catalog in (DatasetCatalog, MetadataCatalog):
        if name in catalog:
            catalog.remove(name)
    DatasetCatalog.register(name, load)
    MetadataCatalog.get(name).set(**metadata)
