"""Tells which images the weights have seen, from the rows of `Seen` alone. It needs none of the earlier pixels."""

from collections import defaultdict

import numpy as np

from raydet.data.splits import candidates
from raydet.data.splits.duplicates import ImageFiles
from raydet.data.splits.seen import Seen
from raydet.utils import paths

_MOST_COPIES = 3  # more seen images with one hash and one layout are a fixed camera's
_LEAST_LEEWAY = 0.002  # of an image's side, beyond the pixel by which each label of a resized copy may be rounded


def uses_by_content(photos: ImageFiles, seen: Seen, compares_pixels: bool) -> np.ndarray:
    """For each image, the uses of the very same file. Where bytes do not tell images apart, the name must match too."""
    found = np.zeros(len(photos), np.uint8)
    if not len(seen):
        return found
    by_content, by_name = defaultdict[int, int](int), defaultdict[tuple[int, str], int](int)
    for (checksum, uses), file in zip(seen.rows[["checksum", "uses"]].tolist(), seen.files(), strict=True):
        by_content[checksum] |= uses
        by_name[checksum, paths.name(file)] |= uses
    for image, (checksum, is_blank) in enumerate(photos.entries[["checksum", "is_blank"]].tolist()):
        if compares_pixels and not is_blank:
            found[image] = by_content[checksum]
        else:  # a weights file has no names
            found[image] = by_name[checksum, paths.name(photos.files[image])] | by_name[checksum, ""]
    found[photos.entries["checksum"] == 0] = 0  # they are missing
    return found


def uses_by_hash(photos: ImageFiles, photo_of: np.ndarray, gone: np.ndarray) -> np.ndarray:
    """For each image, the uses of the `gone` rows that it is a copy of.

    A hash alone would take a fixed camera's photos for one. So the labels must lie alike too, and the match must
    stand for one photo on both sides.
    """
    uses, gone = np.zeros(len(photos), np.uint8), gone[gone["hash"].any(1)]
    detailed = np.flatnonzero(photos.entries["has_detail"])
    if not len(gone) or not len(detailed):
        return uses
    images, rows = candidates.matching_hashes(photos.entries[detailed], gone["hash"]).T
    images = detailed[images]
    ours = layouts(photos, images)
    leeway = _LEAST_LEEWAY + np.sqrt(ours[:, :1]) / photos.entries["size"][images].min(1, keepdims=True)
    lie_alike = (abs(ours - gone["layout"][rows]) <= leeway).all(1)
    images, rows = images[lie_alike], rows[lie_alike]
    photos_of_row = np.bincount(np.unique(np.column_stack([rows, photo_of[images]]), axis=0)[:, 0], minlength=len(gone))
    is_sure = (photos_of_row[rows] == 1) & (np.bincount(images, minlength=len(photos))[images] <= _MOST_COPIES)
    np.bitwise_or.at(uses, images[is_sure], gone["uses"][rows[is_sure]])
    return uses


def layouts(photos: ImageFiles, images: np.ndarray) -> np.ndarray:
    """For each image: how many labels it has, and the sums of their distances from the middle and of their sides.

    They are shares of the image's sides, so neither resizing nor a flip changes them.
    """
    found = np.zeros((len(images), 5), np.float32)
    sizes = np.maximum(photos.entries["size"][images, ::-1], 1)
    for place, image in enumerate(images.tolist()):
        boxes = photos.boxes(image)
        starts, sides = boxes[:, :2] / sizes[place], (boxes[:, 2:] / sizes[place]).clip(max=1)
        found[place] = len(boxes), *abs(starts + sides / 2 - 0.5).sum(0), *sides.sum(0)
    return found
