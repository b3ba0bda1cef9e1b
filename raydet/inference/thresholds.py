"""Each class's score threshold with the best F1 on validation data."""

from collections.abc import Mapping
from typing import Any

from raydet.data import metadata
from raydet.engine.assembly import build_evaluator
from raydet.inference.sources import OpenedModel, Source, open_model
from raydet.job import keys
from raydet.job.roles import Effect
from raydet.model.speed.gpu import default_device
from raydet.store import documents
from raydet.store.result import ANALYSIS_VERSION
from raydet.utils import paths
from raydet.utils.errors import InputError


def best_thresholds(source: Source, which: str | None, opened: OpenedModel) -> dict[str, float]:
    """By class name, for those that have validation objects. They are measured now, unless the run has stored them."""
    if (stored := stored_thresholds(opened)) is not None:
        return stored
    if not (opened.datasets and opened.datasets.val):
        opened = open_model(source, which, lambda note: None, for_scoring=True)
    return _measured(opened)


def from_validation(
    source: Source, which: str | None, opened: OpenedModel, overrides: Mapping[str, Any]
) -> dict[str, float] | None:
    """For a model that was opened on its test sets with `overrides`: those that it gives with the same settings.

    None if it has no validation data to measure them on.
    """
    if not any(map(_may_change_scores, overrides)) and (stored := stored_thresholds(opened)) is not None:
        return stored
    prior = {"evaluation.class_prior": opened.job.evaluation.class_prior}  # `auto` is settled by now
    try:
        validating = open_model(source, which, lambda note: None, {**overrides, **prior}, for_scoring=True)
    except InputError:
        return None
    return _measured(validating)


def _may_change_scores(key: str) -> bool:
    is_harmless = all(role.effect in (Effect.NOTHING, Effect.ROUNDING) for role in keys.roles_of(key))
    return not is_harmless and not f"{key}.".startswith("data.test.")


@metadata.lending_names()
def _measured(opened: OpenedModel) -> dict[str, float]:
    assert opened.datasets
    metadata.register(opened.builder.data_metadata, opened.datasets)
    evaluator = build_evaluator(opened.job, opened.builder, opened.traits, opened.datasets.val)
    device = default_device()
    found = evaluator(opened.builder.ready_model(opened.weights, device))
    return {name: best["threshold"] for name, best in found.thresholds.items()}


def stored_thresholds(opened: OpenedModel, of_any_step: bool = False) -> dict[str, float] | None:
    """Those in the weights file, or else in the analysis of the folder that it is in."""
    found = opened.about.get("thresholds")
    if found is None and opened.run and paths.is_folder(opened.run.place):
        analysis = documents.read(paths.join(opened.run.place, "analysis.json"), ANALYSIS_VERSION) or {}
        if of_any_step or analysis.get("step") == opened.about["step"]:
            found = analysis.get("thresholds")
    return None if found is None else {name: best["threshold"] for name, best in found.items()}
