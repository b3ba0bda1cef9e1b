"""Puts the versions of each photo in one group."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np
from more_itertools import batched
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from raydet.data.images.reading import small_grey
from raydet.data.readers.splits import split_named
from raydet.data.twins import likeness
from raydet.data.twins.candidates import candidate_pairs
from raydet.data.twins.image_index import FolderCache, folder_of, index_images
from raydet.utils import paths

Pair = tuple[int, int]


def find_twins(files: Iterable[str]) -> dict[str, int]:
    """A number for each file, which is the same for all versions of a photo."""
    files = list(dict.fromkeys(files))
    index = index_images(files)
    detailed = np.flatnonzero(index["has_detail"])
    checksums = index["checksum"][detailed]
    distinct = detailed[np.unique(checksums, return_index=True)[1]]
    candidates = candidate_pairs(index[distinct])
    candidates[:, :2] = distinct[candidates[:, :2]]
    pairs = [
        *_with_equal_keys(enumerate(map(_roboflow_origin, files))),
        *_with_equal_keys(zip(detailed.tolist(), checksums.tolist(), strict=True)),
        *_confirmed(candidates, files, index["checksum"]),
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


def _confirmed(candidates: np.ndarray, files: Sequence[str], checksums: np.ndarray) -> list[Pair]:
    """Those that a close look finds to be one photo. The verdicts are cached, by the files' content."""

    @lru_cache(2048)
    def picture(image: int) -> Image.Image:
        return small_grey(paths.read_bytes(files[image]), files[image], likeness.LOOK_SIDE)

    def is_confirmed(verdicts: FolderCache, candidate: list[int]) -> bool:
        image, other, flip = candidate
        key = np.sort(checksums[[image, other]]).tobytes() + bytes([flip])
        if key not in verdicts:
            verdicts[key] = bytes([likeness.are_one_photo(picture(image), picture(other), flip)])
        return bool(verdicts[key][0])

    by_folder = defaultdict(list)
    for candidate in candidates.tolist():
        by_folder[folder_of(files[candidate[0]])].append(candidate)
    pairs = []
    with ThreadPoolExecutor(8) as pool:
        for folder, listed in by_folder.items():
            verdicts = FolderCache(folder, "verdicts")
            try:
                for some in batched(listed, 500):
                    answers = pool.map(partial(is_confirmed, verdicts), some)
                    pairs += [(image, other) for (image, other, _), yes in zip(some, answers, strict=True) if yes]
            finally:
                verdicts.save()
    return pairs
