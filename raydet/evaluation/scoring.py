"""COCO and LVIS scores, computed by hotcoco from records and detections."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, Self

import hotcoco
import numpy as np
from detectron2.structures import Instances

from raydet.data.readers.coco import normal_id
from raydet.data.records import Records
from raydet.data.validation import ValSet
from raydet.evaluation.matches import Matches
from raydet.evaluation.overlaps import ComparedBoxes
from raydet.evaluation.truth import OnlyBoxes, classes_in_regions, coco_annotations, region_crowds
from raydet.model.outputs import completed
from raydet.tasks import BoxTask, ObjectTask, RotatedBoxTask, ShapeTask, box_task, object_tasks, shape_tasks
from raydet.tasks.base import Shape

FREQUENCY_GROUPS = ("r", "c", "f")
_LARGEST_AREA = 1e10  # COCO's own
_LVIS_LIMIT = 300  # detections in an image


@dataclass(frozen=True)
class Detections:
    """Rows of (image index, x, y, width, height, score, label), and by task each one's shape, such as its mask."""

    rows: np.ndarray = field(default_factory=lambda: np.empty((0, 7)))
    shapes: dict[ShapeTask, list[Shape]] = field(default_factory=dict)

    @classmethod
    def of(cls, instances: Instances, image: int) -> Self:
        """From the `Instances` that a detectron2 model returns."""
        instances = completed(instances).to("cpu")
        boxes = instances.pred_boxes.tensor.float().numpy().copy()
        boxes[:, 2:] -= boxes[:, :2]
        columns = [np.full(len(boxes), image), boxes, instances.scores.float().numpy(), instances.pred_classes.numpy()]
        tasks = [task for task in shape_tasks() if len(boxes) and task.is_in(instances)]
        shapes = {task: task.encode(instances.get(task.field)) for task in tasks}
        return cls(np.column_stack(columns).astype(np.float64), shapes)

    def shapes_at(self, row: int) -> dict[str, Shape]:
        """One detection's, by their keys in COCO's format."""
        return {task.key: shapes[row] for task, shapes in self.shapes.items()}

    def __getitem__(self, wanted: np.ndarray) -> Self:
        """Only those where `wanted` is true."""
        if wanted.all():
            return self
        kept = {task: list(compress(shapes, wanted)) for task, shapes in self.shapes.items()}
        return type(self)(self.rows[wanted], kept)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        rows = np.concatenate([np.empty((0, 7)), *(part.rows for part in parts)])
        shapes: dict[ShapeTask, list[Shape]] = {}
        for part in parts:
            for task, more in part.shapes.items():
                shapes.setdefault(task, []).extend(more)
        return cls(rows, shapes)


def rotated_boxes(detections: Detections, records: Records) -> ComparedBoxes:
    """Those of a rotated model's detections, and of all the objects. Against upright labels, a detection is upright."""
    task = RotatedBoxTask()
    true = [task.of_object(records, row) for row in range(len(records.objects.label))]
    found = np.array(detections.shapes.get(task, []), float).reshape(-1, 5)
    is_upright = has_upright_labels(records)[detections.rows[:, 0].astype(int)]
    starts, sides = detections.rows[is_upright, 1:3], detections.rows[is_upright, 3:5]
    found[is_upright] = np.column_stack([starts + sides / 2, sides, np.zeros(len(sides))])
    return ComparedBoxes(found, np.array(true, float).reshape(-1, 5))


def has_upright_labels(records: Records) -> np.ndarray:
    """For each image of a rotated model's set: whether its source has objects, and none of them has an angle."""
    sources = records.images.source[records.objects.image]
    is_single, lacks = records.objects.is_single(), RotatedBoxTask().lacking(records)
    return np.isin(records.images.source, np.setdiff1d(sources[lacks], sources[is_single & ~lacks]))


def frequency_groups(images_per_class: np.ndarray, bounds: tuple[int, int]) -> list[str]:
    """Rare, common or frequent, by the number of training images, as LVIS defines them."""
    return [FREQUENCY_GROUPS[group] for group in np.searchsorted(bounds, images_per_class)]


class Scorer:
    """Scores detections on one validation set, for those of the named `tasks` that are about objects.

    `groups` has each class's frequency group, and `oks_sigmas` how far off each keypoint may be.
    `most` is a limit on an image's detections that the job has chosen. Without one, each task has its protocol's,
    and at least `needed`.
    """

    def __init__(
        self,
        val: ValSet,
        tasks: Sequence[str],
        groups: Sequence[str],
        oks_sigmas: Sequence[float] = (),
        most: int | None = None,
        needed: int = 0,
    ) -> None:
        self.val = val
        self.tasks = object_tasks(tasks)
        self.has_shapes = bool(shape_tasks(tasks))
        self._sigmas = list(oks_sigmas)
        self._most = most
        self._needed = needed
        self.groups = np.array([val.frequencies.get(label, group) for label, group in enumerate(groups)])
        self.only_boxes = {task: OnlyBoxes(val.records, task.lacking(val.records)) for task in {BoxTask(), *self.tasks}}
        self.by_class: dict[str, np.ndarray] = {}  # of the latest scores, such as `bbox/AP50`; below 0 without objects
        self._latest: tuple[tuple[bytes, bytes], hotcoco.COCO] | None = None

    def _truth(self, task: ObjectTask, in_regions: np.ndarray) -> hotcoco.COCO:
        """It is built once, unless the set has ignored regions or objects with only a box."""
        records = self.val.records
        lacks = self.only_boxes[task].lacks
        key = (lacks.tobytes(), in_regions.tobytes())
        if self._latest is None or self._latest[0] != key:
            self._latest = None  # so that two are never held at once
            images = [
                {"id": index, "height": height, "width": width} | self._lvis_fields(index)
                for index, (height, width) in enumerate(records.images.size.tolist())
            ]
            categories = [
                {"id": label, "name": name, "frequency": str(self.groups[label])}
                for label, name in enumerate(records.classes)
            ]
            annotations = [item for item in coco_annotations(records, self.has_shapes) if not lacks[item["id"] - 1]]
            annotations += region_crowds(records, in_regions, self.has_shapes)
            self._latest = key, hotcoco.COCO({"images": images, "categories": categories, "annotations": annotations})
        return self._latest[1]

    def _lvis_fields(self, index: int) -> dict[str, list[int]]:
        if not self.val.lvis:
            return {}
        fields, labels = self.val.records.images.extra.fields(index), self.val.labels_by_id
        keys = ("neg_category_ids", "not_exhaustive_category_ids")
        return {key: [labels[item] for item in map(normal_id, fields.get(key, ())) if item in labels] for key in keys}

    def matches(self, detections: Detections, name: str, least_area: float = 0) -> Matches:
        """For the task of that `name`. For boxes, objects below `least_area` can be ignored, as in COCO's APm."""
        (task,) = object_tasks([name])
        records = self.val.records
        objects, classes = records.objects, len(records.classes)
        is_judged = ~self.only_boxes[task].are_found_by(detections.rows)
        detections = detections[is_judged]
        rows = detections.rows
        in_regions = classes_in_regions(records, rows, task)
        # Reading hotcoco's matches is slow for each image and class, and most of those have no object to match.
        annotated = [(objects.image * classes + objects.label)[objects.label >= 0]]
        annotated.append(objects.image[in_regions[:, 0]] * classes + in_regions[:, 1])
        is_lone = ~np.isin(rows[:, 0] * classes + rows[:, 6], np.concatenate(annotated))
        if self.val.lvis:
            is_lone[:] = False  # only hotcoco knows which of them its protocol ignores
        evaluation = self._evaluation(detections[~is_lone], task, in_regions, least_area)
        found = Matches.of(evaluation, rows, is_lone, len(records), classes)
        return replace(found, row=np.flatnonzero(is_judged)[found.row], image_group=self.val.leakage.group)

    def match(self, detections: Detections, name: str, least_area: float | None = None) -> hotcoco.COCOeval:
        """For each of COCO's ranges of area, or for the one range from `least_area` up."""
        (task,) = object_tasks([name])
        detections = detections[~self.only_boxes[task].are_found_by(detections.rows)]
        in_regions = classes_in_regions(self.val.records, detections.rows, task)
        evaluation = self._evaluation(detections, task, in_regions, least_area)
        evaluation.evaluate()
        evaluation.accumulate()
        return evaluation

    def _evaluation(
        self, detections: Detections, task: ObjectTask, in_regions: np.ndarray, least_area: float | None
    ) -> hotcoco.COCOeval:
        """Set up, and not yet run."""
        truth = self._truth(task, in_regions)
        results: Any = task.results(detections)
        most = self._most or max(_LVIS_LIMIT if self.val.lvis else task.max_detections, self._needed)
        # LVIS also limits an image's detections over all classes.
        found: Any = hotcoco.LVISResults(truth, results, most) if self.val.lvis else truth.load_res(results)
        evaluation = hotcoco.COCOeval(truth, found, task.name, lvis_style=self.val.lvis)
        evaluation.params.max_dets = [*(limit for limit in evaluation.params.max_dets[:-1] if limit < most), most]
        if self._sigmas:  # only OKS reads them
            evaluation.params.kpt_oks_sigmas = self._sigmas
        if least_area is not None:
            evaluation.params.area_rng, evaluation.params.area_rng_lbl = [[least_area, _LARGEST_AREA]], ["all"]
        return evaluation

    def score(self, detections: Detections) -> dict[str, float]:
        """Percentages, such as `bbox/AP50`. A figure that the set has no objects for is left out."""
        metrics: dict[str, float] = {}
        for task in (task.name for task in self.tasks):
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
    task: str = BoxTask.name
    _matches: dict[str, Matches] = field(default_factory=dict, init=False, repr=False)

    def matches_of(self, task: str) -> Matches:
        """Those of any of the scorer's tasks."""
        if task not in self._matches:
            self._matches[task] = self.scorer.matches(self.detections, task)
        return self._matches[task]

    @property
    def matches(self) -> Matches:
        """Those of the main task."""
        return self.matches_of(self.task)

    @cached_property
    def box_task(self) -> str:
        """The one that mistakes and thresholds go by: rotated boxes if the model and the labels have them."""
        task = box_task([self.task])
        is_unlabelled = isinstance(task, ShapeTask) and task.is_absent_from([self.scorer.val.records])
        return BoxTask.name if is_unlabelled else task.name

    @property
    def box_matches(self) -> Matches:
        return self.matches_of(self.box_task)

    @cached_property
    def rotated(self) -> ComparedBoxes | None:
        """Those of all the detections and all the objects, if the main task has them."""
        return None if self.box_task == BoxTask.name else rotated_boxes(self.detections, self.scorer.val.records)

    @cached_property
    def box_ap(self) -> np.ndarray:
        """For each class, and NaN for one without objects."""
        return self.box_matches.class_ap(np.ones((1, self.box_matches.images)))[0]  # type: ignore[no-any-return]

    def ap_on(self, is_chosen: np.ndarray) -> float | None:
        """The main task's AP on some of the images, or None if they have no object."""
        ap = self.matches.class_ap(is_chosen[None])[0]
        return None if np.isnan(ap).all() else float(np.nanmean(ap))

    def scores_by_source(self) -> dict[str, float]:
        """Such as `bbox/APsource-web` and `bbox/ARsource-web`, if the set's images come from several sources."""
        records, scores = self.scorer.val.records, {}
        numbers = np.unique(records.images.source)
        for number in numbers if len(numbers) > 1 else ():
            is_chosen, name = records.images.source == number, records.sources[number]
            if (ap := self.ap_on(is_chosen)) is not None:
                scores[f"{self.task}/APsource-{name}"] = ap
                scores[f"{self.task}/ARsource-{name}"] = float(np.nanmean(self.matches.class_recall(is_chosen)))
        return scores
