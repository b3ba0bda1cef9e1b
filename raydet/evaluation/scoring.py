"""COCO and LVIS scores, computed by hotcoco from records and detections."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, Self

import hotcoco
import numpy as np
from pycocotools import mask as rle

from raydet.data.datasets import ValSet
from raydet.data.readers.coco import normal_id
from raydet.data.readers.shapes import corners
from raydet.data.records import Records
from raydet.evaluation.matches import Matches
from raydet.model.outputs import completed

FREQUENCY_GROUPS = ("r", "c", "f")
_LARGEST_AREA = 1e10  # COCO's own


@dataclass(frozen=True)
class Detections:
    """Rows of (image index, x, y, width, height, score, label), with each one's RLE mask and keypoints, if any."""

    rows: np.ndarray = field(default_factory=lambda: np.empty((0, 7)))
    masks: list[dict[str, Any]] = field(default_factory=list)
    keypoints: list[list[float]] = field(default_factory=list)

    @classmethod
    def of(cls, instances: Any, image: int) -> Self:
        """From the `Instances` that a detectron2 model returns."""
        instances = completed(instances).to("cpu")
        boxes = instances.pred_boxes.tensor.float().numpy().copy()
        boxes[:, 2:] -= boxes[:, :2]
        columns = [np.full(len(boxes), image), boxes, instances.scores.float().numpy(), instances.pred_classes.numpy()]
        masks, keypoints = [], []
        if instances.has("pred_masks") and len(boxes):
            encoded = [rle.encode(np.asfortranarray(mask, np.uint8)) for mask in (instances.pred_masks > 0.5).numpy()]
            masks = [as_text(mask) for mask in encoded]
        if instances.has("pred_keypoints"):
            keypoints = [(points - (0.5, 0.5, 0)).ravel().tolist() for points in instances.pred_keypoints.numpy()]
        return cls(np.column_stack(columns).astype(np.float64), masks, keypoints)

    def __getitem__(self, wanted: np.ndarray) -> Self:
        """Only those where `wanted` is true."""
        return type(self)(self.rows[wanted], list(compress(self.masks, wanted)), list(compress(self.keypoints, wanted)))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        rows = np.concatenate([np.empty((0, 7)), *(part.rows for part in parts)])
        return cls(rows, [mask for p in parts for mask in p.masks], [points for p in parts for points in p.keypoints])


def as_text(mask: Any) -> dict[str, Any]:
    counts = mask["counts"]
    return {"size": list(mask["size"]), "counts": counts.decode() if isinstance(counts, bytes) else counts}


def frequency_groups(images_per_class: np.ndarray, bounds: tuple[int, int]) -> list[str]:
    """Rare, common or frequent, by the number of training images, as LVIS defines them."""
    return [FREQUENCY_GROUPS[group] for group in np.searchsorted(bounds, images_per_class)]


def as_rle(mask: Any, height: int, width: int) -> Any:
    return mask if isinstance(mask, dict) else rle.merge(rle.frPyObjects(mask, height, width))


def coco_annotations(records: Records, shapes: bool) -> list[dict[str, Any]]:
    """COCO annotations whose image ids are positions and whose category ids are labels."""
    objects = records.objects
    annotations = []
    for row in np.flatnonzero(objects.label >= 0).tolist():
        image, box, area = int(objects.image[row]), objects.box[row].tolist(), float(objects.area[row])
        annotation = {"id": row + 1, "image_id": image, "category_id": int(objects.label[row]), "bbox": box}
        fields = records.annotation(row) if shapes else {}
        if (mask := fields.get("segmentation")) is not None:
            annotation["segmentation"] = as_text(mask) if isinstance(mask, dict) else mask
            area = float(rle.area(as_rle(mask, *records.images.size[image].tolist()))) if np.isnan(area) else area
        elif shapes:  # a crowd without a mask covers its box
            annotation["segmentation"] = [corners(box).ravel().tolist()]
        if fields.get("keypoints") is not None:
            points = np.reshape(fields["keypoints"], (-1, 3)) - (0.5, 0.5, 0)
            annotation |= {"keypoints": points.ravel().tolist(), "num_keypoints": int(np.count_nonzero(points[:, 2]))}
        area = box[2] * box[3] if np.isnan(area) else area
        # COCO ignores an object whose area is out of range, which is just what VOC does with a difficult one.
        annotations.append(
            annotation | {"area": 1e11 if objects.difficult[row] else area, "iscrowd": int(objects.crowd[row])}
        )
    return annotations + _ignored_regions(records, shapes)


def _ignored_regions(records: Records, shapes: bool) -> list[dict[str, Any]]:
    """COCO's scoring knows only crowds of one class, so a region that is ignored for all is a crowd of each."""
    objects = records.objects
    crowds: list[dict[str, Any]] = []
    for row in np.flatnonzero((objects.label < 0) & objects.crowd).tolist():
        box = objects.box[row].tolist()
        region = {"image_id": int(objects.image[row]), "bbox": box, "area": box[2] * box[3], "iscrowd": 1}
        if shapes:
            mask = records.annotation(row).get("segmentation") or [corners(box).ravel().tolist()]
            region["segmentation"] = as_text(mask) if isinstance(mask, dict) else mask
        for label in range(len(records.classes)):
            crowds.append(region | {"id": len(objects.label) + len(crowds) + 1, "category_id": label})
    return crowds


class Scorer:
    """Scores detections on one validation set, whose ground truth it builds once."""

    def __init__(
        self,
        val: ValSet,
        tasks: Sequence[str],
        groups: Sequence[str],
        oks_sigmas: Sequence[float] = (),
        most: int | None = None,
    ) -> None:
        self.val, self.tasks, self._sigmas = val, tasks, list(oks_sigmas)
        self._most = most  # detections of a class in an image, if not the protocol's own number
        records = val.records
        self.groups = np.array([val.frequencies.get(label, group) for label, group in enumerate(groups)])
        sizes = enumerate(records.images.size.tolist())
        images = [
            {"id": index, "height": height, "width": width} | self._lvis_fields(index)
            for index, (height, width) in sizes
        ]
        categories = [
            {"id": label, "name": name, "frequency": str(self.groups[label])}
            for label, name in enumerate(records.classes)
        ]
        annotations = coco_annotations(records, shapes=set(tasks) != {"bbox"})
        self._annotated = np.unique([item["image_id"] * len(categories) + item["category_id"] for item in annotations])
        self.by_class: dict[str, np.ndarray] = {}  # of the latest scores, such as `bbox/AP50`; below 0 without objects
        self._truth = hotcoco.COCO({"images": images, "categories": categories, "annotations": annotations})

    def _lvis_fields(self, index: int) -> dict[str, list[int]]:
        if not self.val.lvis:
            return {}
        fields, labels = self.val.records.images.extra.fields(index), self.val.labels_by_id
        keys = ("neg_category_ids", "not_exhaustive_category_ids")
        return {key: [labels[item] for item in map(normal_id, fields.get(key, ())) if item in labels] for key in keys}

    def matches(self, detections: Detections, task: str, least_area: float = 0) -> Matches:
        """Objects below `least_area` are ignored, as in COCO's scores by size."""
        images, classes, rows = len(self.val.records), len(self.val.records.classes), detections.rows
        # Reading hotcoco's matches is slow for each image and class, and most of those have no object to match.
        is_lone = ~np.isin(rows[:, 0] * classes + rows[:, 6], self._annotated)
        if self.val.lvis or (least_area and task != "bbox"):
            is_lone[:] = False  # only hotcoco knows which of them these protocols ignore
        return Matches.of(self.match(detections[~is_lone], task, least_area), rows, is_lone, images, classes)

    def match(self, detections: Detections, task: str, least_area: float | None = None) -> hotcoco.COCOeval:
        """For each of COCO's ranges of area, or for the one range from `least_area` up."""
        results: Any = detections.rows
        if task != "bbox":
            # With no box beside it, a result's area is its mask's, as in detectron2's evaluator.
            key, shapes = ("segmentation", detections.masks) if task == "segm" else (task, detections.keypoints)
            results = [
                {"image_id": int(image), "category_id": int(label), "score": score, key: shape}
                | ({"bbox": box} if task == "keypoints" else {})
                for (image, *box, score, label), shape in zip(results.tolist(), shapes, strict=True)
            ]
        if self.val.lvis and self._most:  # LVIS also limits an image's detections over all classes
            found: Any = hotcoco.LVISResults(self._truth, results, self._most)
        else:
            found = self._truth.load_res(results)
        evaluation = hotcoco.COCOeval(self._truth, found, task, lvis_style=self.val.lvis)
        if self._most:
            evaluation.params.max_dets = [
                *(limit for limit in evaluation.params.max_dets[:-1] if limit < self._most),
                self._most,
            ]
        if task == "keypoints" and self._sigmas:
            evaluation.params.kpt_oks_sigmas = self._sigmas
        if least_area is not None:
            evaluation.params.area_rng, evaluation.params.area_rng_lbl = [[least_area, _LARGEST_AREA]], ["all"]
        evaluation.evaluate()
        evaluation.accumulate()
        return evaluation

    def score(self, detections: Detections) -> dict[str, float]:
        """Percentages, such as `bbox/AP50`. A figure that the set has no objects for is left out."""
        metrics: dict[str, float] = {}
        for task in self.tasks:
            evaluation = self.match(detections, task)
            evaluation.summary_lines()
            figures = evaluation.get_results()
            assert evaluation.eval is not None
            by_class = evaluation.eval["precision"][:, :, :, 0, -1].mean((0, 1))
            by_iou = 100 * evaluation.eval["precision"][:, :, :, 0, -1].mean(1)
            self.by_class |= {f"{task}/AP": by_iou.mean(0), f"{task}/AP50": by_iou[0], f"{task}/AP75": by_iou[5]}
            recall = evaluation.eval["recall"][:, :, 0, -1].mean(0)
            for group in FREQUENCY_GROUPS:
                if (is_member := (self.groups == group) & (by_class >= 0)).any():
                    figures[f"AP{group}"], figures[f"AR{group}"] = by_class[is_member].mean(), recall[is_member].mean()
                else:
                    figures[f"AP{group}"] = -1
            figures |= {f"AP-{name}": value for name, value in zip(self.val.records.classes, by_class, strict=True)}
            metrics |= {f"{task}/{name}": 100 * float(value) for name, value in figures.items() if value >= 0}
        return metrics


@dataclass(frozen=True)
class Scored:
    """The detections behind the scores of one set. `task` is the main one, such as `segm` for a Mask R-CNN."""

    scorer: Scorer
    detections: Detections
    task: str = "bbox"

    @cached_property
    def matches(self) -> Matches:
        """Those of the main task."""
        return self.box_matches if self.task == "bbox" else self.scorer.matches(self.detections, self.task)

    @cached_property
    def box_matches(self) -> Matches:
        return self.scorer.matches(self.detections, "bbox")

    @cached_property
    def box_ap(self) -> np.ndarray:
        """For each class, and NaN for one without objects."""
        return self.box_matches.class_ap(np.ones((1, self.box_matches.images)))[0]  # type: ignore[no-any-return]

    def scores_by_source(self) -> dict[str, float]:
        """Such as `bbox/APsource-web` and `bbox/ARsource-web`, if the set's images come from several sources."""
        records, scores = self.scorer.val.records, {}
        numbers = np.unique(records.images.source)
        for number in numbers if len(numbers) > 1 else ():
            is_chosen, name = records.images.source == number, records.sources[number]
            ap = self.matches.class_ap(is_chosen[None])[0]
            if not np.isnan(ap).all():
                scores[f"{self.task}/APsource-{name}"] = float(np.nanmean(ap))
                scores[f"{self.task}/ARsource-{name}"] = float(np.nanmean(self.matches.class_recall(is_chosen)))
        return scores
