"""The `Reader` seam: a user's function that turns a file into dataset dicts."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from raydet.data.readers import shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.drawn import DrawnObjects
from raydet.data.records import LABEL_MAP_KEYS
from raydet.job import targets
from raydet.job.schema import Dataset, Target
from raydet.tasks import RotatedBoxTask
from raydet.utils import downloads, paths
from raydet.utils.errors import InputError, some

DatasetDict = Mapping[str, Any]


class Reader(Protocol):
    """The type of a function that reads your own annotation format. Name it as a dataset's `format`.

    `read(path)` returns or yields a detectron2 dataset dict for each image, with each object's class as `category`.
    It also gets the dataset's `split` if it has a parameter of that name, and the arguments that the job gives it.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Iterable[DatasetDict]: ...


_FIXES = {
    "file_name": "Give the image's path.",
    "annotations": "List its objects, or give [] for an image with none.",
    "bbox": "Give four numbers in pixels, or five with BoxMode.XYWHA_ABS.",
    "bbox_mode": "Give BoxMode.XYXY_ABS, BoxMode.XYWH_ABS or BoxMode.XYWHA_ABS.",
    "category": "Give the name of its class, in place of a category_id.",
}


def read(reader: Target, dataset: Dataset, source: str) -> Annotations:
    """Calls `reader` on the dataset's path, and checks what it gives. The images belong to `source`."""
    path = str(dataset.path)
    drawn = DrawnObjects(dataset, source)
    for number, record in enumerate(_call(reader, path, dataset.split)):
        place = f"{path}: record {number} of '{reader.target}'"
        _require(record, place, "file_name", "annotations")
        place += f" ({record['file_name']})"
        with targets.blame(f"{place} is malformed"):
            _add_image(drawn, record, path, place)
            objects = list(record["annotations"])
        for index, annotation in enumerate(objects):
            with targets.blame(f"{place}, annotation {index} is malformed"):
                _add_object(drawn, annotation, f"{place}, annotation {index}")
    return drawn.build(beside=paths.join(path, "none") if paths.is_folder(path) else path)


def _call(reader: Target, path: str, split: str | None) -> list[DatasetDict]:
    function = targets.find(reader, f"{path}: the format ")
    offered = targets.accepted_by(function, {"split": split}) if split else {}
    if split and not offered:
        raise InputError(
            f"{path} has the split '{split}', and '{reader.target}' would read all of it. "
            "Give the reader a parameter `split`, or use `holdout`."
        )
    local = downloads.fresh_copy(path) if paths.is_file(path) else path
    with targets.blame(f"{path}: '{reader.target}' failed"):
        records = function(local, **offered | reader.arguments)
        if isinstance(records, Iterable) and not isinstance(records, Mapping | str):
            return list(records)
    raise InputError(f"{path}: '{reader.target}' returned {records!r:.60}. Return or yield one dict for each image.")


def _require(fields: object, place: str, *keys: str) -> None:
    if not isinstance(fields, Mapping):
        raise InputError(f"{place} is {fields!r:.60}. Make it a dict with the keys {some(keys)}.")
    for key in keys:
        if fields.get(key) is None:
            raise InputError(f"{place} has no `{key}`. {_FIXES[key]}")


def _add_image(drawn: DrawnObjects, record: DatasetDict, path: str, place: str) -> None:
    if any(key in record for key in LABEL_MAP_KEYS):
        raise InputError(f"{place} has a label map, which needs metadata. Register the set in DatasetCatalog instead.")
    extra = {key: value for key, value in record.items() if key not in ("file_name", "annotations")}
    drawn.add_image(os.fspath(record["file_name"]), record.get("height"), record.get("width"), path, extra)


def _add_object(drawn: DrawnObjects, annotation: DatasetDict, place: str) -> None:
    from detectron2.structures import BoxMode  # it imports torch, which the other formats do without

    _require(annotation, place, "bbox", "bbox_mode")
    is_rotated = annotation["bbox_mode"] == BoxMode.XYWHA_ABS
    if np.shape(annotation["bbox"]) != (5 if is_rotated else 4,):
        raise InputError(f"{place} has the `bbox` {annotation['bbox']!r:.60}. {_FIXES['bbox']}")
    if annotation["bbox_mode"] not in (BoxMode.XYXY_ABS, BoxMode.XYWH_ABS, BoxMode.XYWHA_ABS):
        raise InputError(f"{place} has the `bbox_mode` {annotation['bbox_mode']!r}. {_FIXES['bbox_mode']}")
    box = shapes.numbers(*annotation["bbox"])
    if annotation["bbox_mode"] == BoxMode.XYXY_ABS:  # BoxMode.convert would round to 32 bits
        left, top, right, bottom = box
        box = [left, top, right - left, bottom - top]

    extra = {key: value for key, value in annotation.items() if value is not None}
    if is_rotated:
        extra[RotatedBoxTask.key] = shapes.rotated_box_from_detectron2(box)
        box = shapes.upright_box(extra[RotatedBoxTask.key])
        drawn.note_rotated()
    extra |= {"bbox": box, "bbox_mode": BoxMode.XYWH_ABS}
    if "area" in extra:
        extra["area"] = float(extra["area"])
    if "keypoints" in extra:
        extra["keypoints"] = shapes.numbers(*np.ravel(extra["keypoints"]))
    # A CSV file gives a flag as text, and "0" is no.
    extra |= {flag: int(float(extra[flag] or 0)) for flag in ("iscrowd", "difficult") if flag in extra}
    is_crowd = bool(extra.get("iscrowd"))
    if is_crowd and not {"category", "category_id"} & extra.keys():
        drawn.add_ignored_box(box, extra)
        return
    _require(annotation, place, "category")
    drawn.add_box(extra.pop("category"), box, bool(extra.get("difficult")), extra, is_crowd)
