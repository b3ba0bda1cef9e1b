"""Checks one dataset against its images, and mends or drops what cannot be trained on, saying so."""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from raydet.data import images
from raydet.data.needs import Needs
from raydet.data.problems import Problems
from raydet.data.records import Records
from raydet.utils import paths
from raydet.utils.errors import InputError

# Training looks at the headers of this many images of each set; `raydet check` decodes them all.
QUICK_HEADERS, QUICK_REMOTE_HEADERS = 2000, 32
# Rounding and 1-based coordinates overshoot by up to a pixel. That is left alone, so published scores are met.
_OVERSHOOT = 1.0


def file_names(records: Records, indices: np.ndarray) -> list[str]:
    return [paths.name(records.file(index)) for index in indices]


def check_images(records: Records, name: str, problems: Problems, thorough: bool) -> Records:
    """Reports missing, unreadable and wrongly sized images, and fills in the sizes that were not recorded."""
    files = [records.file(index) for index in range(len(records))]
    present = _present(files)
    missing = [file for file, found in zip(files, present, strict=True) if not found]
    problems.add(
        "missing_image",
        name,
        "{n} [image is|images are] missing. Set `images` to the right folder",
        missing,
        fatal=True,
    )

    sizes = records.images.size.copy()
    budget = len(files) if thorough else QUICK_REMOTE_HEADERS if paths.is_remote(files[0]) else QUICK_HEADERS
    chosen = ~sizes.all(1)
    chosen[np.linspace(0, len(files) - 1, min(budget, len(files))).round().astype(int)] = True
    indices = np.flatnonzero(chosen & present).tolist()

    def inspect(index: int) -> tuple[int, int] | InputError:
        try:
            return images.read_image(files[index]).size[::-1] if thorough else images.upright_size(files[index])
        except InputError as error:
            return error

    unreadable, mismatched = [], []
    with ThreadPoolExecutor(8) as pool:
        spread = pool.map if thorough or paths.is_remote(files[0]) else map
        for index, found in zip(indices, spread(inspect, indices), strict=True):
            if isinstance(found, InputError):
                unreadable.append(str(found))
            elif not sizes[index].all():
                sizes[index] = found
            elif found != (recorded := tuple(sizes[index].tolist())):
                mismatched.append(images.size_mismatch(files[index], found, recorded))
    problems.add("unreadable_image", name, "{n} [image|images] cannot be read", unreadable, fatal=True)
    fix = "{n} [image differs from its|images differ from their] recorded size. Correct the annotations or the images"
    problems.add("size_mismatch", name, fix, mismatched, fatal=True)
    return replace(records, images=replace(records.images, size=sizes))


def _present(files: list[str]) -> np.ndarray:
    """Lists each folder once, which on network storage is far quicker than asking for each file."""
    by_folder = defaultdict(list)
    for index, file in enumerate(files):
        folder, name = (paths.parent(file), paths.name(file)) if paths.is_remote(file) else os.path.split(file)
        by_folder[folder].append((index, name))
    present = np.zeros(len(files), bool)
    for folder, entries in by_folder.items():
        names = set(paths.listing(folder))
        for index, name in entries:
            # A file system that ignores case has files that its listing spells differently.
            present[index] = name in names or (not paths.is_remote(folder) and os.path.isfile(files[index]))
    return present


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


def drop_untrainable_images(records: Records, name: str, needs: Needs, shapes: Shapes, problems: Problems) -> Records:
    keep = np.ones(len(records), bool)
    reasons = []
    if needs.filter_empty:
        reasons.append(("no objects", ~records.has_objects()))
    if shapes.visible_keypoints is not None:
        reasons.append((f"under {needs.min_keypoints} keypoints", shapes.visible_keypoints < needs.min_keypoints))
    for reason, unfit in reasons:
        files = file_names(records, np.flatnonzero(unfit & keep))
        keep &= ~unfit
        message = f"{{n}} [image has|images have] {reason} and [is|are] left out of training, leaving {keep.sum():,}"
        problems.add("empty_image", name, message, files, fatal=not keep.any())
    return records.take(np.flatnonzero(keep))
