"""Semantic and panoptic label maps: from a model's output, from a set's files, and as PNG files."""

import io
import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from detectron2.utils.file_io import PathManager
from PIL import Image

from raydet.data.images.colours import colour, tint
from raydet.data.images.label_maps import read_label_map
from raydet.data.metadata import DataMetadata
from raydet.data.records import LABEL_VALUES
from raydet.data.validation import ValSet
from raydet.job.targets import blame

VOID = -1


@dataclass(frozen=True)
class Segment:
    id: int  # its value in the map; 0 is no segment
    label: int
    is_thing: bool
    is_crowd: bool = False


@dataclass(frozen=True)
class Panoptic:
    """One image's segments."""

    ids: np.ndarray
    segments: list[Segment]

    @classmethod
    def of_output(cls, output: tuple[Any, Any], metadata: dict[str, Any]) -> Self:
        """From a model's `panoptic_seg`. With no list of segments, a pixel is `label * label_divisor + instance`."""
        ids, listed = output[0].cpu().numpy().astype(np.int64), output[1]
        if listed is None:
            things = set(metadata.get("thing_dataset_id_to_contiguous_id", {}).values())
            labels = {value: value // metadata.get("label_divisor", 1000) for value in np.unique(ids).tolist()}
            segments = [Segment(value + 1, label, label in things) for value, label in labels.items() if value != VOID]
            return cls(ids + 1, segments)
        present = set(np.unique(ids).tolist())
        segments = [Segment(int(item["id"]), int(item["category_id"]), bool(item["isthing"])) for item in listed]
        return cls(ids, [segment for segment in segments if segment.id in present])

    def labels(self) -> np.ndarray:
        """Each pixel's class."""
        labels = np.full(self.ids.shape, VOID, np.int32)
        for segment in self.segments:
            labels[self.ids == segment.id] = segment.label
        return labels

    def with_one_crowd_per_class(self) -> Self:
        """PQ's rules heed only a class's last crowd, and would count what is found in the others as wrong."""
        last = {segment.label: segment for segment in self.segments if segment.is_crowd}
        merged = [segment for segment in self.segments if segment.is_crowd and segment != last[segment.label]]
        if not merged:
            return self
        ids = self.ids.copy()
        for segment in merged:
            ids[self.ids == segment.id] = last[segment.label].id
        return type(self)(ids, [segment for segment in self.segments if segment not in merged])

    def png(self) -> bytes:
        """As COCO stores it: an id is R + 256 G + 256² B."""
        return _png(Image.fromarray(np.dstack([self.ids >> shift & 255 for shift in (0, 8, 16)]).astype(np.uint8)))


@dataclass(frozen=True)
class LabelMaps:
    """What a model says of each pixel of one image. It has at least one of the two."""

    semantic: np.ndarray | None
    panoptic: Panoptic | None

    @classmethod
    def of_output(cls, output: dict[str, Any], metadata: dict[str, Any]) -> Self | None:
        """None for a model that gives neither."""
        semantic = output["sem_seg"].argmax(0).cpu().numpy() if "sem_seg" in output else None
        panoptic = Panoptic.of_output(output["panoptic_seg"], metadata) if "panoptic_seg" in output else None
        return None if semantic is None and panoptic is None else cls(semantic, panoptic)

    def labels(self) -> np.ndarray:
        """Each pixel's class."""
        if self.semantic is not None:
            return self.semantic
        assert self.panoptic
        return self.panoptic.labels()

    def drawn_on(self, picture: Image.Image) -> Image.Image:
        """Each class in its colour, with a white line between segments."""
        pixels = np.array(tint(picture, self.labels()))
        if self.panoptic:
            ids = self.panoptic.ids
            pixels[1:][ids[1:] != ids[:-1]] = 255
            pixels[:, 1:][ids[:, 1:] != ids[:, :-1]] = 255
        return Image.fromarray(pixels)


class SegmentNames:
    """The names of the classes in a run's label maps."""

    def __init__(self, data_metadata: DataMetadata) -> None:
        self.semantic = data_metadata.map_classes
        stored = data_metadata.catalog_metadata
        # Where things and stuff share their numbers, `thing_classes` may skip the stuff between two things.
        things = sorted(stored.get("thing_dataset_id_to_contiguous_id", {}).values())
        numbers = things if len(things) == len(data_metadata.classes) else range(len(data_metadata.classes))
        self._things = dict(zip(numbers, data_metadata.classes, strict=True))

    def __call__(self, label: int, is_thing: bool) -> str:
        if is_thing and label in self._things:
            return self._things[label]
        return self.semantic[label] if label < len(self.semantic) else str(label)


def semantic_png(labels: np.ndarray) -> bytes:
    """Each pixel's value is its class. Up to 256 classes, a palette gives them the colours of the drawings."""
    if labels.max(initial=0) > 255:
        return _png(Image.fromarray(labels.astype(np.uint16)))
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette([value for label in range(256) for value in colour(label)])
    return _png(image)


def _png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "PNG")
    return content.getvalue()


class TrueMaps:
    """The label maps of a validation set, by an image's place in it."""

    def __init__(self, val: ValSet, data_metadata: DataMetadata) -> None:
        self._val, self._ignored = val, data_metadata.ignore_label
        self._listed: dict[Any, Any] = {}
        if val.is_panoptic and "pan_seg_file_name" not in val.records.label_map_keys:
            file = val.metadata["panoptic_json"]
            with blame(f"{file} cannot be read"), PathManager.open(file) as stream:
                self._listed = {str(entry["image_id"]): entry for entry in json.load(stream)["annotations"]}

    def __getitem__(self, index: int) -> LabelMaps:
        record = self._val.records.images.extra.fields(index)
        with blame(f"the label map of {self._val.records.file(index)} cannot be read"):
            semantic = self._semantic(record) if "sem_seg_file_name" in record else None
            return LabelMaps(semantic, self._panoptic(record) if self._val.is_panoptic else None)

    def _semantic(self, record: dict[str, Any]) -> np.ndarray:
        labels = read_label_map(record["sem_seg_file_name"], record.get(LABEL_VALUES)).astype(np.int32)
        labels[labels == self._ignored] = VOID
        return labels

    def _panoptic(self, record: dict[str, Any]) -> Panoptic:
        if "pan_seg_file_name" in record:
            file = record["pan_seg_file_name"]
            things = set(self._val.metadata.get("thing_dataset_id_to_contiguous_id", {}).values())
            listed = [{"isthing": item["category_id"] in things} | item for item in record["segments_info"]]
        else:
            entry = self._listed[str(record["image_id"])]
            file = f"{self._val.metadata['panoptic_root']}/{entry['file_name']}"
            listed = [item for item in map(self._in_the_models_numbers, entry["segments_info"]) if item]
        with PathManager.open(file, "rb") as stream, Image.open(stream) as image:
            ids = np.asarray(image.convert("RGB"), np.int64) @ (1, 256, 256**2)
        segments = [
            Segment(int(item["id"]), int(item["category_id"]), bool(item["isthing"]), bool(item.get("iscrowd")))
            for item in listed
        ]
        ids = np.where(np.isin(ids, [segment.id for segment in segments]), ids, 0)
        return Panoptic(ids, segments).with_one_crowd_per_class()

    def _in_the_models_numbers(self, item: dict[str, Any]) -> dict[str, Any] | None:
        """None for a class that the job leaves out, whose pixels then do not count."""
        for kind in ("thing", "stuff"):
            labels = self._val.metadata.get(f"{kind}_dataset_id_to_contiguous_id", {})
            if item["category_id"] in labels:
                return item | {"category_id": labels[item["category_id"]], "isthing": kind == "thing"}
        return None
