"""Cuts a long video or a large scene into stretches, and finds the images that lie in the gap between two sides."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from raydet.data.splits.groups import Origin

_LEAST_GAP = 2  # frames
_GAP_SHARE = 0.02  # of a video's frames, on each side of a stretch
_MOST_GAP = 100


def cut(origins: Sequence[Origin], pieces: int) -> np.ndarray:
    """For each image of one series, its stretch. The versions of a frame or of a tile are in the same one."""
    ranks = _ranks(origins)
    return ranks * pieces // (ranks.max() + 1)  # type: ignore[no-any-return]


def neighbours(origins: Sequence[Origin], is_marked: np.ndarray) -> np.ndarray:
    """For each image of one series: a marked one that it overlaps or is only a few frames from, or -1."""
    marked, found = np.flatnonzero(is_marked), np.full(len(origins), -1)
    if not len(marked):
        return found
    if origins[0].tile:
        places = np.array([origin.tile for origin in origins])
        centres = places[:, :2] + places[:, 2:]  # doubled, as the distance is
        reach = 2 * (places[:, 2:] - places[:, :2]).max()
        for image, near in zip(marked, KDTree(centres).query_ball_point(centres[marked], reach, p=np.inf), strict=True):
            overlaps = ((places[near, :2] < places[image, 2:]) & (places[near, 2:] > places[image, :2])).all(1)
            found[np.array(near)[overlaps]] = image
        return found
    ranks = _ranks(origins)
    gap = np.clip(int(_GAP_SHARE * (ranks.max() + 1)), _LEAST_GAP, _MOST_GAP)
    marked = marked[np.argsort(ranks[marked], kind="stable")]
    first_in_reach = marked[np.searchsorted(ranks[marked], ranks - gap).clip(max=len(marked) - 1)]
    return np.where(abs(ranks[first_in_reach] - ranks) <= gap, first_in_reach, -1)


def _ranks(origins: Sequence[Origin]) -> np.ndarray:
    """Frames count in their order, and tiles along the scene's longer side."""
    places = np.array([origin.tile[:2] if origin.tile else (origin.frame, 0) for origin in origins])
    if np.ptp(places[:, 1]) > np.ptp(places[:, 0]):
        places = places[:, ::-1]
    return np.unique(places, axis=0, return_inverse=True)[1].ravel()
