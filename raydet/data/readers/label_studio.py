"""Label Studio's own exports, JSON and JSON-MIN. Its coordinates are per cent of the image."""

from typing import Any

import numpy as np

from raydet.data.images.reading import IMAGE_SUFFIXES, SKIPPED_SUFFIXES
from raydet.data.readers import masks, shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.documents import parse_json, reading
from raydet.data.readers.drawn import DrawnObjects, as_grouped, box_and_mask
from raydet.data.readers.paired_shapes import Shape, as_objects
from raydet.job.schema import Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError, some

Region = dict[str, Any]
_NAME_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "brushlabels", "labels")
_AREA_KEYS = {"points", "height", "radiusX", "rle"}
_IMPORTERS_RECTANGLES = "_rectangles"  # how its COCO importer ends the name of that tool


def is_task(item: dict[str, Any]) -> bool:
    """Whether it is an entry of either export."""
    return isinstance(item.get("data"), dict) or "annotation_id" in item or "annotator" in item


def read(dataset: Dataset, source: str) -> Annotations:
    """Of a task's images, those are read whose field has a region somewhere in the export."""
    path = str(dataset.path)
    drawn, unlabelled, several = DrawnObjects(dataset, source), [], []
    tasks: dict[Any, list[dict[str, Any]]] = {}  # JSON-MIN has an entry for each annotation of a task
    for number, task in enumerate(parse_json(path, list[dict[str, Any]], "a Label Studio export")):
        tasks.setdefault(repr(task.get("id", number)) if "data" not in task else number, []).append(task)

    annotated = []
    for number, entries in enumerate(tasks.values(), 1):
        place = f"{path}: task {entries[0].get('id', f'number {number}')}"
        with reading(place):
            images = _images(entries[0].get("data", entries[0]))
            name = paths.name(next(iter(images.values()))[0])
            versions = [regions for entry in entries for regions in _versions(entry)]
            if not versions:
                unlabelled.append(name)
                continue
            if len(versions) > 1:
                several.append(name)
            annotated.append((place, images, _by_field(drawn, versions[-1], images, place)))

    labelled_fields = {key for _, _, regions in annotated for key in regions}
    for place, images, regions in annotated:
        for key in [key for key in images if key in labelled_fields] or list(images)[:1]:
            with reading(place):
                _add_images(drawn, images[key], regions.get(key, []), path)
    message = "{n} [task was|tasks were] skipped or never annotated (predictions do not count), and [is|are] left out"
    drawn.problems.add("unannotated_image", path, message, unlabelled)
    message = "{n} [task has|tasks have] several annotations. The one marked as ground truth is used, or else the last"
    drawn.problems.add("several_annotations", path, message, several)
    return drawn.build(beside=path)


def _images(fields: dict[str, Any]) -> dict[str, list[str]]:
    """By field, which the project's template names. A field may hold a list of pages."""
    found = {}
    for key in sorted(fields, key=lambda key: key != "image"):
        names = fields[key] if isinstance(fields[key], list) else [fields[key]]
        if names and all(isinstance(name, str) and (key == "image" or _is_image(name)) for name in names):
            found[key] = names
    if not found:
        raise KeyError("image")
    return found


def _is_image(name: str) -> bool:
    return any(suffix in name.lower() for suffix in IMAGE_SUFFIXES + SKIPPED_SUFFIXES)


def _by_field(
    drawn: DrawnObjects, regions: list[Region], images: dict[str, list[str]], place: str
) -> dict[str, list[Region]]:
    """The regions that have an area, by the field of the image that they are on."""
    found: dict[str, list[Region]] = {}
    for region in regions:
        if _AREA_KEYS & region.keys():
            found.setdefault(_field_of(region, images, place), []).append(region)
        else:
            drawn.skip(region.get("type", "a region"))
    return found


def _field_of(region: Region, images: dict[str, list[str]], place: str) -> str:
    """`to_name` names a tag of the template, which the export lacks. Templates name that tag after its field."""
    tag = str(region.get("to_name", ""))
    if matches := [key for key in images if f"_{key}_" in f"_{tag}_"]:
        return max(matches, key=len)
    # Another field may only repeat the image's name, as `file_name` does.
    first, *others = (names[0] for names in images.values())
    if all(paths.name(other) in first for other in others):
        return next(iter(images))
    raise InputError(
        f"{place} has several images ({some(images)}), and a region's `to_name` ('{tag}') is none of those fields. "
        "Export as JSON, and not as JSON-MIN, from a template whose <Image> tags are named as their fields are."
    )


def _versions(task: dict[str, Any]) -> list[list[Region]]:
    """The regions of each annotation of the task, with the one to use last."""
    if "data" not in task:
        # JSON-MIN drops `to_name`, and lists the regions under the name of the tool that drew them.
        lists = {key: value for key, value in task.items() if isinstance(value, list)}
        regions = [{"to_name": key} | item for key in lists for item in lists[key] if isinstance(item, dict)]
        return [regions] if task.get("annotation_id") or lists else []
    kept = [own for own in task.get("annotations", task.get("completions", [])) if not own.get("was_cancelled")]
    kept.sort(key=lambda own: (bool(own.get("ground_truth")), str(own.get("updated_at", ""))))
    return [_regions(own["result"]) for own in kept]


def _regions(results: list[dict[str, Any]]) -> list[Region]:
    """A shape and its labels may be separate results with one id."""
    regions: dict[Any, Region] = {}
    for number, result in enumerate(results):
        if "value" in result:  # a relation between regions has none
            key = result.get("id", number)
            regions[key] = result | result["value"] | regions.get(key, {})
    return list(regions.values())


def _names(region: Region) -> list[Any]:
    names: Any = next(filter(None, map(region.get, _NAME_KEYS)), [])
    return [names] if isinstance(names, str) else list(names)


def _add_images(drawn: DrawnObjects, pages: list[str], regions: list[Region], path: str) -> None:
    by_page: list[list[Region]] = [[] for _ in pages]
    for region in regions:
        by_page[region.get("item_index") or 0].append(region)
    for name, on_page in zip(pages, by_page, strict=True):
        sized = on_page[0] if on_page else {}
        drawn.add_image(name, sized.get("original_height"), sized.get("original_width"), path)
        _add_objects(drawn, on_page)


def _add_objects(drawn: DrawnObjects, regions: list[Region]) -> None:
    """A region that was given no label is something, so it is no background either."""
    found = []
    for region in regions:
        box, outline = _geometry(drawn, region)
        if not _names(region):
            drawn.add_ignored(shapes.corners(box) if outline is None else outline)
        is_imported = str(region.get("from_name") or region.get("to_name")).endswith(_IMPORTERS_RECTANGLES)
        found += [Shape(as_grouped(name), box, outline, is_imported) for name in _names(region)]
    # JSON-MIN has no `value`, and lists the regions tool by tool.
    for parts in as_objects(found, is_in_order=all("value" in region for region in regions)):
        outlines = [part.outline for part in parts if part.outline is not None]
        drawn.add_parts(parts[0].name, outlines, [part.box for part in parts if part.outline is None])


def _geometry(drawn: DrawnObjects, region: Region) -> tuple[list[float], np.ndarray | masks.Rle | None]:
    """Its box in pixels, and its outline unless it is an upright rectangle."""

    def values(*keys: str) -> list[float]:
        if nulls := [key for key in keys if region[key] is None]:
            raise ValueError(f"`{nulls[0]}` is null in the region {region.get('id') or some(_names(region))}")
        return shapes.numbers(*(region[key] for key in keys))

    width, height = values("original_width", "original_height")

    def pixels(x: Any, y: Any) -> tuple[float, float]:
        if x is None or y is None:
            raise ValueError(f"`points` has a null in the region {region.get('id') or some(_names(region))}")
        return round(float(x) * (width / 100), 6), round(float(y) * (height / 100), 6)

    (degrees,) = shapes.numbers(region.get("rotation") or 0)
    outline: np.ndarray | masks.Rle
    if "rle" in region:
        outline = masks.from_label_studio(region["rle"], (int(height), int(width)))
    elif "points" in region:
        outline = np.array([shapes.numbers(*pixels(*point)) for point in region["points"]]).reshape(-1, 2)
    elif "radiusX" in region:
        outline = shapes.turned(
            shapes.ellipse(*pixels(*values("x", "y")), *pixels(*values("radiusX", "radiusY"))), degrees
        )
    else:
        box = [*pixels(*values("x", "y")), *pixels(*values("width", "height"))]
        if not degrees % 360:
            return box, None
        drawn.note_rotated()
        outline = shapes.turned(shapes.corners(box), degrees, about=np.array(box[:2]))
    return box_and_mask([outline])[0], outline
