"""Pascal VOC: the classic folder layout, or a flat folder of XML files beside their images."""

from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from raydet.data.images import IMAGE_SUFFIXES
from raydet.data.readers.annotations import Annotations
from raydet.data.records import RecordsBuilder
from raydet.job.schema import Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError, suggest

_SPLITS = "ImageSets/Main"


def annotation_files(root: str) -> tuple[str, list[str]]:
    """The folder that holds the XML files, and their names."""
    folder = _first_folder(root, "Annotations", "annotations")
    names = paths.listing(folder, recursive=folder != root)
    return folder, [name for name in names if paths.suffix(name) == ".xml" and not paths.name(name).startswith(".")]


def splits(root: str) -> list[str]:
    return [paths.stem(name) for name in paths.listing(paths.join(root, _SPLITS)) if name.endswith(".txt")]


def read(dataset: Dataset, source: str) -> Annotations:
    root = str(dataset.path)
    folder, names = annotation_files(root)
    files = {name[: -len(".xml")]: paths.join(folder, name) for name in names}
    image_folder = dataset.images or _first_folder(root, "JPEGImages", "images")
    images = {
        name.rpartition(".")[0]: name
        for name in paths.listing(image_folder, recursive=image_folder != root)
        if paths.suffix(name) in IMAGE_SUFFIXES
    }
    builder = RecordsBuilder()
    labels: dict[str, int] = {}
    for key in _keys_of_split(root, dataset.split, files) if dataset.split else files:
        file = files[key]
        document = _parse(file)
        # `<filename>` often names the image as it was on the labeller's machine, so the XML's own name comes first.
        stated = paths.name((document.findtext("filename") or f"{key}.jpg").strip().replace("\\", "/"))
        height, width = (int(_number(document, f"size/{side}", file, default=0)) for side in ("height", "width"))
        builder.add_image(paths.join(image_folder, images.get(key, stated)), height, width, source, {"image_id": key})
        for item in document.findall("object"):
            if not (name := (item.findtext("name") or "").strip()):
                raise InputError(f"{file}: an object has no <name>. Add its class.")
            left, top, right, bottom = (
                _number(item, f"bndbox/{edge}", file) for edge in ("xmin", "ymin", "xmax", "ymax")
            )
            difficult = (item.findtext("difficult") or "").strip().lower() in ("1", "1.0", "true")
            label = labels.setdefault(name, len(labels))
            extra = {"difficult": 1} if difficult else None
            builder.add_object((left, top, right - left, bottom - top), label, difficult=difficult, extra=extra)
    builder.classes = list(labels)
    return Annotations(builder.build(), class_ids=())


def _first_folder(root: str, *names: str) -> str:
    return next((paths.join(root, name) for name in names if paths.is_folder(paths.join(root, name))), root)


def _keys_of_split(root: str, split: str, files: dict[str, str]) -> list[str]:
    if split not in (known := splits(root)):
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
            raise InputError(f"{path}, line {number}: there is no {key}.xml. Add it or remove the line.")
        if keys.setdefault(key, number) != number:
            raise InputError(f"{path}, line {number}: {key} is already on line {keys[key]}. Remove one.")
    return list(keys)


def _parse(file: str) -> Element:
    try:
        document: Element = ElementTree.fromstring(paths.read_input(file))
    except DefusedXmlException:
        raise InputError(f"{file} declares XML entities, which are not read. Write their text out.") from None
    except (ParseError, LookupError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{file} is not valid XML ({error}). Correct it or export it again.") from None
    if document.tag != "annotation":
        raise InputError(f"{file} is not a VOC file: it starts with <{document.tag}>. Export as Pascal VOC or COCO.")
    return document


def _number(element: Element, tag: str, file: str, default: float | None = None) -> float:
    text = (element.findtext(tag) or "").strip()
    try:
        number = default if not text and default is not None else float(text)
    except ValueError:
        number = float("nan")
    if not abs(number) < 2**31:
        raise InputError(f"{file}: <{tag}> is {text!r}. Write a number of pixels, with a point for decimals.")
    return number
