"""Close-ups of mistakes and of doubtful labels. The label's box is blue, and the model's is orange."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from raydet.data.images.reading import BadImage, picture_of
from raydet.data.records import Records
from raydet.reporting.drawing import as_jpeg, outline, outline_of
from raydet.utils import paths

_SIDE = 200
_SURROUNDINGS = 2.2  # a crop's side, over that of its boxes
_LEAST_PIXELS = 48
_COLOURS = {"label": (0, 110, 255), "model": (255, 120, 0)}
_SAME_PLACE = 0.5  # the share of the smaller box that lies in the other


def example(records: Records, image: int, kind: str, class_name: str) -> dict[str, Any]:
    """What every entry of a page's gallery has. Its boxes are added as `label` and `model`.

    Rotated ones go under `obb`, by the same two names.
    """
    source = records.sources[records.images.source[image]]
    return {
        "kind": kind,
        "class": class_name,
        "source": source,
        "image": image,
        "file": paths.name(records.file(image)),
    }


def show_one_object(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two examples of a set are about one label, or are both the model's boxes on one unlabelled thing."""
    if first["image"] != second["image"]:
        return False
    if "label" in first or "label" in second:
        return bool(first.get("label") == second.get("label"))
    boxes = np.array([first["model"], second["model"]])
    shared = ((boxes[:, :2] + boxes[:, 2:]).min(0) - boxes[:, :2].max(0)).clip(min=0).prod()
    return bool(shared >= _SAME_PLACE * boxes[:, 2:].prod(1).min())


def add_crops(examples: Sequence[dict[str, Any]], records: Records) -> None:
    """Gives each example its `picture`, unless it has one or its image cannot be read any more."""
    by_image = defaultdict(list)
    for item in examples:
        if "picture" not in item:
            by_image[item["image"]].append(item)
    for image, items in by_image.items():
        try:
            picture = picture_of(records, image)
        except BadImage:
            continue
        for item in items:
            item["picture"] = as_jpeg(_crop(picture, {side: _corners(item, side) for side in _COLOURS if side in item}))


def _corners(item: Mapping[str, Any], side: str) -> np.ndarray:
    return outline_of(item[side], {"obb": item.get("obb", {}).get(side)})


def _crop(picture: Image.Image, corners: dict[str, np.ndarray]) -> Image.Image:
    points = np.vstack(list(corners.values()))
    extent = np.minimum(max(_SURROUNDINGS * np.ptp(points, axis=0).max(), _LEAST_PIXELS), picture.size)
    start = ((points.min(0) + points.max(0) - extent) / 2).clip(0, picture.size - extent)
    scale = _SIDE / extent.max()
    width, height = np.maximum(extent * scale, 1).round().astype(int).tolist()
    crop = picture.resize((width, height), box=(*start.tolist(), *np.minimum(start + extent, picture.size).tolist()))
    # The label's line is wider, so that it shows beside a model's box in the same place.
    lines = [
        (((ends - start) * scale).ravel().tolist(), _COLOURS[side], 4 if side == "label" else 2)
        for side, ends in corners.items()
    ]
    outline(crop, lines)
    return crop
