"""The marks and reserved class names that raydet puts into files for a labelling tool, and looks for when it reads."""

import re
import zlib
from typing import Any

# A field of an object or an image that only a model has labelled. A tool's export has it only in `attributes`.
MODEL_LABELLED = "model_labelled"
MODEL_VERSION = "model-labelled"  # the same, where a format has a place for its labels' author
YOLO_MARKS = "model-labelled.csv"  # lists a model's label files, since YOLO's rows have no room for a mark

DIFFICULT = "raydet_difficult"  # VOC's flag in a COCO file. Other scorers heed no `difficult`.
CROWD = "raydet_crowd"  # an attribute, since CVAT's export sets `iscrowd` by whether a mask is painted
IGNORED_CLASS = "raydet: ignore"  # stands for a region to ignore, since tools want a class for every shape
REMOVE = "remove"  # in place of a class, where an audit suggests to delete a label

# In a record's annotation: COCO's fields for what training has no use for, so that they can be written back.
TOOL_FIELDS = "raydet_tool_fields"

LOCAL_FILES = "/data/local-files/?d="  # how Label Studio's URL of a local file begins
TASK_KEY = "raydet"  # in the `data` of a Label Studio task: what its regions cannot hold
FIELDS_NOTE = "raydet: "  # begins the note of a region in Label Studio that holds an object's other fields, as JSON
OWN_BOX = "raydet_own_box"  # in such a note: the mask passed the box already, so the box is not to grow around it

# Some tools change a name's case or its punctuation.
_SUGGESTION = re.compile(r"model[-_ ]labelled[:_\s-]+(.*)", re.IGNORECASE | re.DOTALL)
_IGNORED = re.compile(r"raydet[:_\s-]+ignore", re.IGNORECASE)


def suggestion_class(suggested: str) -> str:
    """The class that an audit's suggestion is shown in."""
    return f"{MODEL_VERSION}: {suggested}"


def suggested_by(name: str) -> str | None:
    """What a class of that kind suggests: a class, or `REMOVE`. None for any other class."""
    match = _SUGGESTION.fullmatch(name.strip())
    return match[1] if match else None


def is_ignored_class(name: str) -> bool:
    """Whether it is `IGNORED_CLASS`, however a tool has spelled that."""
    return bool(_IGNORED.fullmatch(name.strip()))


def has_flag(attributes: Any, name: str) -> bool:
    """Whether an object's `attributes` set it. Tools export a tick as a boolean, a number or text."""
    return isinstance(attributes, dict) and str(attributes.get(name)).lower() in ("1", "true")


def checksum_of_rows(text: str) -> int:
    """Of a YOLO label file. Its line ends do not count, as copying may change them."""
    return zlib.crc32(" ".join(text.split()).encode())
