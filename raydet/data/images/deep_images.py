"""Images that are not plain 8-bit pictures: more bits, signed or float values, more bands, more pages."""

from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import Image

from raydet.utils.errors import InputError

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass(frozen=True)
class PixelScaling:
    """How values of more than 8 bits become 0 to 255. Images of 8 bits are never changed."""

    range: tuple[float, float] | None = None

    def to_bytes(self, pixels: np.ndarray, file: str) -> np.ndarray:
        """Values beyond the range are clipped, and NaN is black."""
        if self.range:
            low, high = self.range
        elif pixels.dtype.kind in "iu" and pixels.min() >= 0 and 2**14 <= pixels.max() < 2**16:
            low, high = 0, 2**16 - 1
        else:
            raise InputError(
                f"{file} has {pixels.dtype} values from {np.nanmin(pixels):g} to {np.nanmax(pixels):g}, and the images "
                "that the run looked at have 8 bits.\nConvert it, or train with data.pixel_range: [low, high]."
            )
        shares = np.nan_to_num((pixels.astype(np.float64) - low) / (high - low))
        return (shares.clip(0, 1) * 255).round().astype(np.uint8)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Header:
    """What is known of an image without decoding it."""

    size: tuple[int, int]  # height and width, upright
    is_deep: bool = False
    bands: int = 3
    pages: int = 1
    orientation: int = 1

    @property
    def is_plain(self) -> bool:
        """Whether Pillow decodes it as it should be seen. `decode` is for the others."""
        return not self.is_deep and self.bands in (1, 3)


def is_tiff(stream: BinaryIO) -> bool:
    start = stream.read(4)
    stream.seek(0)
    return start in _TIFF_STARTS


def is_deep(image: Image.Image) -> bool:
    """Pillow opens colour images of 16 bits as if they had 8, so their stored form must be asked."""
    tiles = getattr(image, "tile", ())
    return image.mode.startswith(("I", "F")) or (image.format == "PNG" and any(";16" in str(tile[3]) for tile in tiles))


def tiff_header(stream: BinaryIO) -> Header:
    import tifffile

    with tifffile.TiffFile(stream, name="image") as tiff:
        page = tiff.pages.first
        orientation = int(page.tags.valueof("Orientation", 1))
        size = (page.imagelength, page.imagewidth)
        is_cmyk = page.photometric == tifffile.PHOTOMETRIC.SEPARATED
        return Header(
            size[::-1] if orientation > 4 else size,
            is_deep=page.dtype is not None and (page.dtype.itemsize > 1 or page.dtype.kind == "i"),
            bands=3 if is_cmyk else page.samplesperpixel,
            pages=sum(not getattr(other, "is_reduced", False) for other in tiff.pages),
            orientation=orientation,
        )


def decode(stream: BinaryIO) -> np.ndarray:
    """The stored values of the first page, as (height, width, 1 or 3 bands)."""
    import imagecodecs
    import tifffile

    if is_tiff(stream):
        with tifffile.TiffFile(stream, name="image") as tiff:
            page = tiff.pages.first
            pixels = np.moveaxis(page.asarray(), 0, -1) if page.axes.startswith("S") else page.asarray()
    elif (content := stream.read()).startswith(b"\x89PNG"):
        pixels = imagecodecs.png_decode(content)
    else:
        pixels = np.asarray(Image.open(stream))
    pixels = np.atleast_3d(pixels)
    return pixels[..., : 3 if pixels.shape[2] >= 3 else 1]
