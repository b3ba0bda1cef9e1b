"""Whether two pictures show one photo: a perceptual hash to find candidates, and a close look to be sure.

A hash alone would join different photos from one fixed camera, which may differ by one small object.
"""

import cv2
import numpy as np
from PIL import Image
from scipy.fft import dctn

HASH_BYTES = 32
VIEWS = 2  # that are hashed, for each flip
SKETCH_SIDE = 12
DECODED_SIDE = 96  # the least that the hashes need, in pixels
FLIPS = ((), (1,), (0,))  # the axes that each kind of copy is flipped along

_BLANK_CONTRAST = 3.0  # the standard deviation, in grey levels, below which a picture is nearly blank
_FLAT_PATCHES, _LEAST_DETAIL = 4, 0.03  # and so is one that so many patches explain, but for this share
_MOST_GAIN = 2.5  # by which a copy's contrast may be higher or lower
_MOST_DIFFERENCE = 0.1  # at any place, as a share of the picture's range of greys
_BLUR = 1.5  # in pixels. It hides what JPEG and resizing do to edges.


def is_nearly_blank(grey: Image.Image) -> bool:
    """One shade, a gradient or a few flat patches. Such pictures are alike, whatever they were made of."""
    pixels = np.asarray(grey.resize((64, 64), Image.Resampling.BOX), np.float32)
    strengths = np.linalg.svd(pixels - pixels.mean(), compute_uv=False)
    detail = np.linalg.norm(strengths[_FLAT_PATCHES:])
    return bool(pixels.std() < _BLANK_CONTRAST or detail < _LEAST_DETAIL * np.linalg.norm(strengths))


def perceptual_hashes(grey: Image.Image) -> bytes:
    """pHash of 256 bits, for each of `FLIPS`: of the picture, and of its darker half, which brightening cannot clip."""
    whole = np.asarray(grey.resize((64, 64), Image.Resampling.LANCZOS))
    darker_half = np.minimum(whole, np.uint8(np.median(whole)))
    views = [np.flip(view, axes) for axes in FLIPS for view in (whole, darker_half)]
    lowest = dctn(np.stack(views, dtype=np.float32), axes=(1, 2))[:, :16, :16].reshape(len(views), -1)  # frequencies
    return np.packbits(lowest > np.median(lowest, 1, keepdims=True)).tobytes()


def sketch(grey: Image.Image) -> bytes:
    """A few pixels, which tell the nearer from the farther among pictures of one hash."""
    return grey.resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BOX).tobytes()


def difference(first: Image.Image, second: Image.Image, flip: int) -> float:
    """The largest difference at any place, once size, brightness and contrast are evened out.

    The pictures are grey, and `flip` is a place in `FLIPS`.
    """
    size = (min(first.width, second.width), min(first.height, second.height))
    one, other = (np.asarray(grey.resize(size, Image.Resampling.BICUBIC), np.float32) for grey in (first, second))
    other = np.ascontiguousarray(np.flip(other, FLIPS[flip]))
    if not other.std() / _MOST_GAIN < one.std() < other.std() * _MOST_GAIN:
        return np.inf
    # Brightening clips, and cannot be undone. So either may be the original.
    return min(_difference_from(one, other), _difference_from(other, one))


def _difference_from(original: np.ndarray, copy: np.ndarray) -> float:
    # A smooth curve of greys stands for any change of brightness, contrast or gamma.
    is_unclipped = (copy > 4) & (copy < 251)
    used = is_unclipped if is_unclipped.sum() > 50 else np.ones_like(is_unclipped)
    powers = np.vander(original[used] / 255, 3)
    curve = np.linalg.lstsq(powers.T @ powers, powers.T @ copy[used], rcond=None)[0]
    expected = np.polyval(curve, original / 255).clip(0, 255).astype(np.float32)
    residual = cv2.GaussianBlur(copy - expected, (0, 0), _BLUR)
    return float(np.abs(residual).max() / max(float(np.ptp(copy)), 1))


def are_one_photo(first: Image.Image, second: Image.Image, flip: int) -> bool:
    """The threshold lies between what copies do, and the nearest two photos of the chess set."""
    return difference(first, second, flip) < _MOST_DIFFERENCE
