"""One reader for each annotation format, chosen by the path unless the job names one."""

from raydet.data.readers import coco, voc, yolo
from raydet.data.readers.annotations import Annotations
from raydet.job.schema import Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError, some

_BY_SUFFIX = {".json": "coco", ".yaml": "yolo", ".yml": "yolo", ".data": "yolo"}


def read(dataset: Dataset, source: str) -> Annotations:
    if dataset.path is None:
        from raydet.data.readers import catalog

        return catalog.read(dataset, source)
    path = dataset.path
    require(dataset)
    kind = dataset.format or detect_format(path)
    if kind == "voc":
        return voc.read(dataset, source)
    if kind == "yolo":
        return yolo.read(dataset, source)
    if paths.is_folder(path):
        folder = paths.join(path, dataset.split or ".")
        if len(files := json_files(folder)) != 1:
            found = some(files, 6) or "no JSON file"
            raise InputError(f"{folder} holds {found}. Set `path` to the one annotation file to read.")
        dataset = dataset.model_copy(update={"path": paths.join(folder, files[0])})
    elif dataset.split:
        raise InputError(f"{path}: a COCO file has no splits. Remove `split`, or use `holdout`.")
    return coco.read(dataset, source)


def require(dataset: Dataset) -> None:
    """Fails if the dataset's paths do not exist."""
    for path in filter(None, (dataset.path, dataset.images)):
        if not paths.is_file(path) and not paths.is_folder(path):
            raise InputError(f"{path} does not exist. Correct the dataset's path in the job.")


def json_files(folder: str) -> list[str]:
    return [name for name in paths.listing(folder) if paths.suffix(name) == ".json" and not name.startswith(".")]


def detect_format(path: str) -> str:
    if paths.is_file(path):
        if paths.suffix(path) in _BY_SUFFIX:
            return _BY_SUFFIX[paths.suffix(path)]
    elif yolo.description_in(path):
        return "yolo"
    elif voc.annotation_files(path)[1]:
        return "voc"
    elif any(json_files(paths.join(path, name)) for name in [".", *paths.listing(path)]):
        return "coco"
    raise InputError(
        f"{path} is not a COCO file, a VOC folder or a YOLO data.yaml. Point `path` at one of those, or set `format`."
    )
