"""CVAT's own XML, "CVAT for images 1.1"."""

from typing import Any

import numpy as np
from pycocotools import mask as rle

from raydet.data.images import MAX_PIXELS
from raydet.data.readers import shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.documents import parse_xml, reading
from raydet.data.readers.drawn import DrawnObjects
from raydet.data.readers.splits import same_split
from raydet.job.schema import Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError, suggest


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
    for image in root.findall("image"):
        if subset and image.get("subset") != subset:
            continue
        with reading(f"{path}, line {image.sourceline}: <image>"):
            folder = f"images/{image.get('subset')}/"
            is_in_subset = image.get("subset") and paths.is_folder(paths.join(paths.parent(path), folder))
            name = (folder if is_in_subset and not dataset.images else "") + image.attrib["name"]
            drawn.add_image(name, image.get("height"), image.get("width"), path)
        for shape in image:
            with reading(f"{path}, line {shape.sourceline}: <{shape.tag}>"):
                _add(drawn, shape, image)
    return drawn.build(beside=path)


def _add(drawn: DrawnObjects, shape: Any, image: Any) -> None:
    def values(*names: str) -> list[float]:
        return shapes.numbers(*(shape.attrib[name] for name in names))

    name, (degrees,) = shape.get("label"), shapes.numbers(shape.get("rotation", 0))
    if shape.tag == "box":
        left, top, right, bottom = values("xtl", "ytl", "xbr", "ybr")
        drawn.add_turned_box(name, (left, top, right - left, bottom - top), degrees)
    elif shape.tag == "polygon":
        drawn.add_polygons(name, [[point.split(",") for point in shape.attrib["points"].split(";")]])
    elif shape.tag == "ellipse":
        drawn.add_polygons(name, [shapes.turned(shapes.ellipse(*values("cx", "cy", "rx", "ry")), degrees)])
    elif shape.tag == "mask":
        box = list(map(int, values("left", "top", "width", "height")))
        size = int(image.attrib["height"]), int(image.attrib["width"])
        drawn.add_box(name, box, extra={"segmentation": _mask(shape.attrib["rle"], box, size)})
    else:
        drawn.skip(shape.tag)


def _mask(text: str, box: list[int], size: tuple[int, int]) -> Any:
    """CVAT lists the runs within the mask's box, row by row, starting with background."""
    runs, (left, top, width, height) = [int(run) for run in text.split(",")], box
    if sum(runs) != width * height or max(size[0] * size[1], width * height) > MAX_PIXELS:
        raise ValueError("its runs do not fill its box")
    whole = np.zeros(size, np.uint8, order="F")
    whole[top : top + height, left : left + width] = np.repeat(np.arange(len(runs)) % 2, runs).reshape(height, width)
    return rle.encode(whole)
