"""Writes COCO JSON, which CVAT imports."""

from collections.abc import Iterator

from raydet.data.marks import DIFFICULT, IGNORED_CLASS, MODEL_LABELLED
from raydet.data.records import IGNORED
from raydet.data.writers.files import write_list
from raydet.data.writers.labelled import Json, LabelSet
from raydet.utils import jsonio, paths

FORMAT_VERSION = 2


def write(labels: LabelSet, file: str) -> Json:
    """Returns the dataset entry that reads it."""
    info = {"description": labels.description, "version": FORMAT_VERSION, "images": labels.root}
    categories = list(labels.categories)
    with paths.writing(file) as stream:
        stream.write(b'{"info": ' + jsonio.encode(info) + b',\n"licenses": [],\n"images": ')
        write_list(stream, _images(labels))
        stream.write(b',\n"annotations": ')
        write_list(stream, _annotations(labels, categories))
        stream.write(b',\n"categories": ')
        write_list(stream, categories)
        stream.write(b"}\n")
    return {"path": file, "images": labels.root, "format": "coco", "iscrowd": "crowds"}


def _images(labels: LabelSet) -> Iterator[Json]:
    for number, image in enumerate(labels.images(), 1):
        record = {"id": number, "file_name": labels.name_of(image), "height": image.height, "width": image.width}
        mark = {MODEL_LABELLED: True} if image.is_prelabelled else {}
        yield image.fields | record | mark


def _annotations(labels: LabelSet, categories: list[Json]) -> Iterator[Json]:
    """Adds the class of regions to ignore to `categories`, if there are any."""
    ignored = {"id": max([0, *(own["id"] for own in categories if isinstance(own["id"], int))]) + 1}
    ignored["name"] = IGNORED_CLASS
    is_listed = any(category["id"] == IGNORED for category in categories)
    number = 0
    for image_id, image in enumerate(labels.images(), 1):
        for item in image.objects:
            number += 1
            annotation = {"id": number, "image_id": image_id, "iscrowd": 0} | _with_attributes(item)
            annotation.setdefault("area", item["bbox"][2] * item["bbox"][3])
            if item["category_id"] == IGNORED and not is_listed:
                annotation["category_id"] = ignored["id"]
                if categories[-1:] != [ignored]:
                    categories.append(ignored)
            yield annotation


def _with_attributes(item: Json) -> Json:
    """CVAT shows and keeps only what is under `attributes`."""
    marks = {key: item[key] for key in (MODEL_LABELLED, DIFFICULT) if item.get(key)}
    attributes = item.get("attributes") or {}
    return item | {"attributes": attributes | marks} if marks and isinstance(attributes, dict) else item
