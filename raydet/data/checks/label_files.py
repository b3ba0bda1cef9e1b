"""An image with no label file may show no object, or nobody may have labelled it yet. Only the job can tell."""

import os
from collections import Counter

import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.sets import LabelledSet
from raydet.utils import paths
from raydet.utils.errors import InputError

KIND = "unlabelled_images"
_FEW, _USUAL_SHARE = 3, 1 / 3  # up to so many, or such a share of a set and of each of its folders, are background


def without_unlabelled_images(item: LabelledSet, background_images: str | None, problems: Problems) -> LabelledSet:
    """`background_images` is the job's. Images that are not labelled yet can be neither trained on nor scored."""
    bare, files = item.annotations.without_label_file, item.records.files()
    if not bare or background_images == "keep":
        return item
    in_folder, bare_in_folder = (Counter(map(os.path.dirname, listed)) for listed in (files, bare))
    counts = [(len(bare), len(files)), *((count, in_folder[folder]) for folder, count in bare_in_folder.items())]
    if background_images != "checked" and all(count <= max(_FEW, _USUAL_SHARE * total) for count, total in counts):
        return item
    names = list(map(paths.name, bare))
    if background_images is None:
        message = (
            f"{{n}} of {len(files):,} images have no label file, which is too many to take for background. If they "
            "are not labelled yet, set `data.background_images: checked`. If they show no object, set it to `keep`"
        )
        problems.add(KIND, item.origin, message, names, fatal=True)
        return item
    if len(bare) == len(files):
        raise InputError(f"{item.origin} has no image with a label file. Label some, or remove it from the job.")
    problems.add(KIND, item.origin, "{n} [image is|images are] not labelled yet, and left out", names)
    unwanted = set(bare)
    return item.take(np.array([file not in unwanted for file in files]))
