"""analysis.json: what the report says about the best checkpoint. It outlives the data it was made from."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from raydet.data.images.reading import picture_of
from raydet.data.validation import ValSet
from raydet.evaluation.costs import costs
from raydet.evaluation.evaluator import Evaluation
from raydet.evaluation.kept import KeptEvaluation
from raydet.evaluation.mistakes import Kind, Mistakes, confusion, find_mistakes
from raydet.evaluation.scoring import Scored
from raydet.evaluation.segmentation import ScoredMaps
from raydet.evaluation.thresholds import DEFAULT_THRESHOLD, best_f1, outcomes
from raydet.reporting import crops, drawing
from raydet.reporting.breakdown import breakdown
from raydet.reporting.confusion import condensed
from raydet.store import documents
from raydet.store.result import ANALYSIS_VERSION
from raydet.tasks.colours import colour
from raydet.utils import paths

_CLASSES_SHOWN = 20
_EXAMPLES_OF_A_KIND = 60  # over all the sets
_EXAMPLES_OF_AN_IMAGE = 2  # of each kind, unless the set has too few images to fill the gallery


def write_analysis(folder: str, evaluation: Evaluation, step: int) -> None:
    """Also keeps the detections. The mistakes get their pictures later, from `add_pictures`."""
    if evaluation.sets:
        KeptEvaluation.of(evaluation, step).write(folder)
    documents.write(paths.join(folder, "analysis.json"), ANALYSIS_VERSION, {"step": step, **analysis_of(evaluation)})


def add_pictures(folder: str, sets: Sequence[ValSet]) -> None:
    """To the folder's analysis, which must be of these sets."""
    file = paths.join(folder, "analysis.json")
    content = documents.read(file, ANALYSIS_VERSION)
    if content and "costs" in content and [entry["name"] for entry in content["sets"]] == [val.name for val in sets]:
        for entry, val in zip(content["sets"], sets, strict=True):
            crops.add_crops(entry["examples"], val.records)
        documents.write(file, ANALYSIS_VERSION, content)


def analysis_of(evaluation: Evaluation, thresholds: Mapping[str, float] | None = None) -> dict[str, Any]:
    """With `thresholds` by class, mistakes are counted at those, and not at the one that is best for each set."""
    sets, interval = evaluation.sets, evaluation.interval
    examples = max(_EXAMPLES_OF_A_KIND // max(len(sets), 1), 6)
    return {
        "interval": interval and {"name": f"{sets[0].task}/AP", **asdict(interval)},
        "breakdown": breakdown(evaluation.scores),
        "costs": [asdict(cost) for cost in costs(sets)],
        "thresholds": evaluation.thresholds if thresholds is None else {},
        "sets": [analyse(scored, thresholds, examples) for scored in sets],
        "label_maps": [_analyse_maps(scored) for scored in evaluation.maps],
    }


def _analyse_maps(scored: ScoredMaps) -> dict[str, Any]:
    by_class: dict[str, dict[str, Any]] = {}
    for key, value in scored.scores.items():
        score, _, name = key.partition("/")[2].partition("-")
        if name:
            by_class.setdefault(name, {})[score] = value
    for label, name in enumerate(scored.classes):
        if name in by_class:
            by_class[name]["colour"] = colour(label)
    worst = []
    for example in scored.worst:
        picture = picture_of(scored.val.records, example.index)
        entry = {"file": paths.name(scored.val.records.file(example.index)), "wrong": 100 * example.wrong}
        for side, maps in (("truth", example.truth), ("prediction", example.predicted)):
            entry[side] = drawing.as_jpeg(drawing.draw(maps.drawn_on(picture), [], [], 420))
        worst.append(entry)
    return {"name": scored.val.name, "classes": by_class, "worst": worst}


def analyse(
    scored: Scored, thresholds: Mapping[str, float] | None = None, examples: int = _EXAMPLES_OF_A_KIND
) -> dict[str, Any]:
    """One set's boxes. The curves, the confusion matrix and the mistakes are at IoU 0.5."""
    records, rows, matches = scored.scorer.val.records, scored.detections.rows, scored.box_matches
    hits, false, boxes = outcomes([scored])
    threshold, f1 = best_f1(hits, false, boxes)
    least = np.full(len(boxes), threshold)
    if thresholds is not None:
        least = np.array([thresholds.get(name, DEFAULT_THRESHOLD) for name in records.classes])
    mistakes = find_mistakes(records.objects, rows, matches, least, scored.rotated)
    found = hits[:, 1].astype(int)
    matrix = confusion(records.objects, rows, found[hits[:, 0] >= least[found]], mistakes, len(boxes))

    matching = scored.scorer.match(scored.detections, scored.box_task, least_area=0)
    assert matching.eval is not None
    present = np.flatnonzero(boxes)
    shown = np.sort(present[np.argsort(-boxes[present], kind="stable")[:_CLASSES_SHOWN]])
    return {
        "name": scored.scorer.val.name,
        "threshold": threshold if thresholds is None else None,
        "f1": f1 if thresholds is None else None,
        "ap": {records.classes[label]: float(scored.box_ap[label]) for label in present},
        "boxes": {records.classes[label]: int(boxes[label]) for label in present},
        "classes": [records.classes[label] for label in shown],
        "precision": matching.eval["precision"][0, :, :, 0, -1][:, shown].T.round(4).tolist(),  # at recalls 0 to 1
        **condensed(matrix, records.classes),
        "mistakes": {kind.name.lower(): int(np.count_nonzero(mistakes.kind == kind)) for kind in Kind},
        "examples": _examples(scored, mistakes, examples),
    }


def _examples(scored: Scored, mistakes: Mistakes, most: int) -> list[dict[str, Any]]:
    """Of each kind, the surest one of each class and source in turn, so that no filter comes up empty for long.

    An object is shown once, however many boxes are on it, and no image takes more than its share.
    """
    records = scored.scorer.val.records
    rows = np.vstack([scored.detections.rows, np.zeros(7)])[mistakes.detection]
    has_object = mistakes.object >= 0
    image = np.where(has_object, records.objects.image[mistakes.object], rows[:, 0]).astype(int)
    label = np.where(has_object, records.objects.label[mistakes.object], rows[:, 6]).astype(int)
    group = label * len(records.sources) + records.images.source[image]
    image_share = max(_EXAMPLES_OF_AN_IMAGE, math.ceil(most / len(records)))
    examples = []
    by_image: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for kind in Kind:
        members = np.flatnonzero(mistakes.kind == kind)
        members = members[np.lexsort((-rows[members, 5], group[members]))]
        groups = group[members]
        first, last = np.searchsorted(groups, groups), np.searchsorted(groups, groups, "right")
        turn = np.arange(len(members)) - first
        taken = Counter[int]()
        for row in members[np.lexsort((first - last, turn))].tolist():
            index = int(image[row])
            if taken[index] == image_share:
                continue
            example = crops.example(records, index, kind.name.lower(), records.classes[label[row]])
            if has_object[row]:
                example["label"] = records.objects.box[mistakes.object[row]].round(1).tolist()
            if mistakes.detection[row] >= 0:
                example["model"] = rows[row, 1:5].round(1).tolist()
                example |= {"predicted": records.classes[int(rows[row, 6])], "score": round(float(rows[row, 5]), 3)}
            if scored.rotated:
                sides = {
                    "label": (scored.rotated.true, mistakes.object),
                    "model": (scored.rotated.found, mistakes.detection),
                }
                example["obb"] = {
                    side: boxes[own[row]].round(3).tolist() for side, (boxes, own) in sides.items() if side in example
                }
            if any(crops.show_one_object(example, other) for other in by_image[index]):
                continue
            examples.append(example)
            by_image[index].append(example)
            taken[index] += 1
            if taken.total() == most:
                break
    return examples
