"""A checksum and perceptual hashes of each image, through the image index."""

import hashlib
from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy.fft import dctn

from raydet.data.images import index, thumbnails
from raydet.data.images.reading import BadImage, header_of, named_faults

HASH_BYTES = 32
FLIPS = ((), (1,), (0,))  # the axes that each kind of copy is flipped along
VIEWS = 2  # that are hashed, for each flip
SKETCH_SIDE = 12
_DECODED_SIDE = 96  # the least that the hashes need, in pixels
_ONE_SHADE = 3  # the range of greys in a blank picture
_LEAST_CONTRAST = 3.0  # the standard deviation, in grey levels, of a picture that has detail
_FLAT_PATCHES, _LEAST_DETAIL = 4, 0.03  # and so many patches leave at least this share of it unexplained
_COARSE_SHARE = 0.97  # of its power, that the 8 by 8 lowest frequencies have in a smooth picture

# One row for each image. An image that is missing or cannot be decoded has zeros, apart from its checksum.
ENTRY = np.dtype(
    [
        ("checksum", "<u8"),
        ("is_readable", "?"),
        ("is_blank", "?"),
        ("has_detail", "?"),
        ("is_smooth", "?"),  # so that only the coarse bits of its hashes rise above the noise
        ("size", "<u4", (2,)),  # height and width
        ("hashes", "u1", (len(FLIPS), VIEWS, HASH_BYTES)),
        ("sketch", "u1", (SKETCH_SIDE, SKETCH_SIDE)),  # a few pixels, which tell the nearer from the farther
    ]
)


def index_images(files: Sequence[str]) -> np.ndarray:
    """An `ENTRY` for each file."""
    missing = bytes(ENTRY.itemsize)
    entries = index.current().of_files("entries", _entry, files)
    return np.frombuffer(b"".join(entry or missing for entry in entries), ENTRY)


def _entry(file: str) -> bytes | None:
    try:
        with thumbnails.opened(file) as stream:
            checksum = hashlib.file_digest(stream, "sha256").digest()[:8]  # type: ignore[arg-type]
            stream.seek(0)
            with named_faults(file):
                size = np.array(header_of(stream).size, "<u4")
            grey = thumbnails.thumbnail(stream, file, least_side=_DECODED_SIDE)
    except (FileNotFoundError, PermissionError, IsADirectoryError):  # the checks of the images report it
        return None
    except BadImage:
        return checksum.ljust(ENTRY.itemsize, b"\0")
    flags = bytes([True, bool(np.ptp(np.asarray(grey)) <= _ONE_SHADE), _has_detail(grey), _is_smooth(grey)])
    sketch = grey.resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BOX)
    return checksum + flags + size.tobytes() + _perceptual_hashes(grey) + sketch.tobytes()


def _has_detail(grey: Image.Image) -> bool:
    """Whether it is more than a gradient or a few flat patches, which hash alike whatever they were made of."""
    pixels = np.asarray(grey.resize((64, 64), Image.Resampling.BOX), np.float32)
    strengths = np.linalg.svd(pixels - pixels.mean(), compute_uv=False)
    detail = np.linalg.norm(strengths[_FLAT_PATCHES:])
    return bool(pixels.std() >= _LEAST_CONTRAST and detail >= _LEAST_DETAIL * np.linalg.norm(strengths))


def _is_smooth(grey: Image.Image) -> bool:
    pixels = np.asarray(grey.resize((64, 64), Image.Resampling.LANCZOS), np.float32)
    power = dctn(pixels - pixels.mean())[:16, :16] ** 2
    return bool(power[:8, :8].sum() > _COARSE_SHARE * power.sum())


def _perceptual_hashes(grey: Image.Image) -> bytes:
    """pHash of 256 bits, for each of `FLIPS`: of the picture, and of its darker half, which brightening cannot clip."""
    whole = np.asarray(grey.resize((64, 64), Image.Resampling.LANCZOS))
    darker_half = np.minimum(whole, np.uint8(np.median(whole)))
    views = [np.flip(view, axes) for axes in FLIPS for view in (whole, darker_half)]
    lowest = dctn(np.stack(views, dtype=np.float32), axes=(1, 2))[:, :16, :16].reshape(len(views), -1)  # frequencies
    return np.packbits(lowest > np.median(lowest, 1, keepdims=True)).tobytes()
