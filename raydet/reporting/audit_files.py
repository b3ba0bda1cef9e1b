"""What `raydet audit` writes: findings.json and audit.html. `review_files.py` has those for a labelling tool."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydet.data.corrections.class_names import names_in_file
from raydet.data.corrections.decisions import FORMAT_VERSION as FINDINGS_VERSION
from raydet.data.corrections.decisions import SAME_OBJECT
from raydet.data.corrections.images import checksums_of
from raydet.data.readers.shapes import iou
from raydet.data.records import Records
from raydet.data.sets import LabelledSet
from raydet.evaluation.audit import KINDS, Finding
from raydet.evaluation.overlaps import ComparedBoxes
from raydet.reporting.audit_page import Review, Shown, audit_page
from raydet.store import documents
from raydet.store.outputs import Outputs
from raydet.utils import paths

NAMES = ("findings.json", "audit.html")
LIKELY = 0.5
_SHOWN = 400


@dataclass(frozen=True)
class Audited:
    """One set, a model's detections on it, and the findings."""

    name: str
    records: Records
    rows: np.ndarray
    findings: list[Finding]
    rotated: ComparedBoxes | None = None  # of all the detections and objects, if the model predicts them


Ranked = list[tuple[Audited, Finding]]


def likeliest_first(sets: Sequence[Audited]) -> Ranked:
    """The findings of all the sets, each with its set."""
    findings = [(item, finding) for item in sets for finding in item.findings]
    return sorted(findings, key=lambda pair: -pair[1].score)


def write_audit(
    outputs: Outputs, name: str, sets: Sequence[Audited], review: Review, stated: Sequence[LabelledSet] = ()
) -> Counter[str]:
    """Returns the number of likely findings of each kind. `stated` has the datasets that the images are from."""
    ranked = likeliest_first(sets)
    likely = Counter[str](finding.kind for _, finding in ranked if finding.score >= LIKELY)
    entries = _entries(ranked, stated)
    shown = [
        Shown(item.records, finding, entry, item.rotated)
        for (item, finding), entry in zip(ranked, entries, strict=True)
    ]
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
    if item.rotated and finding.detection is not None:
        entry["suggested_obb"] = item.rotated.found[finding.detection].round(4).tolist()
    source = records.sources[records.images.source[finding.image]]
    return entry | {"set": item.name, "source": source, "version": FINDINGS_VERSION}


def _entries(ranked: Ranked, stated: Sequence[LabelledSet]) -> list[dict[str, Any]]:
    """The findings, with what lets a decision find its image and its label again."""
    files = [item.records.file(finding.image) for item, finding in ranked]
    distinct = list(dict.fromkeys(files))
    checksums = dict(zip(distinct, checksums_of(distinct), strict=True))
    set_of = {file: item for item in reversed(stated) for file in item.records.files() if file in checksums}
    entries = []
    for file, (item, finding) in zip(files, ranked, strict=True):
        entry = _as_json(item, finding)
        others = [row for row in item.records.rows(finding.image) if row != finding.object]
        own = filter(None, (entry["bbox"], entry["suggested_bbox"]))
        boxes = item.records.objects.box[others].tolist()
        neighbours = {tuple(box) for ours in own for box in boxes if iou(box, ours) >= SAME_OBJECT}
        entry |= {"image_checksum": checksums[file], "neighbours": sorted(neighbours)}
        if file in set_of:
            entry["names_in_file"] = names_in_file(set_of[file], [entry["labelled_as"], entry["suggested"]])
        entries.append(entry)
    return entries
