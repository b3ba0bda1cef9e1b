"""Checks one dataset against its images, and mends or drops what cannot be trained on, saying so."""

from dataclasses import replace

import numpy as np

from raydet.data.checks import label_files
from raydet.data.checks.problems import MOST_PICTURES, Problems, Shown
from raydet.data.checks.shapes import Shapes
from raydet.data.records import Records
from raydet.data.requirements import DataRequirements
from raydet.tasks import RotatedBoxTask, ShapeTask, shape_tasks
from raydet.utils import paths

# Rounding and 1-based coordinates overshoot by up to a pixel. That is left alone, so published scores are met.
_OVERSHOOT = 1.0
_MOST_LEFT_OUT = 1 / 5  # of a set's images, for objects that lack a shape


def file_names(records: Records, indices: np.ndarray) -> list[str]:
    return [paths.name(records.file(index)) for index in indices]


def _report_boxes(
    problems: Problems, kind: str, name: str, message: str, records: Records, is_bad: np.ndarray, fatal: bool = False
) -> None:
    objects, pictures = records.objects, []
    for image in np.unique(objects.image[is_bad])[:MOST_PICTURES].tolist():
        boxes, bad = objects.box[records.rows(image)], is_bad[records.rows(image)]
        pictures.append([Shown(records.file(image), boxes[~bad].tolist(), boxes[bad].tolist())])
    problems.add(kind, name, message, file_names(records, objects.image[is_bad]), fatal, pictures)


def mend_boxes(records: Records, name: str, problems: Problems) -> Records:
    """Turns boxes with swapped corners round, drops repeated ones, and refuses boxes that are shares of the image."""
    objects = records.objects
    if (swapped := (objects.box[:, 2:] < 0).any(1)).any():
        box = np.concatenate([objects.box[:, :2] + objects.box[:, 2:].clip(max=0), abs(objects.box[:, 2:])], 1)
        records = replace(records, objects=(objects := replace(objects, box=box)))
        message = "{n} [box has its|boxes have their] corners swapped, and [is|are] turned round"
        _report_boxes(problems, "swapped_corners", name, message, records, swapped)
    sized = (objects.box[:, 2:] > 0).all(1)
    shares = sized & (objects.box <= 1).all(1) & (objects.box[:, 2:] < 1).any(1)
    message = "{n} [box is|boxes are] under one pixel, so [its|their] numbers are shares of the image. Write pixels"
    _report_boxes(problems, "relative_box", name, message, records, shares, bool(shares.sum() > sized.sum() / 2))
    repeated = _repeated(records)
    message = "{n} [box is a duplicate|boxes are duplicates] of another in the same image, and [is|are] dropped"
    _report_boxes(problems, "duplicate_box", name, message, records, repeated)
    return records.keep_objects(~repeated)


def _repeated(records: Records) -> np.ndarray:
    """For each object, whether an earlier one has its image, class, box and shapes."""
    objects = records.objects
    # A hash finds the few rows that are worth comparing.
    hashes = objects.image.astype(np.uint64)
    for column in (*np.ascontiguousarray(objects.box).view(np.uint64).T, objects.label.astype(np.uint64)):
        hashes = (hashes ^ (hashes >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15) + column
    ordered = np.sort(hashes)
    repeated, seen = np.zeros(len(hashes), bool), set()
    for row in np.flatnonzero(
        np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]) & (objects.label >= 0)
    ).tolist():
        own = objects.extra.fields(row)
        shapes = repr([own.get(key) or None for key in (*(task.key for task in shape_tasks()), "center_cam")])
        key = (objects.image[row], objects.label[row], objects.crowd[row], objects.box[row].tobytes(), shapes)
        repeated[row] = key in seen
        seen.add(key)
    return repeated


def clean_boxes(records: Records, name: str, problems: Problems) -> Records:
    objects = records.objects
    limits = records.images.size[objects.image][:, ::-1].astype(float)
    limits[limits == 0] = np.inf
    with np.errstate(invalid="ignore", over="ignore"):
        start, end = objects.box[:, :2], objects.box[:, :2] + objects.box[:, 2:]
        overshoots = ((start < -_OVERSHOOT) | (end > limits + _OVERSHOOT)).any(1)
        inside = np.concatenate([start.clip(0, limits), end.clip(0, limits) - start.clip(0, limits)], 1)
    usable = (inside[:, 2:] > 0).all(1) & np.isfinite(objects.box).all(1)
    message = "{n} [box has|boxes have] no area in the image and [is|are] dropped"
    _report_boxes(problems, "empty_box", name, message, records, ~usable & (objects.label >= 0))
    message = "{n} [box runs|boxes run] past the image's edge and [is|are] clipped"
    is_cut = overshoots & usable
    if records.is_rotated:  # a rotated box stays whole, and only the upright one around it is clipped
        is_cut[is_cut] = [
            RotatedBoxTask.key not in objects.extra.fields(row) for row in np.flatnonzero(is_cut).tolist()
        ]
    _report_boxes(problems, "clipped_box", name, message, records, is_cut)
    if overshoots.any():
        records = replace(records, objects=replace(objects, box=np.where(overshoots[:, None], inside, objects.box)))
    return records.keep_objects(usable)


def drop_untrainable_images(
    records: Records, name: str, needs: DataRequirements, shapes: Shapes, is_background: np.ndarray, problems: Problems
) -> Records:
    """`is_background` says which images show no object of the job's classes, by their annotations."""
    has_objects, keep = records.has_objects(), np.ones(len(records), bool)
    is_spared = is_background & needs.keeps_background
    reasons = []
    if needs.filter_empty:
        way_on = " To train on [it|them] as background, set data.background_images: auto"
        reasons.append(("no objects", is_background, f". The config filters empty images.{way_on}"))
        reasons.append(("only crowds or objects that were dropped", ~has_objects, ""))
    for reason, unfit, more in (*reasons, *shapes.unfit):
        dropped = unfit & keep & ~is_spared
        keep &= ~dropped
        message = f"{{n}} [image has|images have] {reason} and [is|are] left out of training, leaving {keep.sum():,}"
        files = file_names(records, np.flatnonzero(dropped))
        problems.add("empty_image", name, message + more, files, fatal=not keep.any())
    for task in needs.required_shapes:
        keep[_images_without_shapes(records, name, task, shapes.lacks[task], problems)] = False
    is_in_doubt = any(problem.kind == label_files.KIND and problem.severity == "error" for problem in problems)
    if not records.label_map_keys and not is_in_doubt:
        _report_background(records, name, is_background & keep, problems)
    return records.take(np.flatnonzero(keep))


def _report_background(records: Records, name: str, is_background: np.ndarray, problems: Problems) -> None:
    classes = " for the classes that this set labels" if records.has_unlabelled else ""
    fix = "remove the set" if is_background.all() else "see data.background_images"
    message = (
        f"{{n}} [image has|images have] no objects, and [is|are] trained on as background{classes}.\n"
        f"If [it has|they have] not been labelled yet, {fix}"
    )
    problems.add("background_image", name, message, file_names(records, np.flatnonzero(is_background)))


def _images_without_shapes(
    records: Records, name: str, task: ShapeTask, lacks: np.ndarray, problems: Problems
) -> list[int]:
    """Those to leave out of training, as one of their objects has only a box. Too many of them are an error."""
    lacking = np.unique(records.objects.image[lacks])
    files = file_names(records, lacking)
    kind = task.problem_kind("image_without")
    cause = f"{{n}} [image has|images have] an object with no {task.noun}, which this model or mapper cannot skip. "
    if len(lacking) > max(_MOST_LEFT_OUT * len(records), 1) or len(lacking) == len(records):
        fix = f"Give those objects a {task.noun}, or use {task.lenient_model} with raydet's mapper"
        problems.add(kind, name, cause + fix, files, fatal=True)
        return []
    problems.add(kind, name, cause + "[It is|They are] left out of training", files)
    return list(lacking)
