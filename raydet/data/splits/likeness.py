"""Whether two pictures show one photo, by their pixels.

Each test looks first at the whole of two small pictures, and then at full size wherever either has a label, since two
photos of a fixed camera or two filled-in forms may differ in nothing else. If neither has one, it looks everywhere.
Differences are shares of a picture's range of values.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum

import cv2
import numpy as np
from PIL import Image

from raydet.data.splits import alignment
from raydet.data.splits.alignment import Picture, correlation, moved

_BLUR = 1.5  # in pixels. It hides what JPEG and resizing do to edges.
_REACH = 4  # of that blur
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_MOST_GAIN = 2.5  # by which a copy's contrast may be higher or lower
_MOST_GREY_DIFFERENCE = 0.1  # at any place: more than copies have, and less than any two chess photos
_MOST_COLOUR_DIFFERENCE = 0.25  # JPEG keeps colours at half the resolution
_MOST_LABEL_DIFFERENCE = 0.07  # at any place in a label, beyond what its edges explain
_EDGE_SHARE = 0.15  # of an edge's contrast, by which resampling can change it
_MOST_VERSION_DIFFERENCE = 0.125  # at any place, beyond the edges, for a version that may be noisy or blurred
_LEAST_OVERLAP = 0.25  # of a picture, with a version that was cropped
_SOME_AGREEMENT, _SAME_SCENE, _SAME_VIEW = 0.6, 0.8, 0.9  # correlations of whole pictures
_SAME_OBJECT, _NEARLY_SAME_OBJECT = 0.9, 0.8  # and of what is in a label
_BLACK, _LEAST_CUTOUT, _CUTOUT_FILL = 16, 5, 0.6  # its grey level, its side, and the share of its box that it fills
_LARGEST_PATCH = 1536  # a label's side, beyond which it is compared at less than full size
_LARGEST_UNLABELLED = 768  # the same for a whole image

Pair = tuple[np.ndarray, np.ndarray]
EvenOut = Callable[[np.ndarray, np.ndarray], Pair]


class Likeness(IntEnum):
    """The verdict on two images."""

    DIFFERENT = 0
    SAME_SCENE = 1  # they overlap, and something in them differs
    SAME_PHOTO = 2


@dataclass(frozen=True)
class Photo:
    """A small picture, and a way to get it at full size with its labels."""

    small: Picture
    full: Callable[[], Picture]
    boxes: Callable[[], np.ndarray]  # rows of left, top, right and bottom, as shares of the sides


def is_copy(one: Photo, other: Photo, flip: int) -> bool:
    """Whether one is the other saved again, resized or brightened. `flip` is a place in `hashes.FLIPS`."""
    placement = alignment.FLIPPED[flip]
    ours, theirs = (pixels.astype(np.float32) for pixels in _overlaid(one.small, other.small, placement))
    if not theirs.std() / _MOST_GAIN < ours.std() < theirs.std() * _MOST_GAIN:
        return False
    for even_out in _tone_changes(ours, theirs):
        first, second = even_out(ours, theirs)
        span = max(float(np.ptp(second)), 1)
        residual = _blurred(first - second) / span
        if abs(residual @ _LUMA).max() < _MOST_GREY_DIFFERENCE and abs(residual).max() < _MOST_COLOUR_DIFFERENCE:
            patches = _labelled_patches(one, other, placement, even_out)
            if all(_excess(*pair).max() < _MOST_LABEL_DIFFERENCE * span for pair in patches):
                return True
    return False


def as_versions(one: Photo, other: Photo) -> Likeness:
    """For two that are named as versions of one photo. They may also be rotated, cropped, noisy or cut out."""
    found = Likeness.DIFFERENT
    for placement in alignment.likely_placements(one.small, other.small):
        ours, theirs = (_despeckled(pixels) for pixels in _overlaid(one.small, other.small, placement))
        shared = _shared_part(one, other, placement, ours.shape[1::-1])
        if shared.mean() < _LEAST_OVERLAP * min(1, 1 / abs(np.linalg.det(placement))):
            continue
        for even_out in _tone_changes(ours[shared], theirs[shared]):
            first, second = even_out(ours, theirs)
            span = max(float(np.ptp(second[shared])), 1)
            # Objects in the middle of a plain backdrop correlate too, but their finer detail does not.
            agreement = correlation(_detail(first)[shared], _detail(second)[shared])
            if agreement > _SAME_SCENE:
                found = Likeness.SAME_SCENE
            if agreement > _SOME_AGREEMENT and _excess(first, second)[shared].max() < _MOST_VERSION_DIFFERENCE * span:
                patches = _labelled_patches(one, other, placement, even_out, shared)
                if all(_show_one_object(*pair, _SAME_OBJECT, span) for pair in patches):
                    return Likeness.SAME_PHOTO
    return found


def are_nearly_equal(one: Photo, other: Photo) -> bool:
    """For two frames of a video: whether the view is the same, and no labelled object has moved far or changed."""
    if not len(one.boxes()) and not len(other.boxes()):
        return is_copy(one, other, 0)
    if correlation(one.small.sketch, other.small.sketch) < _SAME_VIEW:
        return False
    ours, theirs = _overlaid(one.small, other.small, alignment.UNMOVED)
    span = max(float(np.ptp(ours)), float(np.ptp(theirs)), 1)
    patches = _labelled_patches(one, other, alignment.UNMOVED, lambda first, second: (first, second))
    return all(_show_one_object(*pair, _NEARLY_SAME_OBJECT, span) for pair in patches)


def _overlaid(one: Picture, other: Picture, placement: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first, and the second laid over it, at the lower of their resolutions. If either is grey, both are."""
    sizes = np.array([one.image.size, other.image.size])
    # How many of the other's pixels there are for one of the first's, along its rows and its columns.
    pitch = np.linalg.norm(sizes[1, :, None] * placement[:2, :2], axis=0) / sizes[0]
    reverse_pitch = np.linalg.norm(sizes[0, :, None] * np.linalg.inv(placement)[:2, :2], axis=0) / sizes[1]
    wanted = np.maximum(sizes * np.minimum([pitch, reverse_pitch], 1), 1).round().astype(int)
    arrays = []
    for picture, (width, height) in zip((one, other), wanted.tolist(), strict=True):
        image = picture.image.resize((width, height), Image.Resampling.BICUBIC)
        arrays.append(np.asarray(image.convert("L").convert("RGB") if one.is_grey != other.is_grey else image))
    return arrays[0], alignment.resampled(arrays[1], placement, tuple(wanted[0].tolist()))


def _shared_part(one: Photo, other: Photo, placement: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Where in the first both have pixels of the photo: no cutout, and none of the corners that a rotation fills."""
    width, height = size
    is_whole, parts = alignment.keeps_whole_picture(placement), []
    for photo, its_placement in ((one, alignment.UNMOVED), (other, placement)):
        part = _without_cutouts(photo) if is_whole else _without_cutouts(photo) & _without_corners(photo.small)
        parts.append(alignment.resampled(part, its_placement, (width, height)))
    margin = np.ones((2 * _REACH + 1,) * 2, np.uint8)
    return cv2.erode(np.minimum(*parts), margin, borderValue=255 * is_whole) == 255


def _without_cutouts(photo: Photo) -> np.ndarray:
    """0 in each black rectangle that is not a labelled object, and 255 elsewhere."""
    is_black = np.asarray(photo.small.image.convert("L")) <= _BLACK
    solid = cv2.morphologyEx(is_black.view(np.uint8), cv2.MORPH_OPEN, np.ones((_LEAST_CUTOUT,) * 2, np.uint8))
    _, patches, measures, _ = cv2.connectedComponentsWithStats(solid)
    labels, cutouts = photo.boxes() * np.tile(photo.small.image.size, 2), []
    for patch, (left, top, width, height, area) in enumerate(measures.tolist()[1:], 1):
        is_labelled = (abs(labels - [left, top, left + width, top + height]) < _REACH).all(1).any()
        if _CUTOUT_FILL * width * height < area < is_black.size / 4 and not is_labelled:
            cutouts.append(patch)
    return np.where(np.isin(patches, cutouts), 0, 255).astype(np.uint8)


def _without_corners(picture: Picture) -> np.ndarray:
    """255 inside the convex hull of all that is not a corner's own colour, and 0 outside it."""
    pixels = np.asarray(picture.image)
    height, width = pixels.shape[:2]
    filled = np.zeros((height + 2, width + 2), np.uint8)
    flags, tolerance = 8 | cv2.FLOODFILL_MASK_ONLY | cv2.FLOODFILL_FIXED_RANGE, (16, 16, 16)
    for corner in ((0, 0), (width - 1, 0), (0, height - 1), (width - 1, height - 1)):
        cv2.floodFill(pixels.copy(), filled, corner, (0,), tolerance, tolerance, flags)
    inside = np.zeros((height, width), np.uint8)
    photo = cv2.morphologyEx(1 - filled[1:-1, 1:-1], cv2.MORPH_OPEN, np.ones((2, 2), np.uint8))
    if (points := cv2.findNonZero(photo)) is not None:
        cv2.fillConvexPoly(inside, cv2.convexHull(points), (255,))
    return inside


def _labelled_patches(
    one: Photo, other: Photo, placement: np.ndarray, even_out: EvenOut, shared: np.ndarray | None = None
) -> Iterator[Pair]:
    """What both show at full size around each label of either. Outside `shared`, the two are made equal."""
    theirs = moved(np.linalg.inv(placement), other.boxes()[:, [[0, 1], [2, 1], [2, 3], [0, 3]]])
    boxes = np.vstack([one.boxes(), np.hstack([theirs.min(1), theirs.max(1)])])
    pictures = _overlaid(one.full(), other.full(), placement)
    if shared is not None:
        shared = cv2.resize(shared.view(np.uint8), pictures[0].shape[1::-1], interpolation=cv2.INTER_NEAREST)
    for box in np.unique(boxes.round(4), axis=0) if len(boxes) else [np.array([0, 0, 1, 1])]:
        window = _window(box, pictures[0])
        scale = min((_LARGEST_PATCH if len(boxes) else _LARGEST_UNLABELLED) / max(pictures[0][window].shape), 1)
        first, second = even_out(*(_shrunk(pixels[window], scale) for pixels in pictures))
        if shared is not None:
            second = np.where(_shrunk(shared[window], scale)[..., None] == 1, second, first)
        yield first, second


def _window(box: np.ndarray, pixels: np.ndarray) -> tuple[slice, slice]:
    left, top, right, bottom = (box.clip(0, 1) * np.tile(pixels.shape[1::-1], 2)).round().astype(int).tolist()
    return slice(max(top - _REACH, 0), bottom + _REACH), slice(max(left - _REACH, 0), right + _REACH)


def _shrunk(pixels: np.ndarray, scale: float) -> np.ndarray:
    size = (max(round(scale * pixels.shape[1]), 1), max(round(scale * pixels.shape[0]), 1))
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA).astype(np.float32)


def _tone_changes(one: np.ndarray, other: np.ndarray) -> Iterator[EvenOut]:
    """Ways to give parts of two pictures one tone. Brightening clips and cannot be undone, so each is tried."""
    to_other = _tone_curve(one, other)
    yield lambda first, second: (to_other(first), second)
    to_one = _tone_curve(other, one)
    yield lambda first, second: (first, to_one(second))


def _tone_curve(original: np.ndarray, copy: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """One smooth curve for all colours, which stands for any change of brightness, contrast or gamma."""
    original, copy = original.ravel()[::5], copy.ravel()[::5]
    is_unclipped = (copy > 4) & (copy < 251)
    used = is_unclipped if is_unclipped.sum() > 50 else np.ones_like(is_unclipped)
    powers = np.vander(original[used] / 255, 3)
    square, linear, constant = np.linalg.lstsq(powers.T @ powers, powers.T @ copy[used], rcond=None)[0].tolist()
    return lambda pixels: ((square / 255**2 * pixels + linear / 255) * pixels + constant).clip(0, 255)


def _excess(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """At each place, their difference in grey levels, less what resampling does to an edge that both have there."""
    one, other = _blurred(one), _blurred(other)
    difference, reach = one - other, np.ones((7, 7), np.uint8)
    in_colour = abs(difference).max(2) * (_MOST_GREY_DIFFERENCE / _MOST_COLOUR_DIFFERENCE)
    edges = [cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, reach).max(2) for pixels in (one, other)]
    return np.maximum(abs(difference @ _LUMA), in_colour) - _EDGE_SHARE * np.minimum(*edges)  # type: ignore[no-any-return]


def _show_one_object(one: np.ndarray, other: np.ndarray, least_correlation: float, span: float) -> bool:
    """For two patches: whether they have one colour, and one pattern if either is shifted a little."""
    if _excess(one, other).max() < _MOST_LABEL_DIFFERENCE * span:
        return True
    if abs(one.mean((0, 1)) - other.mean((0, 1))).max() > _MOST_GREY_DIFFERENCE * span:
        return False
    one, other = _blurred(_despeckled(one)), _blurred(_despeckled(other))
    shift = max(min(one.shape[:2]) // 8, 2)
    widened = cv2.copyMakeBorder(other, shift, shift, shift, shift, cv2.BORDER_REPLICATE)
    return bool(cv2.matchTemplate(widened, one, cv2.TM_CCOEFF_NORMED).max() > least_correlation)


def _blurred(pixels: np.ndarray, width: float = _BLUR) -> np.ndarray:
    return cv2.GaussianBlur(pixels, (0, 0), width)


def _despeckled(pixels: np.ndarray) -> np.ndarray:
    return cv2.medianBlur(pixels, 3).astype(np.float32)


def _detail(pixels: np.ndarray) -> np.ndarray:
    return _blurred(pixels @ _LUMA) - _blurred(pixels @ _LUMA, 2 * _BLUR)
