"""audit.html, in which a person accepts or rejects each finding. The browser draws the boxes over its pictures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from raydet.data.images.reading import BadImage, picture_of
from raydet.data.readers.shapes import unturned
from raydet.data.records import Records
from raydet.evaluation.audit import Finding
from raydet.evaluation.overlaps import ComparedBoxes
from raydet.reporting.drawing import as_jpeg
from raydet.reporting.pages import page_of
from raydet.store import documents
from raydet.utils import jsonio, paths

_SURROUNDINGS = 3  # a picture's height, over the longer side of the finding's boxes
_ASPECT = 4 / 3
_LEAST_HEIGHT = 120  # in the image's pixels
_MOST_SIDE = 640  # in the picture's own
_MOST_NEIGHBOURS = 60
_Box = tuple[list[float], float]  # x, y, width and height, and the degrees by which that is turned about its centre


@dataclass(frozen=True)
class Review:
    """What the page says beside its findings."""

    identity: str = ""  # of the audited run or job. The browser keeps decisions under it.
    weakness: str | None = None  # the warning for a model that is too weak to judge
    earlier: Sequence[dict[str, Any]] = ()  # the decisions that the labels were read with, which are saved again
    next_steps: Sequence[tuple[str, str]] = ()  # sentences, each with a line to type or none


@dataclass(frozen=True)
class Shown:
    """A finding on the page."""

    records: Records
    finding: Finding
    entry: dict[str, Any]  # as findings.json has it
    rotated: ComparedBoxes | None = None  # of all the set's detections and objects

    def label_box(self, row: int) -> _Box:
        """That of an object."""
        return (
            unturned(self.rotated.true[row].tolist()) if self.rotated else (self.records.objects.box[row].tolist(), 0)
        )

    @property
    def suggested_box(self) -> _Box:
        """That of the model."""
        return unturned(self.entry["suggested_obb"]) if self.rotated else (self.entry["suggested_bbox"], 0)


def audit_page(title: str, shown: Sequence[Shown], totals: dict[str, Any], review: Review) -> bytes:
    """A finding whose image cannot be read any more is left out."""
    by_image = defaultdict(list)
    for rank, item in enumerate(shown, 1):
        by_image[id(item.records), item.finding.image].append((rank, item))
    examples = []
    for on_image in by_image.values():
        first = on_image[0][1]
        try:
            picture = picture_of(first.records, first.finding.image)
        except BadImage:
            continue
        examples += [_example(item, picture) | {"rank": rank} for rank, item in on_image]
    examples.sort(key=lambda example: example["rank"])
    content = {
        "examples": examples,
        "review": review,
        "audit": jsonio.checksum(review.identity)[:16],
        "edition": jsonio.checksum([item.entry for item in shown])[:16],
        "earlier": documents.encode(review.earlier).decode(),
    }
    return page_of("audit.html", title, totals | content, script="audit.js", style="audit.css")


def _example(item: Shown, picture: Image.Image) -> dict[str, Any]:
    entry = item.entry
    own = []
    if item.finding.object is not None:
        own.append(("label", item.label_box(item.finding.object), entry["labelled_as"]))
    if entry["kind"] == "wrong_class":  # accepting it keeps the label's box
        own.append(("model", own[0][1], entry["suggested"]))
    elif entry["suggested"]:
        own.append(("model", item.suggested_box, entry["suggested"]))
    start, extent = _window(np.array([box for _, (box, _), _ in own]), np.array(picture.size))
    size = np.maximum(extent * min(_MOST_SIDE / extent.max(), 1), 1).round().astype(int).tolist()
    boxes = []
    for role, (box, degrees), name in [*_neighbours(item, start, extent), *own]:
        shares = (np.reshape(box, (2, 2)) - [start, (0, 0)]) / extent
        boxes.append([role, name, *(100 * shares).round(2).ravel().tolist(), degrees])
    return {
        "kind": entry["kind"],
        "class": entry["labelled_as"] or entry["suggested"],
        "suggested": entry["suggested"],
        "source": entry["source"],
        "file": paths.name(entry["file_name"]),
        "size": size,
        "picture": as_jpeg(picture.resize(size, box=(*start.tolist(), *(start + extent).tolist()))),
        "finding": documents.encode(entry).decode(),
        "boxes": documents.encode(boxes).decode(),
    }


def _window(boxes: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The corner and the size of the part that is shown of an image of this width and height, in whole pixels."""
    low = boxes[:, :2].min(0)
    high = (boxes[:, :2] + boxes[:, 2:]).max(0)
    height = max(_SURROUNDINGS * (high - low).max(), _LEAST_HEIGHT)
    extent = np.minimum([height * _ASPECT, height], size).astype(int)
    return ((low + high - extent) / 2).clip(0, size - extent).astype(int), extent


def _neighbours(item: Shown, start: np.ndarray, extent: np.ndarray) -> list[tuple[str, _Box, str]]:
    """The other labels in the window, or the nearest of them."""
    objects = item.records.objects
    rows = np.array([row for row in item.records.rows(item.finding.image) if row != item.finding.object], int)
    boxes = objects.box[rows]
    is_in_view = ((boxes[:, :2] < start + extent) & (boxes[:, :2] + boxes[:, 2:] > start)).all(1)
    own = np.array(item.entry["bbox"])
    distances = np.linalg.norm(boxes[:, :2] + boxes[:, 2:] / 2 - own[:2] - own[2:] / 2, axis=1)
    neighbours = []
    for row in rows[is_in_view][np.argsort(distances[is_in_view])][:_MOST_NEIGHBOURS].tolist():
        if objects.label[row] < 0:
            name = "(ignored)"
        else:
            name = item.records.classes[objects.label[row]] + (" (crowd)" if objects.crowd[row] else "")
        neighbours.append(("neighbour", item.label_box(row), name))
    return neighbours
