"""YOLO's label files: boxes, polygons, oriented boxes and poses, as shares of the image."""

import csv
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from raydet.data import marks
from raydet.data.checks.problems import Problems
from raydet.data.images.headers import read_headers
from raydet.data.images.reading import IMAGE_SUFFIXES
from raydet.data.readers import dota_layout, yolo_layout
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.documents import reading
from raydet.data.records import RecordsBuilder
from raydet.job.schema import Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError

# Labels are shares of the image. A missing image gets this size, so that `check` can still count its boxes.
_NOMINAL_SIZE = (1000, 1000)


def read(dataset: Dataset, source: str) -> Annotations:
    path, problems = str(dataset.path), Problems()
    if paths.is_folder(path) and not (path := yolo_layout.description_in(path) or ""):
        raise InputError(f"{dataset.path} has no data.yaml, obj.data or classes.txt. Give that file's path.")
    description, split = yolo_layout.describe(path), dataset.split or "train"
    names, (pose, metadata) = yolo_layout.class_names(description, path), _pose(description, path)
    listed = yolo_layout.images_of(description, split, path)
    files = yolo_layout.in_folder(listed, dataset.images, path, split) if dataset.images else listed
    builder, outlines = RecordsBuilder(names), []
    with ThreadPoolExecutor(8) as pool:
        label_files = list(pool.map(yolo_layout.label_file, listed))
    as_a_model_wrote = _model_labelled_files(paths.parent(path))
    model_labelled = []
    for file, label_file, header in zip(files, label_files, read_headers(files), strict=True):
        height, width = header.size if header else _NOMINAL_SIZE  # the checks of the images report it
        text = paths.read_text(label_file) if label_file else ""
        mark = {}
        if label_file in as_a_model_wrote and as_a_model_wrote[label_file] == marks.checksum_of_rows(text):
            mark = {marks.MODEL_LABELLED: True}
            model_labelled.append(file)
        builder.add_image(file, height, width, source, {"image_id": paths.stem(file)} | mark)
        for label, numbers in _rows(text, str(label_file), len(names), pose):
            if pose or len(numbers) == 4:
                centre, sides = numbers[:4].reshape(2, 2) * (width, height)
                extra = {"keypoints": _keypoints(numbers[4:].reshape(pose), width, height)} if pose else {}
                builder.add_object([*(centre - sides / 2), *sides], label, extra=extra | mark)
            else:
                points = numbers.reshape(-1, 2) * (width, height)
                outlines.append((paths.name(file), points))
                box = [*points.min(0), *np.ptp(points, axis=0)]
                builder.add_object(box, label, extra={"segmentation": [points.ravel().tolist()]} | mark)
    is_oriented = all(_is_rectangle(points) for _, points in outlines)
    lengths = {len(points) for _, points in outlines}
    if not is_oriented and len(lengths) == 1 and len(outlines) > 2:
        message = (
            f"all {{n}} polygons have {lengths.pop()} points. If they are poses, add `kpt_shape` to the description"
        )
        problems.add("possible_poses", path, message, [name for name, _ in outlines])
    _report_unmatched(listed, label_files, path, f"{path} ({split})", problems)
    return Annotations(
        builder.build(),
        class_ids=tuple(range(len(names))),
        metadata=metadata,
        keypoint_names=_keypoint_names(description, names) if pose else (),
        without_label_file=tuple(file for file, label_file in zip(files, label_files, strict=True) if not label_file),
        model_labelled=tuple(model_labelled),
        rotated=tuple(name for name, _ in outlines if is_oriented),
        problems=problems,
    )


def _model_labelled_files(folder: str) -> dict[str | None, int]:
    """The checksum of each label file that a model wrote. One that has changed since is a person's."""
    if not paths.is_file(file := paths.join(folder, marks.YOLO_MARKS)):
        return {}
    text = paths.read_input(file, paths.MAX_ANNOTATION_BYTES).decode("utf-8-sig", errors="surrogateescape")
    try:
        return {paths.join(folder, row["file"]): int(row["crc32"]) for row in csv.DictReader(text.splitlines())}
    except (KeyError, TypeError, ValueError, csv.Error):
        raise InputError(
            f"{file} is damaged. Restore it, or remove it if people have checked all the labels."
        ) from None


def _pose(description: dict[str, Any], path: str) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The number of keypoints and of values for each, and what detectron2 must know to mirror them."""
    if "kpt_shape" not in description:
        return (), {}
    with reading(f"{path}: `kpt_shape`, `kpt_names` or `flip_idx`"):
        count, values = map(int, description["kpt_shape"])
        if not 0 < count < 10_000 or values not in (2, 3):
            raise ValueError("write [keypoints, 2 or 3]")
        by_class = description.get("kpt_names") or {}
        listed = by_class if isinstance(by_class, list) else next(iter(by_class.values()), [])
        names = list(map(str, listed if len(listed) == count else range(count)))
        partners = enumerate(description.get("flip_idx") or ())
        pairs = [(names[point], names[partner]) for point, partner in partners if point < partner]
    # A `flip_idx` that swaps nothing says nothing: it is what exporters write when they have not been told.
    return (count, values), {"keypoint_names": names} | ({"keypoint_flip_map": pairs} if pairs else {})


def _keypoint_names(description: dict[str, Any], classes: list[str]) -> tuple[tuple[str, ...], ...]:
    """For each class, where `kpt_names` lists them by its number or its name."""
    stated = description.get("kpt_names")
    by_class = {str(key): names for key, names in stated.items()} if isinstance(stated, dict) else {}
    return tuple(
        tuple(map(str, by_class.get(str(label)) or by_class.get(name) or ())) for label, name in enumerate(classes)
    )


def _keypoints(points: np.ndarray, width: int, height: int) -> list[float]:
    """As in a COCO file, which counts from the centre of the first pixel."""
    visible = points[:, 2] if points.shape[1] == 3 else 2.0 * (points > 0).any(1)
    return list(np.column_stack([points[:, :2] * (width, height) - 0.5, visible]).ravel().tolist())


def _is_rectangle(points: np.ndarray) -> bool:
    """Its diagonals are equally long, and halve each other."""
    if len(points) != 4:
        return False
    lengths = np.linalg.norm(points[:2] - points[2:], axis=1)
    return bool(
        abs(lengths[0] - lengths[1]) + abs(points[::2].sum(0) - points[1::2].sum(0)).sum() < 0.05 * lengths[0] + 1
    )


def _rows(text: str, file: str, class_count: int, pose: tuple[int, ...]) -> Iterator[tuple[int, np.ndarray]]:
    """Each line's class and numbers."""
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        place = f"{file}, line {number}"
        try:
            label, *values = map(float, line.split())
        except ValueError:
            raise InputError(f"{place}: expected numbers with spaces between them, not {line!r:.60}.") from None
        if pose and (len(values) != 4 + pose[0] * pose[1] or not np.isfinite(values).all()):
            raise InputError(f"{place}: expected a class, a box and the {pose[0]} keypoints of `kpt_shape`.")
        if (
            not pose
            and len(values) > 6
            and len(values) % 3 == 1
            and set(values[6::3]) <= {0, 1, 2}
            and (len(values) % 2 or 2 in values)
        ):
            raise InputError(f"{place} is a pose. Add `kpt_shape: [{len(values) // 3 - 1}, 3]` to the description.")
        if not pose and (len(values) < 4 or len(values) % 2):
            raise InputError(f"{place}: expected a class and then `x y width height` or a polygon, with no score.")
        if not (label.is_integer() and 0 <= label < class_count):
            raise InputError(f"{place}: class {label:g} is not among the {class_count} names. Add it to `names`.")
        shares = values[:4] if pose else values
        if len(shares) == 8:  # the corners of a long rotated box may be far outside the image, but its centre is not
            shares = [sum(shares[::2]) / 4, sum(shares[1::2]) / 4]
        if not all(-0.5 <= share <= 1.5 for share in shares):
            raise InputError(f"{place}: coordinates must be shares of the image, from 0 to 1. Divide by its size.")
        yield int(label), np.array(values)


def _report_unmatched(
    images: list[str], label_files: list[str | None], path: str, name: str, problems: Problems
) -> None:
    """Images without a label file, label files whose image is passed over, and label files that serve two images."""
    if bare := [image for image, file in zip(images, label_files, strict=True) if not file]:
        expected = paths.parent(yolo_layout.label_places(bare[0])[0])
        message = f"{len(bare):,} of {len(images):,} images have no label file in {expected}"
        elsewhere = _found_elsewhere(bare[0], paths.parent(path)) if len(bare) == len(images) else None
        if elsewhere and dota_layout.holds_labels(elsewhere):
            message += f". {elsewhere} is in DOTA's format: set `path` to it, and `format` to dota"
        elif elsewhere:
            message += f". They are in {elsewhere}: rename that folder"
        problems.add_text("no_label_file", name, message, list(map(paths.name, bare)), fatal=bool(elsewhere))
    used, passed_over, orphans = set(label_files), [], []
    for folder in dict.fromkeys(map(paths.parent, images)):
        others = {paths.stem(own): own for own in paths.listing(folder) if paths.suffix(own) != ".txt"}
        for place in dict.fromkeys(map(paths.parent, yolo_layout.label_places(paths.join(folder, "any")))):
            for own in paths.listing(place):
                if own.endswith(".txt") and paths.join(place, own) not in used and not paths.is_hidden(own):
                    if image := others.get(paths.stem(own)):
                        passed_over += [image] * (paths.suffix(image) not in IMAGE_SUFFIXES)
                    elif place != folder and own not in yolo_layout.NAME_LISTS and paths.is_folder(folder):
                        orphans.append(own)
    message = "{n} labelled [image has|images have] a suffix that is not read, and [is|are] left out. Convert [it|them]"
    problems.add("skipped_image", name, message, passed_over)
    first: dict[str, str] = {}
    twins = [
        f"{first[file]} or {image}"
        for image, file in zip(images, label_files, strict=True)
        if file and first.setdefault(file, image) != image
    ]
    yolo_layout.report_unpaired(name, orphans, twins, problems)


def _found_elsewhere(image: str, root: str) -> str | None:
    """A folder below `root` that has a label file of the image's name, and that no other images use."""
    files = paths.visible_files(root)
    namesakes = [paths.join(root, file) for file in files if paths.stem(file) == paths.stem(image)]
    claimed = {
        place for file in namesakes if paths.suffix(file) in IMAGE_SUFFIXES for place in yolo_layout.label_places(file)
    }
    return next((paths.parent(file) for file in namesakes if file.endswith(".txt") and file not in claimed), None)
