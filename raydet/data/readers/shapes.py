"""The geometry that several formats share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

ROTATED = "{n} [box is|boxes are] rotated (oriented), and [is|are] read as the upright box around [it|them]"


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
