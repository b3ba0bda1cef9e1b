"""Panoptic segmentation: a segment of a thing or of stuff for each pixel, scored by PQ."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from raydet.tasks.base import VOID, Json, LabelMapTask
from raydet.tasks.colours import as_png

if TYPE_CHECKING:
    from raydet.evaluation.label_maps import SegmentNames
    from raydet.tasks.label_maps import LabelMaps, Tally

_PQ_GROUPS = {"All": "", "Things": "_th", "Stuff": "_st"}


class PanopticTask(LabelMapTask):
    name = "panoptic_seg"
    main_score = "PQ"
    suffixes = (".png", ".json")

    def is_in_model(self, parts: Collection[str]) -> bool:
        return "sem_seg_head" in parts and "mask_head" in parts

    def scores(self, tallies: Sequence[Tally], names: SegmentNames) -> dict[str, float]:
        pairs = {index: pair for tally in tallies for index, pair in tally.panoptic.items()}
        return _pq_scores([pairs[index] for index in sorted(pairs)], names) if pairs else {}

    def files(self, maps: LabelMaps, names: SegmentNames, image: str) -> list[bytes | Json]:
        """COCO's format, with its `segments_info` beside the picture."""
        if not maps.panoptic:
            return []
        segments = [
            {
                "id": segment.id,
                "category_name": names(segment.label, segment.is_thing),
                "isthing": segment.is_thing,
                "area": int((maps.panoptic.ids == segment.id).sum()),
            }
            for segment in maps.panoptic.segments
        ]
        return [maps.panoptic.png(), {"file_name": image, "segments_info": segments}]


@dataclass(frozen=True)
class Segment:
    id: int  # its value in the map; 0 is no segment
    label: int
    is_thing: bool
    is_crowd: bool = False


@dataclass(frozen=True)
class PanopticMap:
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
        return as_png(Image.fromarray(np.dstack([self.ids >> shift & 255 for shift in (0, 8, 16)]).astype(np.uint8)))


@dataclass(frozen=True)
class PackedMap:
    """A panoptic map as a PNG, which is small enough to keep for every image."""

    png: bytes
    segments: list[dict[str, int]]

    @classmethod
    def of(cls, panoptic: PanopticMap) -> Self:
        areas = dict(zip(*(column.tolist() for column in np.unique(panoptic.ids, return_counts=True)), strict=True))
        segments = [
            {"id": item.id, "category_id": _category(item), "iscrowd": int(item.is_crowd), "area": areas[item.id]}
            for item in panoptic.segments
            if item.id in areas
        ]
        return cls(panoptic.png(), segments)


def _category(segment: Segment) -> int:
    """Panoptic FPN counts its things and its stuff apart, so a label alone does not tell the class."""
    return 2 * segment.label + segment.is_thing


def _pq_scores(pairs: Sequence[tuple[PackedMap, PackedMap]], names: SegmentNames) -> dict[str, float]:
    """By hotcoco, which follows panopticapi and reads COCO's panoptic format."""
    from hotcoco.panoptic import PanopticEval

    present = {segment["category_id"] for pair in pairs for side in pair for segment in side.segments}
    categories = [
        {"id": number, "name": names(number // 2, bool(number % 2)), "isthing": number % 2}
        for number in sorted(present)
    ]
    with tempfile.TemporaryDirectory(prefix="raydet-") as folder:
        sides: list[dict[str, Any]] = []
        for side in (0, 1):
            annotations = []
            for image, pair in enumerate(pairs):
                Path(folder, name := f"{side}-{image}.png").write_bytes(pair[side].png)
                annotations.append({"image_id": image, "file_name": name, "segments_info": pair[side].segments})
            images = [{"id": image} for image in range(len(pairs))]
            sides.append({"images": images, "annotations": annotations, "categories": categories})
        evaluation = PanopticEval(sides[0], sides[1], gt_folder=folder, pred_folder=folder)
        evaluation.evaluate()
        results = evaluation.results()
    scores: dict[str, float] = {}
    for group, suffix in _PQ_GROUPS.items():
        if results[group]["n"] or group == "All":
            scores |= {f"{name.upper()}{suffix}": max(results[group][name], 0) for name in ("pq", "sq", "rq")}
    for category in categories:
        if (pq := results["per_class"][category["id"]]["pq"]) >= 0:
            scores[f"PQ-{category['name']}"] = pq
    return {f"panoptic_seg/{name}": 100 * float(value) for name, value in scores.items()}
