"""Scores a set's label maps, on all ranks. detectron2 0.6's own evaluators fail on today's numpy, or need git."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from detectron2.utils import comm

from raydet.data.metadata import DataMetadata
from raydet.data.validation import ValSet
from raydet.evaluation.label_maps import SegmentNames, TrueMaps
from raydet.tasks import label_map_tasks
from raydet.tasks.base import VOID
from raydet.tasks.label_maps import LabelMaps, Tally
from raydet.utils import distributed
from raydet.utils.errors import InputError

_WORST_IMAGES = 6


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
    tally: Tally


class MapScorer:
    """Every rank adds its images, and rank 0 gets the scores."""

    def __init__(self, val: ValSet, data_metadata: DataMetadata) -> None:
        self._val, self._truth, self._names = val, TrueMaps(val, data_metadata), SegmentNames(data_metadata)
        self._metadata = data_metadata.catalog_metadata | val.metadata
        self._tally = Tally(len(self._names.semantic))
        self._worst: list[Example] = []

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
        self._tally.add(index, truth, predicted)
        labelled = true_labels != VOID
        wrong = (labels != true_labels)[labelled].mean() if labelled.any() else 0
        self._worst = _worst([*self._worst, Example(index, float(wrong), truth, predicted)])

    def finish(self) -> ScoredMaps | None:
        """Every rank calls this together."""
        by_rank: list[tuple[Tally, list[Example]]] = distributed.to_rank_zero((self._tally, self._worst))
        with distributed.sync_errors():
            if not comm.is_main_process():
                return None
            for tally, _ in by_rank:
                self._tally.update(tally)
            scores: dict[str, float] = {}
            for task in label_map_tasks():
                scores |= task.scores(self._tally, self._names)
            worst = _worst([example for _, examples in by_rank for example in examples])
            return ScoredMaps(self._val, self._names.semantic, scores, worst, self._tally)


def _worst(examples: Sequence[Example]) -> list[Example]:
    return heapq.nsmallest(_WORST_IMAGES, examples, key=lambda example: (-example.wrong, example.index))
