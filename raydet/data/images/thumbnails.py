"""Decodes no more of an image than a small picture of it needs, so that even the largest takes little memory."""

import ctypes
import math
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from raydet.data.images import deep_images
from raydet.data.images.deep_images import Header
from raydet.data.images.reading import header_of, named_faults
from raydet.utils import paths

SIDE = 256  # a thumbnail fits in a square of this side
_SAMPLED_SIDE = 4 * SIDE  # at least so many of a deep image's rows or columns go into it
_BUFFER_BYTES = 8 * 2**20
_LARGE_PIXELS = 5_000_000
_large_image = threading.Lock()  # a process decodes one at a time


@contextmanager
def opened(file: str) -> Iterator[BinaryIO]:
    """The file, for reading it several times. A remote one is fetched once, and is in memory only if it is small."""
    if not paths.is_remote(file):
        with open(file, "rb") as stream:
            yield stream
        return
    with tempfile.SpooledTemporaryFile(_BUFFER_BYTES) as copy:

        def fetch() -> None:
            copy.seek(0)
            with paths.open_input(file) as remote:
                shutil.copyfileobj(remote, copy, _BUFFER_BYTES)
            copy.seek(0)

        paths.with_retries(file, fetch)
        yield copy  # type: ignore[misc]


def read_thumbnail(file: str, mode: str = "L", side: int = SIDE) -> Image.Image:
    """The image, upright, in grey or `RGB`, within a square of `side`. Raises `BadImage` if any part is damaged."""
    with named_faults(file), opened(file) as stream:
        return thumbnail(stream, file, mode, side, side)


def thumbnail(stream: BinaryIO, file: str, mode: str = "L", side: int = SIDE, least_side: int = SIDE) -> Image.Image:
    """As `read_thumbnail`. A JPEG is decoded at the smallest scale that leaves each side `least_side` pixels."""
    with named_faults(file):
        header = header_of(stream)
        if not header.is_plain:
            small = _as_picture(sampled_values(stream, header, max(_SAMPLED_SIDE, side // 2)), mode, header.is_deep)
            small.getexif()[ExifTags.Base.Orientation] = header.orientation
            small.thumbnail((side, side))
        else:
            small = _shrunk(stream, mode, side, least_side)
        return ImageOps.exif_transpose(small)


@contextmanager
def _in_turn(pixels: int) -> Iterator[None]:
    """For a block that holds an image of so many pixels, and frees it."""
    if pixels <= _LARGE_PIXELS:
        yield
        return
    with _large_image:
        yield
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # or glibc would keep that much memory for each thread


def _shrunk(stream: BinaryIO, mode: str, side: int, least_side: int) -> Image.Image:
    """An image of 8 bits, with the EXIF that says how to turn it."""
    image: Image.Image = Image.open(stream)
    pixels = image.width * image.height
    if image.draft(mode, (least_side, least_side)) and not image.info.get("progressive"):
        pixels = image.width * image.height  # a progressive JPEG is held whole, at any scale
    with _in_turn(pixels):
        if image.format == "WEBP" and pixels > _LARGE_PIXELS and mode == "L":  # Pillow would hold four copies of it
            small = Image.fromarray(_read_with_opencv(stream, np.empty(image.size[::-1], np.uint8)))
            small.info = image.info
        elif image.mode == "LAB" and mode == "L":  # which Pillow converts to RGB alone
            small = image.getchannel("L")
        else:
            small = image if image.mode == mode else image.convert(mode)
        del image
        small.thumbnail((side, side))
        return small.copy()  # apart from its file


def _as_picture(values: np.ndarray, mode: str, stretch: bool) -> Image.Image:
    if mode == "L" and values.shape[2] == 3:
        values = values @ np.array([[0.299], [0.587], [0.114]])
    values = np.nan_to_num(values.astype(np.float64), copy=False, posinf=0, neginf=0)
    if stretch:
        values = (values - values.min()) * (255 / (np.ptp(values) or 1))
    pixels = values.round().astype(np.uint8)
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).convert(mode)


def sampled_values(stream: BinaryIO, header: Header, least_side: int) -> np.ndarray:
    """As `deep_images.decode`, but only every so many rows and columns. The longer side keeps `least_side` or more."""
    step = max(max(header.size) // least_side, 1)
    with _in_turn(math.prod(header.size)):
        if deep_images.is_tiff(stream):
            return _sampled_tiff(stream, step)
        if step == 1:
            return deep_images.decode(stream)
        image = Image.open(stream)
        if image.format == "PNG":  # Pillow would keep only 8 bits of each colour, and overlook a missing end
            shape = (image.height, image.width, 3) if image.mode in ("RGB", "RGBA") else (image.height, image.width)
            values = np.atleast_3d(_read_with_opencv(stream, np.empty(shape, np.uint16)))
            return values[::step, ::step, ::-1].copy()
        size = (math.ceil(image.width / step), math.ceil(image.height / step))
        sampled = image.resize(size, Image.Resampling.NEAREST)
        del image
    return np.atleast_3d(np.asarray(sampled))


def _read_with_opencv(stream: BinaryIO, pixels: np.ndarray) -> np.ndarray:
    """Into `pixels`, which is grey or BGR. OpenCV reads a file bit by bit, so it is given one, and not its content."""
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_COLOR if pixels.ndim == 3 else 0)
    decoded = cv2.imread(f"/dev/fd/{stream.fileno()}", pixels, flags)
    if decoded is None or not decoded.size:
        raise ValueError("it is damaged")
    return decoded


def _sampled_tiff(stream: BinaryIO, step: int) -> np.ndarray:
    import tifffile

    with tifffile.TiffFile(stream, name="image") as tiff:
        page: Any = tiff.pages.first
        if min(len(page.dataoffsets), len(page.databytecounts)) < math.prod(page.chunked):
            raise ValueError("it is cut off")
        height, width = page.imagelength, page.imagewidth
        bands = 3 if page.samplesperpixel >= 3 else 1
        kept = np.zeros((math.ceil(height / step), math.ceil(width / step), bands), page.dtype)
        blocks = _stored_rows(page, step) if page.is_final else _segments(page)
        for block, band, top, left in blocks:
            part = block[-top % step : height - top : step, -left % step : width - left : step, :bands]
            row, column = math.ceil(top / step), math.ceil(left / step)
            if band < bands:
                kept[row : row + part.shape[0], column : column + part.shape[1], band : band + part.shape[2]] = part
        return kept


def _segments(page: Any) -> Iterator[tuple[np.ndarray, int, int, int]]:
    """Each strip or tile, with its first band, row and column."""
    for block, (band, _, top, left, _), _ in page.segments(maxworkers=1, buffersize=_BUFFER_BYTES):
        if block is not None:
            yield block[0], band, top, left


def _stored_rows(page: Any, step: int) -> Iterator[tuple[np.ndarray, int, int, int]]:
    """As `_segments`, for a page that is not compressed. It may be a single strip."""
    planes, depth, height, width, samples = page.shaped
    file, dtype = page.parent.filehandle, np.dtype(page.parent.byteorder + page.dtype.char)
    if page.dataoffsets[0] + page.nbytes > file.size:
        raise ValueError("it is cut off")
    for band in range(planes):
        for top in range(0, height, step):
            file.seek(page.dataoffsets[0] + (band * depth * height + top) * width * samples * dtype.itemsize)
            yield file.read_array(dtype, width * samples).reshape(1, width, samples), band, top, 0
