"""What `raydet audit` writes: findings.json, audit.html, and review.json for a labelling tool."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydet.data.records import Records
from raydet.evaluation.audit import KINDS, Finding
from raydet.reporting import crops
from raydet.reporting.pages import page_of
from raydet.store import documents
from raydet.store.outputs import Outputs
from raydet.tasks.masks import as_text
from raydet.utils import paths

FORMAT_VERSION = 1  # each finding carries it, since the file is a plain list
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


def write_audit(outputs: Outputs, name: str, sets: Sequence[Audited]) -> Counter[str]:
    """Returns the number of likely findings of each kind."""
    ranked = sorted(((item, finding) for item in sets for finding in item.findings), key=lambda pair: -pair[1].score)
    likely = Counter[str](finding.kind for _, finding in ranked if finding.score >= LIKELY)
    content = {
        "images": sum(len(item.records) for item in sets),
        "labels": sum(int(item.records.boxes_per_class().sum()) for item in sets),
        "counts": {kind: likely[kind] for kind in KINDS},
        "likely": LIKELY,
        "examples": _examples(sets, ranked[:_SHOWN]),
    }
    files = {
        "findings.json": documents.encode([_as_json(*pair) for pair in ranked], indent=1),
        "audit.html": page_of("audit.html", f"Label audit of {name}", content),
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
    return entry | {"set": item.name, "source": source, "version": FORMAT_VERSION}


def _examples(sets: Sequence[Audited], ranked: Ranked) -> list[dict[str, Any]]:
    examples = []
    for rank, (item, finding) in enumerate(ranked, 1):
        entry = _as_json(item, finding)
        example = crops.example(item.records, finding.image, finding.kind, entry["labelled_as"] or entry["suggested"])
        if finding.object is not None:
            example["label"] = entry["bbox"]
        if finding.detection is not None:
            example |= {"model": entry["suggested_bbox"], "predicted": entry["suggested"]}
        examples.append(example | {"rank": rank})
    for item in sets:
        of_the_set = [example for example, (its_set, _) in zip(examples, ranked, strict=True) if its_set is item]
        crops.add_crops(of_the_set, item.records)
    return [example for example in examples if "picture" in example]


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
