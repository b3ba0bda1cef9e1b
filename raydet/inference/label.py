"""`raydet label`: a run's training sets with the model's boxes for their unlabelled classes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import batched

from raydet.data import labels
from raydet.data.checks.problems import Problems
from raydet.data.datasets import read_sets
from raydet.data.metadata import DataMetadata
from raydet.data.records import LVIS_LISTS, Records
from raydet.data.sets import LabelledSet, named
from raydet.data.skeletons import KEYPOINTS_BY_CLASS, names_by_class
from raydet.data.splits.names import are_listed
from raydet.data.unlabelled import mark_unlabelled, taught_labels
from raydet.data.writers import coco
from raydet.data.writers.from_records import labelled_image
from raydet.data.writers.labelled import LabelledImage, LabelSet, common_folder, detected_objects
from raydet.evaluation.overlaps import Overlaps
from raydet.evaluation.scoring import Detections, rotated_boxes
from raydet.inference.predictor import Predictor, load_model
from raydet.inference.saved_run import SavedRun
from raydet.job import jobfile
from raydet.run.ancestry import stored_split
from raydet.run.recipe import stored_job
from raydet.store.outputs import require_new
from raydet.utils import paths
from raydet.utils.class_ids import unique_ids
from raydet.utils.errors import InputError, some

_SAME_OBJECT_IOU = 0.6  # a detection that overlaps a person's box so much is that object under another name


def label(run: str, out: Path, which: str | None, say: Callable[[str], None]) -> Path:
    """Writes a COCO file for each training set that has unlabelled classes, and returns the job for a second round."""
    saved = SavedRun.open(run)
    if not paths.is_folder(saved.place):
        raise InputError(f"{saved.place} is a weights file. `raydet label` needs the run's folder, for its whole job.")
    job = stored_job(saved.place)
    classes = saved.data_metadata.classes
    needs, settled = saved.builder().needs, stored_split(job, saved.images)
    sets = read_sets(job.data.model_copy(update={"train": tuple(named(job.data.train))}), "train", needs, Problems())
    taught = taught_labels(sets, tuple(classes))
    marked = [_with_marks(item, classes, taught) for item in sets]
    if not any(records.unlabelled()[:, : len(classes)].any() for records in marked):
        raise InputError(f"No training set of {saved.place} has `unlabelled` classes, so there is nothing to fill in.")
    if paths.listing(str(out)):
        raise InputError(f"{out} is not empty, and people may have corrected it. Name another folder with --out.")
    require_new(str(out.absolute() / "job.yaml"))
    predictor = load_model(run, which)
    thresholds = predictor.best_thresholds()
    train, val = [], [dataset.model_dump(exclude_defaults=True) for dataset in job.data.val]
    for number, (item, records) in enumerate(zip(sets, marked, strict=True)):
        if not records.unlabelled()[:, : len(classes)].any():
            train.append(item.entry.model_dump(exclude_defaults=True))
            continue
        stem = re.sub(r"[^\w.-]", "_", f"{number}-{item.name}")
        unlabelled = [name for name, is_so in zip(classes, records.unlabelled().all(0), strict=False) if is_so]
        categories = _categories(item, records.classes, saved.data_metadata)
        if item.entry.holdout:  # it stays as people labelled it
            is_held = settled.holds_out(item)
            is_left_out = are_listed(records.files(), settled.left_out.get(item.name, ()))
            held, records = (records.take(np.flatnonzero(part)) for part in (is_held, ~is_held & ~is_left_out))
            entry = _write(held, Detections(), categories, out / f"{stem}-holdout.json")
            val.append(entry | {"name": f"{item.name}-holdout", "source": None, "unlabelled": unlabelled})
        found = _detect(predictor, records, thresholds)
        counts = dict(zip(classes, np.bincount(found.rows[:, 6].astype(int), minlength=len(classes)), strict=True))
        filled = [f"{count:,} {name} (from {thresholds[name]:g})" for name, count in counts.items() if count]
        say(f"{item.name}: added {some(filled, 20) or 'no boxes'}, all marked as model-labelled.")
        if left := [name for name in unlabelled if not counts[name]]:
            say(f"{item.name}: {some(left, 20)} stay unlabelled, for lack of validation objects or of detections.")
        kept = {"name": item.name, "unlabelled": "lvis" if item.entry.unlabelled == "lvis" else left}
        train.append(_write(records, found, categories, out / f"{stem}.json") | kept)
    changes = {"name": f"{job.name}-labelled", "data.train": train, "data.val": val, "data.classes": classes}
    if job.data.mirror is None and (pairs := sets[0].annotations.metadata.get("keypoint_flip_map")):
        changes["data.mirror"] = [list(pair) for pair in pairs]  # a COCO file has no place for them
    paths.write_bytes(str(out / "job.yaml"), jobfile.dump_job(jobfile.override(job, changes)).encode())
    return out / "job.yaml"


def _with_marks(item: LabelledSet, classes: list[str], taught: set[int]) -> Records:
    """The set as its files state it, with the model's classes first and then any others that it has."""
    names = item.records.classes
    others = [name for name, label in zip(names, labels.positions_in(classes, names), strict=True) if label is None]
    records = labels.relabel(item.records, (*classes, *dict.fromkeys(others)), item.name, Problems())
    return mark_unlabelled(records, item, taught, Problems())


def _categories(item: LabelledSet, classes: tuple[str, ...], of_run: DataMetadata) -> list[dict[str, Any]]:
    """With the run's own class ids, and the names of the set's keypoints."""
    in_file = {label: class_id for class_id, label in item.labels_by_id(classes).items()}
    ids = unique_ids([*of_run.class_ids, *map(in_file.get, range(len(of_run.class_ids), len(classes)))])
    by_class = of_run.catalog_metadata.get(KEYPOINTS_BY_CLASS, {})
    in_set = names_by_class(item, classes)
    categories = []
    for label, (class_id, name) in enumerate(zip(ids, classes, strict=True)):
        lists = [by_class.get(name), *in_set[label], of_run.metadata.get("keypoint_names")]
        names = next(filter(None, lists), None)
        categories.append({"id": class_id, "name": name} | ({"keypoints": list(names)} if names else {}))
    return categories


def _detect(predictor: Predictor, records: Records, thresholds: dict[str, float]) -> Detections:
    parts, by_name = [], {name: thresholds.get(name, np.inf) for name in predictor.classes}
    for images in batched(range(len(records)), 16):
        for index, output in zip(images, predictor([records.file(index) for index in images], by_name), strict=True):
            found = Detections.of(output["instances"], index)
            parts.append(found[records.unlabelled(index)[found.rows[:, 6].astype(int)]])
    found, objects = Detections.join(parts), records.objects
    rotated = rotated_boxes(found, records) if records.is_rotated else None
    pairs = Overlaps.of(found.rows, objects.image, objects.box, rotated)
    return found[~np.isin(np.arange(len(found.rows)), pairs.detection[pairs.iou > _SAME_OBJECT_IOU])]


def _write(records: Records, found: Detections, categories: list[dict[str, Any]], file: Path) -> dict[str, Any]:
    """Writes a COCO file, and returns the dataset entry for it."""
    ids = [category["id"] for category in categories]
    added = defaultdict(list)
    for index, item in zip(found.rows[:, 0].astype(int).tolist(), detected_objects(found, categories), strict=True):
        added[index].append(item)

    def images() -> Iterator[LabelledImage]:
        for index in range(len(records)):
            image = labelled_image(records, index, ids)
            fields = dict(image.fields)
            for key in LVIS_LISTS if "neg_category_ids" in fields else ():
                # LVIS's lists, in this file's ids.
                fields[key] = [ids[label] for label in np.flatnonzero(_lvis_list(records, index, key))]
            if len(records.sources) > 1:
                fields["dataset_id"] = int(records.images.source[index])
            yield replace(image, objects=image.objects + added[index], fields=fields)

    description = "Annotations with model_labelled are a model's, and the others are people's."
    written = LabelSet(images, categories, common_folder(records.files()), description)
    entry = coco.write(written, str(file.absolute()), keep_ids=True)
    if len(records.sources) > 1:
        return entry | {"sources": {str(number): source for number, source in enumerate(records.sources)}}
    return entry | {"source": records.sources[0]}


def _lvis_list(records: Records, index: int, key: str) -> np.ndarray:
    present = np.isin(np.arange(len(records.classes)), records.objects.label[records.rows(index)])
    return ~present & ~records.unlabelled(index) if key == "neg_category_ids" else present & records.unlabelled(index)
