"""Reads semantic label maps, one for the model or all of a set's for the checks."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from PIL import Image

from raydet.data.images import index


@dataclass(frozen=True)
class MapSummary:
    """All that the checks need of one label map."""

    size: tuple[int, int]  # height, width
    values: tuple[int, ...]


def read_label_map(file: str, values: Sequence[int] | None = None) -> np.ndarray:
    """The stored numbers, which converting to grey would cut at 255. Each of `values` becomes its place there."""
    from detectron2.utils.file_io import PathManager

    with PathManager.open(file, "rb") as stream:
        image = Image.open(stream)
        stored = np.asarray(image if len(image.getbands()) == 1 else image.convert("L"))
    if not values:
        return stored
    return np.select([stored == value for value in values], list(range(len(values))), stored.astype(np.int32))


def summarise(files: Sequence[str]) -> list[MapSummary | None]:
    """Through the image index. None for a file that is missing or damaged."""
    decode = msgspec.msgpack.Decoder(MapSummary).decode
    return [decode(answer) if answer else None for answer in index.current().of_files("label-maps", _summary, files)]


def _summary(file: str) -> bytes | None:
    try:
        stored = read_label_map(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    height, width = stored.shape
    return msgspec.msgpack.encode(MapSummary((height, width), tuple(np.unique(stored).astype(int).tolist())))
