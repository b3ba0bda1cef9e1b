"""Opens images the way they were labelled: upright, in 8 bits."""

import io
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from raydet.data.images import deep_images
from raydet.data.images.deep_images import Header, PixelScaling
from raydet.data.records import Records
from raydet.utils import downloads, paths
from raydet.utils.errors import InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".jfif", ".ppm", ".pgm")
# Labelling tools also take these, which a folder's listing passes over.
SKIPPED_SUFFIXES = (".gif", ".heic", ".heif", ".avif", ".jp2", ".dcm", ".dng", ".mpo", ".pfm", ".npy", ".exr")
MAX_PIXELS = 150_000_000
# That limit takes the place of this warning. `catch_warnings` would not be safe among threads.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


_AS_THEY_ARE = PixelScaling()


class BadImage(InputError):
    """An image file that is missing, damaged, or not of its recorded size."""

    image: str | None = None  # the training image, once it has ended a run


class UnknownFormat(BadImage):
    """A file that raydet has no decoder for, which the user's own mapper may have."""


def most_skipped(images: int) -> int:
    """Of so many training images, how many `data.on_bad_image: skip` may pass over: 5%, and at least one."""
    return max(images // 20, 1)


@contextmanager
def named_faults(file: str) -> Iterator[None]:
    """Turns whatever a decoder raises in the block into a `BadImage` that names the file."""
    try:
        yield
    except (InputError, paths.StorageError):
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"{file} has more than {MAX_PIXELS:,} pixels. Cut it into tiles.") from None
    except FileNotFoundError:
        raise BadImage(f"{file} does not exist.") from None
    except UnidentifiedImageError:
        raise UnknownFormat(f"{file} cannot be read as an image (its format is unknown). Replace it.") from None
    # Each decoder has errors of its own.
    except (OSError, SyntaxError, ValueError, RuntimeError, LookupError, struct.error) as error:
        raise BadImage(f"{file} cannot be read as an image ({error}). Replace it.") from None


def _orientation(image: Image.Image) -> int:
    # Asking a PNG that announces no EXIF would decode all of it.
    has_exif = "exif" in image.info or image.format != "PNG"
    return int(image.getexif().get(ExifTags.Base.Orientation, 1)) if has_exif else 1


def header_of(stream: BinaryIO) -> Header:
    """It leaves the stream at its start."""
    if deep_images.is_tiff(stream):
        found = deep_images.tiff_header(stream)
    else:
        image = Image.open(stream)
        orientation = _orientation(image)
        size = image.size if orientation in (5, 6, 7, 8) else image.size[::-1]
        pages = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a camera's preview is no page
        found = Header(size, deep_images.is_deep(image), pages=pages, orientation=orientation)
    if found.size[0] * found.size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError
    stream.seek(0)
    return found


def read_header(file: str) -> Header:
    """Reads only the start of the file, also in a bucket."""

    def read() -> Header:
        with paths.open_input(file) as stream:
            return header_of(stream)

    with named_faults(file):
        return paths.with_retries(file, read)


def upright_size(file: str) -> tuple[int, int]:
    """Height and width after EXIF rotation, from the header alone."""
    return read_header(file).size


def size_mismatch(file: str, found: tuple[int, int], recorded: tuple[int, int]) -> str:
    cause = "it was labelled without its EXIF rotation" if found == recorded[::-1] else "it was resized after labelling"
    return f"{file} is {found[1]}x{found[0]} upright but recorded as {recorded[1]}x{recorded[0]}, as if {cause}"


def read_image(
    file: str,
    recorded: tuple[int, int] | None = None,
    resize_to: tuple[int, int] | None = None,
    scaling: PixelScaling = _AS_THEY_ARE,
) -> Image.Image:
    """An RGB image. With `resize_to` (height, width), a JPEG is decoded at no more than the scale needed."""
    with named_faults(file), open(downloads.local_copy(file), "rb") as stream:
        return _decode(stream, file, recorded, resize_to, scaling)


def as_picture(image: Image.Image, scaling: PixelScaling) -> Image.Image:
    """What `read_image` gives for the file that Pillow has opened. Pillow itself keeps only 8 bits of each colour."""
    name = getattr(image, "filename", "") or "the image"
    with named_faults(name):
        stream = _source_of(image)
        if stream and header_of(stream).is_deep and Image.open(stream).tobytes() == image.tobytes():  # it is unchanged
            stream.seek(0)
            return _decode(stream, name, None, None, scaling)
        upright = ImageOps.exif_transpose(image)
        if deep_images.is_deep(upright):
            upright = from_values(np.atleast_3d(np.asarray(upright)), scaling, name)
        return (upright.convert("RGBA") if "transparency" in upright.info else upright).convert("RGB")


def _source_of(image: Image.Image) -> BinaryIO | None:
    """The content of its file, if that is still to be had and may have more than 8 bits."""
    if image.format not in ("PNG", "TIFF"):
        return None
    if stream := getattr(image, "fp", None):
        stream.seek(0)
        return io.BytesIO(stream.read())
    file = getattr(image, "filename", "")
    return io.BytesIO(paths.read_bytes(file)) if os.path.isfile(file) else None


def _decode(
    stream: BinaryIO,
    file: str,
    recorded: tuple[int, int] | None,
    resize_to: tuple[int, int] | None,
    scaling: PixelScaling,
) -> Image.Image:
    header = header_of(stream)
    if recorded and header.size != recorded:
        raise BadImage(f"{size_mismatch(file, header.size, recorded)}. Correct the annotation or the image.")
    drafted = None
    if not header.is_plain:
        image = from_values(deep_images.decode(stream), scaling, file)
        image.getexif()[ExifTags.Base.Orientation] = header.orientation
    else:
        image = Image.open(stream)
        drafted = image.draft(None, resize_to[::-1]) if resize_to and header.orientation == 1 else None
        image.load()
    image = image if _orientation(image) == 1 else ImageOps.exif_transpose(image)
    if image.mode != "RGB":
        image = (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")
    if resize_to:
        return image.resize(resize_to[::-1], Image.Resampling.BILINEAR, box=drafted[1] if drafted else None)
    return image.copy() if image.format else image  # apart from its file


def from_values(pixels: np.ndarray, scaling: PixelScaling, name: str) -> Image.Image:
    """An 8-bit image from an array of shape (height, width, 1 or 3)."""
    pixels = pixels if pixels.dtype == np.uint8 else scaling.to_bytes(pixels, name)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def picture_of(records: Records, index: int) -> Image.Image:
    """An image to draw on. One that only the user's mapper can read is plain grey."""
    try:
        return read_image(records.file(index), scaling=records.scaling)
    except InputError:
        return Image.new("RGB", tuple(records.images.size[index, ::-1].tolist()), "grey")
