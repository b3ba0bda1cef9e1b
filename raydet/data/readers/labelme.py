"""LabelMe's JSON, which has a file for each image."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from raydet.data.readers import shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.documents import parse_json, reading
from raydet.data.readers.drawn import DrawnObjects
from raydet.job.schema import Dataset
from raydet.utils import paths


def read(dataset: Dataset, source: str, files: Sequence[str]) -> Annotations:
    drawn = DrawnObjects(dataset, source)
    for file in files:
        content = parse_json(file, dict[str, Any], "a LabelMe file")
        with reading(file):
            drawn.add_image(content["imagePath"], content.get("imageHeight"), content.get("imageWidth"), file)
            # Shapes with one class and one group id are the parts of one object.
            groups: dict[Any, list[Any]] = {}
            for number, shape in enumerate(content["shapes"]):
                key = number if shape.get("group_id") is None else (shape["label"], shape["group_id"])
                if (outline := _outline(shape)) is None:
                    drawn.skip(shape.get("shape_type"))
                else:
                    groups.setdefault(key, []).append((shape, outline))
            for parts in groups.values():
                if all(shape.get("shape_type") == "rectangle" for shape, _ in parts):
                    for shape, outline in parts:
                        drawn.add_box(shape["label"], shapes.box_around(outline))
                else:
                    drawn.add_polygons(parts[0][0]["label"], [outline for _, outline in parts])
    return drawn.build(beside=files[0] if files else paths.join(str(dataset.path), "none.json"))


def _outline(shape: dict[str, Any]) -> np.ndarray | None:
    kind, points = shape.get("shape_type") or "polygon", np.array([shapes.numbers(x, y) for x, y in shape["points"]])
    if kind == "rectangle":  # from whichever corner it was dragged
        return shapes.corners(shapes.box_around(points))
    if kind == "circle":
        radius = math.dist(points[0], points[1])
        return shapes.ellipse(points[0][0], points[0][1], radius, radius)
    return points if kind in ("polygon", "rotation", "oriented_rectangle") else None
