"""Datasets that are registered in detectron2's `DatasetCatalog`."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from raydet.data import marks
from raydet.data.readers import shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.records import IGNORED, LABEL_MAP_KEYS, LABEL_VALUES, Records, RecordsBuilder
from raydet.job.schema import Dataset
from raydet.job.targets import blame
from raydet.utils import paths
from raydet.utils.errors import InputError, suggest


def read(dataset: Dataset, source: str) -> Annotations:
    name = str(dataset.catalog)
    if name not in DatasetCatalog:
        raise InputError(
            f"'{name}' is neither a file nor in DatasetCatalog. {suggest(name, DatasetCatalog.list())} "
            "Write a file as {path: ...}, and list the module that registers a dataset under `imports`."
        )
    with blame(f"the dataset '{name}' cannot be loaded"):
        dicts = list(DatasetCatalog.get(name))
        metadata = MetadataCatalog.get(name).as_dict()
        if dataset.label_values:
            dicts = [record | {LABEL_VALUES: dataset.label_values} for record in dicts]
        records = from_dicts(dicts, metadata.get("thing_classes", ()), source)
        rotated = tuple(_images_of_rotated_boxes(dicts))
    if (records.objects.label >= len(metadata.get("thing_classes", ()))).any():
        raise InputError(
            f"'{name}' has the category_id {records.objects.label.max()}, which its `thing_classes` does not name. "
            "Set them in MetadataCatalog, and count classes from 0."
        )
    for class_name in map(str, records.classes):
        is_reserved = marks.suggested_by(class_name) is not None or marks.is_ignored_class(class_name)
        if is_reserved and class_name not in dataset.rename:
            raise InputError(
                f"'{name}' has '{class_name}' of an audit's review among its `thing_classes`, and that is no class to "
                "learn.\nRemove it there, or name the reviewed file itself as {path: ...}."
            )
    if dataset.label_values and len(dataset.label_values) != len(stuff := metadata.get("stuff_classes", ())):
        raise InputError(f"'{name}' has {len(stuff)} `stuff_classes`. List one value for each in `label_values`.")
    lvis = metadata.get("evaluator_type") == "lvis"
    file_ids = {label: own for own, label in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()}
    class_ids = tuple(file_ids.get(label, label + lvis) for label in range(len(records.classes)))
    del metadata["name"]
    return Annotations(records, class_ids, lvis=lvis, metadata=metadata, is_in_model_order=True, rotated=rotated)


def from_dicts(dicts: Iterable[dict[str, Any]], classes: Sequence[str] = (), source: str = "") -> Records:
    """detectron2's dataset dicts as records. A dict's own `source` is used when `source` is empty."""
    builder = RecordsBuilder(classes)
    for number, record in enumerate(dicts):
        extra = {key: value for key, value in record.items() if key not in ("file_name", "annotations")}
        extra |= {key: _absolute(extra[key]) for key in LABEL_MAP_KEYS if key in extra}
        extra.setdefault("image_id", number)
        if "annotations" not in record:
            extra["annotations"] = None
        own_source = source or str(record.get("source", ""))
        builder.add_image(
            _absolute(record["file_name"]), record.get("height", 0), record.get("width", 0), own_source, extra
        )
        for item in record.get("annotations", ()):
            box = _upright_box(item, record["file_name"])
            label = max(int(item["category_id"]), IGNORED)
            builder.classes += map(str, range(len(builder.classes), label + 1))
            builder.add_object(box, label, bool(item.get("iscrowd")), bool(item.get("difficult")), item)
    return builder.build()


def _upright_box(item: dict[str, Any], file: Any) -> Sequence[float]:
    """An annotation's box as x, y, width and height, or the upright box around it if it is rotated."""
    box = list(map(float, item["bbox"]))
    is_rotated = item["bbox_mode"] == BoxMode.XYWHA_ABS
    if len(box) != (5 if is_rotated else 4):
        raise InputError(
            f"{file} has a `bbox` of {len(box)} numbers with the `bbox_mode` {item['bbox_mode']!r}. "
            "Give five with BoxMode.XYWHA_ABS, and four with any other."
        )
    if is_rotated:
        return shapes.upright_box(shapes.rotated_box_from_detectron2(box))
    return list(BoxMode.convert(box, item["bbox_mode"], BoxMode.XYWH_ABS))


def _images_of_rotated_boxes(dicts: Iterable[dict[str, Any]]) -> list[str]:
    """The name of each one's image."""
    return [
        paths.name(os.fspath(record["file_name"]))
        for record in dicts
        for item in record.get("annotations", ())
        if item["bbox_mode"] == BoxMode.XYWHA_ABS
    ]


def _absolute(file: Any) -> str:
    return paths.join(os.getcwd(), os.fspath(file))
