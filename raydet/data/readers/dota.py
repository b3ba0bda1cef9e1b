"""DOTA's label files: one for each image, with a row of four corners in pixels, a class and a flag for each object."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.readers import dota_layout, shapes, yolo_layout
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.drawn import DrawnObjects
from raydet.job.schema import Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError

_HEADER = re.compile(r"\s*(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
_ROW = "`x1 y1 x2 y2 x3 y3 x4 y4 class difficult`"
# DOTA's tool for cutting images into tiles gives 2 to an object that is mostly cut off, and scores it as difficult.
_IS_DIFFICULT = {"0": False, "1": True, "2": True}


def read(dataset: Dataset, source: str) -> Annotations:
    """The four corners are kept as the object's mask, and its box is the upright one around them."""
    folder = dota_layout.label_folder(str(dataset.path), dataset.split)
    images = dota_layout.images_of(folder, dataset.images)
    if not images:
        raise InputError(f"{folder} has no images in a folder `images` beside it. Set this dataset's `images`.")
    label_files = {paths.stem(file): file for file in dota_layout.label_files(folder)}
    labelled = [image for image in images if paths.stem(image) in label_files]
    with ThreadPoolExecutor(8) as pool:
        contents = pool.map(paths.read_text, [label_files[paths.stem(image)] for image in labelled])
        texts = dict(zip(labelled, contents, strict=True))

    drawn = DrawnObjects(dataset, source)
    for image in images:
        file = label_files.get(paths.stem(image), folder)
        drawn.add_image(image, None, None, file, {"image_id": paths.stem(image)})
        for corners, name, is_difficult in _rows(texts.get(image, ""), file):
            drawn.note_rotated()
            drawn.add_parts(name, [corners], difficult=is_difficult)
    _report_unmatched(images, label_files, folder, drawn.problems)
    return replace(drawn.build(), without_label_file=tuple(image for image in images if image not in texts))


def _rows(text: str, file: str) -> Iterator[tuple[np.ndarray, str, bool]]:
    """Each object's corners, its class, and whether it is difficult."""
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip() or _HEADER.match(line):
            continue
        place, words = f"{file}, line {number}", line.split()
        try:
            corners = np.reshape(shapes.numbers(*words[:8]), (4, 2))
        except ValueError:
            raise InputError(
                f"{place}: {line!r:.60} does not begin with eight numbers. Write {_ROW}, with spaces between them."
            ) from None
        yield corners, *_class_and_flag(words[8:], place)


def _class_and_flag(words: list[str], place: str) -> tuple[str, bool]:
    """From what follows the corners. The flag may be left out, and a class's name may have spaces."""
    flag = "0"
    if len(words) > 1 and _is_number(words[-1]):
        *words, flag = words
    if not words:
        raise InputError(f"{place} has no class after its corners. Write {_ROW}.")
    # A class may be a whole number. Any other number there is a further coordinate, or a score.
    if _is_number(words[0]) and (len(words) > 1 or not words[0].isdecimal()):
        raise InputError(f"{place} has the number {words[0]} where its class belongs. Write {_ROW}, in pixels.")
    if flag not in _IS_DIFFICULT:
        raise InputError(f"{place} ends with {flag}. After the class, write 1 for a difficult object, or else 0.")
    return " ".join(words), _IS_DIFFICULT[flag]


def _is_number(word: str) -> bool:
    try:
        return math.isfinite(float(word))
    except ValueError:
        return False


def _report_unmatched(images: list[str], label_files: dict[str, str], folder: str, problems: Problems) -> None:
    """Images without a label file, label files without an image, and label files that could be for two images."""
    by_stem = defaultdict(list)
    for image in images:
        by_stem[paths.stem(image)].append(image)
    bare = [paths.name(image) for image in images if paths.stem(image) not in label_files]
    problems.add("no_label_file", folder, f"{{n}} of {len(images):,} images have no label file", bare)
    orphans = [paths.name(file) for stem, file in label_files.items() if stem not in by_stem]
    namesakes = [" or ".join(own) for stem, own in by_stem.items() if len(own) > 1 and stem in label_files]
    yolo_layout.report_unpaired(folder, orphans, namesakes, problems)
