"""Collects what was drawn in a labelling tool, for the formats that name each object's class and have no ids."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pycocotools import mask as rle

from raydet.data import marks
from raydet.data.checks.problems import Problems
from raydet.data.labels import class_key, spelling
from raydet.data.readers import shapes
from raydet.data.readers.annotations import Annotations
from raydet.data.readers.image_files import find_images
from raydet.data.readers.masks import Rle
from raydet.data.records import IGNORED, RecordsBuilder
from raydet.job.schema import Dataset
from raydet.utils import paths

Box = Sequence[float]  # x, y, width, height


class DrawnObjects:
    """Add an image, then its objects. `declared` are the classes that the file lists, in its order."""

    def __init__(self, dataset: Dataset, source: str, declared: Sequence[str] = ()) -> None:
        self._dataset, self._source, self._builder = dataset, source, RecordsBuilder()
        self._labels = {name: label for label, name in enumerate(dict.fromkeys(declared))}
        self._by_file: dict[str, set[str]] = defaultdict(set, {"": set(declared)})  # the class names in each
        self._images: list[str] = []
        self._files: list[str] = []  # each image's annotation file
        self._rotated: list[str] = []
        self._unread: list[str] = []
        self._model_labelled: set[int] = set()  # of the images
        self.is_reviewed = False
        self.unkept: list[str] = []  # see `Annotations`
        self.problems = Problems()

    def add_image(
        self, name: str, height: Any, width: Any, annotation_file: str, extra: dict[str, Any] | None = None
    ) -> None:
        """A side that is not recorded is 0 or None. `extra` holds the record's other fields."""
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"the image's name is {name!r}")
        sides = [int(side) for side in shapes.numbers(height or 0, width or 0)]
        extra = {"image_id": len(self._images)} | (extra or {})
        if extra.get(marks.MODEL_LABELLED):
            self._model_labelled.add(len(self._images))
        self._builder.add_image(name, max(sides[0], 0), max(sides[1], 0), self._source, extra)
        self._images.append(name)
        self._files.append(annotation_file)

    def add_box(self, name: Any, box: Box, difficult: bool = False, extra: Any = None, crowd: bool = False) -> None:
        """One object of the class `name`, with only a box unless `extra` has its mask."""
        if name is None or isinstance(name, list | dict) or not (name := str(name).strip()):
            raise ValueError("an object has no class name")
        self._by_file[self._files[-1]].add(name)
        label = self._labels.setdefault(name, len(self._labels))
        fields = extra or {}
        attributes = fields.get(marks.TOOL_FIELDS, {}).get("attributes")
        if fields.get(marks.MODEL_LABELLED):
            self._model_labelled.add(len(self._images) - 1)
        self.is_reviewed |= marks.has_flag(attributes, marks.MODEL_LABELLED)
        crowd = crowd or marks.has_flag(attributes, marks.CROWD)
        difficult = difficult or marks.has_flag(attributes, marks.DIFFICULT)
        self._builder.add_object(shapes.numbers(*box), label, crowd, difficult, extra)

    def add_parts(
        self,
        name: Any,
        outlines: Sequence[np.ndarray | Rle],
        boxes: Sequence[Box] = (),
        difficult: bool = False,
        extra: dict[str, Any] | None = None,
    ) -> None:
        """One object of several shapes. Its `outlines` are its mask, and its box is around them and its `boxes`."""
        if outlines:
            box, mask = box_and_mask(outlines)
            boxes = [box, *boxes]
            extra = (extra or {}) | {"segmentation": mask}
        self.add_box(name, shapes.box_around_all(boxes), difficult, extra)

    def add_ignored(self, part: np.ndarray | Rle) -> None:
        """A region in which a detection of any class is neither right nor wrong."""
        box, mask = box_and_mask([part])
        self.add_ignored_box(box, {"segmentation": mask})

    def add_ignored_box(self, box: Box, extra: dict[str, Any]) -> None:
        """Such a region by its box. `extra` holds its other fields."""
        self._builder.add_object(box, IGNORED, crowd=True, extra=extra)

    def note_rotated(self) -> None:
        """Notes a rotated box in the latest image."""
        self._rotated.append(paths.name(self._images[-1]))

    def skip(self, kind: Any) -> None:
        """Notes a shape that has no area, or that is not read."""
        self._unread.append(str(kind))

    def build(self, beside: str | None = None) -> Annotations:
        """With `beside`, the images' names are as that annotation file records them; otherwise they are paths."""
        origin, records = str(self._dataset.path), self._builder.build()
        if beside:
            files = find_images(self._images, beside, self._dataset.images, self.problems)
            records = records.with_files(files)
        message = "{n} [shape is|shapes are] neither a box, a polygon nor a mask, and [is|are] left out"
        self.problems.add("unread_shape", origin, message, self._unread)
        return Annotations(
            replace(records, classes=tuple(self._one_spelling_each())),
            class_ids=(),
            is_in_model_order=bool(self._by_file[""]),
            files=tuple(self._files),
            image_names=tuple(self._images) if beside else (),
            model_labelled=tuple(map(records.file, sorted(self._model_labelled))),
            is_reviewed=self.is_reviewed,
            rotated=tuple(self._rotated),
            unkept=tuple(dict.fromkeys([*self.unkept, *(f"shapes of the kind {kind}" for kind in self._unread)])),
            problems=self.problems,
        )

    def _one_spelling_each(self) -> list[str]:
        """Names that differ only in case are one class, unless a single file has both."""
        distinct = set()
        for names in self._by_file.values():
            keys = list(map(class_key, names))
            distinct |= {key for key in keys if keys.count(key) > 1} if len(set(keys)) < len(keys) else set()
        first: dict[str, str] = {}
        classes = [
            name if class_key(name) in distinct else first.setdefault(class_key(name), name) for name in self._labels
        ]
        merged = [f"{name} as {kept}" for name, kept in zip(self._labels, classes, strict=True) if name != kept]
        message = "{n} class [name differs|names differ] from another only in case, and [is|are] read as that"
        self.problems.add("merged_class", str(self._dataset.path), message, merged)
        return classes


def tool_fields(attributes: dict[str, Any], rotated: tuple[Box, float] | None = None) -> dict[str, Any]:
    """An object's `extra` for what training has no use for. `rotated` is a box, and its degrees about its centre."""
    fields: dict[str, Any] = {"attributes": attributes} if attributes else {}
    if rotated:
        fields = {"bbox": list(rotated[0]), "attributes": attributes | {"rotation": rotated[1]}}
    return {marks.TOOL_FIELDS: fields} if fields else {}


def attribute_value(text: str | None) -> str | bool:
    """An attribute from the text of an XML tag, in which a checkbox is `true` or `false`."""
    text = text or ""
    return {"true": True, "false": False}.get(text.strip().lower(), text)


def as_grouped(name: Any) -> Any:
    """A shape's class name as it must agree with those of the other shapes of its object."""
    return spelling(name) if isinstance(name, str) else name


def box_and_mask(parts: Sequence[np.ndarray | Rle]) -> tuple[list[float], Any]:
    """The box around the parts, and their mask. Polygons stay polygons, unless one of the parts is painted."""
    painted: list[Any] = [part for part in parts if isinstance(part, dict)]
    polygons = [part for part in parts if not isinstance(part, dict)]
    if not painted:
        return shapes.box_around(np.concatenate(polygons)), [polygon.ravel().tolist() for polygon in polygons]
    if with_area := [polygon.ravel().tolist() for polygon in polygons if len(polygon) >= 3]:
        painted += rle.frPyObjects(with_area, *painted[0]["size"])
    mask = rle.merge(painted)
    return rle.toBbox(mask).tolist(), mask
