"""Tells whether the frames in two folders are of one video, as where a tool has split it into `train` and `val`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from raydet.data.splits import names
from raydet.data.splits.alignment import correlation
from raydet.data.splits.groups import Origin, Video

_FEW_FOLDERS = 12  # among more, only those are compared that differ in a split's name
_COMPARED_FRAMES = 9
_SAME_VIEW = 0.8  # the correlation of a frame's sketch with that of the nearest in the other folder

Frames = Mapping[int, int]  # an image for each frame's number


def joined_across_folders(origins: Sequence[Origin], entries: np.ndarray) -> list[Origin]:
    """The origins, in which the parts of one video have the series of its first. `entries` are of the image index."""
    frames: dict[Video, dict[int, int]] = defaultdict(dict)
    for image, origin in enumerate(origins):
        if origin.video and origin.frame is not None:
            frames[origin.video][origin.frame] = image
    series = {video: origins[next(iter(images.values()))].series for video, images in frames.items()}
    by_name = defaultdict(list)
    for video in frames:
        by_name[video.name].append(video)
    comparable = defaultdict(list)
    for name, videos in by_name.items():
        for video in videos:
            comparable[name, names.without_splits(video.folder) if len(videos) > _FEW_FOLDERS else ""].append(video)
    for videos in comparable.values():
        for one, other in combinations(videos, 2):
            if _are_one_video(one, other, frames[one], frames[other], entries):
                series[other] = series[one]
    return [_in_series(origin, series[origin.video]) if origin.video else origin for origin in origins]


def _in_series(origin: Origin, series: str) -> Origin:
    if series == origin.series:
        return origin
    return replace(origin, series=series, group=series if origin.can_be_cut else origin.group)


def _are_one_video(one: Video, other: Video, ours: Frames, theirs: Frames, entries: np.ndarray) -> bool:
    """Many tools count each folder's videos and frames from 1. So two pictures under one number are two videos."""
    checksums = entries["checksum"]
    if any(checksums[ours[number]] != checksums[theirs[number]] for number in ours.keys() & theirs.keys()):
        return False
    if one.is_named or names.without_splits(one.folder) == names.without_splits(other.folder):
        return True
    numbers, likenesses = np.array(list(ours)), []
    for number in sorted(theirs)[:: len(theirs) // _COMPARED_FRAMES + 1]:
        nearest = int(numbers[abs(numbers - number).argmin()])
        likenesses.append(correlation(*entries["sketch"][[ours[nearest], theirs[number]]]))
    return bool(np.median(likenesses) > _SAME_VIEW)
