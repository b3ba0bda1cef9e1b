"""Writes COCO JSON, which CVAT imports, and the labels that a CVAT task needs for it."""

from collections.abc import Iterator, Sequence
from typing import Any

from raydet.data.marks import CROWD, DIFFICULT, IGNORED_CLASS, MODEL_LABELLED
from raydet.data.records import IGNORED, LVIS_LISTS
from raydet.data.writers.files import write_list
from raydet.data.writers.labelled import Json, LabelSet
from raydet.utils import jsonio, paths

FORMAT_VERSION = 2
_CVATS_OWN = ("occluded", "rotation", "outside", "keyframe", "track_id")  # attributes that every shape has there


def write(labels: LabelSet, file: str, keep_ids: bool = False) -> Json:
    """Returns the dataset entry that reads it.

    CVAT takes only category ids from 1 up, so any others are numbered anew, unless `keep_ids` is set.
    Images are numbered from 1, unless their `fields` have an `id`.
    """
    stated = [category["id"] for category in labels.categories]
    are_kept = keep_ids or all(isinstance(class_id, int) and class_id > 0 for class_id in stated)
    ids = {class_id: class_id if are_kept else number for number, class_id in enumerate(stated, 1)}
    categories = [category | {"id": ids[category["id"]]} for category in labels.categories]
    ignored = {"id": next_category_id(categories), "name": IGNORED_CLASS}
    has_keypoints = any(category.get("keypoints") for category in categories)
    used = set()

    def annotations() -> Iterator[Json]:
        for annotation in _annotations(labels, {IGNORED: ignored["id"]} | ids, has_keypoints):
            used.add(annotation["category_id"])
            yield annotation

    # Images that are below the file's own folder move with it.
    beside = paths.address(paths.parent(file)).rstrip("/") + "/"
    images = (paths.address(labels.root).rstrip("/") + "/").removeprefix(beside).rstrip("/") or "."
    info = {"description": labels.description, "version": FORMAT_VERSION, "images": images}
    with paths.writing(file) as stream:
        stream.write(b'{"info": ' + jsonio.encode(info) + b',\n"licenses": [],\n"images": ')
        write_list(stream, _images(labels, ids))
        stream.write(b',\n"annotations": ')
        write_list(stream, annotations())
        if ignored["id"] in used:
            categories.append(ignored)
        required = ("keypoints", "skeleton") if has_keypoints else ()  # by the importer of COCO's keypoints
        stream.write(b',\n"categories": ')
        write_list(stream, (category | {key: category.get(key) or [] for key in required} for category in categories))
        stream.write(b"}\n")
    return {"path": file, "images": labels.root, "format": "coco", "iscrowd": "crowds"}


def next_category_id(categories: Sequence[Json]) -> int:
    """For a category that is added after these. It is 1 or more."""
    numbers = [category["id"] for category in categories if isinstance(category["id"], int)]
    return max([0, *numbers]) + 1


def cvat_labels(labels: LabelSet) -> bytes:
    """The JSON to paste into the "Raw" label editor of a CVAT task, which drops undeclared attributes."""
    names = {IGNORED: IGNORED_CLASS} | {category["id"]: category["name"] for category in labels.categories}
    is_checkbox: dict[str, dict[str, bool]] = {category["name"]: {} for category in labels.categories}
    for image in labels.images():
        for item in image.objects:
            of_class = is_checkbox.setdefault(names[item["category_id"]], {})
            attributes = _with_attributes(item).get("attributes")
            for key, value in attributes.items() if isinstance(attributes, dict) else ():
                if key not in _CVATS_OWN:
                    of_class[key] = of_class.get(key, True) and isinstance(value, bool)
    content = [
        {"name": name, "type": "any", "attributes": [_cvat_attribute(*pair) for pair in attributes.items()]}
        for name, attributes in is_checkbox.items()
    ]
    return jsonio.encode(content, indent=1) + b"\n"


def _cvat_attribute(name: str, is_checkbox: bool) -> Json:
    kind, default = ("checkbox", "false") if is_checkbox else ("text", "")
    return {"name": name, "input_type": kind, "mutable": False, "values": [default], "default_value": default}


def _images(labels: LabelSet, ids: dict[Any, Any]) -> Iterator[Json]:
    for number, image in enumerate(labels.images(), 1):
        record: Json = {"id": number} | image.fields
        record |= {"file_name": labels.name_of(image), "height": image.height, "width": image.width}
        record |= {key: [ids[own] for own in record[key] if own in ids] for key in LVIS_LISTS if key in record}
        if image.is_prelabelled:
            record[MODEL_LABELLED] = True
        yield record


def _annotations(labels: LabelSet, ids: dict[Any, Any], has_keypoints: bool) -> Iterator[Json]:
    """With every field that an importer requires."""
    shapes = ("segmentation", "keypoints") if has_keypoints else ("segmentation",)
    number = 0
    for place, image in enumerate(labels.images(), 1):
        for item in image.objects:
            number += 1
            annotation = {"id": number, "image_id": image.fields.get("id", place), "iscrowd": 0}
            annotation |= _with_attributes(item) | {key: item.get(key) or [] for key in shapes}
            annotation["category_id"] = ids[item["category_id"]]
            annotation.setdefault("area", item["bbox"][2] * item["bbox"][3])
            yield annotation


def _with_attributes(item: Json) -> Json:
    """CVAT shows and keeps only what is under `attributes`."""
    flags = {MODEL_LABELLED: item.get(MODEL_LABELLED), DIFFICULT: item.get(DIFFICULT), CROWD: item.get("iscrowd")}
    added: Json = {key: True for key, is_set in flags.items() if is_set}
    attributes = item.get("attributes")
    if attributes is None and item.get("rotation"):
        added["rotation"] = item["rotation"]
    if added and isinstance(attributes, dict | None):
        return item | {"attributes": (attributes or {}) | added}
    return item
