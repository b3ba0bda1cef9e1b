"""Where a DOTA dataset's files are: `labelTxt` beside `images`, as `train/labelTxt` or as `labelTxt/train`."""

import re

from raydet.data.images.reading import IMAGE_SUFFIXES
from raydet.data.readers import yolo_layout
from raydet.data.readers.splits import same_split, split_named
from raydet.utils import paths
from raydet.utils.errors import InputError, some, suggest

_FOLDER_NAME = re.compile(r"labelTxt.*|annfiles", re.IGNORECASE)  # the second is MMRotate's
_FIRST_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*(imagesource:|gsd:|([-+.\deE]+[ \t]+){8}[^-+.\d\s])")
_SAMPLE = 20


def is_named_for_labels(folder: str) -> bool:
    """Whether it has one of the names that DOTA's tools give the folder of label files."""
    return bool(_FOLDER_NAME.fullmatch(paths.name(folder)))


def label_files(folder: str) -> list[str]:
    """The folder's text files, less a list of classes."""
    names = [name for name in paths.listing(folder) if paths.suffix(name) == ".txt" and not paths.is_hidden(name)]
    return [paths.join(folder, name) for name in names if name not in yolo_layout.NAME_LISTS]


def holds_labels(folder: str) -> bool:
    """Whether DOTA's label files are right in it. A folder of any name may tell so by how its files begin."""
    files = label_files(folder)
    if is_named_for_labels(folder) or is_named_for_labels(paths.parent(folder)):
        return bool(files)
    return any(map(_begins_as_a_label_file, files[:: len(files) // _SAMPLE + 1]))


def _begins_as_a_label_file(file: str) -> bool:
    if not paths.is_file(file):
        return False
    with paths.open_input(file) as stream:
        return bool(_FIRST_LINE.match(stream.read(1024)))


def label_folders(root: str) -> list[str]:
    """Those of the set at `root` and of its splits. `root` may be such a folder itself."""
    if holds_labels(root):
        return [root]
    places = [root, *(paths.join(root, name) for name in paths.listing(root) if split_named(name))]
    candidates = [root, *(paths.join(place, name) for place in places for name in paths.listing(place))]
    found = []
    for folder in filter(is_named_for_labels, candidates):
        if holds_labels(folder):
            found.append(folder)
        else:  # it has a folder for each split, or one that an archive was unpacked into
            inside = [paths.join(folder, name) for name in paths.listing(folder) if not paths.is_hidden(name)]
            found += filter(holds_labels, inside)
    return found


def splits(path: str) -> dict[str, list[str]]:
    """The folders of label files by the name of their split, which is empty where they are in none."""
    root = _root(path)
    found: dict[str, list[str]] = {}
    for folder in label_folders(root):
        parts = paths.address(folder).removeprefix(paths.address(root)).split("/")
        found.setdefault(next(filter(split_named, parts), ""), []).append(folder)
    return found


def label_folder(path: str, split: str | None) -> str:
    """The one folder of label files that a dataset means. A set that has splits is by default its training split."""
    by_split = splits(path)
    named = list(filter(None, by_split))
    if not split and ("" in by_split or not named):
        folders = by_split.get("", [])
        if not folders and label_files(path):  # `format` says what these are, though they are empty or malformed
            folders = [path]
    elif key := same_split(split or "train", named):
        folders = by_split[key]
    else:
        folders = label_folders(paths.join(_root(path), split)) if split else []  # a split of an unusual name
        if not folders:
            fix = f"Set `split`. {suggest(split or 'train', named)}" if named else "Remove `split`, or use `holdout`."
            raise InputError(f"{path} has no split '{split or 'train'}'. {fix}")
    if not folders:
        raise InputError(f"{path} has no folder `labelTxt` with DOTA's label files. Set `path` to their folder.")
    if len(folders) > 1:
        raise InputError(f"{path} has several folders of labels ({some(folders)}). Set `path` to one of them.")
    return folders[0]


def _root(path: str) -> str:
    """The set's folder, where `path` is that or a `data.yaml` in it."""
    return paths.parent(path) if paths.is_file(path) else path


def images_of(labels: str, stated_folder: str | None = None) -> list[str]:
    """The images for a folder of label files: in the dataset's `images`, among the labels, or in `images` beside."""
    if stated_folder:
        return _images(stated_folder, paths.visible_files(stated_folder))
    if among_the_labels := _images(labels, paths.listing(labels)):
        return among_the_labels
    above = paths.parent(labels)
    places = [paths.join(above, "images")]
    if is_named_for_labels(above):
        places = [paths.join(above, "../images", paths.name(labels)), paths.join(above, "../images")]
    folder = next(filter(paths.is_folder, places), None)
    return _images(folder, paths.visible_files(folder)) if folder else []


def _images(folder: str, names: list[str]) -> list[str]:
    names = [name for name in names if paths.suffix(name) in IMAGE_SUFFIXES and not paths.is_hidden(name)]
    return [paths.join(folder, name) for name in names]


def is_described_by(description: str) -> bool:
    """Whether a YOLO description, as Roboflow adds one, is that of a set whose only labels are in DOTA's format."""
    folders = label_folders(paths.parent(description))
    if not folders:
        return False
    stated = yolo_layout.describe(description)
    for split in yolo_layout.splits(stated):
        if yolo_layout.has_split(description, split):
            files = filter(None, map(yolo_layout.label_file, yolo_layout.images_of(stated, split, description)))
            if any(paths.parent(file) not in folders for file in files):
                return False
    return True
