"""An object's box, mask and keypoints, from its fields as COCO has them, in the forms of other formats."""

from contextlib import suppress
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as rle

from raydet.data.marks import TOOL_FIELDS
from raydet.data.readers import shapes
from raydet.tasks import RotatedBoxTask
from raydet.tasks.base import Json

_XYWHA_ABS = 4  # detectron2's `BoxMode` of that name, whose module would import torch


def rotation_of(item: Json) -> float:
    """The degrees by which its box is turned about its centre. A box that goes with a mask is upright."""
    holder = item["attributes"] if isinstance(item.get("attributes"), dict) else item
    return 0 if item.get("segmentation") else float(holder.get("rotation") or 0)


def corners_of(item: Json) -> np.ndarray:
    """Those of its box, as it is turned."""
    return shapes.turned(shapes.corners(shapes.numbers(*item["bbox"])), rotation_of(item))


def upright_box(item: Json) -> list[float]:
    """Its box, or the axis-aligned box around it if it is rotated."""
    return shapes.box_around(corners_of(item)) if rotation_of(item) else list(item["bbox"])


def stated_rotated_box(item: Json) -> list[float] | None:
    """Its rotated box as `obb` has one, if it states an angle. `item` may also be an object's fields in records."""
    with suppress(KeyError, TypeError, ValueError):  # a rotation that is a word is some other attribute
        if item.get(RotatedBoxTask.key) is not None:
            x, y, width, height, angle = shapes.numbers(*item[RotatedBoxTask.key])
            return [x, y, width, height, angle]
        if "bbox" in (as_drawn := item.get(TOOL_FIELDS, {})):
            return shapes.rotated_box(as_drawn["bbox"], rotation_of(as_drawn))
        if item.get("bbox_mode") == _XYWHA_ABS:
            return shapes.rotated_box_from_detectron2(item["bbox"])
        if "bbox_mode" not in item and (degrees := rotation_of(item)):  # in code, `rotation` may mean anything
            return shapes.rotated_box(shapes.numbers(*item["bbox"]), degrees)
    return None


def four_corners(item: Json) -> np.ndarray | None:
    """As rows of x and y, if its `bbox` lists four corners or its mask is one polygon of four."""
    with suppress(KeyError, TypeError, ValueError):
        if len(item["bbox"]) == 8:
            return np.reshape(shapes.numbers(*item["bbox"]), (4, 2))
    polygons = polygons_of(item)
    if len(polygons) == 1 and len(np.unique(polygons[0], axis=0)) == 4:  # some repeat the first corner at the end
        return polygons[0]
    return None


def rotated_box_around_mask(item: Json) -> list[float] | None:
    """The smallest one, if it has a mask."""
    pixels = painted_pixels(item)
    rings = polygons_of(item) if pixels is None else _rings_around(pixels)
    return shapes.rotated_box_around(np.concatenate(rings)) if rings else None


def rotated_box_of(item: Json) -> list[float]:
    """For a format in which every object has one: the stated one, or else that around its mask, or else its box."""
    return stated_rotated_box(item) or rotated_box_around_mask(item) or shapes.rotated_box(item["bbox"], 0)


def without_rotation(item: Json) -> Json:
    """Less the degrees by which its box is turned, wherever it has them."""
    if isinstance(item.get("attributes"), dict):
        return item | {"attributes": {key: value for key, value in item["attributes"].items() if key != "rotation"}}
    return {key: value for key, value in item.items() if key != "rotation"}


def polygons_of(item: Json) -> list[np.ndarray]:
    """The polygons of its mask, as rows of x and y. A painted mask has none."""
    mask = item.get("segmentation")
    if not isinstance(mask, list) or not mask:
        return []
    parts = [mask] if np.isscalar(mask[0]) else mask
    try:
        whole = [np.array(part, float).reshape(-1, 2) for part in parts if len(part) >= 6 and len(part) % 2 == 0]
    except (TypeError, ValueError):  # as for training, a shape that has a word in it is no shape
        return []
    return [points for points in whole if np.isfinite(points).all()]


def painted_pixels(item: Json) -> np.ndarray | None:
    """Its mask as booleans, if that is RLE and covers any pixel."""
    mask: Any = item.get("segmentation")
    if not isinstance(mask, dict) or not {"counts", "size"} <= mask.keys():
        return None
    if isinstance(mask["counts"], list):
        mask = rle.frPyObjects(mask, *mask["size"])  # type: ignore[call-overload]
    pixels = rle.decode(mask) > 0
    return pixels if pixels.any() else None


def keypoints_of(item: Json) -> np.ndarray:
    """Rows of x, y and visibility, measured from the image's corner. COCO counts from the first pixel's centre."""
    try:
        points = np.array(item.get("keypoints") or [], float).reshape(-1, 3)
    except (TypeError, ValueError):
        return np.zeros((0, 3))
    return np.nan_to_num(points) + np.array([0.5, 0.5, 0])


def one_polygon(item: Json) -> np.ndarray | None:
    """Its whole mask as one polygon, in which parts and holes are joined by lines of no width."""
    pixels = painted_pixels(item)
    rings = polygons_of(item) if pixels is None else _rings_around(pixels)
    if not rings:
        return None
    joined = rings[0]
    for ring in rings[1:]:
        joined = _bridged(joined, ring)
    return joined


def _rings_around(pixels: np.ndarray) -> list[np.ndarray]:
    """The edges of the parts and holes. OpenCV traces pixels' centres, so each pixel is split to reach its corners."""
    rows = np.flatnonzero(pixels.any(1))
    columns = np.flatnonzero(pixels.any(0))
    patch = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].astype(np.uint8)
    contours, _ = cv2.findContours(patch.repeat(2, 0).repeat(2, 1), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    rings = [(contour[:, 0] + 1) // 2 + (columns[0], rows[0]) for contour in contours]
    return [ring[(ring != np.roll(ring, 1, 0)).any(1)].astype(float) for ring in rings]


def _bridged(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Goes along `first`, over to `second` where they are nearest, round it, and back."""
    from scipy.spatial import KDTree

    distances, nearest = KDTree(first).query(second)
    enter = int(np.argmin(distances))
    leave = int(nearest[enter])
    return np.concatenate([first[: leave + 1], second[enter:], second[: enter + 1], first[leave:]])
