"""`raydet label`: a run's training sets with the model's boxes for their unlabelled classes."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_convert, box_iou

from raydet.data import datasets as loading
from raydet.data import labels, readers
from raydet.data.records import Records
from raydet.data.unlabelled import mark_unlabelled
from raydet.evaluation.scoring import Detections, as_text
from raydet.inference.predictor import Predictor, load_model
from raydet.inference.saved_run import SavedRun
from raydet.job import jobfile
from raydet.job.schema import Dataset
from raydet.store import documents
from raydet.utils import paths
from raydet.utils.errors import InputError, some

_SAME_OBJECT_IOU = 0.6  # a detection that overlaps a person's box so much is that object under another name
_OURS = ("id", "image_id", "category_id", "bbox", "bbox_mode", "iscrowd")


def label(run: str, out: Path, which: str | None, say: Callable[[str], None]) -> Path:
    """Writes a COCO file for each training set that has `unlabelled`, and returns the job file for a second round."""
    saved = SavedRun.open(run)
    job = jobfile.load_job(paths.join(saved.folder, "job.yaml"))
    if not any(dataset.unlabelled for dataset in job.data.train):
        raise InputError(f"No training set of {saved.folder} has `unlabelled`, so there is nothing to fill in.")
    if paths.listing(str(out)):
        raise InputError(f"{out} is not empty, and people may have corrected it. Name another folder with --out.")
    predictor = load_model(run, which)
    thresholds = predictor.best_thresholds()
    train, val = [], [dataset.model_dump(exclude_defaults=True) for dataset in job.data.val]
    for number, (dataset, name) in enumerate(
        zip(job.data.train, loading.set_names(job.data.train, "train"), strict=True)
    ):
        if not dataset.unlabelled:
            train.append(dataset.model_dump(exclude_defaults=True) | {"name": name})
            continue
        records, stem = _read(dataset, name, predictor.classes, saved), f"{number}-{re.sub(r'[^\w.-]', '_', name)}"
        unlabelled = [own for own, is_so in zip(records.classes, records.unlabelled().all(0), strict=True) if is_so]
        unlabelled = [own for own in unlabelled if own in predictor.classes]
        if dataset.holdout:  # it stays as people labelled it
            records, held = loading.hold_out(records, dataset.holdout)
            val.append(
                _write(held, Detections(), out / f"{stem}-holdout.json")
                | {"name": f"{name}-holdout", "unlabelled": unlabelled}
            )
        found = _detect(predictor, records, thresholds)
        counts = np.bincount(found.rows[:, 6].astype(int), minlength=len(records.classes))
        filled = [
            f"{count:,} {own} (from {thresholds[own]:g})"
            for own, count in zip(records.classes, counts, strict=True)
            if count
        ]
        say(f"{name}: added {some(filled, 20) or 'no boxes'}, all marked as model-labelled.")
        if left := [own for own in unlabelled if not counts[records.classes.index(own)]]:
            say(f"{name}: {some(left, 20)} stay unlabelled, for lack of validation objects or of detections.")
        kept = {"name": name, "source": dataset.source, "unlabelled": "lvis" if dataset.unlabelled == "lvis" else left}
        train.append(_write(records, found, out / f"{stem}.json") | kept)
    second = jobfile.override(job, {"name": f"{job.name}-labelled", "data.train": train, "data.val": val})
    paths.write_bytes(str(out / "job.yaml"), jobfile.dump_job(second).encode())
    return out / "job.yaml"


def _read(dataset: Dataset, name: str, classes: list[str], saved: SavedRun) -> Records:
    """The set as its files state it, with the model's classes first and then any others that it has."""
    annotations = readers.read(dataset, name, saved.recipe().needs)
    records = annotations.records
    names = labels.renamed(records.classes, dataset.rename, name, merge_case=False)
    others = [own for own, label in zip(names, labels.positions_in(classes, names), strict=True) if label is None]
    every = (*classes, *dict.fromkeys(others))
    records = labels.relabel(replace(records, classes=names), every, name, annotations.problems, merge_case=False)
    return mark_unlabelled(records, dataset.unlabelled, labels.positions_in(every, names), annotations, name)


def _detect(predictor: Predictor, records: Records, thresholds: dict[str, float]) -> Detections:
    parts, by_name = [], {name: thresholds.get(name, np.inf) for name in predictor.classes}
    for images in batched(range(len(records)), 16):
        for index, output in zip(images, predictor([records.file(index) for index in images], by_name), strict=True):
            found = Detections.of(output["instances"], index)
            boxes = (found.rows[:, 1:5], records.objects.box[records.rows(index)])
            overlaps = box_iou(*(box_convert(torch.as_tensor(own), "xywh", "xyxy") for own in boxes)).numpy()
            is_new = ~(overlaps > _SAME_OBJECT_IOU).any(1)
            parts.append(found[is_new & records.unlabelled(index)[found.rows[:, 6].astype(int)]])
    return Detections.join(parts)


def _write(records: Records, found: Detections, file: Path) -> dict[str, Any]:
    """Writes a COCO file, and returns the dataset entry for it."""
    files = [records.file(index) for index in range(len(records))]
    root = (
        paths.parent(files[0]) if paths.is_remote(files[0]) else os.path.commonpath(list(map(os.path.dirname, files)))
    )
    images = []
    for index, (image, (height, width)) in enumerate(zip(files, records.images.size.tolist(), strict=True)):
        name = image if paths.is_remote(image) else os.path.relpath(image, root)
        own = {key: value for key, value in records.images.extra.fields(index).items() if key != "image_id"}
        for key in ("neg_category_ids", "not_exhaustive_category_ids") if "neg_category_ids" in own else ():
            # LVIS's lists, in this file's ids.
            own[key] = (np.flatnonzero(_lvis_list(records, index, key)) + 1).tolist()
        images.append(own | {"id": index + 1, "file_name": name, "height": height, "width": width})
    annotations = [*(_persons(records, row) for row in range(len(records.objects.label)))]
    for row, (image, *box, score, label) in enumerate(found.rows.tolist()):
        annotations.append(
            {"image_id": int(image) + 1, "category_id": int(label) + 1, "bbox": [round(side, 2) for side in box]}
            | {"area": round(box[2] * box[3], 2), "iscrowd": 0, "score": round(score, 4), "model_labelled": True}
            | ({"segmentation": found.masks[row]} if found.masks else {})
            | ({"keypoints": _as_labelled(found.keypoints[row])} if found.keypoints else {})
        )
    content = {
        "info": {"description": "Annotations with model_labelled are a model's, and the others are people's."},
        "images": images,
        "annotations": [{"id": number} | own for number, own in enumerate(annotations, 1)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(records.classes, 1)],
    }
    paths.write_bytes(str(file), documents.encode(content))
    return {"path": str(file.absolute()), "images": root, "format": "coco"}


def _lvis_list(records: Records, index: int, key: str) -> np.ndarray:
    present = np.isin(np.arange(len(records.classes)), records.objects.label[records.rows(index)])
    return ~present & ~records.unlabelled(index) if key == "neg_category_ids" else present & records.unlabelled(index)


def _persons(records: Records, row: int) -> dict[str, Any]:
    objects = records.objects
    own = {key: value for key, value in objects.extra.fields(row).items() if key not in _OURS}
    if isinstance(own.get("segmentation"), dict):
        own["segmentation"] = as_text(own["segmentation"])
    if isinstance(own.get("attributes"), dict):
        own["attributes"].pop("rotation", None)  # the box below has it already
    box, label = objects.box[row].tolist(), int(objects.label[row])
    ours = {"image_id": int(objects.image[row]) + 1, "category_id": label + 1 if label >= 0 else -1, "bbox": box}
    return {"area": box[2] * box[3]} | own | ours | {"iscrowd": int(objects.crowd[row])}


def _as_labelled(keypoints: list[float]) -> list[float]:
    """A keypoint's score becomes COCO's flag for "visible"."""
    return [2 if place % 3 == 2 else round(value, 2) for place, value in enumerate(keypoints)]
