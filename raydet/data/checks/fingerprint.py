"""Checksums of all that training or scoring reads of a set. They stay the same when the set moves."""

import hashlib
import os
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np

from raydet.data.images.hashes import index_images
from raydet.data.marks import TOOL_FIELDS
from raydet.data.records import LABEL_MAP_KEYS, LABEL_VALUES, LVIS_LISTS, Records
from raydet.data.requirements import DataRequirements
from raydet.utils import paths

_NUMBERING = ("id", "image_id", "category_id")  # an export may number the same content anew


@dataclass(frozen=True)
class Fingerprint:
    """In parts, so that a message can say what has changed."""

    boxes: str  # with the images' names, sizes and sources, and the classes
    fields: str  # masks, keypoints, label maps, and whatever else the model or the scorer is given
    pixels: np.ndarray  # a checksum of each image's file, and 0 for one that is missing or damaged

    @classmethod
    def of(cls, records: Records, needs: DataRequirements, is_scored: bool) -> Self:
        index = index_images(records.files())
        # What raydet cannot decode may be just what the user's own mapper reads.
        is_known = index["is_readable"] | (needs.own_mapper and not index["is_readable"].any())
        return cls(_boxes(records), _fields(records, needs, is_scored), index["checksum"] * is_known)


def _boxes(records: Records) -> str:
    """Stored runs hold this checksum, so what goes into it must stay as it is."""
    digest = hashlib.sha256(repr((records.classes, records.sources)).encode())
    images, objects = records.images, records.objects
    for column in (images.size, images.source, objects.image, objects.box, objects.label, objects.crowd):
        digest.update(np.ascontiguousarray(column))
    if records.has_unlabelled:
        digest.update(np.ascontiguousarray(images.unlabelled))
    digest.update("\0".join(map(paths.name, records.files())).encode(errors="replace"))
    return digest.hexdigest()[:16]


def _fields(records: Records, needs: DataRequirements, is_scored: bool) -> str:
    digest = hashlib.sha256()
    encode = msgspec.msgpack.Encoder(enc_hook=_as_plain).encode

    def add(fields: dict[str, Any], wanted: list[str]) -> None:
        keys = sorted(fields.keys() - {*_NUMBERING, TOOL_FIELDS}, key=str) if needs.own_mapper else wanted
        digest.update(encode([_without_folder(fields.get(key)) for key in keys]))

    shapes = [task.key for task in needs.shapes]
    if shapes or needs.own_mapper:
        for row in range(len(records.objects.label)):
            add(records.annotation(row), shapes)
    if is_scored:
        digest.update(np.ascontiguousarray(records.objects.difficult))
        digest.update(np.ascontiguousarray(records.objects.area))
    if is_scored or needs.label_maps or needs.own_mapper:
        label_maps = []
        for index in range(len(records)):
            fields = records.images.extra.fields(index)
            add(fields, [*LVIS_LISTS, "segments_info"])
            if LABEL_VALUES in fields:
                add(fields, [LABEL_VALUES])
            label_maps += [fields[key] for key in LABEL_MAP_KEYS if key in fields]
        digest.update(np.ascontiguousarray(index_images(label_maps)["checksum"]))
    return digest.hexdigest()[:16]


def _without_folder(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return os.fsencode(os.path.basename(value))
    return value


def _as_plain(value: Any) -> Any:
    """A catalog's records may hold arrays, tensors and objects of any kind."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
