"""Finds where one picture lies in another, which may be a flipped, rotated, sheared or cropped version of it.

A placement is a 3 by 3 matrix. It takes a point of the first picture to the second, both as shares of their sides, so
it holds at any resolution.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from PIL import Image

UNMOVED = np.eye(3)
_MIRRORED = np.array([[-1.0, 0, 1], [0, 1, 0], [0, 0, 1]])
_UPSIDE_DOWN = np.array([[1.0, 0, 0], [0, -1, 1], [0, 0, 1]])
_QUARTER_TURN = np.array([[0.0, 1, 0], [-1, 0, 1], [0, 0, 1]])
FLIPPED = (UNMOVED, _MIRRORED, _UPSIDE_DOWN)  # in the order of `hashes.FLIPS`
_WHOLE = [np.linalg.matrix_power(_QUARTER_TURN, turns) @ flip for flip in FLIPPED[:2] for turns in range(4)]

_SIDE = 256  # at which keypoints are found
_MOST_KEYPOINTS = 400
_CLEAR_MATCH = 0.8  # Lowe's ratio: a keypoint's best match is so much nearer than its second best
_LEAST_MATCHES = 4
_MOST_ZOOM = 3.0

Keypoints = tuple[np.ndarray, np.ndarray]  # their places as shares of the sides, and their SIFT descriptors


@dataclass
class Picture:
    """An RGB image, with what has been worked out about it."""

    image: Image.Image

    @cached_property
    def is_grey(self) -> bool:
        red, green, blue = cv2.split(np.asarray(self.image))
        return bool(max(cv2.absdiff(red, green).max(), cv2.absdiff(green, blue).max()) <= 6)

    @cached_property
    def sketch(self) -> np.ndarray:
        return np.asarray(self.image.convert("L").resize((16, 16), Image.Resampling.BOX), np.float32)

    @cached_property
    def keypoints(self) -> Keypoints:
        return _keypoints(self.image)

    @cached_property
    def mirrored_keypoints(self) -> Keypoints:
        """Those that its mirror image has, at their places in this one."""
        places, descriptors = _keypoints(self.image.transpose(Image.Transpose.FLIP_LEFT_RIGHT))
        return moved(_MIRRORED, places), descriptors


def moved(placement: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Where rows of (x, y) come to lie."""
    return points @ placement[:2, :2].T + placement[:2, 2]  # type: ignore[no-any-return]


def keeps_whole_picture(placement: np.ndarray) -> bool:
    """Whether it only flips or turns by quarters."""
    return any(np.array_equal(placement, whole) for whole in _WHOLE)


def resampled(pixels: np.ndarray, placement: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A picture of `size`, in which each point has what `placement` takes it to in `pixels`. Outside them it is 0."""
    if placement is UNMOVED and pixels.shape[1::-1] == size:
        return pixels
    in_pixels = _to_pixels(pixels.shape[1], pixels.shape[0]) @ placement @ np.linalg.inv(_to_pixels(*size))
    return cv2.warpAffine(pixels, in_pixels[:2], size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def _to_pixels(width: int, height: int) -> np.ndarray:
    return np.array([[width, 0, -0.5], [0, height, -0.5], [0, 0, 1]])


def correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Pearson's, and 0 where either is flat."""
    one, other = (one - one.mean()).ravel(), (other - other.mean()).ravel()
    return float(one @ other / max(np.linalg.norm(one) * np.linalg.norm(other), 1e-6))


def likely_placements(one: Picture, other: Picture) -> Iterator[np.ndarray]:
    """The cheapest guess comes first. Only a comparison of the pixels can tell whether any is right."""
    yield max(_WHOLE, key=lambda whole: correlation(one.sketch, resampled(other.sketch, whole, (16, 16))))
    yield from _fitted(one.keypoints, other.keypoints)
    yield from _fitted(one.keypoints, other.mirrored_keypoints)


def _keypoints(image: Image.Image) -> Keypoints:
    size = np.maximum(np.array(image.size) * _SIDE // max(image.size), 1)
    grey = np.asarray(image.convert("L").resize(tuple(size), Image.Resampling.BICUBIC))
    finder = cv2.SIFT.create(_MOST_KEYPOINTS, contrastThreshold=0.01, enable_precise_upscale=True)
    found, descriptors = finder.detectAndCompute(grey, None)
    return (np.array([point.pt for point in found]).reshape(-1, 2) + 0.5) / size, descriptors


def _fitted(ours: Keypoints, theirs: Keypoints) -> Iterator[np.ndarray]:
    """The placement that most matching keypoints agree on, if there is one."""
    if min(len(ours[0]), len(theirs[0])) < _LEAST_MATCHES:
        return
    pairs = cv2.BFMatcher().knnMatch(ours[1], theirs[1], k=2)
    clear = [best for best, second in pairs if best.distance < _CLEAR_MATCH * second.distance]
    if len(clear) < _LEAST_MATCHES:
        return
    start = ours[0][[match.queryIdx for match in clear]]
    end = theirs[0][[match.trainIdx for match in clear]]
    matrix, agrees = cv2.estimateAffine2D(start, end, ransacReprojThreshold=2 / _SIDE)
    if matrix is None or agrees.sum() < _LEAST_MATCHES or not np.isfinite(matrix).all():
        return
    zooms = np.linalg.svd(matrix[:, :2], compute_uv=False)
    if zooms.min() > 1 / _MOST_ZOOM and zooms.max() < _MOST_ZOOM:
        yield np.vstack([matrix, [0, 0, 1]])
