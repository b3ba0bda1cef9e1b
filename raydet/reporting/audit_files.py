"""What `raydet audit` writes: findings.json, audit.html, and review.json for a labelling tool."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydet.data.corrections.decisions import FORMAT_VERSION as FINDINGS_VERSION
from raydet.data.corrections.decisions import SAME_OBJECT, iou
from raydet.data.corrections.images import checksums_of
from raydet.data.records import Records
from raydet.evaluation.audit import KINDS, Finding
from raydet.reporting.audit_page import Review, Shown, audit_page
from raydet.store import documents
from raydet.store.outputs import Outputs
from raydet.tasks.masks import as_text
from raydet.utils import paths

FORMAT_VERSION = 1  # of review.json
NAMES = ("findings.json", "audit.html", "review.json")
LIKELY = 0.5
_SHOWN = 400
_SUGGESTION = "model-labelled: {}"


@dataclass(frozen=True)
class Audited:
    """One set, a model's detections on it, and the findings."""

    name: str
    records: Records
    rows: np.ndarray
    findings: list[Finding]


Ranked = list[tuple[Audited, Finding]]


def write_audit(outputs: Outputs, name: str, sets: Sequence[Audited], review: Review) -> Counter[str]:
    """Returns the number of likely findings of each kind."""
    ranked = sorted(((item, finding) for item in sets for finding in item.findings), key=lambda pair: -pair[1].score)
    likely = Counter[str](finding.kind for _, finding in ranked if finding.score >= LIKELY)
    entries = _entries(ranked)
    shown = [Shown(item.records, finding, entry) for (item, finding), entry in zip(ranked, entries, strict=True)]
    totals = {
        "images": sum(len(item.records) for item in sets),
        "labels": sum(int(item.records.boxes_per_class().sum()) for item in sets),
        "counts": {kind: likely[kind] for kind in KINDS},
        "likely": LIKELY,
        "findings": len(ranked),
    }
    files = {
        "findings.json": documents.encode(entries, indent=1),
        "audit.html": audit_page(f"Label audit of {name}", shown[:_SHOWN], totals, review),
        "review.json": documents.encode(_review(sets[0].records.classes, ranked[:_SHOWN])),
    }
    with outputs.writing(NAMES):
        for file, encoded in files.items():
            paths.write_bytes(outputs.path(file), encoded)
    return likely


def _as_json(item: Audited, finding: Finding) -> dict[str, Any]:
    """`bbox` is the label's own, unless the object is missing."""
    records = item.records
    entry = {"kind": finding.kind, "file_name": records.file(finding.image), "score": round(finding.score, 4)}
    entry |= dict.fromkeys(("bbox", "labelled_as", "suggested", "suggested_bbox"))
    if finding.detection is not None:
        row = item.rows[finding.detection]
        entry["bbox"] = entry["suggested_bbox"] = row[1:5].round(2).tolist()
        entry["suggested"] = records.classes[int(row[6])]
    if finding.object is not None:
        entry["bbox"] = records.objects.box[finding.object].tolist()
        entry["labelled_as"] = records.classes[records.objects.label[finding.object]]
    source = records.sources[records.images.source[finding.image]]
    return entry | {"set": item.name, "source": source, "version": FINDINGS_VERSION}


def _entries(ranked: Ranked) -> list[dict[str, Any]]:
    """The findings, with what lets a decision find its image and its label again."""
    files = [item.records.file(finding.image) for item, finding in ranked]
    distinct = list(dict.fromkeys(files))
    checksums = dict(zip(distinct, checksums_of(distinct), strict=True))
    entries = []
    for file, (item, finding) in zip(files, ranked, strict=True):
        entry = _as_json(item, finding)
        others = [row for row in item.records.rows(finding.image) if row != finding.object]
        own = filter(None, (entry["bbox"], entry["suggested_bbox"]))
        boxes = item.records.objects.box[others].tolist()
        neighbours = {tuple(box) for ours in own for box in boxes if iou(box, ours) >= SAME_OBJECT}
        entries.append(entry | {"image_checksum": checksums[file], "neighbours": sorted(neighbours)})
    return entries


def _review(classes: Sequence[str], ranked: Ranked) -> dict[str, Any]:
    """The images with all their labels, and each suggestion in a class of its own, which every tool shows."""
    files = [item.records.file(finding.image) for item, finding in ranked]
    local = [os.path.dirname(file) for file in files if not paths.is_remote(file)]
    root = os.path.commonpath(local) if local else ""
    categories = {name: number for number, name in enumerate(classes, 1)}
    images: dict[str, dict[str, Any]] = {}
    annotations = []
    for file, (item, finding) in zip(files, ranked, strict=True):
        if file not in images:
            height, width = item.records.images.size[finding.image].tolist()
            name = file if paths.is_remote(file) else os.path.relpath(file, root)
            images[file] = {"id": len(images) + 1, "file_name": name, "height": height, "width": width}
            annotations += [label | {"image_id": images[file]["id"]} for label in _labels(item.records, finding.image)]
        entry = _as_json(item, finding)
        box, title = entry["suggested_bbox"] or entry["bbox"], _SUGGESTION.format(entry["suggested"] or "remove")
        about = {"model_labelled": True, "finding": finding.kind, "score": entry["score"]}
        place = {"image_id": images[file]["id"], "category_id": categories.setdefault(title, len(categories) + 1)}
        shape = {"bbox": box, "area": box[2] * box[3], "iscrowd": 0, "segmentation": []}
        annotations.append(place | shape | about | {"attributes": about})
    description = "Annotations with model_labelled are a model's suggestions, and the others are people's."
    return {
        "info": {"description": description, "version": FORMAT_VERSION, "images": root},
        "licenses": [],
        "images": list(images.values()),
        "annotations": [{"id": number} | annotation for number, annotation in enumerate(annotations, 1)],
        "categories": [{"id": number, "name": name} for name, number in categories.items()],
    }


def _labels(records: Records, image: int) -> list[dict[str, Any]]:
    labels, objects = [], records.objects
    for row in records.rows(image):
        if objects.label[row] >= 0:
            box, mask = objects.box[row].tolist(), records.annotation(row).get("segmentation") or []
            shape = {"bbox": box, "area": box[2] * box[3], "segmentation": as_text(mask)}
            labels.append({"category_id": int(objects.label[row]) + 1, "iscrowd": int(objects.crowd[row])} | shape)
    return labels
