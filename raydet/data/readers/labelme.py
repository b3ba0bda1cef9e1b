"""LabelMe's JSON, which has a file for each image."""

import base64
import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raydet.data.readers import masks, shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.documents import parse_json, reading
from raydet.data.readers.drawn import DrawnObjects
from raydet.job.schema import Dataset
from raydet.utils import paths

# LabelMe reserves these two labels.
_IGNORE, _BACKGROUND = "__ignore__", "_background_"


def read(dataset: Dataset, source: str, files: Sequence[str]) -> Annotations:
    """An image that is only in its file's `imageData` is unpacked into the cache."""
    drawn = DrawnObjects(dataset, source)
    holds_its_image = []
    for file in files:
        content = parse_json(file, dict[str, Any], "a LabelMe file")
        holds_its_image.append(bool(content.get("imageData")))
        with reading(file):
            drawn.add_image(content["imagePath"], content.get("imageHeight"), content.get("imageWidth"), file)
            _add_shapes(drawn, content)
    found = drawn.build(beside=files[0] if files else paths.join(str(dataset.path), "none.json"))

    images, embedded = found.records.files(), {}
    for number, file in enumerate(files):
        if holds_its_image[number] and not paths.is_file(images[number]):
            images[number] = _place_in_cache(file, images[number])
            embedded[images[number]] = file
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
        if outline is None:
            drawn.skip(shape.get("shape_type"))
        elif shape["label"] == _BACKGROUND:
            drawn.features.add("background_shape")  # it adds nothing: all that no shape covers is background
        elif shape["label"] == _IGNORE:
            drawn.add_ignored(outline)
        else:
            key = number if shape.get("group_id") is None else (shape["label"], shape["group_id"])
            groups.setdefault(key, []).append((shape, outline))
    for parts in groups.values():
        if all(shape.get("shape_type") == "rectangle" for shape, _ in parts):
            for shape, outline in parts:
                drawn.add_box(shape["label"], shapes.box_around(outline))
        else:
            drawn.add_parts(parts[0][0]["label"], [outline for _, outline in parts])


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
    return points if kind in ("polygon", "rotation", "oriented_rectangle") else None
