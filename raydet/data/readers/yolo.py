"""YOLO labels, described by Ultralytics' `data.yaml` or by Darknet's `obj.data`."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from raydet.data.images import IMAGE_SUFFIXES, upright_size
from raydet.data.readers.annotations import Annotations
from raydet.data.records import RecordsBuilder
from raydet.job.schema import Dataset
from raydet.utils import paths, yamlio
from raydet.utils.errors import InputError, suggest

# Labels are shares of the image. A missing image gets this size, so that `check` can still count its boxes.
_NOMINAL_SIZE = (1000, 1000)
_SAME_SPLIT = {"val": "valid", "valid": "val"}


def description_in(folder: str) -> str | None:
    names = [name for name in paths.listing(folder) if name in ("data.yaml", "data.yml", "dataset.yaml", "obj.data")]
    return paths.join(folder, names[0]) if names else None


def describe(path: str) -> dict[str, Any]:
    text = paths.read_text(path)
    if paths.suffix(path) == ".data":
        pairs = (line.partition("=") for line in text.splitlines() if not line.lstrip().startswith("#"))
        return {key.strip(): value.strip() for key, equals, value in pairs if equals}
    description = yamlio.parse(text, path)
    if not isinstance(description, dict):
        raise InputError(f"{path} is not a YOLO dataset: it should hold `names` and `train`.")
    return description


def splits(description: dict[str, Any]) -> list[str]:
    return [str(key) for key, value in description.items() if value and key not in ("names", "nc", "classes", "path")]


def has_split(path: str, split: str) -> bool:
    """Exports often name a folder that they do not hold."""
    description = describe(path)
    entries = description[split] if isinstance(description[split], list) else [description[split]]
    options = (option for entry in entries for option in _candidates(str(entry), _bases(description, path)))
    return any(paths.is_file(option) or paths.is_folder(option) for option in options)


def _bases(description: dict[str, Any], path: str) -> list[str]:
    return [paths.join(paths.parent(path), str(description.get("path") or ".")), paths.parent(path)]


def read(dataset: Dataset, source: str) -> Annotations:
    path = str(dataset.path)
    if paths.is_folder(path) and not (path := description_in(path) or ""):
        raise InputError(f"{dataset.path} has no data.yaml or obj.data. Give that file's path.")
    description = describe(path)
    names = _class_names(description, path)
    split = dataset.split or "train"
    entries = description.get(split) or description.get(_SAME_SPLIT.get(split, ""))
    if not entries:
        raise InputError(f"{path} has no split '{split}'. {suggest(split, splits(description))}")
    bases = _bases(description, path)
    listed = [
        image
        for entry in (entries if isinstance(entries, list) else [entries])
        for image in _images_in(_find(str(entry), bases, path), bases)
    ]
    files = [paths.join(dataset.images, paths.name(image)) for image in listed] if dataset.images else listed

    builder = RecordsBuilder(names)
    with ThreadPoolExecutor(8) as pool:
        for image, file, (height, width) in zip(listed, files, pool.map(_size, files), strict=True):
            builder.add_image(file, height, width, source, {"image_id": paths.stem(file)})
            for label, numbers in _labels(_label_file(image), len(names)):
                points = numbers.reshape(-1, 2) * (width, height)
                if len(points) == 2:
                    builder.add_object([*(points[0] - points[1] / 2), *points[1]], label)
                else:
                    box = [*points.min(0), *np.ptp(points, axis=0)]
                    builder.add_object(box, label, extra={"segmentation": [points.ravel().tolist()]})
    if "kpt_shape" in description:
        raise InputError(f"{path} describes poses, which are read from COCO files only. Export as COCO keypoints.")
    return Annotations(builder.build(), class_ids=tuple(range(len(names))))


def _size(file: str) -> tuple[int, int]:
    return upright_size(file) if paths.is_file(file) else _NOMINAL_SIZE


def _class_names(description: dict[str, Any], path: str) -> list[str]:
    names = description.get("names")
    if isinstance(names, str):
        lines = paths.read_text(_find(names, [paths.parent(path)], path)).splitlines()
        names = [line.strip() for line in lines if line.strip()]
    elif isinstance(names, dict):
        by_number = {str(number): name for number, name in names.items()}
        names = [by_number.get(str(number)) for number in range(len(names))]
    if not isinstance(names, list) or not names or None in names:
        raise InputError(f"{path}: `names` must list the classes, numbered from 0 without gaps.")
    stated = description.get("nc", description.get("classes", len(names)))
    if str(stated) != str(len(names)):
        raise InputError(f"{path} says that there are {stated} classes but names {len(names)}. Make them agree.")
    return [str(name) for name in names]


def _candidates(entry: str, bases: list[str]) -> Iterator[str]:
    """Exports write paths from where they were made (`../train`, `data/train.txt`), so leading folders may go."""
    entry = entry.strip().replace("\\", "/")
    parts = entry.split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    # The bare `images` that is left of `../valid/images` could be any split's.
    tails = [tail for tail in tails if tail and (tail == entry or tail.rstrip("/") != "images")]
    for tail in tails:
        renamed = "/".join(_SAME_SPLIT.get(part, part) for part in tail.split("/"))
        yield from (paths.join(base, spelling) for spelling in dict.fromkeys([tail, renamed]) for base in bases)


def _find(entry: str, bases: list[str], path: str) -> str:
    for candidate in _candidates(entry, bases):
        if paths.is_file(candidate) or paths.is_folder(candidate):
            return candidate
    raise InputError(f"{path} names '{entry}', which is not there. Correct the path.")


def _images_in(place: str, bases: list[str]) -> list[str]:
    if paths.is_folder(place):
        names = [name for name in paths.listing(place, recursive=True) if not paths.name(name).startswith(".")]
        return [paths.join(place, name) for name in names if paths.suffix(name) in IMAGE_SUFFIXES]
    images = []
    for line in filter(str.strip, paths.read_text(place, paths.MAX_ANNOTATION_BYTES).splitlines()):
        options = list(_candidates(line, [paths.parent(place), *bases])) or [place]
        found = (option for option in options if paths.is_file(option) or paths.is_file(_label_file(option)))
        images.append(next(found, options[0]))
    return images


def _label_file(image: str) -> str:
    beside = paths.join(paths.parent(image), paths.stem(image) + ".txt")
    apart = re.sub(r"(.*)/images/", r"\1/labels/", beside)
    return apart if paths.is_file(apart) else beside


def _labels(file: str, class_count: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each line's class and numbers. An image without a label file has no objects."""
    for number, line in enumerate(paths.read_text(file).splitlines() if paths.is_file(file) else [], 1):
        if not line.strip():
            continue
        place = f"{file}, line {number}"
        try:
            label, *values = map(float, line.split())
        except ValueError:
            raise InputError(f"{place}: expected numbers with spaces between them, not {line!r:.60}.") from None
        if len(values) < 4 or len(values) % 2:
            raise InputError(f"{place}: expected a class and then `x y width height` or a polygon, with no score.")
        if not (label.is_integer() and 0 <= label < class_count):
            raise InputError(f"{place}: class {label:g} is not among the {class_count} names. Add it to `names`.")
        if not all(-0.5 <= value <= 1.5 for value in values):
            raise InputError(f"{place}: coordinates must be shares of the image, from 0 to 1. Divide by its size.")
        yield int(label), np.array(values)
