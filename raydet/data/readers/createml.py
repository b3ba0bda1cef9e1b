"""CreateML's JSON: one file for a set, or as labelImg writes it, one for each image. A box is given by its centre."""

from collections.abc import Sequence
from typing import Any

from raydet.data.readers import shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.documents import parse_json, reading
from raydet.data.readers.drawn import DrawnObjects
from raydet.job.schema import Dataset
from raydet.utils import paths

_NAME_KEYS = ("image", "imagefilename", "imageFilename")


def is_entry(item: dict[str, Any]) -> bool:
    return any(key in item for key in _NAME_KEYS) and ("annotations" in item or "annotation" in item)


def read(dataset: Dataset, source: str, files: Sequence[str]) -> Annotations:
    drawn = DrawnObjects(dataset, source)
    for file in files:
        for number, entry in enumerate(parse_json(file, list[dict[str, Any]], "a CreateML file"), 1):
            with reading(f"{file}: image number {number}"):
                drawn.add_image(next(filter(None, map(entry.get, _NAME_KEYS)), None) or entry["image"], 0, 0, file)
                for item in entry["annotation" if "annotation" in entry else "annotations"] or ():
                    x, y, width, height = shapes.numbers(
                        *(item["coordinates"][key] for key in ("x", "y", "width", "height"))
                    )
                    drawn.add_box(item["label"], (x - width / 2, y - height / 2, width, height))
    return drawn.build(beside=files[0] if files else paths.join(str(dataset.path), "none.json"))
