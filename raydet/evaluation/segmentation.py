"""mIoU and PQ. detectron2 0.6's own `SemSegEvaluator` fails on today's numpy."""

from importlib.util import find_spec
from typing import Any

import numpy as np
from detectron2.evaluation import COCOPanopticEvaluator, DatasetEvaluator
from PIL import Image

from raydet.data.datasets import ValSet
from raydet.data.metadata import DataMetadata
from raydet.utils import distributed
from raydet.utils.errors import InputError


def segmentation_evaluators(val: ValSet, catalog_name: str, data_metadata: DataMetadata) -> list[DatasetEvaluator]:
    evaluators: list[DatasetEvaluator] = [SemanticEvaluator(val, data_metadata)]
    if data_metadata.classes and "panoptic_json" in val.metadata and find_spec("panopticapi"):
        evaluators.append(COCOPanopticEvaluator(catalog_name))
    return evaluators


class SemanticEvaluator(DatasetEvaluator):
    """As in detectron2, mIoU is the mean over the classes that the labels hold."""

    def __init__(self, val: ValSet, data_metadata: DataMetadata) -> None:
        self._classes, self._ignored = data_metadata.stuff_classes, data_metadata.ignore_label
        fields = map(val.records.images.extra.fields, range(len(val.records)))
        self._label_files = {own["image_id"]: own["sem_seg_file_name"] for own in fields}

    def reset(self) -> None:
        self._confusion = np.zeros((len(self._classes),) * 2, np.int64)  # truth by prediction

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        count = len(self._classes)
        for sample, output in zip(inputs, outputs, strict=True):
            file = self._label_files[sample["image_id"]]
            with Image.open(file) as image:
                truth = np.asarray(image, np.int64)
            labelled = truth != self._ignored
            if truth[labelled].max(initial=0) >= count:
                raise InputError(f"{file} holds the label {truth[labelled].max()}, which stuff_classes does not name.")
            pairs = truth[labelled] * count + output["sem_seg"].argmax(0).cpu().numpy()[labelled]
            self._confusion += np.bincount(pairs, minlength=count**2).reshape(count, count)

    def evaluate(self) -> dict[str, Any]:
        confusion = np.sum(distributed.from_all_ranks(self._confusion), axis=0)
        hits, truth = confusion.diagonal(), confusion.sum(1)
        present = np.flatnonzero(truth)
        iou = 100 * hits[present] / (truth + confusion.sum(0) - hits)[present]
        by_class = {f"IoU-{self._classes[label]}": value for label, value in zip(present, iou, strict=True)}
        return {"sem_seg": {"mIoU": iou.mean(), "pACC": 100 * hits.sum() / truth.sum(), **by_class}}
