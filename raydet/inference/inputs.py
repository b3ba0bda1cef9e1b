"""The images and videos that `raydet predict` is given, and the names of their drawn copies."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from PIL import Image

from raydet.data.images.reading import IMAGE_SUFFIXES
from raydet.store.outputs import written_below
from raydet.utils import paths
from raydet.utils.errors import InputError

_VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".avi", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".mts", ".m2ts", ".wmv", ".asf", ".flv"),
    *(".3gp", ".ogv", ".mxf", ".vob", ".h264", ".264", ".h265", ".hevc", ".mjpeg", ".y4m"),
)
_PICTURES = ("JPEG", "PNG", "GIF", "JPEG2000", "AVIF", "WEBP", "TIFF", "BMP", "PPM", "TGA", "PCX", "QOI", "SGI", "PSD")
_TEXTS = (".txt", ".json", ".xml", ".csv", ".yaml", ".yml", ".md", ".html", ".py", ".pth", ".parquet")
_LONGEST_NAME = 200  # in bytes


@dataclass(frozen=True)
class Input:
    file: str
    is_video: bool
    drawing: str  # its name in the output folder


@dataclass(frozen=True)
class Inputs:
    files: list[Input]
    passed_over: Counter[str]  # the other files in the folders, by suffix


def find_inputs(places: Sequence[str]) -> Inputs:
    """A folder gives every file that can be decoded, less raydet's own drawings."""
    is_video: dict[str, bool] = {}
    passed_over = Counter[str]()
    for place in (paths.join(os.getcwd(), place) for place in places):
        if paths.is_file(place):
            is_video[place] = bool(_is_video(place))  # if it is neither, reading it says so
            continue
        if not paths.is_folder(place):
            raise InputError(f"{place} does not exist. Name images or videos, or folders of them.")
        names = paths.visible_files(place)
        ours = written_below(place, names)
        kinds = {file: _is_video(file) for name in names if (file := paths.join(place, name)) not in ours}
        if all(kind is None for kind in kinds.values()):
            raise InputError(f"{place} holds no images or videos.")
        is_video |= {file: kind for file, kind in kinds.items() if kind is not None}
        passed_over.update(paths.suffix(file) or "no suffix" for file, kind in kinds.items() if kind is None)
    videos = [file for file in is_video if is_video[file]]
    if videos and not find_spec("av"):
        raise InputError(f"{videos[0]} is a video, and reading it needs PyAV: pip install 'raydet[video]'")
    drawings = _drawing_names(is_video)
    return Inputs([Input(file, is_video[file], drawings[file]) for file in is_video], passed_over)


def _is_video(file: str) -> bool | None:
    """False for an image, and None for a file that is neither. Where the suffix does not tell, the content does."""
    suffix = paths.suffix(file)
    if suffix in IMAGE_SUFFIXES or suffix in _VIDEO_SUFFIXES:
        return suffix in _VIDEO_SUFFIXES
    if suffix in _TEXTS:
        return None
    try:
        with paths.open_input(file) as stream, Image.open(stream, formats=_PICTURES) as image:
            return image.format == "GIF" and bool(getattr(image, "is_animated", False))
    except Image.DecompressionBombError:
        return False
    except (OSError, ValueError):
        if not find_spec("av"):
            return None
        from raydet.inference.videos import holds_a_video

        return True if holds_a_video(file) else None


def _drawing_names(is_video: dict[str, bool]) -> dict[str, str]:
    """Each keeps its place below the folder that holds all the inputs."""
    places = {file: os.path.join("/", paths.address(file)) for file in is_video}
    root = os.path.commonpath({os.path.dirname(place) for place in places.values()})
    names: dict[str, str] = {}
    taken = set()
    for file, place in places.items():
        kind, suffix = ("videos", ".mp4") if is_video[file] else ("images", ".jpg")
        # A name that is not UTF-8 could not be listed in JSON.
        relative = os.fsencode(os.path.relpath(place, root)).decode(errors="backslashreplace").replace("\\", "%")
        folder, name = os.path.split(f"{kind}/{relative if paths.suffix(relative) == suffix else relative + suffix}")
        if len(name.encode()) > _LONGEST_NAME or (folder, name.lower()) in taken:
            mark = hashlib.sha256(os.fsencode(relative)).hexdigest()[:8]
            name = f"{name.encode()[: _LONGEST_NAME - 20].decode(errors='ignore').removesuffix(suffix)}-{mark}{suffix}"
        taken.add((folder, name.lower()))
        names[file] = f"{folder}/{name}"
    return names


def require_apart(inputs: Sequence[Input], out: str) -> None:
    """Refuses to draw into a folder that holds inputs, where the next call could not tell them from the drawings."""
    for folder in {paths.join(out, item.drawing.partition("/")[0]) for item in inputs}:
        start = f"{paths.address(folder)}/"
        if inside := next((item.file for item in inputs if paths.address(item.file).startswith(start)), None):
            raise InputError(
                f"The drawn copies would go into {folder}, which holds the input {inside}. "
                "Name another folder with --out, or add --no-draw."
            )
