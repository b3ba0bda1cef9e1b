"""The label maps in a validation set's files, and the names of their classes."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
from detectron2.utils.file_io import PathManager
from PIL import Image

from raydet.data.images.label_maps import read_label_map
from raydet.data.metadata import DataMetadata
from raydet.data.records import IGNORED, LABEL_VALUES, Records, RecordsBuilder
from raydet.data.validation import ValSet
from raydet.job.targets import blame
from raydet.tasks.base import VOID
from raydet.tasks.label_maps import LabelMaps
from raydet.tasks.panoptic import PanopticMap, Segment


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


def with_segments(records: Records, data_metadata: DataMetadata) -> Records:
    """For counting: a panoptic set that has no objects, with an object of no size for each of its segments."""
    if len(records.objects.label) or "pan_seg_file_name" not in records.label_map_keys:
        return records
    names = SegmentNames(data_metadata)
    things = set(data_metadata.catalog_metadata.get("thing_dataset_id_to_contiguous_id", {}).values())
    labels = {name: label for label, name in enumerate(dict.fromkeys([*data_metadata.classes, *names.semantic]))}
    builder = RecordsBuilder(list(labels))
    for index in range(len(records)):
        builder.add_image("", 0, 0, "", {})
        for item in records.images.extra.fields(index).get("segments_info", ()):
            name = names(item["category_id"], item.get("isthing", item["category_id"] in things))
            builder.add_object((0, 0, 0, 0), labels.get(name, IGNORED), bool(item.get("iscrowd")))
    return replace(records, objects=builder.build().objects, classes=tuple(labels))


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

    def _panoptic(self, record: dict[str, Any]) -> PanopticMap:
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
        return PanopticMap(ids, segments).with_one_crowd_per_class()

    def _in_the_models_numbers(self, item: dict[str, Any]) -> dict[str, Any] | None:
        """None for a class that the job leaves out, whose pixels then do not count."""
        for kind in ("thing", "stuff"):
            labels = self._val.metadata.get(f"{kind}_dataset_id_to_contiguous_id", {})
            if item["category_id"] in labels:
                return item | {"category_id": labels[item["category_id"]], "isthing": kind == "thing"}
        return None
