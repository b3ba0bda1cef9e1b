"""The pairs of images that are worth a close look, found without comparing all pairs."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial import KDTree

from raydet.data.images.hashes import FLIPS, HASH_BYTES, VIEWS

NO_PAIRS = np.empty((0, 2), np.int64)
_BANDS, _BAND_BITS = 12, 21
_MOST_DIFFERING_BITS = 40  # of 256
_MOST_BITS_OF_A_SURE_MATCH = 24  # where there are no pixels to confirm it
# In a small or a smooth picture, only the 8 by 8 lowest frequencies rise above the noise.
_COARSE_BITS = np.arange(256).reshape(16, 16)[:8, :8].ravel()
_COARSE_BANDS, _MOST_DIFFERING_COARSE_BITS = 6, 8
_SMALL_BUCKET = 12  # up to so many images with one band are all compared
_NEAREST = 3  # in a larger bucket, as a fixed camera fills, each is compared with so many
_COMPONENTS = 12
_FEW_IMAGES = 10_000


def candidate_pairs(index: np.ndarray) -> np.ndarray:
    """Rows of (image, other image, the other's flip), by their places in `index`.

    Two hashes that differ in few bits almost surely share one whole band of them, so images are bucketed by each band.
    """
    found = [np.empty((0, 3), np.int64)]
    crowded = np.zeros(len(index), bool)
    for view in range(VIEWS):
        hashes = np.ascontiguousarray(index["hashes"][:, :, view])  # by image and flip
        for keys in _band_keys(hashes):
            pairs, in_large_bucket = _sharing_a_key(keys)
            found.append(_with_near_hashes(pairs, hashes))
            crowded |= in_large_bucket
    found.append(_nearest_sketches(index, np.flatnonzero(crowded)))
    pairs = np.concatenate(found)
    pairs[:, :2].sort(1)
    return np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)


def _band_keys(hashes: np.ndarray) -> Iterator[np.ndarray]:
    """For each band, its bits as a number, by image and flip."""
    by_byte = np.ascontiguousarray(np.moveaxis(hashes, 2, 0))
    rng = np.random.default_rng(0)
    bands = rng.permutation(8 * HASH_BYTES)[: _BANDS * _BAND_BITS].reshape(_BANDS, _BAND_BITS).tolist()
    bands += [rng.permutation(_COARSE_BITS)[:_BAND_BITS].tolist() for _ in range(_COARSE_BANDS)]
    for band in bands:
        keys = np.zeros(hashes.shape[:2], np.uint32)
        for bit in band:
            keys = keys * 2 + (by_byte[bit // 8] >> bit % 8 & 1)
        yield keys


def _sharing_a_key(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs in small buckets, and which images belong to a large one."""
    order = np.argsort(keys[:, 0])
    if len(keys) < _FEW_IMAGES:
        keys = np.unique(keys, return_inverse=True)[1].reshape(keys.shape)  # the same order, in a far smaller table
    bucket_sizes = np.bincount(keys[:, 0], minlength=int(keys.max(initial=0)) + 1)
    starts, sizes = (bucket_sizes.cumsum() - bucket_sizes)[keys], bucket_sizes[keys]
    is_small = sizes <= _SMALL_BUCKET
    others, flips = np.nonzero(is_small & (sizes > 0))
    pairs = [np.empty((0, 3), np.int64)]
    for member in range(_SMALL_BUCKET):
        has_member = sizes[others, flips] > member
        others, flips = others[has_member], flips[has_member]
        pairs.append(np.column_stack([order[starts[others, flips] + member], others, flips]))
    joined = np.concatenate(pairs)
    return joined[joined[:, 0] != joined[:, 1]], ~is_small.all(1)


def _with_near_hashes(pairs: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    images, others, flips = pairs.T
    differing = np.bitwise_count(hashes[images, 0] ^ hashes[others, flips])  # by byte
    is_near = differing.sum(1) <= _MOST_DIFFERING_BITS
    return pairs[is_near | _are_coarsely_near(differing)]  # type: ignore[no-any-return]


def _are_coarsely_near(differing: np.ndarray) -> np.ndarray:
    return differing[:, _COARSE_BITS[::8] // 8].sum(1) <= _MOST_DIFFERING_COARSE_BITS  # type: ignore[no-any-return]


def _nearest_sketches(index: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Pairs each of `images`, in each flip, with its nearest neighbours among them."""
    if len(images) <= _NEAREST:
        return np.empty((0, 3), np.int64)
    sketches = index["sketch"][images].astype(np.float32)
    sketches -= sketches.mean((1, 2), keepdims=True)
    sketches /= sketches.std((1, 2), keepdims=True) + 1e-6
    plain = sketches.reshape(len(images), -1)
    axes = np.linalg.eigh(np.cov(plain.T))[1][:, -_COMPONENTS:]
    tree, found = KDTree(plain @ axes), []
    for flip, flipped_axes in enumerate(FLIPS):
        flipped = np.flip(sketches, tuple(axis + 1 for axis in flipped_axes)).reshape(len(images), -1)
        # An approximate search, whose time grows with the logarithm. The nearest to an unflipped image is itself.
        nearest = tree.query(flipped @ axes, _NEAREST + 1, eps=2, workers=-1)[1]
        others = np.repeat(images, _NEAREST + 1)
        pairs = np.column_stack([images[nearest.ravel()], others, np.full(len(others), flip)])
        for view in range(VIEWS):
            found.append(_with_near_hashes(pairs, np.ascontiguousarray(index["hashes"][:, :, view])))
    return np.concatenate(found)


def nearest_among(index: np.ndarray, images: np.ndarray, others: np.ndarray, count: int) -> np.ndarray:
    """Rows of (image, other): each of `images` with the `count` of `others` that have the nearest sketches."""
    count = min(count, len(others))
    if not count or not len(images):
        return NO_PAIRS
    ours, theirs = (index["sketch"][rows].reshape(len(rows), -1) for rows in (images, others))
    nearest = KDTree(theirs).query(ours, count, eps=1)[1]
    return np.column_stack([np.repeat(images, count), others[nearest.ravel()]])


def alike_in_any_position(index: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Pairs among `images`: all, or among many those with the nearest greys, which a rotation does not change."""
    greys = np.sort(index["sketch"][images, 2:-2, 2:-2].reshape(len(images), -1)).astype(np.float32)
    greys /= greys.mean(1, keepdims=True) + 1
    count = min(_SMALL_BUCKET, len(images))
    nearest = KDTree(greys).query(greys, count, eps=1)[1]
    pairs = np.column_stack([np.repeat(images, count), images[nearest.ravel()]])
    return np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]]), axis=0)


def matching_hashes(index: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Rows of (image in `index`, row of `known`), where the image or a flip of it has very nearly that hash.

    A hash that many share, as the photos of a fixed camera do, matches nothing.
    """
    hashes = np.concatenate([np.repeat(known[:, None], len(FLIPS), 1), index["hashes"][:, :, 0]])
    buckets = [_sharing_a_key(keys) for keys in _band_keys(hashes)]
    crowded = np.any([in_large_bucket for _, in_large_bucket in buckets[:_BANDS]], 0)
    pairs = np.concatenate([pairs for pairs, _ in buckets])
    pairs = pairs[~crowded[pairs[:, :2]].any(1)]
    rows, images, flips = pairs[(pairs[:, 0] < len(known)) & (pairs[:, 1] >= len(known))].T
    differing = np.bitwise_count(known[rows] ^ hashes[images, flips])
    is_near = differing.sum(1) <= _MOST_BITS_OF_A_SURE_MATCH
    is_near |= _are_coarsely_near(differing) & index["is_smooth"][images - len(known)]
    return np.unique(np.column_stack([images - len(known), rows])[is_near], axis=0)
