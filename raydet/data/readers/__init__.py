"""One reader for each annotation format, chosen by the files' content unless the job names one."""

from raydet.data.needs import Needs
from raydet.data.readers import coco, createml, cvat, formats, label_studio, labelme, voc, yolo, yolo_layout
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.splits import same_split
from raydet.job.schema import Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError, some


def read(dataset: Dataset, source: str, needs: Needs | None = None) -> Annotations:
    """One dataset as its files state it. Its images belong to `source`, unless they name their own."""
    if dataset.path is None:
        from raydet.data.readers import catalog

        return catalog.read(dataset, source)
    path, needs = dataset.path, needs or Needs()
    require(dataset)
    kind = dataset.format or detect_format(path)
    if kind in ("voc", "yolo"):
        return (voc if kind == "voc" else yolo).read(dataset, source)
    if kind == "cvat":
        return cvat.read(dataset.model_copy(update={"path": _the_one(path, _files_in(path, "cvat"))}), source)
    if dataset.split and not paths.is_folder(path):
        raise InputError(f"{path} has no splits, as it is one file. Remove `split`, or use `holdout`.")
    place = paths.join(path, same_split(dataset.split, paths.listing(path)) or dataset.split) if dataset.split else path
    files = _files_in(place, "coco" if kind in ("lvis", "omni3d") else kind)
    if kind in ("labelme", "createml"):
        return (labelme if kind == "labelme" else createml).read(dataset, source, files)
    dataset = dataset.model_copy(update={"path": _the_one(place, files)})
    return label_studio.read(dataset, source) if kind == "label_studio" else coco.read(dataset, source, needs)


def _files_in(place: str, kind: str) -> list[str]:
    """The file itself, or the folder's files of one format."""
    if paths.is_file(place):
        return [place]
    suffix, format_of = (".xml", formats.of_xml) if kind == "cvat" else (".json", formats.of_json)
    return [
        file for file in _with_suffix(place, suffix) if not coco.is_beside_the_boxes(file) and format_of(file) == kind
    ]


def _with_suffix(folder: str, suffix: str) -> list[str]:
    names = [name for name in paths.listing(folder) if paths.suffix(name) == suffix and not paths.is_hidden(name)]
    return [paths.join(folder, name) for name in names]


def _the_one(place: str, files: list[str]) -> str:
    if len(files) != 1:
        found = some(map(paths.name, files), 6) or "no annotation file"
        raise InputError(f"{place} holds {found}. Set `path` to the one annotation file to read.")
    return files[0]


def require(dataset: Dataset) -> None:
    """Fails if the dataset's paths do not exist."""
    for path in filter(None, (dataset.path, dataset.images)):
        if not paths.is_file(path) and not paths.is_folder(path):
            raise InputError(f"{path} does not exist. Correct the dataset's path in the job.")


def detect_format(path: str) -> str:
    """The `format` of a file or a folder."""
    if kind := _format_of_file(path) if paths.is_file(path) else _format_of_folder(path):
        return kind
    raise InputError(
        f"{path} is in none of the formats that are read: COCO, VOC, YOLO, CVAT, Label Studio, LabelMe and CreateML. "
        "Point `path` at one of those, or set `format`."
    )


def _format_of_file(file: str) -> str | None:
    if paths.suffix(file) in (".yaml", ".yml", ".data") or paths.name(file) in yolo_layout.NAME_LISTS:
        return "yolo"
    if paths.suffix(file) == ".json":
        kind = formats.of_json(file)
        return kind if kind in formats.JSON_FORMATS else "coco"  # whose reader says what the file lacks
    if paths.suffix(file) == ".xml" and formats.of_xml(file) == "voc":
        raise InputError(f"{file} is one image's VOC file. Set `path` to its folder.")
    return "cvat" if paths.suffix(file) == ".xml" else None


def _format_of_folder(folder: str) -> str | None:
    if yolo_layout.description_in(folder, or_names=False):
        return "yolo"
    xml_folder, names = voc.annotation_files(folder)
    if names:
        return "cvat" if formats.of_xml(paths.join(xml_folder, names[0])) == "cvat" else "voc"
    for name in [".", *(name for name in paths.listing(folder) if not paths.is_hidden(name))]:
        kinds = map(formats.of_json, _with_suffix(paths.join(folder, name), ".json"))
        if kind := next((kind for kind in kinds if kind in formats.JSON_FORMATS), None):
            return kind
    return "yolo" if yolo_layout.description_in(folder) else next(("coco" for _ in _with_suffix(folder, ".json")), None)
