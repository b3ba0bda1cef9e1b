"""Label Studio's own exports, JSON and JSON-MIN. Its coordinates are per cent of the image."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from raydet.data import marks
from raydet.data.images.reading import IMAGE_SUFFIXES, SKIPPED_SUFFIXES
from raydet.data.readers import masks, shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.documents import parse_json, reading
from raydet.data.readers.drawn import DrawnObjects, as_grouped, box_and_mask, tool_fields
from raydet.data.readers.label_studio_fields import Region, Skeletons, answers, noted_fields, place_keypoints
from raydet.data.readers.paired_shapes import Shape, as_objects, is_inside
from raydet.job.schema import Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError, some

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

    is_prelabelled = _are_prelabels([entries[0] for entries in tasks.values()])
    skeletons: dict[str, list[str]] = {}
    annotated = []
    for number, entries in enumerate(tasks.values(), 1):
        place = f"{path}: task {entries[0].get('id', f'number {number}')}"
        with reading(place):
            data = entries[0].get("data", entries[0])
            images = _images(data)
            ours = data.get(marks.TASK_KEY) if isinstance(data.get(marks.TASK_KEY), dict) else None
            if ours:
                skeletons |= ours.get("keypoints", {})
                drawn.is_reviewed = not is_prelabelled
            name = paths.name(next(iter(images.values()))[0])
            versions = [regions for entry in entries for regions in _versions(entry)]
            if is_prelabelled:  # that a model found nothing does not make an image background
                regions = _regions(entries[0]["predictions"][0]["result"])
                versions = [[region | {marks.MODEL_LABELLED: True} for region in regions]] if regions else []
            if not versions:
                unlabelled.append(name)
                continue
            if len(versions) > 1:
                several.append(name)
            annotated.append((place, images, _by_field(drawn, versions[-1], images, place, bool(ours)), ours))

    labelled_fields = {key for _, _, by_field, _ in annotated for key in by_field}
    for place, images, by_field, ours in annotated:
        for key in [key for key in images if key in labelled_fields] or list(images)[:1]:
            with reading(place):
                _add_images(drawn, images[key], by_field.get(key, []), path, ours, is_prelabelled)
    message = "{n} [task was|tasks were] skipped or never annotated (predictions do not count), and [is|are] left out"
    drawn.problems.add("unannotated_image", path, message, unlabelled)
    message = "{n} [task has|tasks have] several annotations. The one marked as ground truth is used, or else the last"
    drawn.problems.add("several_annotations", path, message, several)
    if several:
        drawn.unkept.append("all but one of the annotations of a task")
    found = drawn.build(beside=path)
    if not skeletons:
        return found
    by_class = tuple(tuple(skeletons.get(name, ())) for name in found.records.classes)
    return replace(found, keypoint_names=by_class, metadata={"keypoint_names": max(skeletons.values(), key=len)})


def _are_prelabels(tasks: list[dict[str, Any]]) -> bool:
    """Whether the tasks are as raydet wrote them, with a model's labels alone. Only then do predictions count."""

    def is_untouched(task: dict[str, Any]) -> bool:
        match task:
            case {"predictions": [{"model_version": marks.MODEL_VERSION}]}:
                return not {"id", "annotations"} & task.keys()
        return False

    return all(map(is_untouched, tasks))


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
    drawn: DrawnObjects, regions: list[Region], images: dict[str, list[str]], place: str, is_ours: bool
) -> dict[str, list[Region]]:
    """The regions that have an area, and in raydet's tasks the keypoints, by the field of their image."""
    found: dict[str, list[Region]] = {}
    for region in regions:
        if _AREA_KEYS & region.keys() or (is_ours and "keypointlabels" in region):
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
        f"{place} has several images ({some(images)}), and a region's `to_name` ('{tag}') is none of those fields.\n"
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
            earlier = regions.get(key, {})
            attributes = earlier.get("attributes", {}) | answers(result)
            regions[key] = result | result["value"] | earlier | {"attributes": attributes}
    return list(regions.values())


def _names(region: Region) -> list[Any]:
    names: Any = next(filter(None, map(region.get, _NAME_KEYS)), [])
    return [names] if isinstance(names, str) else list(names)


def _add_images(
    drawn: DrawnObjects,
    pages: list[str],
    regions: list[Region],
    path: str,
    ours: dict[str, Any] | None,
    is_prelabelled: bool,
) -> None:
    """`ours` is what raydet has put into the task's data, if it wrote the task."""
    by_page: list[list[Region]] = [[] for _ in pages]
    for region in regions:
        by_page[region.get("item_index") or 0].append(region)
    fields = dict((ours or {}).get("fields", {}))
    if is_prelabelled:
        fields[marks.MODEL_LABELLED] = True
    for name, on_page in zip(pages, by_page, strict=True):
        sized = on_page[0] if on_page else {}
        drawn.add_image(name, sized.get("original_height"), sized.get("original_width"), path, fields)
        _add_objects(drawn, on_page, None if ours is None else ours.get("keypoints", {}))


def _add_objects(drawn: DrawnObjects, regions: list[Region], skeletons: Skeletons | None) -> None:
    """A region that was given no label is something, so it is no background either.

    `skeletons` is None unless raydet wrote the task.
    """
    found: dict[Shape, Region] = {}
    points = [region for region in regions if not _AREA_KEYS & region.keys()]
    for region in (region for region in regions if _AREA_KEYS & region.keys()):
        box, outline = _geometry(drawn, region)
        if not _names(region):
            drawn.add_ignored(shapes.corners(box) if outline is None else outline)
        is_imported = str(region.get("from_name") or region.get("to_name")).endswith(_IMPORTERS_RECTANGLES)
        found |= {Shape(as_grouped(name), box, outline, is_imported): region for name in _names(region)}
    nested = [] if skeletons is None else _nested_objects(found)
    taken = {shape for parts in nested for shape in parts}
    # JSON-MIN has no `value`, and lists the regions tool by tool.
    is_in_order = all("value" in region for region in regions)
    places = {shape: place for place, shape in enumerate(found)}
    objects = nested + as_objects([shape for shape in found if shape not in taken], is_in_order)
    objects.sort(key=lambda parts: places[parts[0]])

    leading = [(found[parts[0]], parts[0].name, parts[0].box) for parts in objects]
    keypoints, strays = place_keypoints(points, leading, skeletons or {})
    for point in strays:
        drawn.skip(point.get("type", "a keypoint"))
    for place, parts in enumerate(objects):
        extra = _fields([found[part] for part in parts], parts[0])
        if place in keypoints:
            extra["keypoints"] = keypoints[place]
        _add_object(drawn, parts, extra, is_nested=parts[0] in taken)


def _nested_objects(found: dict[Shape, Region]) -> list[list[Shape]]:
    """Each rectangle that has outlines nested under it, and those outlines."""
    rectangles = {region["id"]: shape for shape, region in found.items() if shape.outline is None and "id" in region}
    outlines = defaultdict(list)
    for shape, region in found.items():
        if shape.outline is not None and (rectangle := rectangles.get(region.get("parentID"))):
            if rectangle.name != shape.name:
                raise ValueError(
                    f"the rectangle {region['parentID']} is a '{rectangle.name}', and the outline nested under it a "
                    f"'{shape.name}'. Give both one class"
                )
            outlines[rectangle].append(shape)
    return [[rectangle, *own] for rectangle, own in outlines.items()]


def _fields(regions: list[Region], first: Shape) -> dict[str, Any]:
    """An object's fields, other than its shapes."""
    region = regions[0]
    attributes = {name: answer for own in regions for name, answer in own.get("attributes", {}).items()}
    fields = noted_fields(region)
    if region.get(marks.MODEL_LABELLED):
        fields |= {marks.MODEL_LABELLED: True, "score": region.get("score")}
    rotated = None
    if len(regions) == 1 and "height" in region and isinstance(first.outline, np.ndarray):
        sides = np.linalg.norm(first.outline[1:3] - first.outline[:2], axis=1)
        rotated = ([*(first.outline.mean(0) - sides / 2).tolist(), *sides.tolist()], float(region["rotation"]))
    return fields | tool_fields(fields.get("attributes", {}) | attributes, rotated)


def _add_object(drawn: DrawnObjects, parts: list[Shape], extra: dict[str, Any], is_nested: bool) -> None:
    boxes = [part.box for part in parts if part.outline is None]
    if outlines := [part.outline for part in parts if part.outline is not None]:
        box, extra["segmentation"] = box_and_mask(outlines)
        has_own_box = extra.pop(marks.OWN_BOX, False)
        if not is_nested or not (has_own_box or is_inside(box, boxes[0])):
            boxes = [box, *boxes]
    is_difficult = bool(extra.get(marks.DIFFICULT))
    is_crowd = bool(extra.get("iscrowd"))
    drawn.add_box(parts[0].name, shapes.box_around_all(boxes), is_difficult, extra, is_crowd)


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
