"""Puts the versions of each photo in one group."""

import os
import struct
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache

import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from raydet.data.images import index
from raydet.data.images.thumbnails import read_thumbnail
from raydet.data.readers.splits import split_named
from raydet.data.twins import likeness
from raydet.data.twins.candidates import candidate_pairs
from raydet.data.twins.hashes import index_images
from raydet.utils import paths

Pair = tuple[int, int]


def find_twins(files: Iterable[str]) -> dict[str, int]:
    """A number for each file, which is the same for all versions of a photo."""
    files = list(dict.fromkeys(files))
    entries = index_images(files)
    detailed = np.flatnonzero(entries["has_detail"])
    checksums = entries["checksum"][detailed]
    distinct = detailed[np.unique(checksums, return_index=True)[1]]
    candidates = candidate_pairs(entries[distinct])
    candidates[:, :2] = distinct[candidates[:, :2]]
    pairs = [
        *_with_equal_keys(enumerate(map(_roboflow_origin, files))),
        *_with_equal_keys(zip(detailed.tolist(), checksums.tolist(), strict=True)),
        *_confirmed(candidates, files, entries["checksum"].tolist()),
    ]
    ends = np.array(pairs, np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(len(pairs), bool), (ends[0], ends[1])), shape=(len(files), len(files)))
    return dict(zip(files, connected_components(graph, directed=False)[1].tolist(), strict=True))


def _roboflow_origin(file: str) -> tuple[str, str] | None:
    """The export and the photo of `export/train/photo_jpg.rf.<id>.jpg`. Two exports may each have a `1_jpg`."""
    if ".rf." not in file or ".rf." not in paths.name(file):
        return None
    folders = os.path.dirname(file).split("/")
    splits = [depth for depth in (-1, -2) if len(folders) > 2 and split_named(folders[depth])]
    export = "/".join(folders[: splits[0]]) if splits else ""
    return export, paths.name(file).partition(".rf.")[0]


def _with_equal_keys(keyed: Iterable[tuple[int, Hashable]]) -> list[Pair]:
    first: dict[Hashable, int] = {}
    return [(first[key], image) for image, key in keyed if key is not None and first.setdefault(key, image) != image]


def _confirmed(candidates: np.ndarray, files: Sequence[str], checksums: Sequence[int]) -> list[Pair]:
    """Those that a close look finds to be one photo. The verdicts are kept by the files' content."""
    pairs, work, keys = [], [], []
    for image, other, flip in candidates.tolist():
        pairs.append((image, other))
        work.append((files[image], checksums[image], files[other], checksums[other], flip))
        keys.append(struct.pack("<QQB", *sorted([checksums[image], checksums[other]]), flip))
    verdicts = index.current().answers("verdicts", _close_look, work, keys)
    return [pair for pair, verdict in zip(pairs, verdicts, strict=True) if verdict == bytes([True])]


def _close_look(file: str, checksum: int, other: str, other_checksum: int, flip: int) -> bytes:
    return bytes([likeness.are_one_photo(_picture(file, checksum), _picture(other, other_checksum), flip)])


@lru_cache(1024)
def _picture(file: str, checksum: int) -> Image.Image:
    """The checksum tells a file that has changed from the one in the cache."""
    return read_thumbnail(file)
