"""The forms in which labelling tools store a painted mask. Each is read into COCO's RLE."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from raydet.data.images.reading import MAX_PIXELS

Size = tuple[int, int]  # height, width
Rle = dict[str, Any]


def _placed(patch: np.ndarray, left: int, top: int, size: Size) -> Rle:
    """The patch in an empty image. What lies outside the image is cut off."""
    if not 0 < size[0] * size[1] <= MAX_PIXELS:
        raise ValueError(f"a mask cannot be placed in an image of {size[1]}x{size[0]} pixels")
    whole = np.zeros(size, np.uint8, order="F")
    inside = patch[max(-top, 0) :, max(-left, 0) :]
    region = whole[max(top, 0) :, max(left, 0) :][: inside.shape[0], : inside.shape[1]]
    region[:] = inside[: region.shape[0], : region.shape[1]]
    return dict(rle.encode(whole))


def from_cvat(text: str, frame: list[int], size: Size) -> Rle:
    """CVAT lists the runs within the mask's frame, row by row, starting with background."""
    runs = [int(run) for run in text.split(",")]
    left, top, width, height = frame
    if sum(runs) != width * height or width * height > MAX_PIXELS:
        raise ValueError("its runs do not fill its box")
    patch = np.repeat(np.arange(len(runs), dtype=np.uint32) % 2, runs).reshape(height, width)
    return _placed(patch, left, top, size)


def from_labelme(text: str, left: int, top: int, size: Size) -> Rle:
    """LabelMe stores a PNG of the mask's frame, in base64."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]) as image:
            patch = np.asarray(image.convert("L")) > 0
    except (OSError, Image.DecompressionBombError):
        raise ValueError("a shape's `mask` is not a PNG") from None
    return _placed(patch, left, top, size)


def from_label_studio(packed: list[int], size: Size) -> Rle:
    """Label Studio packs the RGBA values of the whole canvas into a stream of bits.

    The header gives the number of values (32 bits), the bits of a value less one (5), and four widths for a
    stretch's length, each less one (4 each). Each stretch then has a bit that says whether it repeats one value,
    the number of its width (2 bits), its length less one, and its value or values.
    """
    bits = io.StringIO("".join(f"{byte:08b}" for byte in bytes(map(int, packed))))

    def take(count: int) -> int:
        if len(digits := bits.read(count)) < count:
            raise ValueError("a brush mask's `rle` is cut off")
        return int(digits, 2)

    total = take(32)
    if total != 4 * size[0] * size[1] or total > 4 * MAX_PIXELS:
        raise ValueError(f"a brush mask's `rle` does not fill its image of {size[1]}x{size[0]} pixels")
    value_bits = take(5) + 1
    widths = [take(4) + 1 for _ in range(4)]
    values = np.zeros(total, np.uint8)
    done = 0
    while done < total:
        is_repeat = take(1)
        length = take(widths[take(2)]) + 1
        values[done : done + length] = take(value_bits) if is_repeat else [take(value_bits) for _ in range(length)]
        done += length
    opacity = values[3::4].reshape(size)
    return _placed(opacity > opacity.max() / 2, 0, 0, size)  # a stroke's edge fades out
