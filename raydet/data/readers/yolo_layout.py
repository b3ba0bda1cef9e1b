"""Where a YOLO dataset's files are, by Ultralytics' `data.yaml`, Darknet's `obj.data`, or a bare list of names."""

import re
from collections.abc import Iterator
from typing import Any

from raydet.data.checks.problems import Problems
from raydet.data.images.reading import IMAGE_SUFFIXES
from raydet.data.readers.splits import same_split, split_named
from raydet.utils import paths, yamlio
from raydet.utils.errors import InputError, suggest

DESCRIPTIONS = ("data.yaml", "data.yml", "dataset.yaml", "obj.data")
NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_NOT_SPLITS = ("names", "nc", "classes", "path", "kpt_shape", "kpt_names", "flip_idx", "roboflow", "download", "backup")
_SAMPLE = 20
_SAME_SPLIT = {"val": "valid", "valid": "val"}


def description_in(folder: str, or_names: bool = True) -> str | None:
    """The folder's description, or with `or_names` its list of classes, which labelImg keeps among the labels."""
    wanted = [*DESCRIPTIONS, *([*NAME_LISTS, "labels/classes.txt"] if or_names else [])]
    return next((file for name in wanted if paths.is_file(file := paths.join(folder, name))), None)


def describe(path: str) -> dict[str, Any]:
    """The description as `data.yaml` would have it. Where it names no splits, the folders give them."""
    stated = _as_stated(path)
    return stated | _splits_by_folder(path) if "names" in stated and not splits(stated) else stated


def is_one_folder(path: str) -> bool:
    """Whether neither the description nor the folders beside it speak of splits."""
    return not splits(_as_stated(path)) and not _split_folders(_root(path))


def _as_stated(path: str) -> dict[str, Any]:
    if paths.name(path) in NAME_LISTS:
        return {"names": path}
    text = paths.read_text(path)
    if paths.suffix(path) == ".data":
        pairs = (line.partition("=") for line in text.splitlines() if not line.lstrip().startswith("#"))
        return {key.strip(): value.strip() for key, equals, value in pairs if equals}
    description = yamlio.parse(text, path)
    if not isinstance(description, dict):
        raise InputError(f"{path} is not a YOLO dataset: it should hold `names` and `train`.")
    return description


def _root(path: str) -> str:
    folder = paths.parent(path)
    return paths.parent(folder) if paths.name(folder) == "labels" else folder


def _image_folder(root: str) -> str:
    return paths.join(root, "images") if paths.is_folder(paths.join(root, "images")) else root


def _split_folders(root: str) -> dict[str, str]:
    """As `images/train`, or as `train/images`."""
    images = _image_folder(root)
    return {name: paths.join(images, name) for name in paths.listing(images) if split_named(name)}


def _splits_by_folder(path: str) -> dict[str, str]:
    return _split_folders(_root(path)) or {"train": _image_folder(_root(path))}


def splits(description: dict[str, Any]) -> list[str]:
    return [str(key) for key, value in description.items() if value and key not in _NOT_SPLITS]


def _entries(description: dict[str, Any], split: str, path: str) -> list[str]:
    by_name = {str(key): value for key, value in description.items()}
    if not (key := same_split(split, splits(description))):
        raise InputError(f"{path} has no split '{split}'. {suggest(split, splits(description))}")
    return list(map(str, by_name[key] if isinstance(by_name[key], list) else [by_name[key]]))


def has_split(path: str, split: str) -> bool:
    """Exports often name a folder that they do not hold."""
    description = describe(path)
    options = (
        own for entry in _entries(description, split, path) for own in _candidates(entry, _bases(description, path))
    )
    return any(paths.is_file(option) or paths.is_folder(option) for option in options)


def images_of(description: dict[str, Any], split: str, path: str) -> list[str]:
    """The paths of a split's images."""
    bases = _bases(description, path)
    places = [_find(entry, bases, path) for entry in _entries(description, split, path)]
    return [image for place in places for image in _images_in(place, bases)]


def _bases(description: dict[str, Any], path: str) -> list[str]:
    return [paths.join(paths.parent(path), str(description.get("path") or ".")), paths.parent(path)]


def class_names(description: dict[str, Any], path: str) -> list[str]:
    names = description.get("names")
    if isinstance(names, str):
        lines = paths.read_text(_find(names, [paths.parent(path)], path)).splitlines()
        names = [line.strip() for line in lines if line.strip()]
    elif isinstance(names, dict):
        by_number = {str(number): name for number, name in names.items()}
        names = [by_number.get(str(number)) for number in range(len(names))]
    if not isinstance(names, list) or not names or None in names:
        raise InputError(f"{path}: `names` must list the classes, numbered from 0 without gaps.")
    stated = description.get("nc", description.get("classes", len(names)))
    if str(stated) != str(len(names)):
        raise InputError(f"{path} says that there are {stated} classes but names {len(names)}. Make them agree.")
    return [str(name) for name in names]


def _candidates(entry: str, bases: list[str]) -> Iterator[str]:
    """Exports write paths from where they were made (`../train`, `data/train.txt`), so leading folders may go."""
    entry = entry.strip().replace("\\", "/")
    parts = entry.split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    # The bare `images` that is left of `../valid/images` could be any split's.
    tails = [tail for tail in tails if tail and (tail == entry or tail.rstrip("/") != "images")]
    for tail in tails:
        renamed = "/".join(_SAME_SPLIT.get(part, part) for part in tail.split("/"))
        yield from (paths.join(base, spelling) for spelling in dict.fromkeys([tail, renamed]) for base in bases)


def _find(entry: str, bases: list[str], path: str) -> str:
    for candidate in _candidates(entry, bases):
        if paths.is_file(candidate) or paths.is_folder(candidate):
            return candidate
    raise InputError(f"{path} names '{entry}', which is not there. Correct the path.")


def _images_in(place: str, bases: list[str]) -> list[str]:
    if paths.is_folder(place):
        names = paths.visible_files(place)
        return [paths.join(place, name) for name in names if paths.suffix(name) in IMAGE_SUFFIXES]
    images = []
    for line in filter(str.strip, paths.read_text(place, paths.MAX_ANNOTATION_BYTES).splitlines()):
        options = list(_candidates(line, [paths.parent(place), *bases])) or [place]
        found = (option for option in options if paths.is_file(option) or label_file(option))
        images.append(next(found, options[0]))
    return images


def label_places(image: str) -> tuple[str, str]:
    """Where an image's labels may be: in `labels` in place of the last `images`, or beside it."""
    beside = paths.join(paths.parent(image), paths.stem(image) + ".txt")
    return re.sub(r"(.*)/images/", r"\1/labels/", beside), beside


def label_file(image: str) -> str | None:
    """`a.jpg` has `a.txt`, or `a.jpg.txt` where that name would be another image's too."""
    spellings = [image, paths.join(paths.parent(image), paths.name(image) + ".any")]
    if paths.suffix(paths.stem(image)) in IMAGE_SUFFIXES:
        spellings.reverse()
    return next(filter(paths.is_file, (place for spelling in spellings for place in _all_label_places(spelling))), None)


def _all_label_places(image: str) -> Iterator[str]:
    """The usual ones, and those for an image in a subfolder that is itself named `images`."""
    in_labels, beside = label_places(image)
    yield from (in_labels, beside)
    for outer in list(re.finditer("/images(?=/)", beside))[-2::-1]:
        yield f"{beside[: outer.start()]}/labels{beside[outer.end() :]}"


def in_folder(listed: list[str], folder: str, path: str, split: str) -> list[str]:
    """The listed images in the dataset's `images`: in the subfolders that they are listed in, or else all together."""
    prefix = paths.address(paths.join(paths.parent(path), "images", split)) + "/"
    addresses = map(paths.address, listed)
    below = [
        address.removeprefix(prefix) if address.startswith(prefix) else paths.name(address) for address in addresses
    ]
    in_subfolders = [name for name in below if "/" in name]
    is_nested = any(paths.is_file(paths.join(folder, name)) for name in in_subfolders[:_SAMPLE])
    return [paths.join(folder, name if is_nested else paths.name(name)) for name in below]


def report_unpaired(name: str, orphans: list[str], twins: list[str], problems: Problems) -> None:
    """For a set with a text file for each image: the `orphans` have no image, and the `twins` could be for two."""
    message = "{n} label [file has|files have] no image, and [is|are] left out"
    problems.add("label_without_image", name, message, orphans)
    message = "{n} label [file|files] could be for two images. Remove one of each pair"
    problems.add("two_images_for_a_label", name, message, twins, fatal=True)
