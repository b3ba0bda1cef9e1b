"""Finds the image files that an annotation file names, wherever its tool put them."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from urllib.parse import unquote

from raydet.data.checks.problems import Problems
from raydet.data.marks import LOCAL_FILES
from raydet.data.readers.splits import split_in
from raydet.utils import paths
from raydet.utils.errors import InputError, some

_SAMPLE = 20
_IMAGE_FOLDER = re.compile(r"(jpeg)?images?|imgs?|data|pictures|photos|frames", re.IGNORECASE)
_ELSEWHERE = re.compile(r"/|\.\./|[A-Za-z]:/|\w+://")  # how a path of another machine starts


def usual_folders(annotation_file: str) -> list[str]:
    """The file's own folder, and then where COCO's and CVAT's layouts put the images."""
    here, split = paths.parent(annotation_file), paths.stem(annotation_file).rpartition("_")[2]
    relative = (".", "images", f"../images/{split}", "../images", f"../{split}", "..")
    return list(dict.fromkeys(paths.join(here, folder) for folder in relative))


def find_images(names: Sequence[str], annotation_file: str, folder: str | None, problems: Problems) -> list[str]:
    """A path for each recorded name. One that is not found keeps a path that does not exist, to be reported later.

    `folder` is the dataset's `images`. Images are looked for by name only where the recorded paths lead nowhere.
    """
    names = [_as_path(name.replace("\\", "/"), folder) for name in names]
    sample = [name for name in names[:: len(names) // _SAMPLE + 1] if not name.startswith(("http://", "https://"))]
    folders = [folder] if folder else usual_folders(annotation_file)
    base = _holder(sample, folders, annotation_file)
    files = [paths.join(base or folders[0], name) for name in names]
    lost = [
        number
        for number, name in enumerate(names)
        if not base or (_ELSEWHERE.match(name) and not paths.is_remote(name) and not paths.is_file(files[number]))
    ]
    by_name = _by_name(folder or paths.parent(annotation_file), is_chosen=bool(folder)) if lost else {}
    found = []
    for number in lost:
        if file := _best_match(names[number], by_name, annotation_file):
            files[number] = file
            found.append(file)
        elif paths.is_remote(names[number]):
            files[number] = paths.join(folders[0], paths.name(names[number]))
    message = "{n} [image is|images are] not at the recorded path, and [was|were] found by name"
    problems.add("image_found_by_name", annotation_file, message, found)
    return files


def _as_path(name: str, folder: str | None) -> str:
    """Label Studio's URL of a file as its path, if that is in `folder`, or if it exists and no folder is given."""
    path = name
    if name.startswith(LOCAL_FILES):
        path = "/" + unquote(name.removeprefix(LOCAL_FILES), errors="surrogateescape")
    elif not (folder and paths.is_remote(folder)):
        return name
    if not folder:
        return path if paths.is_file(path) else name
    prefix = paths.address(folder).rstrip("/") + "/"  # joined to `folder` again, a URL gets that one's options
    return path.removeprefix(prefix) if path.startswith(prefix) and "?" not in path else name


def _holder(sample: list[str], folders: list[str], annotation_file: str) -> str | None:
    """The folder that the recorded paths start from. The annotation file's own needs no guess, so it wins."""
    hits = {folder: [file for name in sample if paths.is_file(file := paths.join(folder, name))] for folder in folders}
    most = max(map(len, hits.values()))
    best = [folder for folder in folders if len(hits[folder]) == most]
    if not most or best[0] == folders[0]:
        return best[0] if most else None
    if len(distinct := {os.path.realpath(hits[folder][0]): hits[folder][0] for folder in best}) > 1:
        raise _ambiguous(annotation_file, list(distinct.values()))
    return best[0]


def _by_name(folder: str, is_chosen: bool) -> dict[str, list[str]]:
    """The files below the folder, and below its neighbours that are named as image folders or splits are."""
    roots, above = [folder], paths.parent(folder)
    for name in [] if is_chosen else paths.listing(above):
        if (_IMAGE_FOLDER.fullmatch(name) or split_in(name)) and not paths.is_hidden(name):
            roots.append(paths.join(above, name))
    by_name = defaultdict(list)
    for root in dict.fromkeys(roots):
        for file in paths.visible_files(root):
            by_name[paths.name(file)].append(paths.join(root, file))
    return by_name


def _best_match(recorded: str, by_name: dict[str, list[str]], annotation_file: str) -> str | None:
    """Of several files of that name, the one whose folders end as the recorded ones do, or that is in the
    same split.
    """
    # Label Studio records a URL, and puts a random prefix before the name of an uploaded file.
    address = unquote(recorded.partition("?d=")[2] or recorded.partition("?")[0])
    spellings = (recorded.rpartition("/")[2], paths.name(address), re.sub(r"^[0-9a-f]{8}-", "", paths.name(address)))
    candidates = next(filter(None, map(by_name.get, spellings)), [])
    folders, split = address.split("/")[-2::-1], split_in("/".join(annotation_file.split("/")[-2:]))

    def likeness(file: str) -> tuple[int, bool]:
        own = file.split("/")[-2::-1]
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(folders, own, strict=False))))
        return shared, bool(split) and split_in("/".join(own[1::-1])) == split

    best = [file for file in candidates if likeness(file) == max(map(likeness, candidates))]
    if len({os.path.realpath(file) for file in best}) > 1:
        raise _ambiguous(annotation_file, best)
    return best[0] if best else None


class AmbiguousImages(InputError):
    """An annotation file's images could be in several folders."""


def _ambiguous(annotation_file: str, candidates: list[str]) -> InputError:
    return AmbiguousImages(
        f"{annotation_file} names an image that could be {' or '.join(candidates[:2])}"
        f"{f' or {some(candidates[2:], 1)}' * (len(candidates) > 2)}. Set this dataset's `images` to the right folder."
    )
