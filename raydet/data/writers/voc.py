"""Writes Pascal VOC's XML files, which hold upright and rotated boxes only. The images are not copied."""

import math
import posixpath
from collections.abc import Iterator
from typing import Any, BinaryIO

from lxml import etree

from raydet.data import outlines
from raydet.data.marks import IGNORED_CLASS, MODEL_LABELLED
from raydet.data.readers import shapes
from raydet.data.writers.files import as_xml_text, line, with_keys, write_files
from raydet.data.writers.labelled import Json, LabelledImage, LabelSet
from raydet.utils import paths

_IMAGE_LIST = "ImageSets/Main/train.txt"


def names(labels: LabelSet) -> Iterator[str]:
    """The files that `write` writes, relative to its folder."""
    yield _IMAGE_LIST
    for _, _, key in with_keys(labels):
        yield _label_file(key)


def write(labels: LabelSet, folder: str) -> Json:
    """Returns the dataset entry that reads it."""
    with paths.writing(paths.join(folder, _IMAGE_LIST)) as listed:
        write_files(folder, _label_files(labels, listed))
    return {"path": folder, "images": labels.root, "format": "voc", "split": "train"}


def _label_file(key: str) -> str:
    return f"Annotations/{key}.xml"


def _label_files(labels: LabelSet, listed: BinaryIO) -> Iterator[tuple[str, bytes]]:
    classes = {category["id"]: category["name"] for category in labels.categories}
    is_rotated = labels.has_rotated_boxes()
    for image, name, key in with_keys(labels):
        listed.write(line(key))
        yield _label_file(key), _document(image, name, classes, is_rotated)


def _document(image: LabelledImage, name: str, classes: dict[Any, str], is_rotated: bool) -> bytes:
    root = etree.Element("annotation")
    _add(root, folder=posixpath.dirname(name), filename=posixpath.basename(name))
    if image.is_prelabelled:
        _add(root, **{MODEL_LABELLED: 1})
    _add(etree.SubElement(root, "size"), width=image.width, height=image.height, depth=3)
    for item in image.objects:
        element = etree.SubElement(root, "object")
        _add(element, name=classes.get(item["category_id"], IGNORED_CLASS), pose="Unspecified", truncated=0)
        _add(element, difficult=int(bool(item.get("difficult") or item.get("iscrowd"))))
        if item.get("iscrowd"):  # VOC has no crowds
            _add(element, ignore=1)
        if is_rotated:
            _add_rotated_box(element, outlines.rotated_box_of(item))
        else:
            _add_box(element, item["bbox"])
        if item.get(MODEL_LABELLED):
            _add(element, **{MODEL_LABELLED: 1, "score": item.get("score", 1)})
    return bytes(etree.tostring(root, encoding="utf-8", pretty_print=True))


def _add_box(element: Any, box: list[float]) -> None:
    left, top, width, height = box
    edges = {"xmin": left, "ymin": top, "xmax": left + width, "ymax": top + height}
    _add(etree.SubElement(element, "bndbox"), **{tag: round(edge, 4) for tag, edge in edges.items()})


def _add_rotated_box(element: Any, rotated: list[float]) -> None:
    """Both as CVAT has it and as roLabelImg does. Each of them passes over the other's tags."""
    box, degrees = shapes.unturned(rotated)
    _add_box(element, box)
    _add(etree.SubElement(etree.SubElement(element, "attributes"), "attribute"), name="rotation", value=degrees)
    _add(element, type="robndbox")
    x, y, width, height = (round(value, 4) for value in rotated[:4])
    _add(etree.SubElement(element, "robndbox"), cx=x, cy=y, w=width, h=height, angle=round(math.radians(degrees), 7))


def _add(parent: Any, **texts: Any) -> None:
    for tag, text in texts.items():
        etree.SubElement(parent, tag).text = as_xml_text(text)
