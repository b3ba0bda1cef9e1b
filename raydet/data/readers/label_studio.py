"""Label Studio's own exports, JSON and JSON-MIN. Its coordinates are per cent of the image."""

from typing import Any

from raydet.data.images import IMAGE_SUFFIXES, SKIPPED_SUFFIXES
from raydet.data.readers import shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.documents import parse_json, reading
from raydet.data.readers.drawn import DrawnObjects
from raydet.job.schema import Dataset
from raydet.utils import paths

_NAME_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")


def is_task(item: dict[str, Any]) -> bool:
    return isinstance(item.get("data"), dict) or "annotation_id" in item or "annotator" in item


def read(dataset: Dataset, source: str) -> Annotations:
    path = str(dataset.path)
    drawn, unlabelled, several = DrawnObjects(dataset, source), [], []
    tasks: dict[Any, list[dict[str, Any]]] = {}  # JSON-MIN has an entry for each annotation of a task
    for number, task in enumerate(parse_json(path, list[dict[str, Any]], "a Label Studio export")):
        tasks.setdefault(repr(task.get("id", number)) if "data" not in task else number, []).append(task)
    for number, entries in enumerate(tasks.values(), 1):
        with reading(f"{path}: task {entries[0].get('id', f'number {number}')}"):
            name = _image_name(entries[0].get("data", entries[0]))
            versions = [regions for entry in entries for regions in _versions(entry)]
            if not versions:
                unlabelled.append(paths.name(name))
                continue
            several += [paths.name(name)] * (len(versions) > 1)
            sized = next((region for region in versions[-1] if "original_width" in region), {})
            drawn.add_image(name, sized.get("original_height"), sized.get("original_width"), path)
            for region in versions[-1]:
                _add(drawn, region)
    message = "{n} [task was|tasks were] skipped or never annotated (predictions do not count), and [is|are] left out"
    drawn.problems.add("unannotated_image", path, message, unlabelled)
    message = "{n} [task has|tasks have] several annotations. The one marked as ground truth is used, or else the last"
    drawn.problems.add("several_annotations", path, message, several)
    return drawn.build(beside=path)


def _image_name(fields: dict[str, Any]) -> str:
    """The project's template chooses the key."""
    texts = [value for value in fields.values() if isinstance(value, str)]
    named = (text for text in texts if any(suffix in text.lower() for suffix in IMAGE_SUFFIXES + SKIPPED_SUFFIXES))
    return str(fields.get("image") or next(named, None) or fields["image"])


def _versions(task: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """The regions of each annotation of the task, with the one to use last."""
    if "data" not in task:
        lists = [value for value in task.values() if isinstance(value, list)]
        return (
            [[item for items in lists for item in items if isinstance(item, dict)]]
            if task.get("annotation_id") or lists
            else []
        )
    kept = [own for own in task.get("annotations", task.get("completions", [])) if not own.get("was_cancelled")]
    kept.sort(key=lambda own: (bool(own.get("ground_truth")), str(own.get("updated_at", ""))))
    return [_regions(own["result"]) for own in kept]


def _regions(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A shape and its labels may be separate results with one id."""
    regions: dict[Any, dict[str, Any]] = {}
    for number, result in enumerate(results):
        if "value" in result:  # a relation between regions has none
            key = result.get("id", number)
            regions[key] = result | result["value"] | regions.get(key, {})
    return list(regions.values())


def _add(drawn: DrawnObjects, region: dict[str, Any]) -> None:
    names = next(filter(None, map(region.get, _NAME_KEYS)), None)
    if not names or not {"points", "height", "radiusX"} & region.keys():
        return drawn.skip(region.get("type", "a region") + " without a label" * (not names and "x" in region))
    wide, high = (side / 100 for side in shapes.numbers(region["original_width"], region["original_height"]))

    def pixels(x: Any, y: Any) -> tuple[float, float]:
        return round(float(x) * wide, 6), round(float(y) * high, 6)

    (degrees,) = shapes.numbers(region.get("rotation") or 0)
    for name in [names] if isinstance(names, str) else names:
        if "points" in region:
            drawn.add_polygons(name, [[pixels(*point) for point in region["points"]]])
        elif "radiusX" in region:
            outline = shapes.ellipse(*pixels(region["x"], region["y"]), *pixels(region["radiusX"], region["radiusY"]))
            drawn.add_polygons(name, [shapes.turned(outline, degrees)])
        else:
            box = (*pixels(region["x"], region["y"]), *pixels(region["width"], region["height"]))
            drawn.add_turned_box(name, box, degrees, about_corner=True)
