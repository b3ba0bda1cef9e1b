"""Panoptic segmentation: a segment of a thing or of stuff for each pixel, scored by PQ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from raydet.tasks.base import VOID, Json, LabelMapTask
from raydet.tasks.colours import encoded
from raydet.tasks.masks import as_text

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

    def scores(self, tally: Tally, names: SegmentNames) -> dict[str, float]:
        pairs = tally.panoptic
        truth, predicted = ([item for index in sorted(pairs) for item in pairs[index][side]] for side in (0, 1))
        return _pq_scores(truth, predicted, names) if pairs else {}

    def main_score_on(self, subsets: np.ndarray, tally: Tally) -> np.ndarray:
        # A class's PQ is one sum over the images divided by another.
        overlaps: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(subsets)))
        segments: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(subsets)))
        for image, (truth, predicted) in sorted(tally.panoptic.items()):
            if not (truth or predicted):
                continue
            for category, counts in _pq_results(truth, predicted)["per_class"].items():
                overlaps[category] += subsets[:, image] * counts["iou"]
                segments[category] += subsets[:, image] * (counts["tp"] + (counts["fp"] + counts["fn"]) / 2)
        quality = 100 * np.array([*overlaps.values()]) / np.ma.masked_equal([*segments.values()], 0)
        return np.asarray(quality.mean(0).filled(np.nan))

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
        return encoded(Image.fromarray(np.dstack([self.ids >> shift & 255 for shift in (0, 8, 16)]).astype(np.uint8)))

    def annotations(self, image: int) -> list[Json]:
        """COCO's, for the image of this id. As RLE they are small enough to keep for a whole set."""
        found = []
        for segment in sorted(self.segments, key=lambda segment: segment.id):
            if (mask := self.ids == segment.id).any():
                # Panoptic FPN counts its things and its stuff apart, so a label alone does not tell the class.
                annotation = {"image_id": image, "category_id": 2 * segment.label + segment.is_thing}
                shape = {"segmentation": as_text(rle.encode(np.asfortranarray(mask))), "iscrowd": int(segment.is_crowd)}
                found.append(annotation | shape)
        return found


def _pq_results(truth: list[Json], predicted: list[Json]) -> Json:
    """By hotcoco, which follows panopticapi."""
    from hotcoco.panoptic import PanopticEval

    categories = [
        {"id": number, "name": str(number), "isthing": number % 2}
        for number in sorted({item["category_id"] for item in truth + predicted})
    ]
    sizes = {item["image_id"]: item["segmentation"]["size"] for item in truth + predicted}
    images = [{"id": image, "height": height, "width": width} for image, (height, width) in sorted(sizes.items())]

    def dataset(annotations: list[Json]) -> Json:
        numbered = [item | {"id": number} for number, item in enumerate(annotations, 1)]
        return {"images": images, "categories": categories, "annotations": numbered}

    evaluation = PanopticEval(dataset(truth), dataset(predicted))
    evaluation.evaluate()
    return dict(evaluation.results())


def _pq_scores(truth: list[Json], predicted: list[Json], names: SegmentNames) -> dict[str, float]:
    results = _pq_results(truth, predicted)
    scores: dict[str, float] = {}
    for group, suffix in _PQ_GROUPS.items():
        if results[group]["n"] or group == "All":
            scores |= {f"{name.upper()}{suffix}": max(results[group][name], 0) for name in ("pq", "sq", "rq")}
    for number, counts in sorted(results["per_class"].items()):
        if counts["pq"] >= 0:
            scores[f"PQ-{names(number // 2, bool(number % 2))}"] = counts["pq"]
    return {f"panoptic_seg/{name}": 100 * float(value) for name, value in scores.items()}
