"""What a Label Studio region has beside its outline: attributes, and in raydet's tasks nested regions and notes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from raydet.data.marks import FIELDS_NOTE
from raydet.data.readers import shapes

Region = dict[str, Any]
Skeletons = Mapping[str, Sequence[str]]  # the names of the keypoints, by class
_ANSWER_KEYS = ("choices", "text", "number", "rating", "taxonomy", "datetime")
_VISIBLE = 2


def answers(result: dict[str, Any]) -> dict[str, Any]:
    """What a `perRegion` control says of its region, as an attribute of the control's name."""
    for key in _ANSWER_KEYS:
        if key in result["value"]:
            answer = result["value"][key]
            is_single = isinstance(answer, list) and len(answer) == 1
            return {str(result.get("from_name", key)): answer[0] if is_single else answer}
    return {}


def noted_fields(region: Region) -> dict[str, Any]:
    """The fields that raydet has put into the region's note."""
    for note in (region.get("meta") or {}).get("text") or ():
        if str(note).startswith(FIELDS_NOTE):
            return dict(json.loads(note.removeprefix(FIELDS_NOTE)))
    return {}


def place_keypoints(
    points: Sequence[Region], objects: Sequence[tuple[Region, str, Sequence[float]]], skeletons: Skeletons
) -> tuple[dict[int, list[float]], list[Region]]:
    """COCO's `keypoints` by the place of their object, and the points that belong to none.

    `objects` are each one's first region, class and box. A point belongs to the region that it is nested under, or
    else to the smallest box around it that still lacks a point of its name.
    """
    found: dict[int, list[float]] = {}
    strays = []
    by_id = {region.get("id"): place for place, (region, _, _) in enumerate(objects) if "id" in region}
    for point in sorted(points, key=lambda point: point.get("parentID") not in by_id):
        x, y, width, height = shapes.numbers(*(point[key] for key in ("x", "y", "original_width", "original_height")))
        x, y = x * width / 100, y * height / 100
        name = next(iter(point["keypointlabels"]), None)
        if point.get("parentID") in by_id:
            candidates = [by_id[point["parentID"]]]
        else:
            around = [place for place, (_, _, box) in enumerate(objects) if _holds(box, x, y)]
            candidates = sorted(around, key=lambda place: objects[place][2][2] * objects[place][2][3])
        for place in candidates:
            names = list(skeletons.get(objects[place][1], ()))
            if name not in names:
                continue
            values = found.setdefault(place, [0.0] * (3 * len(names)))
            start = 3 * names.index(name)
            if not values[start + 2]:
                # COCO counts from the centre of the first pixel.
                visibility = noted_fields(point).get("visibility", _VISIBLE)
                values[start : start + 3] = round(x - 0.5, 6), round(y - 0.5, 6), visibility
                break
        else:
            strays.append(point)
    return found, strays


def _holds(box: Sequence[float], x: float, y: float) -> bool:
    left, top, width, height = box
    return left <= x <= left + width and top <= y <= top + height
