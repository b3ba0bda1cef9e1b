"""What a run's report begins with, and an export's model.json repeats: the model, its input size, data and scores.

A summary is plain data with the keys `model`, `input_size`, `data` and `evaluation`. What is not known is left out.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from raydet.config.builder import Builder
from raydet.data.datasets import Datasets
from raydet.data.labels import positions_in
from raydet.data.long_tail import rare_classes
from raydet.data.records import Records
from raydet.job.metrics import is_score
from raydet.job.schema import Job
from raydet.reporting.breakdown import cautions
from raydet.reporting.evaluation_records import own_test_record
from raydet.reporting.run_settings import RunSettings, without_folders
from raydet.store import documents
from raydet.store.metrics import read_metrics
from raydet.store.overview import Overview
from raydet.store.result import ANALYSIS_VERSION, RunResult
from raydet.store.run import ResolvedRun
from raydet.tasks import label_map_tasks, shape_tasks
from raydet.utils import paths
from raydet.utils.errors import some

Summary = dict[str, dict[str, Any]]


def summarise_run(folder: str, step: int, which: str | None = None) -> Summary:
    """From the run's folder alone, for its `best` or `final` weights, which are those of `step`."""
    overview = Overview.read(folder)
    counts = dict(overview.counts) if overview else {}
    scores = {"val": _validation_scores(folder, step)}
    if test := own_test_record(folder, which):
        if test["counts"]:  # the labels may have been mended since the run began
            counts["test"] = test["counts"]
        scores["test"] = test["scores"]
    summary = summarise(RunSettings.read(folder), ResolvedRun.read(folder), counts, scores)
    if test and test["unscored_classes"] and "test" in summary["evaluation"]:
        caution = f"The score leaves out classes that the model lacks: {some(test['unscored_classes'])}."
        summary["evaluation"]["test"]["cautions"].append(caution)
    return summary


def summarise(
    settings: RunSettings | None,
    record: ResolvedRun | None,
    counts: Mapping[str, dict[str, int]],
    scores: Mapping[str, Mapping[str, Any]],
) -> Summary:
    """`counts` and `scores` are by split: `val` and `test`. The counts for training are the `record`'s."""
    training = {"train": _training_counts(record)} if record and record.training else {}
    evaluation = {
        split: {"scores": main, "cautions": cautions(logged)}
        for split, logged in scores.items()
        if (main := _main_scores(logged, settings))
    }
    return {
        "model": _model(settings) if settings else {},
        "input_size": settings.input_size if settings else {},
        "data": training | dict(counts),
        "evaluation": evaluation,
    }


def overview_of(job: Job, builder: Builder, datasets: Datasets) -> Overview:
    """What a run stores at its start, so that its summary and its advice need no data."""
    counts = {}
    if datasets.val:
        counts["val"] = counts_of([val.records for val in datasets.val])
    if tests := [entry for entry in datasets.counts if entry["role"] == "test"]:
        counts["test"] = _stated_counts(tests, datasets.classes)
    return Overview(
        counts=counts,
        rare_classes=rare_classes(datasets.train),
        image_side=int(np.median(datasets.train.images.size.min(1))),
        scoring_settings=dict(builder.config.scoring_settings),
        has_trainers_mapper=RunSettings.of(job, builder).has_trainers_mapper,
    )


def counts_of(sets: Sequence[Records]) -> dict[str, int]:
    """Of sets that have the same classes, taken together."""
    boxes = np.sum([records.boxes_per_class() for records in sets], axis=0)
    return _counts(sum(map(len, sets)), boxes.tolist())


def main_metrics() -> list[str]:
    """The names of the scores that a page begins with, as far as a model has them."""
    return ["bbox/AP", "bbox/AP50", *(task.metric for task in (*shape_tasks(), *label_map_tasks()))]


def _counts(images: int, boxes_per_class: Iterable[int]) -> dict[str, int]:
    """A class counts if it has a box. A set of label maps has only its images."""
    present = [count for count in boxes_per_class if count]
    return {"images": images, "boxes": sum(present), "classes": len(present)} if present else {"images": images}


def _stated_counts(sets: Sequence[dict[str, Any]], classes: Sequence[str]) -> dict[str, int]:
    """Of sets as their files state them, less the classes that the model does not have."""
    boxes = [0] * len(classes)
    for entry in sets:
        labels = positions_in(classes, list(entry["classes"]))
        for label, count in zip(labels, entry["classes"].values(), strict=True):
            if label is not None:
                boxes[label] += count
    return _counts(sum(entry["images"] for entry in sets), boxes)


def _training_counts(record: ResolvedRun) -> dict[str, int]:
    boxes = record.facts.get("boxes_per_class") or record.sampling.get("classes", {}).values()
    return _counts(record.training["images"], boxes)


def _model(settings: RunSettings) -> dict[str, str]:
    model = settings.job.model
    facts = {
        "config": without_folders(model.config),
        "architecture": settings.architecture,
        "backbone": settings.backbone,
        "starting_weights": model.weights and without_folders(model.weights),
    }
    return {name: value for name, value in facts.items() if value}


def _validation_scores(folder: str, step: int) -> dict[str, Any]:
    """As they were logged at `step`. Only the last evaluation logs its interval, and the analysis has the best's."""
    scores = next((row for row in read_metrics(folder) if row["step"] == step), {})
    result = RunResult.read(folder)
    if result and result.best and result.best.step == step:  # metrics.jsonl is written later than the weights
        scores[result.best.metric] = result.best.value
    analysis = documents.read(paths.join(folder, "analysis.json"), ANALYSIS_VERSION) or {}
    if (interval := analysis.get("interval")) and analysis["step"] == step:
        name = interval["name"]
        # An evaluator of the user's may have put its own AP in the place of ours.
        if scores.get(name) is not None and math.isclose(scores[name], interval["value"], abs_tol=0.01):
            scores = {f"{name}/low": interval["low"], f"{name}/high": interval["high"]} | scores
    return scores


def _main_scores(logged: Mapping[str, Any], settings: RunSettings | None) -> dict[str, dict[str, float]]:
    """By name, each with its `value`, and the `low` and `high` of its 95% interval where it has one."""
    names = main_metrics()
    if settings and is_score(chosen := settings.job.evaluation.best.metric or ""):
        names.append(chosen)
    main = {}
    for name in names:
        if logged.get(name) is not None:
            ends = {end: logged[f"{name}/{end}"] for end in ("low", "high") if logged.get(f"{name}/{end}") is not None}
            main[name] = {"value": logged[name], **ends}
    return main
