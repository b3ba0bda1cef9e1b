"""Finds the datasets in a folder as a labelling tool exported it."""

import re

from raydet.data import readers
from raydet.data.readers import voc, yolo
from raydet.job.schema import Data, Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError

_HOLDOUT = 0.2
_VAL_NAMES = ("val", "valid", "validation", "test")  # a test set is used only where there is no other


def discover(place: str) -> Data:
    readers.require(Dataset(path=place))
    found = _by_split(place)
    if not found:
        raise InputError(f"{place} holds no COCO file, VOC XML files or YOLO data.yaml. Name the export's folder.")
    val = next((name for name in _VAL_NAMES if name in found), None)
    if "train" in found and val:
        return Data(train=(found["train"],), val=(found[val],))
    if "train" not in found and "test" in found and val != "test":  # such as Roboflow's valid and test alone
        return Data(train=(found[str(val)],), val=(found["test"],))
    only = found.get("train") or found.get("trainval") or next(iter(found.values()))
    if "trainval" in found and "test" in found:
        return Data(train=(only,), val=(found["test"],))
    return Data(train=(only.model_copy(update={"holdout": _HOLDOUT}),))


def _by_split(place: str) -> dict[str, Dataset]:
    description = place if paths.suffix(place) in (".yaml", ".yml", ".data") else None
    if description or (paths.is_folder(place) and (description := yolo.description_in(place))):
        splits = [name for name in yolo.splits(yolo.describe(description)) if name in ("train", *_VAL_NAMES)]
        present = [name for name in splits if yolo.has_split(description, name)]
        return {name: Dataset(path=description, split=name) for name in present or splits[:1]}
    if paths.is_file(place):
        return {"": Dataset(path=place)}
    if voc.annotation_files(place)[1]:
        named = [name for name in voc.splits(place) if name in ("train", "trainval", *_VAL_NAMES)]
        return {name: Dataset(path=place, split=name) for name in named} or {"": Dataset(path=place)}
    found: dict[str, Dataset] = {}
    for name in [".", *paths.listing(place)]:
        folder = paths.join(place, name)
        if not paths.is_folder(folder) or (name.startswith((".", "__")) and name != "."):
            continue
        for file in sorted(readers.json_files(folder), key=lambda file: not file.startswith("instances")):
            if not re.search(r"result|prediction|detections|caption", file):
                found.setdefault(_split_in(file) or _split_in(name), Dataset(path=paths.join(folder, file)))
        if name != "." and voc.annotation_files(folder)[1]:
            found.setdefault(_split_in(name), Dataset(path=folder))
    return found


def _split_in(name: str) -> str:
    return next((word for word in re.findall("[a-z]+", name.lower()) if word in ("train", "trainval", *_VAL_NAMES)), "")
