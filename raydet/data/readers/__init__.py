"""One reader for each annotation format, chosen by the files' content unless the job names one."""

from collections.abc import Callable

from raydet.data.readers import (
    bare_images,
    coco,
    createml,
    cvat,
    dota,
    dota_layout,
    formats,
    label_studio,
    labelme,
    user_reader,
    voc,
    yolo,
    yolo_layout,
)
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.reserved_classes import without_reserved_classes
from raydet.data.readers.rotated import with_rotated_boxes
from raydet.data.readers.splits import same_split
from raydet.data.requirements import DataRequirements
from raydet.job.schema import Dataset, Target
from raydet.utils import paths
from raydet.utils.errors import InputError, some

FORMAT_NAMES = "COCO, VOC, YOLO, DOTA, CVAT, Label Studio, LabelMe and CreateML"
_ROTATED = (
    "{n} [box is|boxes are] rotated, and this model gets the upright box around [it|each]. "
    "raydet/rotated_r18 learns the angle"
)
_Read = Callable[[Dataset, str, DataRequirements], Annotations]  # of a dataset, its source, and what the model needs


def _read_coco(dataset: Dataset, source: str, needs: DataRequirements) -> Annotations:
    return coco.read(_one_file(dataset, _place(dataset), "coco"), source, needs)


def _read_label_studio(dataset: Dataset, source: str, needs: DataRequirements) -> Annotations:
    return label_studio.read(_one_file(dataset, _place(dataset), "label_studio"), source)


_READERS: dict[str, _Read] = {
    "coco": _read_coco,
    "lvis": _read_coco,
    "omni3d": _read_coco,
    "label_studio": _read_label_studio,
    "voc": lambda dataset, source, _: voc.read(dataset, source),
    "yolo": lambda dataset, source, _: yolo.read(dataset, source),
    "dota": lambda dataset, source, _: dota.read(dataset, source),
    "cvat": lambda dataset, source, _: cvat.read(_one_file(dataset, str(dataset.path), "cvat"), source),
    "labelme": lambda dataset, source, _: labelme.read(dataset, source, _files_in(_place(dataset), "labelme")),
    "createml": lambda dataset, source, _: createml.read(dataset, source, _files_in(_place(dataset), "createml")),
}


def read(dataset: Dataset, source: str, needs: DataRequirements | None = None) -> Annotations:
    """One dataset as its files state it. Its images belong to `source`, unless they name their own."""
    needs = needs or DataRequirements()
    found = _read(dataset, source, needs)
    if needs.is_rotated:
        return with_rotated_boxes(found)
    found.problems.add("rotated_box", str(dataset.path or dataset.catalog), _ROTATED, found.rotated)
    return found


def _read(dataset: Dataset, source: str, needs: DataRequirements) -> Annotations:
    if dataset.path is None:
        from raydet.data.readers import catalog

        return catalog.read(dataset, source)
    require(dataset)
    if isinstance(dataset.format, Target):
        found = user_reader.read(dataset.format, dataset, source)
    else:
        found = _READERS[dataset.format or detect_format(dataset.path)](dataset, source, needs)
    return without_reserved_classes(found, dataset)


def _place(dataset: Dataset) -> str:
    """The dataset's path, or the folder of its split, for the formats whose files have no splits in them."""
    path = str(dataset.path)
    if not dataset.split:
        return path
    if not paths.is_folder(path):
        raise InputError(f"{path} has no splits, as it is one file. Remove `split`, or use `holdout`.")
    return paths.join(path, same_split(dataset.split, paths.listing(path)) or dataset.split)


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


def _one_file(dataset: Dataset, place: str, kind: str) -> Dataset:
    """The dataset, with the only file of its format at `place` as its path."""
    files = _files_in(place, kind)
    if len(files) != 1:
        found = some(map(paths.name, files), 6) or "no annotation file"
        raise InputError(f"{place} holds {found}. Set `path` to the one annotation file to read.")
    return dataset.model_copy(update={"path": files[0]})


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
        f"{path} is in none of the formats that are read: {FORMAT_NAMES}.\n"
        "Point `path` at one of those, or set `format` to one of them or to a reader of your own."
        f"{bare_images.advice_for(path)}"
    )


def _format_of_file(file: str) -> str | None:
    if paths.suffix(file) in (".yaml", ".yml", ".data") or paths.name(file) in yolo_layout.NAME_LISTS:
        return _format_described_by(file)
    if paths.suffix(file) == ".json":
        kind = formats.of_json(file)
        return kind if kind in formats.JSON_FORMATS else "coco"  # whose reader says what the file lacks
    if paths.suffix(file) == ".xml" and formats.of_xml(file) == "voc":
        raise InputError(f"{file} is one image's VOC file. Set `path` to its folder.")
    return "cvat" if paths.suffix(file) == ".xml" else None


def _format_described_by(description: str) -> str:
    return "dota" if dota_layout.is_described_by(description) else "yolo"


def _format_of_folder(folder: str) -> str | None:
    if description := yolo_layout.description_in(folder, or_names=False):
        return _format_described_by(description)
    xml_folder, names = voc.annotation_files(folder)
    xml_kinds = (formats.of_xml(paths.join(xml_folder, name)) for name in names)
    if kind := next((kind for kind in xml_kinds if kind != "other"), None):  # such as Label Studio's interface
        return kind
    for name in [".", *(name for name in paths.listing(folder) if not paths.is_hidden(name))]:
        kinds = map(formats.of_json, _with_suffix(paths.join(folder, name), ".json"))
        if kind := next((kind for kind in kinds if kind in formats.JSON_FORMATS), None):
            return kind
    if description := yolo_layout.description_in(folder):
        return _format_described_by(description)
    if dota_layout.label_folders(folder):
        return "dota"
    return "coco" if _with_suffix(folder, ".json") else None
