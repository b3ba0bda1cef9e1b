"""Several runs' detections, matched against one set of labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torchvision.ops import nms

from raydet.data.images.hashes import index_images
from raydet.data.metadata import detections_needed
from raydet.data.validation import ValSet
from raydet.evaluation.compared_run import ComparedRun
from raydet.evaluation.evaluator import Evaluation, of_labelled_classes
from raydet.evaluation.kept import KeptEvaluation
from raydet.evaluation.paired import Paired, has_same_truth
from raydet.evaluation.rules import ScoringRules
from raydet.evaluation.scoring import Detections, Scored
from raydet.job.metrics import ON_TRAINING_IMAGES
from raydet.tasks.base import COCO_LIMIT

_MERGED_IOU = 0.5  # above which two detections of classes that have become one are of one object


@dataclass(frozen=True)
class CommonScores:
    """What a comparison rests on. Each mapping is by the run's name."""

    evaluations: Mapping[str, KeptEvaluation]
    learnt: Mapping[str, Sequence[str]]  # the classes of the labels that the run can predict
    notes: Sequence[str]  # whose labels they are, and what was left out

    def paired(self, first: str, second: str) -> Paired:
        """A class that only one of the two can predict is kept apart, since it would decide the verdict by itself."""
        apart = set(self.learnt[first]) ^ set(self.learnt[second])
        return Paired(self.evaluations[first], self.evaluations[second], apart)


def why_stored_scores_differ(runs: Sequence[ComparedRun]) -> str | None:
    """Why the matches that the runs have kept cannot be compared as they are, or None if they can."""
    first = runs[0]
    for run in runs:
        if not run.kept:
            return f"{run.name} has kept no detections of its best weights"
        assert first.kept
        ours, theirs = first.record.validation_parts, run.record.validation_parts
        both = f"{first.name} and {run.name}"
        if run.result.metrics.get(ON_TRAINING_IMAGES):
            return f"{run.name} was scored on images that it was trained on"
        if run.kept.task != first.kept.task:
            return f"{both} were scored on different tasks, {first.kept.task} and {run.kept.task}"
        if ours.get("pixels") != theirs.get("pixels"):
            return f"{both} were scored on different images"
        has_same_labels = has_same_truth(first.kept, run.kept) and ours.get("fields") == theirs.get("fields")
        if first.data_metadata.has_unlabelled or run.data_metadata.has_unlabelled:
            has_same_labels &= ours.get("boxes") == theirs.get("boxes")  # which has the classes that are unlabelled
        if not has_same_labels:
            return f"{both} were scored on different labels"
    return None


def stored_scores(runs: Sequence[ComparedRun], notes: Sequence[str]) -> CommonScores:
    """For runs that were scored on the same images and labels."""
    evaluations = {run.name: run.kept for run in runs if run.kept}
    return CommonScores(evaluations, {run.name: run.learnt_classes for run in runs}, notes)


def stored_boxes(run: ComparedRun, sets: Sequence[ValSet]) -> list[Detections] | None:
    """The boxes that the run has kept for each set's images, or None unless they are all that it would find now."""
    checksums = run.kept_images()
    if checksums is None or run.data_metadata.has_unlabelled:  # it kept none of a class that was unlabelled
        return None
    most_objects = max(val.records.objects_per_image().max() for val in sets)
    limit = max(detections_needed(run.data_metadata.most_objects), COCO_LIMIT)
    if not run.job.evaluation.max_detections and detections_needed(most_objects) > limit:
        return None
    assert run.kept
    by_image: dict[int, np.ndarray] = {}
    for item, own in zip(run.kept.sets, checksums, strict=True):
        starts = np.searchsorted(item.rows[:, 0], np.arange(1, len(own)))
        by_image |= zip(own.tolist(), np.split(item.rows, starts), strict=True)
    by_image.pop(0, None)
    found = []
    for val in sets:
        wanted = index_images(val.records.files())["checksum"].tolist()
        if not by_image.keys() >= set(wanted):
            return None
        rows = np.concatenate([by_image[checksum] for checksum in wanted])
        rows[:, 0] = np.repeat(np.arange(len(wanted)), [len(by_image[checksum]) for checksum in wanted])
        found.append(Detections(rows))
    return found


def labels_of(classes: Sequence[str], new_names: Mapping[str, str], scored: Sequence[str]) -> np.ndarray:
    """For each of a model's `classes`, its place among the `scored` ones under its new name, or -1."""
    places = {name: label for label, name in enumerate(scored)}
    return np.array([places[new_names[name]] if name in new_names else -1 for name in classes])


def matched(
    detections: Sequence[Detections], labels: np.ndarray, sets: Sequence[ValSet], rules: ScoringRules, task: str
) -> KeptEvaluation:
    """A model's detections on each of the sets, where `labels` has each of its classes' place among the sets'."""
    scored = []
    for found, val in zip(detections, sets, strict=True):
        found = of_labelled_classes(_relabelled(found, labels), val)
        scored.append(Scored(rules.scorer(val), found, task))
    return KeptEvaluation.of(Evaluation({}, tuple(scored)), step=0)


def _relabelled(detections: Detections, labels: np.ndarray) -> Detections:
    """Where classes have become one, an object that was found under both names counts as found once."""
    rows = detections.rows.copy()
    rows[:, 6] = labels[rows[:, 6].astype(int)]
    is_kept = rows[:, 6] >= 0
    for label in np.flatnonzero(np.bincount(labels[labels >= 0]) > 1):
        own = np.flatnonzero(rows[:, 6] == label)
        for of_image in np.split(own, np.flatnonzero(np.diff(rows[own, 0])) + 1):
            boxes = torch.from_numpy(rows[of_image, 1:5])
            boxes[:, 2:] += boxes[:, :2]
            is_kept[of_image] = False
            is_kept[of_image[nms(boxes, torch.from_numpy(rows[of_image, 5]), _MERGED_IOU).numpy()]] = True
    return replace(detections, rows=rows)[is_kept]
