"""What a model must know about its data, and how detectron2's catalogs hear of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from detectron2.data import DatasetCatalog, MetadataCatalog

from raydet.data.datasets import Datasets

TRAIN_NAME = "train@raydet"
_STORED_METADATA = ("keypoint_names", "keypoint_flip_map", "stuff_classes", "ignore_label")


@dataclass(frozen=True)
class DataMetadata:
    """Plain values, kept in the run folder so that the model can be built again without the data."""

    classes: list[str]
    class_ids: list[int | str]
    images_per_class: list[int]
    has_rle: bool
    val_names: list[str]
    metadata: dict[str, Any]

    @classmethod
    def of(cls, datasets: Datasets) -> Self:
        return cls(
            classes=list(datasets.classes),
            class_ids=list(datasets.class_ids),
            images_per_class=datasets.train.images_per_class().tolist(),
            has_rle=datasets.has_rle,
            val_names=[val.name for val in datasets.val],
            metadata={key: datasets.metadata[key] for key in _STORED_METADATA if key in datasets.metadata},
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
    # Federated loss sorts these by an id that counts from 1.
    counts = [{"id": label, "image_count": count} for label, count in enumerate(data_metadata.images_per_class, 1)]
    shared = data_metadata.metadata | {"thing_classes": data_metadata.classes, "class_image_count": counts}
    _replace(TRAIN_NAME, lambda: list(datasets.train) if datasets else [], shared)
    for val in datasets.val if datasets else ():
        _replace(val_name(val.name), lambda val=val: list(val.records), val.metadata | shared)  # type: ignore[misc]


def _replace(name: str, load: Callable[[], list[dict[str, Any]]], metadata: dict[str, Any]) -> None:
    for catalog in (DatasetCatalog, MetadataCatalog):
        if name in catalog:
            catalog.remove(name)
    DatasetCatalog.register(name, load)
    MetadataCatalog.get(name).set(**metadata)
