"""decisions.json: findings of an audit, each of which a person has accepted or rejected."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from raydet.data.readers.documents import parse_json
from raydet.data.readers.shapes import has_area, iou, rotated_iou
from raydet.utils import paths
from raydet.utils.errors import InputError

# Each finding carries it, since the file is a plain list. 2 lacks the last field, and 1 the three before it too.
FORMAT_VERSION = 3
Kind = Literal["missing", "wrong_class", "bad_box", "spurious"]
Box = tuple[float, float, float, float]  # x, y, width and height
RotatedBox = tuple[float, float, float, float, float]  # centre x and y, width, height and radians
_Entries = list[dict[str, Any]]
SAME_OBJECT = 0.5  # the IoU from which two boxes are taken to be on one object
_ROUNDING = 0.51  # in pixels: how far an edge may move when a tool exports the same box again
_NEEDED = {
    "missing": ("suggested",),
    "wrong_class": ("labelled_as", "suggested"),
    "bad_box": ("labelled_as", "suggested_bbox"),
    "spurious": ("labelled_as",),
}


class Place(NamedTuple):
    """Where an object is."""

    box: Box
    rotated_box: Sequence[float] | None = None

    def iou(self, other: "Place") -> float:
        """Of the rotated boxes, if both have one. Slanting neighbours have nearly the same upright box."""
        if self.rotated_box and other.rotated_box:
            return rotated_iou(self.rotated_box, other.rotated_box)
        return iou(self.box, other.box)


class Decision(msgspec.Struct, frozen=True):
    """One entry of the file. docs/reference/labels.md describes the fields."""

    decision: Literal["accept", "reject"]
    kind: Kind
    file_name: str
    bbox: Box
    labelled_as: str | None = None
    suggested: str | None = None
    suggested_bbox: Box | None = None
    source: str | None = None
    image_checksum: str | None = None
    neighbours: tuple[Box, ...] = ()
    names_in_file: dict[str, str] | None = None
    suggested_obb: RotatedBox | None = None

    def __hash__(self) -> int:
        """Of some of the fields, since a dict has no hash."""
        return hash((self.kind, self.file_name, self.bbox))

    @property
    def is_accepted(self) -> bool:
        """Whether the person agreed that the label is wrong, or missing."""
        return self.decision == "accept"

    @property
    def new_class(self) -> str:
        """The object's class once this is accepted."""
        return str(self.suggested if self.kind in ("missing", "wrong_class") else self.labelled_as)

    @property
    def new_box(self) -> Box:
        """The object's box once this is accepted."""
        if self.kind in ("missing", "bad_box") and self.suggested_bbox:
            return self.suggested_bbox
        return self.bbox

    @property
    def new_place(self) -> Place:
        """`new_box`, with the rotated box that goes with it."""
        return Place(self.new_box, self.suggested_obb if self.kind in ("missing", "bad_box") else None)

    def describe(self) -> str:
        """For a message, such as `a.jpg, spurious 'cat' at [1, 2, 30, 40]`."""
        box = ", ".join(f"{round(side, 2):g}" for side in self.bbox)
        return f"{self.file_name}, {self.kind} '{self.labelled_as or self.suggested}' at [{box}]"

    def is_on(self, name: str, box: Box) -> bool:
        """Whether it is about a label of this class and box."""
        return self.kind != "missing" and name == self.labelled_as and is_same_box(box, self.bbox)

    def is_about(self, other: "Decision") -> bool:
        """Whether both, on one image, raise the same doubt. Two models' boxes differ a little."""
        if (self.kind, self.labelled_as, self.new_class) != (other.kind, other.labelled_as, other.new_class):
            return False
        is_same_label = self.kind == "missing" or is_same_box(self.bbox, other.bbox)
        return is_same_label and self.new_place.iou(other.new_place) >= SAME_OBJECT


@dataclass(frozen=True)
class Listed:
    """A decision, and where it is written."""

    decision: Decision
    file: str
    number: int  # in that file, from 1
    entry: dict[str, Any] = field(repr=False)  # with the fields that are not read, too

    def __str__(self) -> str:
        return f"{self.file}, decision {self.number} ({self.decision.describe()})"


@dataclass(frozen=True)
class DecisionsFile:
    """One file of `data.corrections`."""

    path: str
    listed: tuple[Listed, ...]

    def stored_copy(self) -> tuple[str, bytes]:
        """The name and the content of a run's own copy. Other decisions get another name."""
        content = json.dumps([item.entry for item in self.listed], indent=1).encode()
        return f"decisions-{hashlib.sha256(content).hexdigest()[:12]}.json", content


def read_decisions(path: str) -> DecisionsFile:
    """Refuses a file that is not a list of decisions, and names the first entry that is none."""
    if not paths.is_file(path):
        raise InputError(
            f"data.corrections: there is no file {path}. Name the decisions.json that you saved from audit.html, "
            "or do without it: 'data.corrections=[]'"
        )
    if not paths.size(path):
        raise InputError(f"{path} is empty. Save it again from audit.html, or take it out of data.corrections.")
    try:  # msgspec refuses a file name that is not UTF-8, though it has the better messages
        entries = msgspec.convert(json.loads(paths.read_text(path, paths.MAX_ANNOTATION_BYTES)), _Entries)
    except (ValueError, RecursionError):
        entries = parse_json(path, _Entries, "a list of decisions, as audit.html saves it")
    if entries and not any("decision" in entry for entry in entries):
        raise InputError(
            f"{path} has findings, and no `decision` on them. Open the audit's audit.html, accept or reject them, "
            "and name the decisions.json that it saves."
        )
    listed = [
        Listed(_checked(entry, f"{path}, decision {number}"), path, number, entry)
        for number, entry in enumerate(entries, 1)
    ]
    return DecisionsFile(path, tuple(listed))


def _checked(entry: dict[str, Any], place: str) -> Decision:
    version = entry.get("version", 1)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(f"{place} has format {version}, and this raydet reads up to {FORMAT_VERSION}. Upgrade raydet.")
    if entry.get("decision") not in ("accept", "reject"):
        raise InputError(
            f'{place} has the `decision` {json.dumps(entry.get("decision"))}. Write "accept" or "reject", or remove it.'
        )
    try:
        decision = msgspec.convert(entry, Decision)
    except msgspec.ValidationError as error:
        raise InputError(f"{place} is malformed ({error}). Correct it, or remove it.") from None
    for key in _NEEDED[decision.kind]:
        if not getattr(decision, key):
            raise InputError(f"{place} is {decision.kind}, and has no `{key}`. Add it, or remove the decision.")
    boxes = np.array([decision.bbox, decision.new_box])
    if decision.is_accepted and not (np.isfinite(boxes).all() and (boxes[:, 2:] > 0).all()):
        raise InputError(f"{place} has a box with no area. Write it as [x, y, width, height], in pixels.")
    if decision.is_accepted and (rotated := decision.new_place.rotated_box) and not has_area(rotated):
        raise InputError(
            f"{place} has a `suggested_obb` with no area. Write centre x and y, width, height and radians."
        )
    return decision


def in_force(files: Sequence[DecisionsFile]) -> list[Listed]:
    """In the files' order. What a later file only repeats counts once, and a later decision overrules an earlier."""
    seen = set()
    by_image: dict[str, list[Listed]] = defaultdict(list)
    listed = []
    for file in files:
        repeats = Counter[Decision]()  # a later round may have raised the very same finding
        for item in file.listed:
            repeats[item.decision] += 1
            if (key := (item.decision, repeats[item.decision])) not in seen:
                seen.add(key)
                listed.append(item)
                _overrule(by_image[paths.name(item.decision.file_name)], item)
    standing = {id(item) for on_image in by_image.values() for item in on_image}
    return [item for item in listed if id(item) in standing]


def _overrule(earlier: list[Listed], item: Listed) -> None:
    """Adds `item` in place of the opposite decision on its finding, unless a later round has built on that."""
    opposite = msgspec.structs.replace(item.decision, decision="reject" if item.decision.is_accepted else "accept")
    for place in reversed(range(len(earlier))):
        decision = earlier[place].decision
        if decision == opposite:
            del earlier[place]
            break
        if decision.is_accepted and opposite.is_accepted and decision.is_on(opposite.new_class, opposite.new_box):
            break
    earlier.append(item)


def is_same_box(one: Box, other: Box) -> bool:
    """Apart from rounding."""
    return bool(np.abs(_edges(one) - _edges(other)).max() <= _ROUNDING)


def _edges(box: Box) -> np.ndarray:
    """Left, top, right and bottom."""
    return np.array([box[0], box[1], box[0] + box[2], box[1] + box[3]], float)
