"""LabelMe's JSON, which has a file for each image."""

import base64
import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raydet.data.images.headers import read_headers
from raydet.data.readers import masks, shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.documents import parse_json, reading
from raydet.data.readers.drawn import DrawnObjects, as_grouped, tool_fields
from raydet.job.schema import Dataset
from raydet.utils import paths

# LabelMe reserves these two labels.
_IGNORE, _BACKGROUND = "__ignore__", "_background_"
_ROTATED_KINDS = ("oriented_rectangle", "rotation")  # LabelMe's and X-AnyLabeling's. Both list their four corners.


def read(dataset: Dataset, source: str, files: Sequence[str]) -> Annotations:
    """An image that is only in its file's `imageData` is unpacked into the cache."""
    drawn = DrawnObjects(dataset, source)
    holds_its_image = []
    for file in files:
        content = parse_json(file, dict[str, Any], "a LabelMe file")
        holds_its_image.append(bool(content.get("imageData")))
        with reading(file):
            if holds_its_image[-1] and not content.get("imagePath"):
                content["imagePath"] = f"{paths.stem(file)}.png"
            drawn.add_image(content["imagePath"], content.get("imageHeight"), content.get("imageWidth"), file)
            _add_shapes(drawn, content)
    found = drawn.build(beside=files[0] if files else paths.join(str(dataset.path), "none.json"))

    images, embedded = found.records.files(), {}
    holders = np.flatnonzero(holds_its_image).tolist()
    # `imagePath` may name nothing, or what the picture was made from, such as a scan or a video.
    for number, header in zip(holders, read_headers([images[number] for number in holders]), strict=True):
        if header is None:
            images[number] = _place_in_cache(files[number], images[number])
            embedded[images[number]] = files[number]
    unpack_images(embedded)
    return replace(found, records=found.records.with_files(images), embedded_images=embedded)


def _place_in_cache(file: str, image: str) -> str:
    folder = hashlib.sha256(os.fsencode(paths.address(paths.parent(file)))).hexdigest()[:24]
    return os.path.join(paths.cache_root(), "embedded", folder, paths.stem(file) + paths.suffix(image))


def unpack_images(embedded: Mapping[str, str]) -> None:
    """Writes each image, by its path on this machine, out of the LabelMe file that holds it."""
    for image, file in embedded.items():
        with reading(f"{file}: `imageData`"):
            content = base64.b64decode(parse_json(file, dict[str, Any], "a LabelMe file")["imageData"])
        if not paths.is_file(image) or paths.read_bytes(image, paths.MAX_ANNOTATION_BYTES) != content:
            paths.write_bytes(image, content)


def _add_shapes(drawn: DrawnObjects, content: dict[str, Any]) -> None:
    # Shapes with one class and one group id are the parts of one object.
    groups: dict[Any, list[Any]] = {}
    for number, shape in enumerate(content["shapes"]):
        outline = _outline(shape, content)
        name = as_grouped(shape["label"])
        if shape.get("shape_type") in _ROTATED_KINDS:
            drawn.note_rotated()
        if outline is None:
            drawn.skip(shape.get("shape_type"))
        elif name == _IGNORE:
            drawn.add_ignored(outline)
        elif name != _BACKGROUND:  # all that no shape covers is background anyway
            group = number if shape.get("group_id") is None else f"group {shape['group_id']}"
            groups.setdefault((name, group), []).append((shape, outline))
    for (name, _), parts in groups.items():
        rectangles = [(shape, shapes.box_around(points)) for shape, points in parts if _is_rectangle(shape)]
        if all(shape.get("shape_type") in _ROTATED_KINDS for shape, _ in parts):  # separate, as upright ones are
            for shape, corners in parts:
                drawn.add_parts(name, [corners], extra=tool_fields(_attributes(shape)))
        elif outlines := [outline for shape, outline in parts if not _is_rectangle(shape)]:
            attributes = {key: value for shape, _ in parts for key, value in _attributes(shape).items()}
            drawn.add_parts(name, outlines, [box for _, box in rectangles], extra=tool_fields(attributes))
        else:  # rectangles alone are separate objects, even in one group
            for shape, box in rectangles:
                drawn.add_box(name, box, extra=tool_fields(_attributes(shape)))


def _is_rectangle(shape: dict[str, Any]) -> bool:
    return shape.get("shape_type") == "rectangle"


def _attributes(shape: dict[str, Any]) -> dict[str, Any]:
    """LabelMe's flags and description, and the attributes that X-AnyLabeling adds."""
    attributes = {"description": shape["description"]} if shape.get("description") else {}
    for key in ("flags", "attributes"):
        if isinstance(shape.get(key), dict):
            attributes |= shape[key]
    return attributes


def _outline(shape: dict[str, Any], content: dict[str, Any]) -> np.ndarray | masks.Rle | None:
    kind = shape.get("shape_type") or "polygon"
    points = np.array([shapes.numbers(x, y) for x, y in shape["points"]])
    if kind == "rectangle":  # from whichever corner it was dragged
        return shapes.corners(shapes.box_around(points))
    if kind == "circle":
        radius = math.dist(points[0], points[1])
        return shapes.ellipse(points[0][0], points[0][1], radius, radius)
    if kind == "mask":
        left, top = points.min(0).astype(int).tolist()
        return masks.from_labelme(shape["mask"], left, top, (int(content["imageHeight"]), int(content["imageWidth"])))
    return points if kind in ("polygon", *_ROTATED_KINDS) else None
