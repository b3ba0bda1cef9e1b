"""CVAT's own XML, "CVAT for images 1.1"."""

from dataclasses import replace
from typing import Any

import numpy as np

from raydet.data.readers import masks, shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.documents import parse_xml, reading
from raydet.data.readers.drawn import DrawnObjects, as_grouped, attribute_value, tool_fields
from raydet.data.readers.splits import same_split
from raydet.job.schema import Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError, suggest

_AREAS = ("box", "polygon", "ellipse", "mask")


def _parse(path: str) -> Any:
    root = parse_xml(path, paths.MAX_ANNOTATION_BYTES)
    if root.tag != "annotations":
        raise InputError(f"{path} is not a CVAT file: it starts with <{root.tag}>. Export as CVAT for images.")
    if root.find("track") is not None:
        raise InputError(f"{path} has tracks, as CVAT writes for a video. Export as CVAT for images.")
    return root


def _subsets(root: Any) -> list[str]:
    return list(dict.fromkeys(image.get("subset", "") for image in root.findall("image")))


def subsets(path: str) -> list[str]:
    """A project's export puts each image in one of these. A task's has only the empty name."""
    return _subsets(_parse(path))


def read(dataset: Dataset, source: str) -> Annotations:
    path = str(dataset.path)
    root = _parse(path)
    subset = dataset.split and same_split(dataset.split, _subsets(root))
    if dataset.split and not subset:
        raise InputError(f"{path} has no subset '{dataset.split}'. {suggest(dataset.split, _subsets(root))}")
    declared = [name.strip() for name in root.xpath("meta//labels/label/name/text()")]
    drawn = DrawnObjects(dataset, source, declared)
    names = []
    for image in root.findall("image"):
        if subset and image.get("subset") != subset:
            continue
        with reading(f"{path}, line {image.sourceline}: <image>"):
            folder = f"images/{image.get('subset')}/"
            is_in_subset = image.get("subset") and paths.is_folder(paths.join(paths.parent(path), folder))
            name = (folder if is_in_subset and not dataset.images else "") + image.attrib["name"]
            drawn.add_image(name, image.get("height"), image.get("width"), path)
            names.append(image.attrib["name"])
        groups: dict[Any, list[Any]] = {}
        for number, shape in enumerate(image):
            if shape.tag not in _AREAS:
                drawn.skip(shape.tag)
                continue
            # Shapes of one class with one group id are the parts of one object. Group 0 is none.
            group = shape.get("group_id", "").strip().lstrip("0")
            groups.setdefault((as_grouped(shape.get("label")), group) if group else number, []).append(shape)
        for group_shapes in groups.values():
            _add(drawn, group_shapes, image, path)
    return replace(drawn.build(beside=path), image_names=tuple(names))


def _add(drawn: DrawnObjects, group: list[Any], image: Any, path: str) -> None:
    """One object. Where it has a box as well as an outline, the outline is its mask."""
    outlines, boxes = [], []
    rotated = None
    for shape in group:
        with reading(f"{path}, line {shape.sourceline}: <{shape.tag}>"):
            (degrees,) = shapes.numbers(shape.get("rotation", 0))
            if shape.tag == "box" and not degrees % 360:
                boxes.append(_box(shape))
                continue
            if shape.tag == "box":
                drawn.note_rotated()
                rotated = (_box(shape), degrees) if len(group) == 1 else None
            outlines.append(_outline(shape, degrees, image))
    with reading(f"{path}, line {group[0].sourceline}: <{group[0].tag}>"):
        drawn.add_parts(group[0].get("label"), outlines, boxes, extra=tool_fields(_attributes(group), rotated))


def _attributes(group: list[Any]) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for shape in group:
        if shape.get("occluded") == "1":
            attributes["occluded"] = True
        attributes |= {str(tag.get("name")): attribute_value(tag.text) for tag in shape.findall("attribute")}
    return attributes


def _values(shape: Any, *names: str) -> list[float]:
    return shapes.numbers(*(shape.attrib[name] for name in names))


def _box(shape: Any) -> list[float]:
    left, top, right, bottom = _values(shape, "xtl", "ytl", "xbr", "ybr")
    return [left, top, right - left, bottom - top]


def _outline(shape: Any, degrees: float, image: Any) -> np.ndarray | masks.Rle:
    if shape.tag == "box":
        return shapes.turned(shapes.corners(_box(shape)), degrees)
    if shape.tag == "ellipse":
        return shapes.turned(shapes.ellipse(*_values(shape, "cx", "cy", "rx", "ry")), degrees)
    if shape.tag == "polygon":
        points = [point.split(",") for point in shape.attrib["points"].split(";")]
        return np.array([shapes.numbers(x, y) for x, y in points])
    frame = [int(value) for value in _values(shape, "left", "top", "width", "height")]
    return masks.from_cvat(shape.attrib["rle"], frame, (int(image.attrib["height"]), int(image.attrib["width"])))
