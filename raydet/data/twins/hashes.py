"""A checksum and perceptual hashes of each image, through the image index."""

import hashlib
from collections.abc import Sequence

import numpy as np

from raydet.data.images import index, thumbnails
from raydet.data.images.reading import BadImage
from raydet.data.twins import likeness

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
            grey = thumbnails.thumbnail(stream, file, likeness.DECODED_SIDE)
    except (FileNotFoundError, PermissionError, IsADirectoryError):  # the checks of the images report it
        return None
    except BadImage:
        return checksum.ljust(ENTRY.itemsize, b"\0")
    flags = bytes([True, not likeness.is_nearly_blank(grey)])
    return checksum + flags + likeness.perceptual_hashes(grey) + likeness.sketch(grey)
