"""An image with no label file may show no object, or nobody may have labelled it yet. Only the job can tell."""

import os
from collections import Counter

import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.sets import LabelledSet
from raydet.utils import paths
from raydet.utils.errors import InputError

KIND = "unlabelled_images"


def drop_images_without_label_file(item: LabelledSet, background_images: str | None, problems: Problems) -> LabelledSet:
    """Leaves them out where the job's `background_images` says so, and refuses many of which it says nothing."""
    bare = item.annotations.without_label_file
    if not bare or background_images == "keep":
        return item
    files = item.records.files()
    in_folder = Counter(map(os.path.dirname, files))
    bare_in_folder = Counter(map(os.path.dirname, bare))
    counts = [(len(bare), len(files)), *((count, in_folder[folder]) for folder, count in bare_in_folder.items())]
    if background_images != "with_label_file" and all(_are_few(*pair) for pair in counts):
        return item
    names = list(map(paths.name, bare))
    if background_images in (None, "auto"):
        message = (
            f"{{n}} of {len(files):,} images have no label file, which is too many to take for background.\nIf they "
            "are not labelled yet, set `data.background_images: with_label_file`, and `raydet label` can pre-label "
            "them later.\nIf they show no object, set it to `keep`"
        )
        problems.add(KIND, item.origin, message, names, fatal=True)
        return item
    if len(bare) == len(files):
        raise InputError(f"{item.origin} has no image with a label file. Label some, or remove it from the job.")
    problems.add(KIND, item.origin, "{n} [image is|images are] not labelled yet, and left out", names)
    unwanted = set(bare)
    return item.take(np.array([file not in unwanted for file in files]))


def _are_few(count: int, total: int) -> bool:
    """Of the images of a set or a folder: three, or a tenth, or up to twenty that are no more than a third."""
    return count <= max(3, total / 10, min(20, total / 3))
