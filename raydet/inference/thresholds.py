"""Each class's score threshold with the best F1 on validation data."""

import os
from typing import Any

import torch

from raydet.data import metadata
from raydet.evaluation.analysis import class_thresholds
from raydet.evaluation.evaluator import Evaluator
from raydet.inference.sources import Source, is_job, open_model
from raydet.job.schema import Job
from raydet.model.build import ready_model
from raydet.store import documents, weights
from raydet.store.result import ANALYSIS_VERSION
from raydet.utils import paths

DEFAULT = 0.5  # for a class that has no validation objects


def best_thresholds(source: Source, which: str | None) -> dict[str, float]:
    """By class name, for those that have validation objects. They are measured now, unless the run has stored them."""
    found = _stored(source, which)
    if found is None:
        opened = open_model(source, which, lambda note: None, for_scoring=True)
        assert opened.datasets
        metadata.register(opened.recipe.data_metadata, opened.datasets)
        evaluator = Evaluator(opened.recipe, opened.datasets.val)
        evaluator(
            ready_model(opened.recipe, opened.weights, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        )
        found = class_thresholds(evaluator.latest) if evaluator.latest else {}
    return {name: own["threshold"] for name, own in found.items()}


def _stored(source: Source, which: str | None) -> dict[str, Any] | None:
    if isinstance(source, Job) or is_job(source):
        return None
    folder = paths.join(os.getcwd(), os.fspath(source))
    analysis = documents.read(paths.join(folder, "analysis.json"), ANALYSIS_VERSION) or {}
    _, about = weights.read_weights(weights.weights_file(folder, which))
    return analysis.get("thresholds") if analysis.get("step") == about["step"] else None
