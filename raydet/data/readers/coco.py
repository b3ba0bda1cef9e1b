"""COCO JSON, and the two formats built on it: LVIS and Omni3D.

Each annotation is kept as the bytes that the file holds, so polygons are parsed only when their image is loaded.
"""

import re
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from raydet.data.readers.annotations import Annotations
from raydet.data.records import IGNORED, Blobs, Objects, RecordsBuilder
from raydet.job.schema import Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError

Id = int | float | str
Box = tuple[float, float, float, float]


class _File(msgspec.Struct):
    images: list[dict[str, Any]]
    categories: list[dict[str, Any]] = []
    annotations: list[msgspec.Raw] = []


class _Object(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | None = False


class _Omni3dObject(_Object, gc=False):
    bbox2D_tight: Box | float = -1
    bbox2D_trunc: Box | float = -1
    bbox2D_proj: Box | float = -1
    behind_camera: bool | int = False


def read(dataset: Dataset, source: str) -> Annotations:
    path = str(dataset.path)
    file = _parse(path)
    first = file.images[0] if file.images else {}
    lvis = dataset.format == "lvis" or (not dataset.format and "neg_category_ids" in first)
    omni3d = dataset.format == "omni3d" or (not dataset.format and {"dataset_id", "file_path"} <= set(first))

    labels = _index(file.categories, "categories", path)
    names = [str(_field(category, "name", "category", path)) for category in file.categories]
    builder = RecordsBuilder(names)
    folder = dataset.images or _image_folder(path, first)
    short_names = lvis and not paths.is_file(paths.join(folder, _file_name(first, path) if first else ""))
    for image in file.images:
        name = _file_name(image, path)
        if short_names:  # LVIS v0.5 names its images as COCO 2014 did, and everyone has the 2017 files
            name = re.sub(r"COCO_\w+2014_", "", name)
        own_source = source
        if "dataset_id" in image and (dataset.sources or (omni3d and not dataset.source)):
            own_source = _source_of(image, dataset)
        extra = {key: value for key, value in image.items() if key not in ("file_name", "height", "width")}
        extra["image_id"] = _field(image, "id", "image", path)
        height, width = (_side(image, side, path) for side in ("height", "width"))
        builder.add_image(paths.join(folder, name), height, width, own_source, extra)

    objects = _objects(file, _index(file.images, "images", path), labels, omni3d, path)
    keypoints = max((category.get("keypoints") or [] for category in file.categories), key=len, default=[])
    return Annotations(
        replace(builder.build(), objects=objects),
        class_ids=tuple(labels),
        lvis=lvis,
        frequencies={str(item["name"]): item["frequency"] for item in file.categories if "frequency" in item},
        metadata={"keypoint_names": list(map(str, keypoints))} if keypoints else {},
    )


def _parse(path: str) -> _File:
    text = paths.read_text(path, paths.MAX_ANNOTATION_BYTES)
    start = text[:1000].lstrip()
    if not start:
        raise InputError(f"{path} is empty. Export the annotations again.")
    if start.startswith("["):
        raise InputError(
            f"{path} is a list, as a file of detections is. A dataset has `images`, `annotations` and `categories`."
        )
    try:
        return msgspec.json.decode(text, type=_File)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a COCO dataset: {error}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a dataset.") from None
    except msgspec.DecodeError as error:
        if not (byte := re.search(r"byte (\d+)", str(error))):
            raise InputError(f"{path} is cut off. Copy or export it again.") from None
        content, at = text.encode(), int(byte[1])
        line, near = content.count(b"\n", 0, at) + 1, content[max(at - 20, 0) : at + 20].decode(errors="replace")
        raise InputError(f"{path}, line {line}: {error}, near {near!r}. Correct the JSON there.") from None


def normal_id(value: Any) -> int | str:
    """7, 7.0 and "7" are one id."""
    if type(value) is int:
        return value
    text = str(value).strip().removesuffix(".0")
    return int(text) if re.fullmatch(r"0|-?[1-9]\d{0,99}", text) else text


def _field(item: dict[str, Any], key: str, kind: str, path: str) -> Any:
    if item.get(key) in (None, ""):
        raise InputError(f"{path}: the {kind} {item!r:.100} has no `{key}`. Add it.")
    return item[key]


def _index(items: list[dict[str, Any]], kind: str, path: str) -> dict[int | str, int]:
    positions: dict[int | str, int] = {}
    for position, item in enumerate(items):
        key = normal_id(_field(item, "id", "entry", path))
        if positions.setdefault(key, position) != position:
            raise InputError(f"{path}: two {kind} have the id {key}. Give each an id of its own.")
    return positions


def _side(image: dict[str, Any], side: str, path: str) -> int:
    try:
        pixels = int(float(image.get(side) or 0))
    except (ValueError, TypeError, OverflowError):
        pixels = -1
    if not 0 <= pixels < 2**31:
        raise InputError(f"{path}: image {image.get('id')} has the {side} {image[side]!r}. Write it in pixels.")
    return pixels


def _file_name(image: dict[str, Any], path: str) -> str:
    name = image.get("file_name") or image.get("file_path")
    if not name and "coco_url" in image:  # LVIS v1: .../val2017/000000397133.jpg
        name = "/".join(str(image["coco_url"]).split("/")[-2:])
    return str(name or _field(image, "file_name", "image", path)).replace("\\", "/")


def _image_folder(path: str, first: dict[str, Any]) -> str:
    """The file's own folder, unless its first image is where COCO's and CVAT's layouts put it."""
    here, split = paths.parent(path), paths.stem(path).rpartition("_")[2]
    usual = [paths.join(here, folder) for folder in (".", "images", f"../images/{split}", "../images", f"../{split}")]
    name = _file_name(first, path) if first else ""
    return next((folder for folder in [*usual, paths.parent(here)] if paths.is_file(paths.join(folder, name))), here)


def _source_of(image: dict[str, Any], dataset: Dataset) -> str:
    key = str(image["dataset_id"])
    if dataset.sources and key not in dataset.sources:
        raise InputError(f"{dataset.path}: images have the dataset_id {key}. Add it to this dataset's `sources`.")
    return dataset.sources.get(key, key)


def _objects(file: _File, images: dict[Any, int], labels: dict[Any, int], omni3d: bool, path: str) -> Objects:
    decode = msgspec.json.Decoder(_Omni3dObject if omni3d else _Object, strict=False).decode
    count = len(file.annotations)
    image, label = np.empty(count, np.int64), np.empty(count, np.int32)
    crowd, area, box = np.empty(count, bool), np.empty(count), np.empty((count, 4))
    for row, raw in enumerate(file.annotations):
        try:
            item = decode(raw)
            if (position := images.get(normal_id(item.image_id))) is None:
                raise ValueError(
                    f"is on image {item.image_id}, which the file does not list. Add the image or remove the annotation"
                )
            image[row], label[row] = position, _label(item, labels)
            box[row] = _omni3d_box(item) if isinstance(item, _Omni3dObject) else _box(item, raw)
        except (ValueError, msgspec.DecodeError) as error:
            number = re.search(rb'"id"\s*:\s*"?([\w-]+)', bytes(raw))
            name = number[1].decode() if number else f"number {row + 1}"
            reason = f"is malformed: {error}" if isinstance(error, msgspec.DecodeError) else error
            raise InputError(f"{path}: annotation {name} {reason}.") from None
        crowd[row], area[row] = item.iscrowd, np.nan if item.area is None else item.area
        if isinstance(item, _Omni3dObject) and (item.behind_camera is True or not box[row].any()):
            label[row] = IGNORED
    objects = Objects(image, box, label, crowd, np.zeros(count, bool), area, Blobs.of(file.annotations))
    return objects[np.argsort(image, kind="stable")]


def _label(item: _Object, labels: dict[Any, int]) -> int:
    key = normal_id(item.category_id)
    if key in labels:
        return labels[key]
    if isinstance(key, int) and key < 0:
        return IGNORED
    raise ValueError(f"has the category_id {key}, which `categories` does not list. Add the category")


def _box(item: _Object, raw: msgspec.Raw) -> tuple[float, ...]:
    if item.bbox:
        if len(item.bbox) != 4:
            raise ValueError(f"has a bbox of {len(item.bbox)} numbers. Write it as [x, y, width, height]")
        return item.bbox
    try:
        polygons = msgspec.json.decode(raw)["segmentation"]
        points = np.concatenate([np.array(polygon, float) for polygon in polygons]).reshape(-1, 2)
        return (*points.min(0), *np.ptp(points, axis=0))
    except (KeyError, TypeError, ValueError):
        raise ValueError("has neither a bbox nor a polygon. Add one") from None


def _omni3d_box(item: _Omni3dObject) -> Box:
    """The labelled box where there is one, else the projected 3D box. Omni3D writes -1 for "none"."""
    for corners in (item.bbox2D_tight, item.bbox2D_trunc, item.bbox2D_proj):
        if isinstance(corners, tuple) and corners != (-1, -1, -1, -1):
            left, top, right, bottom = corners
            return left, top, right - left, bottom - top
    return 0, 0, 0, 0
