"""A checksum and perceptual hashes of each image. They are cached, so a file is decoded once."""

import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
import numpy as np
from more_itertools import batched

from raydet.data.images.reading import BadImage, small_grey
from raydet.data.twins import likeness
from raydet.utils import paths
from raydet.utils.secrets import redact

# One row for each image. An image that is missing or cannot be decoded has zeros, apart from its checksum.
ENTRY = np.dtype(
    [
        ("checksum", "<u8"),
        ("is_readable", "?"),
        ("has_detail", "?"),
        ("hashes", "u1", (len(likeness.FLIPS), likeness.VIEWS, likeness.HASH_BYTES)),
        ("sketch", "u1", (likeness.SKETCH_SIDE, likeness.SKETCH_SIDE)),
    ]
)
_CACHE_SECTION = "image-index-1"  # the number rises when the entries or the comparison change
_THREADS = 16  # enough to hide a bucket's latency
_WORTH_ANNOUNCING = 2000  # images


class FolderCache(dict[bytes, bytes]):
    """What is known about the images of one folder. Losing it costs only time."""

    def __init__(self, folder: str, kind: str) -> None:
        name = hashlib.sha256(os.fsencode(redact(folder))).hexdigest()[:24]
        self._file = os.path.join(paths.cache_root(), _CACHE_SECTION, f"{name}.{kind}")
        with suppress(OSError, msgspec.DecodeError):
            self.update(msgspec.msgpack.decode(paths.read_bytes(self._file), type=dict[bytes, bytes]))
        self._stored = len(self)

    def save(self) -> None:
        """Writes it, if anything was added."""
        if len(self) != self._stored:
            with suppress(OSError):
                paths.write_bytes(self._file, msgspec.msgpack.encode(dict(self)))


def folder_of(file: str) -> str:
    """As `paths.parent`, but quick enough for millions of files."""
    return paths.parent(file) if paths.is_remote(file) else os.path.dirname(file)


def index_images(files: Sequence[str]) -> np.ndarray:
    """An `ENTRY` for each file."""
    by_folder = defaultdict(list)
    for position, file in enumerate(files):
        by_folder[folder_of(file)].append(position)
    index = np.zeros(len(files), ENTRY)
    with ThreadPoolExecutor(_THREADS) as pool:
        for folder, positions in by_folder.items():
            index[positions] = _index_folder(folder, [files[position] for position in positions], pool)
    return index


def _index_folder(folder: str, files: list[str], pool: ThreadPoolExecutor) -> np.ndarray:
    cache, stamps = FolderCache(folder, "entries"), _stamps(folder, files)
    unknown = {stamp: file for stamp, file in zip(stamps, files, strict=True) if stamp and stamp not in cache}
    if len(unknown) > _WORTH_ANNOUNCING:
        # The usual streams are held back for the run's log at this point.
        print(f"Looking at {len(unknown):,} images, once, to find copies and changes.", file=sys.__stderr__)
    try:
        for some_stamps in batched(unknown, 50 * _THREADS):
            entries = pool.map(_entry, [unknown[stamp] for stamp in some_stamps])
            cache.update(zip(some_stamps, entries, strict=True))
    finally:
        cache.save()
    missing = bytes(ENTRY.itemsize)
    return np.frombuffer(b"".join(cache[stamp] if stamp else missing for stamp in stamps), ENTRY)


def _stamps(folder: str, files: list[str]) -> list[bytes | None]:
    """For each file, a key that changes when the file does. None for one that is not there."""
    listed = paths.sizes_and_times(folder) if paths.is_remote(folder) else None
    stamps: list[bytes | None] = []
    for file in files:
        state = paths.state_of(file) if listed is None else listed.get(paths.name(file))
        key = os.fsencode(f"{redact(file)}{state}")
        stamps.append(hashlib.blake2b(key, digest_size=12).digest() if state else None)
    return stamps


def _entry(file: str) -> bytes:
    try:
        content = paths.read_bytes(file)
    except (FileNotFoundError, PermissionError, IsADirectoryError):  # the checks of the images report it
        return bytes(ENTRY.itemsize)
    checksum = hashlib.sha256(content).digest()[:8]
    try:
        grey = small_grey(content, file, likeness.LOOK_SIDE)
    except BadImage:
        return checksum.ljust(ENTRY.itemsize, b"\0")
    flags = bytes([True, not likeness.is_nearly_blank(grey)])
    return checksum + flags + likeness.perceptual_hashes(grey) + likeness.sketch(grey)
