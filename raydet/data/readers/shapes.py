"""The geometry that several formats share."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import shapely


def numbers(*values: Any) -> list[float]:
    """Finite floats, from numbers or their text."""
    if any(value is None for value in values):
        raise ValueError(f"a coordinate among {list(values)} is null".replace("None", "null"))
    found = [float(value) for value in values]
    if not all(abs(value) < 2**31 for value in found):
        raise ValueError(f"{values} are not numbers of pixels")
    return found


def box_around(points: np.ndarray) -> list[float]:
    """As x, y, width, height."""
    return [*points.min(0).round(6).tolist(), *np.ptp(points, axis=0).round(6).tolist()]


def corners(box: Sequence[float]) -> np.ndarray:
    """Clockwise from the top left."""
    return np.array(box[:2]) + np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * box[2:]


def box_around_all(boxes: Sequence[Sequence[float]]) -> Sequence[float]:
    """The smallest box that holds them all. A single one is returned as it is."""
    return box_around(np.concatenate(list(map(corners, boxes)))) if len(boxes) > 1 else boxes[0]


def iou(one: Sequence[float], other: Sequence[float]) -> float:
    """The intersection over union of two boxes, each as x, y, width and height."""
    width = min(one[0] + one[2], other[0] + other[2]) - max(one[0], other[0])
    height = min(one[1] + one[3], other[1] + other[3]) - max(one[1], other[1])
    if width <= 0 or height <= 0:
        return 0.0
    return width * height / (one[2] * one[3] + other[2] * other[3] - width * height)


def ellipse(x: float, y: float, radius_x: float, radius_y: float) -> np.ndarray:
    angles = np.linspace(0, 2 * math.pi, 72, endpoint=False)
    return np.stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)], 1)


def turned(points: np.ndarray, degrees: float, about: np.ndarray | None = None) -> np.ndarray:
    """Clockwise as seen in the image, by default about the shape's centre."""
    about = points.mean(0) if about is None else about
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return (points - about) @ np.array([[cos, sin], [-sin, cos]]) + about  # type: ignore[no-any-return]


def rotated_box(box: Sequence[float], degrees: float) -> list[float]:
    """An upright box that is turned clockwise about its centre, as centre x and y, width, height and radians."""
    left, top, width, height = box
    return [left + width / 2, top + height / 2, abs(width), abs(height), math.radians(degrees)]


def rotated_box_from_detectron2(box: Sequence[float]) -> list[float]:
    """From `XYWHA_ABS`, whose angle is in degrees, anticlockwise."""
    x, y, width, height, degrees = map(float, box)
    return [x, y, abs(width), abs(height), math.radians(-degrees)]


def rotated_box_around(points: np.ndarray) -> list[float]:
    """The smallest one, with an angle within 45 degrees of upright."""
    middle = points.mean(0)  # OpenCV works in 32 bits, which is too coarse far from the origin
    (x, y), (width, height), degrees = cv2.minAreaRect((points - middle).astype(np.float32))
    quarter_turns = round(degrees / 90)
    if quarter_turns % 2:
        width, height = height, width
    return [x + float(middle[0]), y + float(middle[1]), width, height, math.radians(degrees - 90 * quarter_turns)]


def unturned(rotated: Sequence[float]) -> tuple[list[float], float]:
    """The reverse of `rotated_box`. The degrees are from 0 to 360, as labelling tools want them."""
    x, y, width, height, angle = rotated
    box = [round(value, 6) for value in (x - width / 2, y - height / 2, width, height)]
    return box, round(math.degrees(angle) % 360, 6) % 360


def upright_box(rotated: Sequence[float]) -> list[float]:
    """The one around a rotated box."""
    return box_around(rotated_corners(rotated))


def has_area(rotated: Sequence[float]) -> bool:
    """Whether a rotated box's numbers are finite, and both of its sides above 0."""
    return bool(np.isfinite(rotated).all()) and min(rotated[2:4]) > 0


def rotated_iou(one: Sequence[float], other: Sequence[float]) -> float:
    """The intersection over union of two rotated boxes."""
    first, second = (shapely.Polygon(rotated_corners(box)) for box in (one, other))
    shared = shapely.intersection(first, second, grid_size=1e-6).area  # without a grid, a shared edge can mislead it
    return float(shared / (first.area + second.area - shared)) if shared else 0.0


def rotated_corners(rotated: Sequence[float]) -> np.ndarray:
    """Clockwise, from the one that is at the top left at an angle of 0."""
    x, y, width, height, angle = rotated
    return turned(corners([x - width / 2, y - height / 2, width, height]), math.degrees(angle))
