"""Tells an annotation file's format from its content."""

import re
from typing import Any

import msgspec

from raydet.data.readers import createml, label_studio
from raydet.data.readers.documents import parse_json, parse_xml
from raydet.utils import paths

# Formats that a dataset can be read from, beside `detections` and `other`.
JSON_FORMATS = ("coco", "label_studio", "labelme", "createml")


def of_json(file: str) -> str:
    """One of `JSON_FORMATS`, `detections` or `other`. A file that is not JSON is an error."""
    with paths.open_input(file) as stream:
        start = stream.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n")
    if start.startswith(b"["):
        first = next(iter(parse_json(file, list[msgspec.Raw])), None)
        item = msgspec.json.decode(first) if first and bytes(first).startswith(b"{") else {}
        if label_studio.is_task(item):
            return "label_studio"
        return "createml" if createml.is_entry(item) else "detections" if "score" in item else "other"
    if paths.size(file) > paths.MAX_SMALL_FILE_BYTES:  # too large to parse twice
        return "labelme" if re.search(rb'"shapes"\s*:', start) else "coco"
    keys = parse_json(file, dict[str, msgspec.Raw] if start.startswith(b"{") else Any)
    if not isinstance(keys, dict):
        return "other"
    return "coco" if "images" in keys else "labelme" if "shapes" in keys else "other"


def of_xml(file: str) -> str:
    """`voc`, `cvat` or `other`."""
    return {"annotation": "voc", "annotations": "cvat"}.get(parse_xml(file, paths.MAX_ANNOTATION_BYTES).tag, "other")
