"""What the writers share: streams of JSON, and one label file for each image."""

import hashlib
import posixpath
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np
from more_itertools import batched

from raydet.data.writers.labelled import LabelledImage, LabelSet
from raydet.utils import jsonio, paths

_WRITERS = 8  # files at once, since each waits for the disk or the network
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_list(stream: BinaryIO, items: Iterable[Any]) -> None:
    """A JSON list, with an item on each line."""
    stream.write(b"[")
    separator = b"\n"
    for item in items:
        stream.write(separator + jsonio.encode(item))
        separator = b",\n"
    stream.write(b"\n]")


def write_files(folder: str, files: Iterable[tuple[str, bytes]]) -> None:
    """Writes pairs of a relative name and its content, of which only a few are in memory at a time."""
    with ThreadPoolExecutor(_WRITERS) as pool:
        for batch in batched(files, 8 * _WRITERS):
            for writing in [pool.submit(paths.write_bytes, paths.join(folder, name), data) for name, data in batch]:
                writing.result()


def line(text: str) -> bytes:
    """A line of a list of files, whose names need not be UTF-8."""
    return text.encode(errors="surrogateescape") + b"\n"


def as_xml_text(value: object) -> str:
    """With a stand-in for each character that XML cannot hold."""
    return _NOT_IN_XML.sub("\ufffd", str(value))


def with_keys(labels: LabelSet) -> Iterator[tuple[LabelledImage, str, str]]:
    """Each image, its path below the root, and what its label file is named after.

    That is the path without its suffix. It keeps the suffix where two images, as `a.jpg` and `a.png`, would share it.
    """
    names = (_below_root(labels, image) for image in labels.images())
    hashes = np.fromiter((_hash(key) for name in names for key in (name, posixpath.splitext(name)[0])), np.uint64)
    hashes.sort()
    shared = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
    for image in labels.images():
        name = _below_root(labels, image)
        stem = posixpath.splitext(name)[0]
        yield image, name, name if _hash(stem) in shared else stem


def _below_root(labels: LabelSet, image: LabelledImage) -> str:
    name = labels.name_of(image)
    if name.startswith("/") or paths.is_remote(name) or ".." in name.split("/"):
        raise ValueError(f"{name} is not below {labels.root}, so its label file would have no place.")
    return name


def _hash(key: str) -> int:
    """Equal for names that some file systems take for one."""
    return int.from_bytes(hashlib.blake2b(line(key.casefold()), digest_size=8).digest())
