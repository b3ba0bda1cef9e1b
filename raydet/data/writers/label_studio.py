"""Writes Label Studio's tasks, and the labelling interface that fits them.

An object is a rectangle. Its polygons, brush mask and keypoints are regions nested under that rectangle.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

import cv2
import numpy as np
from lxml import etree

from raydet.data import outlines
from raydet.data.marks import FIELDS_NOTE, IGNORED_CLASS, LOCAL_FILES, MODEL_LABELLED, MODEL_VERSION, OWN_BOX, TASK_KEY
from raydet.data.readers import shapes
from raydet.data.readers.paired_shapes import is_inside
from raydet.data.writers import brush
from raydet.data.writers.files import as_xml_text, write_list
from raydet.data.writers.labelled import Json, LabelledImage, LabelSet
from raydet.utils import jsonio, paths

FORMAT_VERSION = 1  # of what a task has under `TASK_KEY`
_TOOLS = {  # by the tag of each in the interface: its name there
    "RectangleLabels": "boxes",
    "PolygonLabels": "polygons",
    "BrushLabels": "masks",
    "KeyPointLabels": "keypoints",
}
_IN_THE_REGIONS = (
    "category_id",
    "bbox",
    "rotation",
    "area",
    "segmentation",
    "keypoints",
    "num_keypoints",
    "score",
    MODEL_LABELLED,
)
_HIDDEN = 1  # COCO's flag for a keypoint that is labelled but not visible
_POINT_WIDTH = 0.5  # per cent of the image

Skeletons = dict[str, list[str]]


def write(labels: LabelSet, file: str) -> Json:
    """People's objects are a task's annotation, and a model's its prediction. Returns the entry that reads it."""
    categories = {category["id"]: category for category in labels.categories}
    skeletons = _skeletons(labels)
    with paths.writing(file) as stream:
        write_list(stream, (_task(image, categories, skeletons) for image in labels.images()))
        stream.write(b"\n")
    return {"path": file, "images": labels.root, "format": "label_studio"}


def config(labels: LabelSet) -> bytes:
    """The XML to paste into a project's "Labeling Interface". It has a tool for each kind of shape in the set."""
    categories = {category["id"]: category for category in labels.categories}
    classes = dict.fromkeys(category["name"] for category in labels.categories)
    tools = {"RectangleLabels": classes}
    if skeletons := _skeletons(labels):
        tools["KeyPointLabels"] = dict.fromkeys(name for names in skeletons.values() for name in names)
    for image in labels.images():
        for item in image.objects:
            classes[_class_of(item, categories)] = None
            if mask := item.get("segmentation"):
                tools["BrushLabels" if isinstance(mask, dict) else "PolygonLabels"] = classes
    view = etree.Element("View")
    etree.SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    for tag in filter(tools.__contains__, _TOOLS):
        tool = etree.SubElement(view, tag, name=_TOOLS[tag], toName="image")
        for name in tools[tag]:
            etree.SubElement(tool, "Label", value=as_xml_text(name))
    return bytes(etree.tostring(view, encoding="utf-8", pretty_print=True))


def _skeletons(labels: LabelSet) -> Skeletons:
    """The names of each class's keypoints, if any object has some. Those that have no name get their numbers."""
    counts = Counter[Any]()
    for image in labels.images():
        for item in image.objects:
            counts[item["category_id"]] = max(counts[item["category_id"]], len(outlines.keypoints_of(item)))
    skeletons = {}
    for category in labels.categories if counts.total() else ():
        names = list(map(str, category.get("keypoints") or ()))
        if names := names + [str(number) for number in range(len(names), counts[category["id"]])]:
            skeletons[category["name"]] = names
    return skeletons


def _task(image: LabelledImage, categories: dict[Any, Json], skeletons: Skeletons) -> Json:
    fields = {key: value for key, value in image.fields.items() if key not in ("id", MODEL_LABELLED)}
    ours = {"version": FORMAT_VERSION, "keypoints": skeletons, "fields": fields}
    task: Json = {
        "data": {"image": image.url or _url(image.file), TASK_KEY: {key: own for key, own in ours.items() if own}}
    }
    peoples = _results(image, image.peoples_objects, categories, skeletons, "label")
    if not image.is_prelabelled:
        task["annotations"] = [{"result": peoples}]
    if image.is_prelabelled or image.models_objects:
        # An annotation that is made from the prediction replaces the first, so it must have people's objects too.
        results = peoples + _results(image, image.models_objects, categories, skeletons, "model")
        prediction: Json = {"model_version": MODEL_VERSION, "result": results}
        if scores := [item["score"] for item in image.models_objects if item.get("score") is not None]:
            prediction["score"] = round(float(np.mean(scores)), 4)
        task["predictions"] = [prediction]
    return task


def _url(file: str) -> str:
    """Label Studio serves local files by their path below its document root, which is `/` unless it is set."""
    if not paths.is_remote(file):
        return LOCAL_FILES + quote(os.fsencode(file.lstrip("/")))
    return file if file.startswith(("http://", "https://")) else paths.address(file)


def _results(
    image: LabelledImage, objects: Sequence[Json], categories: dict[Any, Json], skeletons: Skeletons, prefix: str
) -> list[Json]:
    results = []
    on_image = {"to_name": "image", "original_width": image.width, "original_height": image.height, "image_rotation": 0}
    for number, item in enumerate(objects):
        parent = f"{prefix}{number}"
        name = _class_of(item, categories)
        score = {"score": item["score"]} if item.get(MODEL_LABELLED) and item.get("score") is not None else {}
        for part, (tag, label, value, fields) in enumerate(_regions(item, name, skeletons.get(name, ()), image)):
            result = {"id": f"{parent}-{part}", "parentID": parent} if part else {"id": parent}
            tool = {"from_name": _TOOLS[tag], "type": tag.lower(), "value": value | {tag.lower(): [label]}}
            # A region's note is the one place for other fields that Label Studio keeps.
            note = {"meta": {"text": [FIELDS_NOTE + jsonio.encode(fields).decode()]}} if fields else {}
            results.append(result | tool | on_image | score | note)
    return results


def _regions(
    item: Json, name: str, skeleton: Sequence[str], image: LabelledImage
) -> Iterator[tuple[str, str, Json, Json]]:
    """Each one's tool, label, geometry and other fields. The rectangle is the first."""
    if not np.isfinite(np.array(item["bbox"], float)).all():
        return  # a box with a null in it cannot be shown, and is not trained on
    per_cent = 100 / np.array([image.width, image.height])
    polygons = outlines.polygons_of(item)
    pixels = outlines.painted_pixels(item)
    fields = _other_fields(item)
    extents = [shapes.box_around(polygon) for polygon in polygons]
    if pixels is not None:
        extents.append(list(cv2.boundingRect(pixels.astype(np.uint8, order="C"))))
    if not all(is_inside(extent, item["bbox"]) for extent in extents):
        fields[OWN_BOX] = True
    yield "RectangleLabels", name, _rectangle(item, per_cent), fields
    for polygon in polygons:
        yield "PolygonLabels", name, {"points": (polygon * per_cent).round(8).tolist(), "closed": True}, {}
    if pixels is not None:
        yield "BrushLabels", name, {"format": "rle", "rle": brush.packed(pixels)}, {}
    for point_name, (*point, visibility) in zip(skeleton, outlines.keypoints_of(item).tolist(), strict=False):
        if visibility:
            x, y = (point * per_cent).tolist()
            fields = {"visibility": _HIDDEN} if visibility == _HIDDEN else {}
            yield "KeyPointLabels", point_name, {"x": x, "y": y, "width": _POINT_WIDTH}, fields


def _rectangle(item: Json, per_cent: np.ndarray) -> Json:
    """Label Studio turns a rectangle about its first corner, and refuses one in which that is past 100 per cent.

    So a rotated box that passes the image's right or lower edge may be described from another of its corners.
    """
    corners = outlines.corners_of(item) * per_cent
    degrees = outlines.rotation_of(item)
    is_accepted = (corners <= 100).all(1)
    first = int(is_accepted.argmax())
    sides = np.array(item["bbox"][2:], float)
    if first % 2:
        sides = sides[::-1]
    x, y = corners[first].tolist()
    width, height = (sides * per_cent).tolist()
    return {"x": x, "y": y, "width": width, "height": height, "rotation": (degrees + 90 * first) % 360}


def _other_fields(item: Json) -> Json:
    fields = {key: value for key, value in outlines.without_rotation(item).items() if key not in _IN_THE_REGIONS}
    return {key: value for key, value in fields.items() if value or key not in ("iscrowd", "ignore", "attributes")}


def _class_of(item: Json, categories: dict[Any, Json]) -> str:
    return str(categories[item["category_id"]]["name"]) if item["category_id"] in categories else IGNORED_CLASS
