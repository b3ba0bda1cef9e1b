"""mIoU and PQ. detectron2 0.6's `SemSegEvaluator` fails on today's numpy, and its PQ needs a package from git."""

import heapq
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.utils import comm
from hotcoco.panoptic import PanopticEval

from raydet.data.metadata import DataMetadata
from raydet.data.validation import ValSet
from raydet.evaluation.label_maps import VOID, LabelMaps, Panoptic, Segment, SegmentNames, TrueMaps
from raydet.utils import distributed
from raydet.utils.errors import InputError

_WORST_IMAGES = 6
_PQ_GROUPS = {"All": "", "Things": "_th", "Stuff": "_st"}


@dataclass(frozen=True)
class Example:
    """One of the images with the most wrong pixels."""

    index: int
    wrong: float  # the share of its labelled pixels
    truth: LabelMaps
    predicted: LabelMaps


@dataclass(frozen=True)
class ScoredMaps:
    """The latest scores of one set's label maps."""

    val: ValSet
    classes: list[str]  # by label
    scores: dict[str, float]
    worst: list[Example]


@dataclass(frozen=True)
class _Packed:
    """A panoptic map as a PNG, which is small enough to keep for every image."""

    png: bytes
    segments: list[dict[str, int]]

    @classmethod
    def of(cls, panoptic: Panoptic) -> "_Packed":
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


@dataclass
class _Tally:
    """What one rank has seen."""

    confusion: np.ndarray  # truth by prediction
    panoptic: dict[int, tuple[_Packed, _Packed]] = field(default_factory=dict)  # truth and prediction, by image
    worst: list[Example] = field(default_factory=list)


class MapScorer:
    """Every rank adds its images, and rank 0 gets the scores. As in detectron2, mIoU is over the classes present."""

    def __init__(self, val: ValSet, data_metadata: DataMetadata) -> None:
        self._val, self._truth, self._names = val, TrueMaps(val, data_metadata), SegmentNames(data_metadata)
        self._metadata = data_metadata.catalog_metadata | val.metadata
        self._tally = _Tally(np.zeros((len(self._names.semantic),) * 2, np.int64))

    def add(self, index: int, output: dict[str, Any]) -> None:
        """Takes the model's output for one image."""
        predicted, truth = LabelMaps.of_output(output, self._metadata), self._truth[index]
        if predicted is None:
            raise InputError("The model returns neither `sem_seg` nor `panoptic_seg`, so it cannot be scored on maps.")
        true_labels, labels = truth.labels(), predicted.labels()
        if true_labels.shape != labels.shape:
            raise InputError(
                f"The label map of {self._val.records.file(index)} has the shape {true_labels.shape}, and the model's "
                f"has {labels.shape}. Both must have the image's `height` and `width`."
            )
        labelled, count = true_labels != VOID, len(self._tally.confusion)
        if (highest := max(labels.max(), true_labels.max())) >= count and predicted.semantic is not None:
            raise InputError(f"A label map holds the class number {highest}, which stuff_classes does not name.")
        # A panoptic map alone may leave pixels without a class, and may number its things apart.
        if predicted.semantic is not None or not (truth.panoptic and predicted.panoptic):
            counted = labelled & (labels != VOID) & (labels < count)
            pairs = true_labels[counted].astype(np.int64) * count + labels[counted]
            self._tally.confusion += np.bincount(pairs, minlength=count**2).reshape(count, count)
        if truth.panoptic and predicted.panoptic:
            self._tally.panoptic[index] = _Packed.of(truth.panoptic), _Packed.of(predicted.panoptic)
        wrong = (labels != true_labels)[labelled].mean() if labelled.any() else 0
        self._tally.worst = _worst([*self._tally.worst, Example(index, float(wrong), truth, predicted)])

    def finish(self) -> ScoredMaps | None:
        """Every rank calls this together."""
        tallies: list[_Tally] = distributed.to_rank_zero(self._tally)
        with distributed.together():
            if not comm.is_main_process():
                return None
            scores = _iou_scores(np.sum([tally.confusion for tally in tallies], axis=0), self._names.semantic)
            if pairs := {index: pair for tally in tallies for index, pair in tally.panoptic.items()}:
                scores |= _pq_scores([pairs[index] for index in sorted(pairs)], self._names)
            worst = _worst([example for tally in tallies for example in tally.worst])
            return ScoredMaps(self._val, self._names.semantic, scores, worst)


def _worst(examples: Sequence[Example]) -> list[Example]:
    return heapq.nsmallest(_WORST_IMAGES, examples, key=lambda example: (-example.wrong, example.index))


def _iou_scores(confusion: np.ndarray, classes: Sequence[str]) -> dict[str, float]:
    hits, truth = confusion.diagonal(), confusion.sum(1)
    present = np.flatnonzero(truth)
    if not len(present):
        return {}
    iou = 100 * hits[present] / (truth + confusion.sum(0) - hits)[present]
    scores = {"mIoU": iou.mean(), "pACC": 100 * hits.sum() / truth.sum()}
    scores |= {f"IoU-{classes[label]}": value for label, value in zip(present.tolist(), iou, strict=True)}
    return {f"sem_seg/{name}": float(value) for name, value in scores.items()}


def _pq_scores(pairs: Sequence[tuple[_Packed, _Packed]], names: SegmentNames) -> dict[str, float]:
    """By hotcoco, which follows panopticapi and reads COCO's panoptic format."""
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
