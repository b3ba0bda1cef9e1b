"""Groups: the frames of one video, the tiles of one scene, or the images that `group_by` gives one name."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.records import Records
from raydet.data.splits import names
from raydet.data.splits.names import Frame, Rectangle
from raydet.utils import paths
from raydet.utils.errors import InputError

_VIDEO_ID = "video_id"
_FRAME_FIELDS = ("frame_id", "frame_index", "frame_number", "frame")
_MOST_LATER_NUMBERS = 2  # in a name, after the frame's
_LEAST_FRAMES, _FAR_FRAMES = 6, 8
_MOST_NEAR_CHANGE = 0.6  # in a video, the next frame differs by less than this share of what a far one does


class Video(NamedTuple):
    """The frames of one name in one folder. Those of other folders may be of the same video."""

    name: str
    folder: str
    is_named: bool  # as `Frame` has it


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an image comes from, as far as that is known."""

    group: str = ""
    series: str = ""  # its video or its scene
    frame: int | None = None
    tile: Rectangle | None = None
    video: Video | None = None

    @property
    def can_be_cut(self) -> bool:
        """Whether its group may lie on both sides, with a gap between them. A patient may not."""
        return bool(self.series) and self.group == self.series


UNKNOWN = Origin()
ALONE = Origin()  # as `group_by: none` says. It is told from UNKNOWN by `is`.


def origins_by_name(files: Sequence[str], sketches: np.ndarray) -> list[Origin]:
    """For each file. Where a name could be a frame's or a numbered photo's, the pictures decide."""
    plain_names = [names.original_name(file) for file in files]
    origins = _of_tiles(files, plain_names)
    for later_numbers in range(_MOST_LATER_NUMBERS + 1):
        numbered = defaultdict(list)
        for image, name in enumerate(plain_names):
            if origins[image] is UNKNOWN and (frame := names.as_frame(name, later_numbers)):
                numbered[frame.video, names.without_splits(names.folder(files[image]))].append((image, frame))
        for frames in numbered.values():
            by_number = {frame.number: image for image, frame in frames}
            in_order = [by_number[number] for number in sorted(by_number)]
            if frames[0][1].is_sure or (len(in_order) >= _LEAST_FRAMES and _changes_gradually(sketches[in_order])):
                for image, frame in frames:
                    origins[image] = _of_frame(frame, files[image])
    return origins


def _of_tiles(files: Sequence[str], plain_names: Sequence[str]) -> list[Origin]:
    """Of the tiles, and of the images that they were cut from. The tiles of a frame belong to its video."""
    tiles = {image: tile for image, tile in enumerate(map(names.as_tile, plain_names)) if tile}
    sizes = Counter(_size(tile.place) for tile in tiles.values())
    origins, wholes = [UNKNOWN] * len(files), {}
    for image, tile in tiles.items():
        width, height = _size(tile.place)
        if width != height and sizes[width, height] == 1:  # four numbers of some other kind
            continue
        scenes = (tile.scene, re.sub(r"_\d+$", "", tile.scene))  # SAHI may add the image's number
        if frames := [frame for frame in map(names.as_frame, scenes) if frame and frame.is_sure]:
            origins[image] = _of_frame(frames[0], files[image])
        else:
            origins[image] = Origin(f"scene {tile.scene}", f"scene {tile.scene}", tile=tile.place)
            wholes.update(dict.fromkeys(scenes, Origin(f"scene {tile.scene}")))
    return [wholes.get(name, origin) for name, origin in zip(plain_names, origins, strict=True)]


def _size(place: Rectangle) -> tuple[int, int]:
    return place[2] - place[0], place[3] - place[1]


def _of_frame(frame: Frame, file: str) -> Origin:
    video = Video(frame.video, names.folder(file), frame.is_named)
    series = f"video {video.name}" + ("" if frame.has_file_name else f" in {video.folder}")
    return Origin(series, series, frame.number, video=video)


def _changes_gradually(sketches: np.ndarray) -> bool:
    """Photos of one camera or of one class are as far from the next as from one further on. Frames are nearer."""
    sketches = sketches - sketches.mean((1, 2), np.float32, keepdims=True)  # the light changes gradually in any case
    steps = (1, min(_FAR_FRAMES, len(sketches) // 2))
    near, far = (np.median(abs(sketches[step:] - sketches[:-step]).mean((1, 2))) for step in steps)
    return bool(near < _MOST_NEAR_CHANGE * far)


def origins_in(records: Records, by_name: Sequence[Origin], group_by: str) -> tuple[list[Origin], np.ndarray]:
    """For each image: its origin with what the annotations and `group_by` add, and whether `group_by` names it."""
    origins, files = list(by_name), records.files()
    if group_by == "none":
        return [ALONE] * len(files), np.ones(len(files), bool)
    if _VIDEO_ID.encode() in records.images.extra.content.tobytes():
        origins = [_in_its_video(records, image, origin) for image, origin in enumerate(origins)]
    if group_by == "auto":
        return origins, np.ones(len(files), bool)
    keys = [_key(records, image, file, group_by) for image, file in enumerate(files)]
    if group_by != f"field:{_VIDEO_ID}":
        origins = [replace(origin, group=key) if key else origin for origin, key in zip(origins, keys, strict=True)]
    return origins, np.array([bool(key) for key in keys])


def _in_its_video(records: Records, image: int, origin: Origin) -> Origin:
    fields, file = records.images.extra.fields(image), records.file(image)
    if not _is_stated(video := fields.get(_VIDEO_ID)):
        return origin
    stated = [fields[key] for key in _FRAME_FIELDS if isinstance(fields.get(key), int)]
    in_the_name = re.findall(r"\d{1,18}", names.original_name(file))[-1:]
    return _of_frame(Frame(str(video), int([*stated, *in_the_name, image][0]), is_sure=True), file)


def _is_stated(value: Any) -> bool:
    return value is not None and str(value) not in ("", "-1")


def _key(records: Records, image: int, file: str, group_by: str) -> str:
    if group_by == "folder":
        return f"folder {names.without_splits(names.folder(file))}"
    if group_by.startswith("field:"):
        field = group_by.removeprefix("field:").strip()
        value = records.images.extra.fields(image).get(field)
        return f"{field} {value}" if _is_stated(value) else ""
    found = re.search(group_by, paths.address(file) if "/" in group_by else paths.name(file))
    return f"group {'-'.join(filter(None, found.groups())) or found[0]}" if found else ""


def report_unnamed(origin: str, group_by: str, files: Sequence[str], is_named: np.ndarray, problems: Problems) -> None:
    """A `group_by` that names no image is a mistake."""
    unnamed = [paths.name(files[image]) for image in np.flatnonzero(~is_named).tolist()]
    lack = "the field is missing from" if group_by.startswith("field:") else "the pattern is not found in the name of"
    if not is_named.any():
        raise InputError(
            f"{origin}: group_by is '{group_by}', and {lack} every image, such as {unnamed[0]}. "
            "Write a pattern on the file's name, or `folder`, `field:NAME` or `none`."
        )
    message = f"group_by gives no group to {len(unnamed):,} of the images, as {lack} each"
    problems.add_text("no_group", origin, message, unnamed)
