"""Writes YOLO's label files, in the layout that Ultralytics and CVAT share. The images are not copied."""

import csv
import io
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from raydet.data import outlines
from raydet.data.marks import YOLO_MARKS, checksum_of_rows
from raydet.data.readers import shapes
from raydet.data.writers.files import line, with_keys, write_files
from raydet.data.writers.labelled import Json, LabelledImage, LabelSet
from raydet.utils import paths, yamlio

FORMAT_VERSION = 1  # of the list of model-labelled files
_DESCRIPTION = "data.yaml"
_IMAGE_LIST = "train.txt"


def names(labels: LabelSet) -> Iterator[str]:
    """The files that `write` writes, relative to its folder."""
    yield from (_DESCRIPTION, _IMAGE_LIST, YOLO_MARKS)
    for _, _, key in with_keys(labels):
        yield _label_file(key)


def write(labels: LabelSet, folder: str) -> Json:
    """Returns the dataset entry that reads it. A class's number is its place in `labels.categories`.

    A row holds one kind of shape. So a set with keypoints gets poses, or else a set with any rotated box gets four
    corners for every object. Both leave the masks out.
    """
    has_poses = any(item.get("keypoints") for image in labels.images() for item in image.objects)
    keypoints = max(len(category.get("keypoints", ())) for category in labels.categories) if has_poses else 0
    with (
        paths.writing(paths.join(folder, _IMAGE_LIST)) as listed,
        paths.writing(paths.join(folder, YOLO_MARKS)) as marks,
    ):
        marks.write(_csv_row("file", "crc32", "version"))
        write_files(folder, _label_files(labels, keypoints, listed, marks))
    description = paths.join(folder, _DESCRIPTION)
    paths.write_bytes(description, _description(labels, keypoints))
    return {"path": description, "images": labels.root, "format": "yolo", "split": "train"}


def _label_file(key: str) -> str:
    return f"labels/train/{key}.txt"


def _label_files(labels: LabelSet, keypoints: int, listed: BinaryIO, marks: BinaryIO) -> Iterator[tuple[str, bytes]]:
    numbers = {category["id"]: number for number, category in enumerate(labels.categories)}
    is_oriented = not keypoints and labels.has_rotated_boxes()
    for image, name, key in with_keys(labels):
        content = _rows(image, numbers, keypoints, is_oriented)
        listed.write(line(f"images/train/{name}"))
        if image.is_prelabelled or image.models_objects:
            marks.write(_csv_row(_label_file(key), checksum_of_rows(content.decode()), FORMAT_VERSION))
        yield _label_file(key), content


def _rows(image: LabelledImage, numbers: dict[int | str, int], keypoints: int, is_oriented: bool) -> bytes:
    size = np.array([image.width, image.height])
    polygons: list[np.ndarray | None]
    if is_oriented:
        polygons = [shapes.rotated_corners(outlines.rotated_box_of(item)) for item in image.objects]
    else:
        polygons = [None if keypoints else outlines.one_polygon(item) for item in image.objects]
    has_masks = any(polygon is not None for polygon in polygons)
    rows = []
    for item, polygon in zip(image.objects, polygons, strict=True):
        if item.get("iscrowd") or item["category_id"] not in numbers:
            raise ValueError(f"{image.file} has a crowd or a region to ignore, which YOLO's rows cannot hold.")
        corners = shapes.corners(outlines.upright_box(item)) / size
        if has_masks:  # Ultralytics misreads a file that mixes boxes and polygons
            values = list((corners if polygon is None else polygon / size).ravel())
        else:
            values = [*corners.mean(0), *(corners[2] - corners[0])]
        if keypoints:
            values += _pose(item, keypoints, size)
        rows.append(line(" ".join([str(numbers[item["category_id"]]), *map(_number, values)])))
    return b"".join(rows)


def _pose(item: Json, count: int, size: np.ndarray) -> list[float]:
    """Filled up to the set's longest skeleton with points that are not labelled."""
    pose = np.zeros((count, 3))
    points = outlines.keypoints_of(item)[:count]
    pose[: len(points)] = points / (*size, 1)
    pose[pose[:, 2] == 0] = 0
    return list(pose.ravel())


def _number(value: float) -> str:
    return f"{value:.7f}".rstrip("0").rstrip(".")


def _description(labels: LabelSet, keypoints: int) -> bytes:
    by_number = dict(enumerate(labels.categories))
    content: Json = {
        "path": ".",
        "train": _IMAGE_LIST,
        "names": {number: own["name"] for number, own in by_number.items()},
    }
    if keypoints:
        content["kpt_shape"] = [keypoints, 3]
        content["kpt_names"] = {
            number: list(own["keypoints"]) for number, own in by_number.items() if "keypoints" in own
        }
    comments = [*labels.description.splitlines(), f"{YOLO_MARKS} lists the label files that are model-labelled."]
    return b"".join(line(f"# {comment}") for comment in comments) + yamlio.dump(content).encode()


def _csv_row(*values: object) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(values)
    return line(text.getvalue())
