"""Tells an annotation file's format from its content."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from raydet.data.images.reading import IMAGE_SUFFIXES
from raydet.data.readers import createml, label_studio
from raydet.data.readers.documents import parse_json, parse_xml
from raydet.data.readers.splits import split_in
from raydet.utils import paths
from raydet.utils.errors import InputError

# Formats that a dataset can be read from, beside `detections` and `other`.
JSON_FORMATS = ("coco", "label_studio", "labelme", "createml")
_ANNOTATION_WORDS = re.compile(
    rb'"(images|annotations?|annotation_id|categories|licenses|info|shapes|imagePath|data)"|<annotation'
)


def of_json(file: str) -> str:
    """One of `JSON_FORMATS`, `detections` or `other`. Annotations that cannot be parsed are an error."""
    return _unless_foreign(_of_json, file)


def of_xml(file: str) -> str:
    """`voc`, `cvat` or `other`. Annotations that cannot be parsed are an error."""
    return _unless_foreign(_of_xml, file)


def _unless_foreign(find_format: Callable[[str], str], file: str) -> str:
    """A log such as detectron2's metrics.json does not parse either, but nothing in it or its name is about labels."""
    try:
        return find_format(file)
    except InputError:
        with paths.open_input(file) as stream:
            start = stream.read(65536).replace(b"\0", b"")  # so that UTF-16 reads as ASCII
        name = paths.name(file).lower()
        is_named_so = split_in(name) or re.search("annot|label|instances|coco", name)
        has_an_image = any(paths.is_file(file.rpartition(".")[0] + suffix) for suffix in IMAGE_SUFFIXES)
        is_blank = not start.strip() and name != "metrics.json"  # an empty file may be labels that were lost
        if _ANNOTATION_WORDS.search(start) or is_blank or has_an_image or (is_named_so and not _is_json_lines(start)):
            raise
        return "other"


def _is_json_lines(start: bytes) -> bool:
    return bool(re.match(rb"\{.*\}\r?\n\{", start))


def _of_json(file: str) -> str:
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


def _of_xml(file: str) -> str:
    return {"annotation": "voc", "annotations": "cvat"}.get(parse_xml(file, paths.MAX_ANNOTATION_BYTES).tag, "other")
