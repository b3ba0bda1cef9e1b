"""Opens images the way they were labelled: upright, in 8 bits."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps

from raydet.utils import paths
from raydet.utils.errors import InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".jfif", ".ppm", ".pgm")
MAX_PIXELS = 150_000_000


@contextmanager
def _opened(file: str) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(paths.local_copy(file))
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{file} has more than {MAX_PIXELS:,} pixels. Cut it into tiles.") from None
    except FileNotFoundError:
        raise InputError(f"{file} does not exist.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{file} cannot be read as an image ({error}). Replace or remove it.") from None


def _orientation(image: Image.Image) -> int:
    # Asking a PNG that announces no EXIF would decode all of it.
    has_exif = "exif" in image.info or image.format != "PNG"
    return int(image.getexif().get(ExifTags.Base.Orientation, 1)) if has_exif else 1


def _upright(image: Image.Image) -> tuple[int, int]:
    # Pillow turns TIFFs by itself.
    turned = _orientation(image) in (5, 6, 7, 8) and image.format != "TIFF"
    return (image.width, image.height) if turned else (image.height, image.width)


def upright_size(file: str) -> tuple[int, int]:
    """Height and width after EXIF rotation, from the header alone."""
    with _opened(file) as image:
        return _upright(image)


def size_mismatch(file: str, found: tuple[int, int], recorded: tuple[int, int]) -> str:
    cause = "it was labelled without its EXIF rotation" if found == recorded[::-1] else "it was resized after labelling"
    return f"{file} is {found[1]}x{found[0]} upright but recorded as {recorded[1]}x{recorded[0]}, as if {cause}"


def read_image(
    file: str, recorded: tuple[int, int] | None = None, resize_to: tuple[int, int] | None = None
) -> Image.Image:
    """An RGB image. With `resize_to` (height, width), a JPEG is decoded at no more than the scale needed."""
    with _opened(file) as opened:
        if recorded and (found := _upright(opened)) != recorded:
            raise InputError(f"{size_mismatch(file, found, recorded)}. Correct the annotation or the image.")
        drafted = opened.draft(None, resize_to[::-1]) if resize_to and _orientation(opened) == 1 else None
        opened.load()
        image = opened if _orientation(opened) == 1 else ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 255
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.mode != "RGB":
            image = (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")
        if resize_to:
            return image.resize(resize_to[::-1], Image.Resampling.BILINEAR, box=drafted[1] if drafted else None)
        return image.copy() if image is opened else image
