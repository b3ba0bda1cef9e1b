"""Pascal VOC: the classic folder layout, or a flat folder of XML files beside their images."""

import math
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
from lxml import etree

from raydet.data.checks.problems import Problems
from raydet.data.images.reading import IMAGE_SUFFIXES
from raydet.data.marks import MODEL_LABELLED
from raydet.data.readers import shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.documents import parse_xml
from raydet.data.readers.drawn import DrawnObjects, attribute_value, tool_fields
from raydet.data.readers.image_files import find_images
from raydet.data.readers.splits import same_split
from raydet.job.schema import Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError, suggest

_SPLITS = "ImageSets/Main"


class NoLabels(InputError):
    """A list of a split names an image that has no XML file."""


def annotation_files(root: str) -> tuple[str, list[str]]:
    """The folder that holds the XML files, and their names."""
    folder = _first_folder(root, "Annotations", "annotations")
    return folder, [name for name in _files(folder, root) if paths.suffix(name) == ".xml"]


def _files(folder: str, root: str) -> list[str]:
    if folder == root:
        return [name for name in paths.listing(folder) if not name.startswith(".")]
    return paths.visible_files(folder)


def splits(root: str) -> list[str]:
    return [paths.stem(name) for name in paths.listing(paths.join(root, _SPLITS)) if name.endswith(".txt")]


def read(dataset: Dataset, source: str) -> Annotations:
    root = str(dataset.path)
    folder, names = annotation_files(root)
    files = {name[: -len(".xml")]: paths.join(folder, name) for name in names}
    documents = {
        key: _parse(files[key]) for key in (_keys_of_split(root, dataset.split, files) if dataset.split else files)
    }
    drawn = DrawnObjects(dataset, source)
    images = _image_files(dataset, folder, documents, drawn.problems)
    for (key, document), image in zip(documents.items(), images, strict=True):
        file = files[key]
        height, width = (_number(document, f"size/{side}", file, default=0) for side in ("height", "width"))
        fields: dict[str, Any] = {"image_id": key}
        if _is_set(document, MODEL_LABELLED):
            fields[MODEL_LABELLED] = True
        drawn.add_image(image, height, width, file, fields)
        for item in document.findall("object"):
            _add(drawn, item, file)
    return drawn.build()


def _add(drawn: DrawnObjects, item: Any, file: str) -> None:
    if not (name := (item.findtext("name") or "").strip()):
        raise InputError(f"{file}: an object has no <name>. Add its class.")
    box, degrees, outline = _geometry(item, file)
    if outline is not None and len(outline) == 4:
        drawn.note_rotated()
    if _is_set(item, "ignore"):
        return drawn.add_ignored(shapes.corners(box) if outline is None else outline)
    difficult = _is_set(item, "difficult") or _is_set(item, "Difficult")
    rotated = (box, degrees) if degrees % 360 else None
    if outline is None:
        rotated = _rotated_box_of_an_upright_one(item, file)
    extra = tool_fields(_attributes(item), rotated)
    if _is_set(item, MODEL_LABELLED):
        extra |= {MODEL_LABELLED: True, "score": _number(item, "score", file, default=1)}
    if item.find("part") is not None:
        drawn.unkept.append("the parts of objects")
    if outline is None:
        drawn.add_box(name, box, difficult, extra | ({"difficult": 1} if difficult else {}))
    else:
        drawn.add_parts(name, [outline], difficult=difficult, extra=extra)


def _attributes(item: Any) -> dict[str, Any]:
    """VOC's own where they say something, and those that CVAT adds."""
    attributes: dict[str, Any] = {flag: True for flag in ("truncated", "occluded") if _is_set(item, flag)}
    if (pose := (item.findtext("pose") or "").strip()) not in ("", "Unspecified"):
        attributes["pose"] = pose
    for tag in item.findall("actions/*"):
        attributes[str(tag.tag)] = (tag.text or "").strip() == "1"
    for tag in item.findall("attributes/attribute"):
        if (name := tag.findtext("name")) and name != "rotation":
            attributes[name] = attribute_value(tag.findtext("value"))
    return attributes


def _is_set(item: Any, flag: str) -> bool:
    return (item.findtext(flag) or "").strip().lower() in ("1", "1.0", "true")


def _geometry(item: Any, file: str) -> tuple[list[float], float, np.ndarray | None]:
    """An object's box, the degrees by which that is turned, and its corners unless it is upright."""
    if item.find("bndbox/xmin") is None and (corners := _listed_corners(item, file)) is not None:
        return shapes.box_around(corners), 0, corners
    if item.find("robndbox") is not None and item.find("bndbox") is None:
        box, degrees = _robndbox(item, file)
    else:
        left, top, right, bottom = (_number(item, f"bndbox/{edge}", file) for edge in ("xmin", "ymin", "xmax", "ymax"))
        box = [left, top, right - left, bottom - top]
        degrees = _number(item, "attributes/attribute[name='rotation']/value", file, default=0)  # CVAT's
    return box, degrees, shapes.turned(shapes.corners(box), degrees) if degrees % 360 else None


def _robndbox(item: Any, file: str) -> tuple[list[float], float]:
    """roLabelImg's box before it is turned, and the degrees. The file has its centre, and radians."""
    x, y, width, height, angle = (_number(item, f"robndbox/{tag}", file) for tag in ("cx", "cy", "w", "h", "angle"))
    return [x - width / 2, y - height / 2, width, height], math.degrees(angle)


def _rotated_box_of_an_upright_one(item: Any, file: str) -> tuple[list[float], float] | None:
    """A `<robndbox>` at an angle of 0, or the rotated box that some sets give beside the `<bndbox>` around it."""
    with suppress(InputError):  # the object has its box, and these tags may be something else
        if item.find("robndbox/cx") is not None:
            return _robndbox(item, file)
        corners = _listed_corners(item, file)
        if corners is not None and len(np.unique(corners, axis=0)) == 4:
            return shapes.unturned(shapes.rotated_box_around(corners))
    return None


def _listed_corners(item: Any, file: str) -> np.ndarray | None:
    """Aerial sets name them in many ways, such as `<polygon><x1>`, `<bndbox><x0>` and `<robndbox><x_left_top>`."""
    for shape in item:
        xs, ys = ([tag for tag in shape.iterdescendants() if str(tag.tag).startswith(axis)] for axis in "xy")
        if shape.tag != "part" and len(xs) == len(ys) >= 3:
            path_of = etree.ElementTree(item).getelementpath  # it tells apart tags of one name, as in `polygon/x[2]`
            return np.array([[_number(item, path_of(tag), file) for tag in axis] for axis in (xs, ys)]).T
    return None


def _image_files(dataset: Dataset, folder: str, documents: dict[str, Any], problems: Problems) -> list[str]:
    """The file that `<filename>` names. That is often its name on the labeller's machine: then the XML's own stem."""
    root = str(dataset.path)
    image_folder = dataset.images or _first_folder(root, "JPEGImages", "images")
    present = set(_files(image_folder, root))
    by_stem = defaultdict(list)
    for name in sorted(name for name in present if paths.suffix(name) in IMAGE_SUFFIXES):
        by_stem[name.rpartition(".")[0]].append(name)
    stated = {
        key: paths.name((document.findtext("filename") or "").strip().replace("\\", "/"))
        for key, document in documents.items()
    }
    stated = {
        key: name and key[: -len(paths.name(key))] + name for key, name in stated.items()
    }  # in the same subfolder
    claims, names, overruled = Counter(stated.values()), [], []
    for key, name in stated.items():
        guesses = by_stem.get(key, [])
        # A name that several files record was copied from one to the next.
        if name in guesses or (name in present and (claims[name] == 1 or not guesses)):
            overruled += [f"{key}.xml names {name}"] * bool(guesses and name not in guesses)
        elif len(guesses) > 1:
            raise InputError(
                f"{paths.join(folder, key)}.xml could be for {' or '.join(guesses)}. Name one in <filename>."
            )
        else:
            name = guesses[0] if guesses else name or f"{key}.jpg"
        names.append(name)
    message = "{n} XML [file names|files name] another image than the one of [its|their] own name, and that is used"
    problems.add("renamed_image", root, message, overruled)
    if names and not present & set(names):
        return find_images(names, paths.join(folder, f"{next(iter(documents))}.xml"), dataset.images, problems)
    return [paths.join(image_folder, name) for name in names]


def _first_folder(root: str, *names: str) -> str:
    return next((paths.join(root, name) for name in names if paths.is_folder(paths.join(root, name))), root)


def _keys_of_split(root: str, split: str, files: dict[str, str]) -> list[str]:
    split = same_split(split, known := splits(root)) or split
    if split not in known:
        fix = suggest(split, known) if known else "Remove `split`, or use `holdout`."
        raise InputError(f"{root} has no {_SPLITS}/{split}.txt. {fix}")
    path = paths.join(root, _SPLITS, f"{split}.txt")
    keys: dict[str, int] = {}
    for number, line in enumerate(paths.read_text(path).splitlines(), 1):
        key = line.strip().replace("\\", "/")
        if not key:
            continue
        if key not in files and paths.suffix(key) in IMAGE_SUFFIXES:
            key = key.rpartition(".")[0]
        if key not in files:
            raise NoLabels(f"{path}, line {number}: there is no {key}.xml. Add it or remove the line.")
        if keys.setdefault(key, number) != number:
            raise InputError(f"{path}, line {number}: {key} is already on line {keys[key]}. Remove one.")
    return list(keys)


def _parse(file: str) -> Any:
    document = parse_xml(file)
    if document.tag != "annotation":
        raise InputError(
            f"{file} is not a VOC file: it starts with <{document.tag}>. Move it, or name it alone in `path`."
        )
    return document


def _number(element: Any, tag: str, file: str, default: float | None = None) -> float:
    text = (element.findtext(tag) or "").strip()
    try:
        number = default if not text and default is not None else float(text)
    except ValueError:
        number = float("nan")
    if not abs(number) < 2**31:
        raise InputError(f"{file}: <{tag}> is {text!r}. Write a number of pixels, with a point for decimals.")
    return number
