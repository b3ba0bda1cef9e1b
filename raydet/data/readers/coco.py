"""COCO JSON, and the two formats built on it: LVIS and Omni3D.

Each annotation is kept as the bytes that the file holds, so polygons are parsed only when their image is loaded.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as rle

from raydet.data import marks
from raydet.data.checks.omni3d_filter import Omni3dFilter
from raydet.data.checks.problems import Problems
from raydet.data.readers import shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.coco_crowds import RleAnnotation, meaning_of_the_flag, note_on_the_flag
from raydet.data.readers.documents import NotASetOfBoxes, parse_json
from raydet.data.readers.image_files import find_images, usual_folders
from raydet.data.readers.label_studio_coco import with_one_row_per_object
from raydet.data.records import IGNORED, Blobs, Objects, Records, RecordsBuilder
from raydet.data.requirements import DataRequirements
from raydet.job.schema import Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError

Id = int | float | str
_NOTES = {
    "ignored_object": "{n} [object has|objects have] `ignore` set, and [is|are] neither learnt nor scored",
    "ignored_3d_object": "{n} [object is|objects are] ignored by Omni3D's rules, and neither learnt nor scored",
    "scored_box": "{n} [box has|boxes have] a `score`, as a model's detections do, and [is|are] taken as true",
}
_OTHER_TASKS = re.compile(r"(captions|panoptic|stuff|person_keypoints|labels|image_info)(_.+\.json)")


class _File(msgspec.Struct):
    images: list[dict[str, Any]]
    categories: list[dict[str, Any]] = []
    annotations: list[msgspec.Raw] = []
    info: Any = None


Flag = bool | float | str | None


class _Object(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float | None, ...] | None = None
    area: float | None = None
    iscrowd: Flag = False
    ignore: Flag = False
    raydet_difficult: bool = False  # VOC's flag, as `raydet label` writes it. Other scorers heed no `difficult`.
    model_labelled: Any = None
    score: Any = None
    rotation: Any = None
    attributes: Any = None  # CVAT keeps a box's rotation here
    segmentation: msgspec.Raw = msgspec.Raw()


@dataclass
class _Marks:
    """What a file's annotations say of a model's part in them, and which are rotated."""

    unreviewed: set[int] = field(default_factory=set)  # the images' positions
    is_reviewed: bool = False
    rotated: list[int] = field(default_factory=list)  # each one's image's position


def is_beside_the_boxes(file: str) -> bool:
    """Whether it is one of the files for other tasks that COCO's layout keeps beside `instances_<split>.json`."""
    other = _OTHER_TASKS.fullmatch(paths.name(file))
    return bool(other and paths.is_file(paths.join(paths.parent(file), f"instances{other[2]}")))


def read(dataset: Dataset, source: str, needs: DataRequirements) -> Annotations:
    path, problems = str(dataset.path), Problems()
    file = _parse(path)
    first = file.images[0] if file.images else {}
    lvis = dataset.format == "lvis" or (not dataset.format and "neg_category_ids" in first)
    omni3d = dataset.format == "omni3d" or (not dataset.format and {"dataset_id", "file_path"} <= set(first))
    file.categories, labels = _index(file.categories, "categories", path)
    file.images, positions = _index(file.images, "images", path)
    builder = RecordsBuilder([str(_field(category, "name", "category", path)) for category in file.categories])
    for image, image_file in zip(file.images, _image_files(file, dataset, lvis, problems), strict=True):
        own_source = source
        if "dataset_id" in image and (dataset.sources or (omni3d and not dataset.source)):
            own_source = _source_of(image, dataset)
        extra = {key: value for key, value in image.items() if key not in ("file_name", "height", "width")}
        extra["image_id"] = image["id"]
        builder.add_image(image_file, _side(image, "height", path), _side(image, "width", path), own_source, extra)
    records = builder.build()
    objects, marked = _objects(file, records, positions, labels, omni3d, needs, dataset, problems)
    records = replace(records, objects=objects)
    marked.unreviewed.update(place for place, image in enumerate(file.images) if image.get(marks.MODEL_LABELLED))
    if isinstance(file.info, dict) and file.info.get("contributor") == "Label Studio":
        records = with_one_row_per_object(records)
    skeletons = [list(map(str, category.get("keypoints") or ())) for category in file.categories]
    return Annotations(
        replace(records, keeps_ignored=omni3d and needs.omni3d is not None),
        class_ids=tuple(labels),
        lvis=lvis,
        frequencies={str(item["name"]): item["frequency"] for item in file.categories if "frequency" in item},
        metadata={"keypoint_names": max(skeletons, key=len)} if any(skeletons) else {},
        keypoint_names=tuple(map(tuple, skeletons)),
        image_names=tuple(_file_name(image, path) for image in file.images),
        categories=tuple(file.categories),
        model_labelled=tuple(map(records.file, sorted(marked.unreviewed))),
        is_reviewed=marked.is_reviewed,
        rotated=tuple(paths.name(records.file(position)) for position in marked.rotated),
        problems=problems,
    )


def _parse(path: str) -> _File:
    file: _File | list[msgspec.Raw] = parse_json(path, _File | list[msgspec.Raw], "a COCO dataset")
    if isinstance(file, list):
        raise InputError(
            f"{path} is a list, as a file of detections is. A dataset has `images`, `annotations` and `categories`."
        )
    with suppress(msgspec.DecodeError, IndexError):  # `_objects` says what is wrong with an annotation
        first = msgspec.json.decode(file.annotations[0], type=dict[str, msgspec.Raw])
        if "caption" in first and "category_id" not in first:
            raise NotASetOfBoxes(f"{path} holds captions. Name the file that has the boxes.")
        if "segments_info" in first:
            raise NotASetOfBoxes(f"{path} holds panoptic segments, which are read through DatasetCatalog only.")
    return file


def normal_id(value: Any) -> int | str:
    """7, 7.0 and "7" are one id."""
    if type(value) is int:
        return value
    text = str(value).strip().removesuffix(".0")
    return int(text) if re.fullmatch(r"0|-?[1-9]\d{0,99}", text) else text


def _field(item: dict[str, Any], key: str, kind: str, path: str) -> Any:
    if item.get(key) in (None, ""):
        raise NotASetOfBoxes(f"{path}: the {kind} {item!r:.100} has no `{key}`. Add it.")
    return item[key]


def _index(items: list[dict[str, Any]], kind: str, path: str) -> tuple[list[dict[str, Any]], dict[int | str, int]]:
    """The entries, less those that only repeat an earlier one, and each one's position by its id."""
    kept: list[dict[str, Any]] = []
    positions: dict[int | str, int] = {}
    for item in items:
        key = normal_id(_field(item, "id", "entry", path))
        if positions.setdefault(key, len(kept)) == len(kept):
            kept.append(item)
        elif item != (earlier := kept[positions[key]]) and not (
            kind == "categories" and item.get("name") == earlier.get("name")
        ):
            raise InputError(f"{path}: two {kind} have the id {key}. Give each an id of its own.")
    return kept, positions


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


def _image_files(file: _File, dataset: Dataset, lvis: bool, problems: Problems) -> list[str]:
    path = str(dataset.path)
    names = [_file_name(image, path) for image in file.images]
    stated = dataset.images or _recorded_folder(file, path, names)
    folders = [stated] if stated else usual_folders(path)
    folder = next((folder for folder in folders if names and paths.is_file(paths.join(folder, names[0]))), None)
    if lvis and not folder:  # LVIS v0.5 names its images as COCO 2014 did, and everyone has the 2017 files
        names = [re.sub(r"COCO_\w+2014_", "", name) for name in names]
    return find_images(names, path, stated, problems)


def _recorded_folder(file: _File, path: str, names: list[str]) -> str | None:
    """raydet's own files say in `info` where their images are. None if they are no longer there."""
    recorded = file.info.get("images") if isinstance(file.info, dict) else None
    if not isinstance(recorded, str):
        return None
    folder = paths.join(paths.parent(path), recorded)
    is_in_reach = paths.is_remote(path) or not paths.is_remote(folder)  # a bucket may be someone else's
    return folder if is_in_reach and any(paths.is_file(paths.join(folder, name)) for name in names[:20]) else None


def _source_of(image: dict[str, Any], dataset: Dataset) -> str:
    key = str(image["dataset_id"])
    if dataset.sources and key not in dataset.sources:
        raise InputError(f"{dataset.path}: images have the dataset_id {key}. Add it to this dataset's `sources`.")
    return dataset.sources.get(key, key)


def _objects(
    file: _File,
    records: Records,
    images: dict[Any, int],
    labels: dict[Any, int],
    omni3d: bool,
    needs: DataRequirements,
    dataset: Dataset,
    problems: Problems,
) -> tuple[Objects, _Marks]:
    path = str(dataset.path)
    decode = msgspec.json.Decoder(_Object, strict=False).decode
    count, omni3d_filter = len(file.annotations), needs.omni3d or Omni3dFilter()
    image, label = np.empty(count, np.int64), np.empty(count, np.int32)
    crowd, area, box = np.zeros(count, bool), np.empty(count), np.empty((count, 4))
    difficult = np.zeros(count, bool)
    noted: dict[str, list[int]] = {kind: [] for kind in _NOTES}
    painted = []
    marked = _Marks()
    is_suggestion = [*(marks.suggested_by(name) is not None for name in records.classes), False]  # last: IGNORED
    for row, raw in enumerate(file.annotations):
        try:
            item = decode(raw)
            if (position := images.get(normal_id(item.image_id))) is None:
                raise ValueError(
                    f"is on image {item.image_id}, which the file does not list. Add the image or remove the annotation"
                )
            image[row], label[row] = position, _label(item, labels)
            area[row] = np.nan if item.area is None else item.area
            if (item.iscrowd and _is_set(item.iscrowd)) or marks.has_flag(item.attributes, marks.CROWD):
                crowd[row] = True
            if omni3d:
                own = msgspec.json.decode(raw)
                box[row] = omni3d_filter.box(own)
                name, height = (*records.classes, "")[label[row]], records.images.size[position, 0]
                if omni3d_filter.ignores(own, name, height) or not box[row].any():
                    label[row] = IGNORED
                    noted["ignored_3d_object"].append(position)
                continue
            box[row] = _box(item)
            if item.ignore and _is_set(item.ignore):
                crowd[row] = True
                noted["ignored_object"].append(position)
            elif memoryview(item.segmentation)[:1] == b"{" and label[row] >= 0:
                painted.append(RleAnnotation(row, position, int(label[row]), bool(crowd[row]), item.attributes))
            if item.bbox and len(item.bbox) != 4:
                marked.rotated.append(position)
            elif (item.attributes or item.rotation) and (degrees := _rotation(item)):
                box[row] = shapes.box_around(shapes.turned(shapes.corners(box[row].tolist()), degrees))
                marked.rotated.append(position)
            if item.raydet_difficult or marks.has_flag(item.attributes, marks.DIFFICULT):
                difficult[row] = True
            if is_suggestion[label[row]]:
                continue
            if item.model_labelled:
                marked.unreviewed.add(position)
            elif marks.has_flag(item.attributes, marks.MODEL_LABELLED):
                marked.is_reviewed = True  # its score is only left over
                continue
            if item.score is not None:
                noted["scored_box"].append(position)
        except (ValueError, TypeError, IndexError, msgspec.DecodeError) as error:
            number = re.search(rb'"id"\s*:\s*"?([\w-]+)', bytes(raw))
            name = number[1].decode() if number else f"number {row + 1}"
            reason = error if type(error) is ValueError else f"is malformed: {error}"
            raise InputError(f"{path}: annotation {name} {reason}.") from None
    for kind, message in _NOTES.items():
        problems.add(kind, path, message, [paths.name(records.file(position)) for position in noted[kind]])
    if any(mask.is_flagged for mask in painted):
        single_objects = np.bincount(label[~crowd & (label >= 0)], minlength=len(labels)).tolist()
        meaning = dataset.iscrowd or meaning_of_the_flag(painted, single_objects, file.info, file.categories)
        flagged = [mask for mask in painted if mask.is_flagged and not mask.is_crowd_in_cvat]
        if not dataset.iscrowd:
            files = [paths.name(records.file(mask.image)) for mask in flagged]
            problems.add("flagged_mask", path, note_on_the_flag(meaning), files, fatal=meaning is None)
        crowd[[mask.row for mask in flagged]] = meaning == "crowds"
    objects = Objects(image, box, label, crowd, difficult, area, Blobs.of(file.annotations))
    if (np.diff(image) < 0).any():
        objects = objects[np.argsort(image, kind="stable")]
    return objects, marked


def _is_set(flag: Flag) -> bool:
    text = str(flag).strip().lower().removesuffix(".0")
    if text not in ("0", "1", "true", "false", "none", ""):
        raise ValueError(f"has the flag {flag!r} for `iscrowd` or `ignore`. Write 0 or 1")
    return text in ("1", "true")


def _rotation(item: _Object) -> float:
    """In degrees. A box that goes with a mask is upright already."""
    stated = item.attributes.get("rotation") if isinstance(item.attributes, dict) else item.rotation
    (degrees,) = shapes.numbers(stated or 0)
    return degrees % 180 if degrees and not _mask(item) else 0


def _label(item: _Object, labels: dict[Any, int]) -> int:
    key = normal_id(item.category_id)
    if key in labels:
        return labels[key]
    if isinstance(key, int) and key < 0:
        return IGNORED
    raise ValueError(f"has the category_id {key}, which `categories` does not list. Add the category")


def _mask(item: _Object) -> Any:
    return msgspec.json.decode(bytes(item.segmentation) or b"null")


def _box(item: _Object) -> Sequence[float | None]:
    """For a rotated box, the upright one around its corners. Tools disagree on what five numbers mean."""
    count = len(item.bbox or ())
    if item.bbox and count == 4:
        return item.bbox
    if count not in (0, 5, 8):
        raise ValueError(f"has a bbox of {count} numbers. Write it as [x, y, width, height]")
    outline: Any = item.bbox if count == 8 else _mask(item)
    try:
        if isinstance(outline, dict):
            runs = rle.frPyObjects(outline, *outline["size"]) if isinstance(outline["counts"], list) else outline  # type: ignore[call-overload]
            return tuple(rle.toBbox(runs).tolist())
        points = np.hstack([np.array(polygon, float) for polygon in outline]).reshape(-1, 2)
        return (*points.min(0), *np.ptp(points, axis=0))
    except (KeyError, TypeError, ValueError):
        if count:
            raise ValueError("has a rotated bbox of five numbers. Give its four corners as `segmentation`") from None
        raise ValueError("has neither a bbox nor a polygon. Add one") from None
