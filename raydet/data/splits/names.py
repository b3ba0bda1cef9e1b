"""What tools write into the names of files, and names by which a run lists its images."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from raydet.data.readers.splits import split_named
from raydet.utils import paths

Rectangle = tuple[int, int, int, int]  # left, top, right and bottom

_ROBOFLOWS = re.compile(r"(.+?)(_(jpe?g|png|bmp|webp|tiff?))*\.rf\..*", re.IGNORECASE)
_NUMBER = r"(0|[1-9]\d*)"
# SAHI writes the corners. Where it slices a COCO file, the image's number comes before them.
_SAHIS = re.compile(rf"(.+)_{_NUMBER}_{_NUMBER}_{_NUMBER}_{_NUMBER}")
_DOTAS = re.compile(r"(.+)__([\d.]+)__(\d+)___(\d+)")
_LEAST_TILE = 32  # pixels. Dates and times have smaller differences.
_DIGITS = re.compile(r"\d{1,18}")
_VIDEO_FILE = re.compile(r".+[._](mp4|mov|avi|mkv|webm|m4v|mpe?g|wmv|mts)[\W_]*(frame|t=)?[\W_]*", re.IGNORECASE)
_VIDEO_WORD = re.compile(r"(.*frames?|out|output|(.*[\W_])?(clip|video|vid|seq)[\W_]?\d+)[\W_]*", re.IGNORECASE)
_SAYS_NOTHING = re.compile(r"(frames?|out|output|img|image)?[\W_]*", re.IGNORECASE)
_CAMERAS = re.compile(r"(IMG_|_MG_|_?DSC[_FN]?|DJI_|GOPR|PICT|P|PXL_\d+_|IMG[_-]\d{8}[_-](WA)?)\d+\D*")


class Tile(NamedTuple):
    """A part that was cut out of a larger image."""

    scene: str
    place: Rectangle


class Frame(NamedTuple):
    """An image of a video."""

    video: str
    number: int
    is_sure: bool  # or else it may be a numbered photo
    is_named: bool = False  # whether `video` tells it from the videos in other folders, as `frame_` does not
    has_file_name: bool = False  # such as `walk_mp4`, which is the same video anywhere


def original_name(file: str) -> str:
    """Without its suffix, and without what Roboflow adds: `cat` for `cat_jpg.rf.<id>.jpg`."""
    name = paths.name(file)
    stem = name.rpartition(".")[0] or name
    return found[1] if ".rf." in stem and (found := _ROBOFLOWS.fullmatch(stem)) else stem


def roboflow_name(file: str) -> str | None:
    """The name that Roboflow gives all the versions of a photo, and also other photos that were uploaded under it."""
    return original_name(file) if ".rf." in paths.name(file) else None


def shown_name(file: str) -> str:
    """For a message: without Roboflow's long id."""
    return re.sub(r"(\.rf\.\w{4})\w+", r"\1...", paths.name(file)).replace("....", "...")


def as_tile(name: str) -> Tile | None:
    """For an `original_name` as SAHI or DOTA's tools write them."""
    if found := _DOTAS.fullmatch(name):
        left, top = int(found[3]), int(found[4])
        side = int(found[2]) if found[2].isdigit() and int(found[2]) >= _LEAST_TILE else 1024  # or it is a scale
        return Tile(found[1], (left, top, left + side, top + side))
    if found := _SAHIS.fullmatch(name):
        left, top, right, bottom = map(int, found.groups()[1:])
        if min(right - left, bottom - top) >= _LEAST_TILE:
            return Tile(found[1], (left, top, right, bottom))
    return None


def as_frame(name: str, later_numbers: int = 0) -> Frame | None:
    """For an `original_name`, taking for the frame's the number that has so many after it.

    A camera's own name for a photo gives None.
    """
    numbers = list(_DIGITS.finditer(name))
    if len(numbers) <= later_numbers or _CAMERAS.fullmatch(name):
        return None
    found = numbers[-1 - later_numbers]
    start, end = name[: found.start()], name[found.end() :]
    has_file_name = bool(_VIDEO_FILE.fullmatch(start))
    is_sure = has_file_name or bool(_VIDEO_WORD.fullmatch(start))
    video = start if is_sure else f"{start}#{end}"
    return Frame(video, int(found[0]), is_sure, not _SAYS_NOTHING.fullmatch(start), has_file_name)


def folder(file: str) -> str:
    """That the file is in."""
    return paths.address(file).rpartition("/")[0]


@lru_cache(4096)
def without_splits(folder: str) -> str:
    """Less the folders that name a split, so that `train/cam1`, `val/cam1` and `val2017/cam1` are one."""
    return "/".join(part for part in folder.split("/") if not split_named(re.sub(r"20\d\d$", "", part)))


def name_hash(file: str) -> str:
    """Images are dealt in the order of this, so no seed and no order of theirs matters."""
    return hashlib.sha256(paths.name(file).encode(errors="replace")).hexdigest()


def short_names(files: Sequence[str]) -> list[str]:
    """Each file's name, with as many of its folders as tell the files apart. They survive a move of the set."""
    depth, distinct = 1, len(set(map(paths.address, files)))
    while len(set(names := [_path_end(file, depth) for file in files])) < distinct:
        depth += 1
    return names


def are_listed(files: Sequence[str], names: Iterable[str]) -> np.ndarray:
    """For each file, whether `names`, which came from `short_names`, has it."""
    listed = set(names)
    depths = {name.count("/") + 1 for name in listed}
    return np.array([any(_path_end(file, depth) in listed for depth in depths) for file in files], bool)


def _path_end(file: str, depth: int) -> str:
    return "/".join(paths.address(file).split("/")[-depth:])
