"""Checks one dataset against its images, and mends or drops what cannot be trained on, saying so."""

from dataclasses import dataclass, replace

import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.needs import Needs
from raydet.data.records import Records
from raydet.utils import paths
from raydet.utils.errors import InputError

# Rounding and 1-based coordinates overshoot by up to a pixel. That is left alone, so published scores are met.
_OVERSHOOT = 1.0


def file_names(records: Records, indices: np.ndarray) -> list[str]:
    return [paths.name(records.file(index)) for index in indices]


def mend_boxes(records: Records, name: str, problems: Problems) -> Records:
    """Turns boxes with swapped corners round, drops repeated ones, and refuses boxes that are shares of the image."""
    objects = records.objects
    if (swapped := (objects.box[:, 2:] < 0).any(1)).any():
        box = np.concatenate([objects.box[:, :2] + objects.box[:, 2:].clip(max=0), abs(objects.box[:, 2:])], 1)
        records = replace(records, objects=(objects := replace(objects, box=box)))
        message = "{n} [box has its|boxes have their] corners swapped, and [is|are] turned round"
        problems.add("swapped_corners", name, message, file_names(records, objects.image[swapped]))
    sized = (objects.box[:, 2:] > 0).all(1)
    shares = sized & (objects.box <= 1).all(1) & (objects.box[:, 2:] < 1).any(1)
    message = "{n} [box is|boxes are] under one pixel, so [its|their] numbers are shares of the image. Write pixels"
    problems.add(
        "relative_box", name, message, file_names(records, objects.image[shares]), bool(shares.sum() > sized.sum() / 2)
    )
    repeated = _repeated(records)
    message = "{n} [box is a duplicate|boxes are duplicates] of another in the same image, and [is|are] dropped"
    problems.add("duplicate_box", name, message, file_names(records, objects.image[repeated]))
    return records.keep_objects(~repeated)


def _repeated(records: Records) -> np.ndarray:
    """For each object, whether an earlier one has its image, class, box, mask and keypoints."""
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
        shapes = repr([own.get(key) or None for key in ("segmentation", "keypoints", "center_cam")])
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
    dropped = file_names(records, objects.image[~usable & (objects.label >= 0)])
    problems.add("empty_box", name, "{n} [box has|boxes have] no area in the image and [is|are] dropped", dropped)
    clipped = file_names(records, objects.image[overshoots & usable])
    problems.add("clipped_box", name, "{n} [box runs|boxes run] past the image's edge and [is|are] clipped", clipped)
    if overshoots.any():
        records = replace(records, objects=replace(objects, box=np.where(overshoots[:, None], inside, objects.box)))
    return records.keep_objects(usable)


@dataclass(frozen=True)
class Shapes:
    """What a pass over the masks and keypoints of a set found."""

    has_rle: bool = False
    keypoint_count: int = 0
    visible_keypoints: np.ndarray | None = None  # for each image


def clean_shapes(records: Records, name: str, needs: Needs, problems: Problems) -> tuple[Records, Shapes]:
    """Drops the objects that lack the mask or the keypoints that the model trains on."""
    if not needs.masks and not needs.keypoints:
        return records, Shapes()
    objects = records.objects
    exempt = objects.crowd | (objects.label < 0)
    has_mask, has_rle = np.zeros(len(exempt), bool), False
    lengths, visible = np.zeros(len(exempt), int), np.zeros(len(exempt), int)
    for row in range(len(exempt)):
        try:
            annotation = records.annotation(row)
            mask = annotation.get("segmentation")
            if isinstance(mask, dict) and needs.masks:
                mask["counts"]
                if list(mask["size"]) != (size := records.images.size[objects.image[row]].tolist()):
                    raise ValueError(f"its size is {mask['size']} and the image's is {size}")
                has_rle |= not exempt[row]
        except (ValueError, TypeError, KeyError) as error:
            file = records.file(objects.image[row])
            raise InputError(f"{name}: a mask or keypoint list of {file} is malformed ({error}). Correct it.") from None
        points = annotation.get("keypoints", ())
        has_mask[row] = mask is not None
        if points is not None and len(points):
            lengths[row], visible[row] = len(points), np.count_nonzero(points[2::3])

    keep = np.ones(len(exempt), bool)
    wanted = [("mask", needs.masks, has_mask), ("keypoints", needs.keypoints, (lengths == lengths.max(initial=3)))]
    for shape, needed, has_it in wanted:
        lacking = ~has_it & ~exempt & needed
        files = file_names(records, objects.image[lacking])
        if lacking.any() and not has_it.any():
            message = f"the model needs {shape} labels, and no object has any. Use a model for boxes"
            problems.add(f"no_{shape}", name, message, files, fatal=True)
        else:
            problems.add(
                f"no_{shape}", name, f"{{n}} [object has|objects have] no usable {shape} and [is|are] dropped", files
            )
            keep &= ~lacking
    per_image = np.bincount(objects.image[keep], visible[keep], len(records)) if needs.keypoints else None
    return records.keep_objects(keep), Shapes(has_rle, int(lengths.max(initial=0)) // 3, per_image)


def drop_untrainable_images(
    records: Records, name: str, needs: Needs, shapes: Shapes, is_background: np.ndarray, problems: Problems
) -> Records:
    """`is_background` says which images show no object of the job's classes, by their annotations."""
    has_objects, keep = records.has_objects(), np.ones(len(records), bool)
    is_spared = is_background & needs.keeps_background
    reasons = []
    if needs.filter_empty:
        way_on = " To train on [it|them] as background, set data.background_images: keep"
        reasons.append(("no objects", is_background, f". The config filters empty images.{way_on}"))
        reasons.append(("only crowds or objects that were dropped", ~has_objects, ""))
    if shapes.visible_keypoints is not None:
        reasons.append((f"under {needs.min_keypoints} keypoints", shapes.visible_keypoints < needs.min_keypoints, ""))
    for reason, unfit, more in reasons:
        dropped = unfit & keep & ~is_spared
        keep &= ~dropped
        message = f"{{n}} [image has|images have] {reason} and [is|are] left out of training, leaving {keep.sum():,}"
        files = file_names(records, np.flatnonzero(dropped))
        problems.add("empty_image", name, message + more, files, fatal=not keep.any())
    message = (
        "{n} [image has|images have] no objects, and [is|are] trained on as background. "
        "If [it has|they have] not been labelled yet, set data.background_images: drop"
    )
    problems.add("background_image", name, message, file_names(records, np.flatnonzero(is_spared)))
    return records.take(np.flatnonzero(keep))
