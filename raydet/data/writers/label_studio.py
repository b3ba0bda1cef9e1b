"""Writes Label Studio's tasks, and the labelling interface that fits them.

An object is a rectangle. Its polygons, brush mask and keypoints are regions nested under that rectangle.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

import numpy as np
from lxml import etree

from raydet.data.marks import FIELDS_NOTE, IGNORED_CLASS, LOCAL_FILES, MODEL_LABELLED, MODEL_VERSION
from raydet.data.writers import brush, outlines
from raydet.data.writers.files import as_xml_text, write_list
from raydet.data.writers.labelled import Json, LabelledImage, LabelSet
from raydet.utils import jsonio, paths

_TOOLS = {  # by the tag of each in the interface: its name there
    "RectangleLabels": "boxes",
    "PolygonLabels": "polygons",
    "BrushLabels": "masks",
    "KeyPointLabels": "keypoints",
}
_IN_THE_REGIONS = ("category_id", "bbox", "area", "segmentation", "keypoints", "num_keypoints", "score", MODEL_LABELLED)
_HIDDEN = 1  # COCO's flag for a keypoint that is labelled but not visible


def write(labels: LabelSet, file: str) -> Json:
    """People's objects are a task's annotation, and a model's its prediction. Returns the entry that reads it."""
    categories = {category["id"]: category for category in labels.categories}
    with paths.writing(file) as stream:
        write_list(stream, (_task(image, categories) for image in labels.images()))
        stream.write(b"\n")
    return {"path": file, "images": labels.root, "format": "label_studio"}


def config(labels: LabelSet) -> bytes:
    """The XML to paste into a project's "Labeling Interface". It has a tool for each kind of shape in the set."""
    categories = {category["id"]: category for category in labels.categories}
    classes = dict.fromkeys(category["name"] for category in labels.categories)
    tools = {"RectangleLabels": classes}
    keypoints = dict.fromkeys(str(name) for category in labels.categories for name in category.get("keypoints", ()))
    for image in labels.images():
        for item in image.objects:
            category = _category(item, categories)
            classes[category["name"]] = None
            if mask := item.get("segmentation"):
                tools["BrushLabels" if isinstance(mask, dict) else "PolygonLabels"] = classes
            if item.get("keypoints"):
                keypoints |= dict.fromkeys(_keypoint_names(category, len(item["keypoints"]) // 3))
                tools["KeyPointLabels"] = keypoints
    view = etree.Element("View")
    etree.SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    for tag in filter(tools.__contains__, _TOOLS):
        tool = etree.SubElement(view, tag, name=_TOOLS[tag], toName="image")
        for name in tools[tag]:
            etree.SubElement(tool, "Label", value=as_xml_text(name))
    return bytes(etree.tostring(view, encoding="utf-8", pretty_print=True))


def _task(image: LabelledImage, categories: dict[Any, Json]) -> Json:
    task: Json = {"data": {"image": _url(image.file)}}
    if image.fields:
        task["meta"] = {"raydet": image.fields}
    if not image.is_prelabelled:
        task["annotations"] = [{"result": _results(image, image.peoples_objects, categories, "label")}]
    if image.is_prelabelled or image.models_objects:
        results = _results(image, image.models_objects, categories, "model")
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


def _results(image: LabelledImage, objects: Sequence[Json], categories: dict[Any, Json], prefix: str) -> list[Json]:
    results = []
    on_image = {"to_name": "image", "original_width": image.width, "original_height": image.height, "image_rotation": 0}
    for number, item in enumerate(objects):
        parent = f"{prefix}{number}"
        score = {"score": item["score"]} if item.get("score") is not None else {}
        for part, (tag, name, value, fields) in enumerate(_regions(item, _category(item, categories), image)):
            result = {"id": f"{parent}-{part}", "parentID": parent} if part else {"id": parent}
            tool = {"from_name": _TOOLS[tag], "type": tag.lower(), "value": value | {tag.lower(): [name]}}
            # A region's note is the one place for other fields that Label Studio keeps.
            note = {"meta": {"text": [FIELDS_NOTE + jsonio.encode(fields).decode()]}} if fields else {}
            results.append(result | tool | on_image | score | note)
    return results


def _regions(item: Json, category: Json, image: LabelledImage) -> Iterator[tuple[str, str, Json, Json]]:
    """Each one's tool, label, geometry and other fields. The rectangle is the first."""
    per_cent = 100 / np.array([image.width, image.height])
    fields = {key: value for key, value in item.items() if key not in _IN_THE_REGIONS and (value or key != "iscrowd")}
    x, y, width, height = (np.array(item["bbox"], float) * np.tile(per_cent, 2)).tolist()
    yield "RectangleLabels", category["name"], {"x": x, "y": y, "width": width, "height": height, "rotation": 0}, fields
    for polygon in outlines.polygons_of(item):
        yield "PolygonLabels", category["name"], {"points": (polygon * per_cent).tolist(), "closed": True}, {}
    if (pixels := outlines.painted_pixels(item)) is not None:
        yield "BrushLabels", category["name"], {"format": "rle", "rle": brush.packed(pixels)}, {}
    points = outlines.keypoints_of(item)
    for name, (*point, visibility) in zip(_keypoint_names(category, len(points)), points.tolist(), strict=True):
        if visibility:
            x, y = (point * per_cent).tolist()
            fields = {"visibility": _HIDDEN} if visibility == _HIDDEN else {}
            yield "KeyPointLabels", name, {"x": x, "y": y, "width": 0.5}, fields


def _category(item: Json, categories: dict[Any, Json]) -> Json:
    return categories.get(item["category_id"], {"name": IGNORED_CLASS})


def _keypoint_names(category: Json, count: int) -> list[str]:
    """Keypoints that the category does not name are called by their numbers."""
    names = list(map(str, category.get("keypoints", ())))[:count]
    return names + [str(number) for number in range(len(names), count)]
