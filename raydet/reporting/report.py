"""report.html: one file that opens offline, made from a run's or a sweep's folder alone."""

from collections.abc import Sequence
from typing import Any

from raydet.job.metrics import is_score
from raydet.reporting import charts, confusion, crops
from raydet.reporting.advice import advise
from raydet.reporting.breakdown import cautions
from raydet.reporting.pages import points_of, render, require_room_for_a_page
from raydet.reporting.run_settings import RunSettings
from raydet.reporting.summary import summarise_run
from raydet.reporting.sweep_report import sweep_content
from raydet.reporting.text import printable
from raydet.store import documents, warning_record
from raydet.store.metrics import Row, read_metrics
from raydet.store.result import ANALYSIS_VERSION, RunResult
from raydet.store.run import ResolvedRun
from raydet.store.sweep import SweepResult
from raydet.utils import paths
from raydet.utils.errors import InputError

_COSTS_SHOWN = 3


def write_report(folder: str, page: str | None = None) -> str:
    """Writes the report of a run or a sweep to `page`, by default report.html in its `folder`. Returns that path."""
    page = page or paths.join(folder, "report.html")
    require_room_for_a_page(page)
    if sweep := SweepResult.read(folder):
        template, content = "sweep.html", sweep_content(sweep)
    elif (result := RunResult.read(folder)) and (record := ResolvedRun.read(folder)):
        template, content = "run.html", _run(result, record)
    else:
        raise InputError(f"{folder} is not the folder of a run or a sweep: it has no result.json or sweep.json.")
    return render(template, page, paths.name(folder), content)


def update_report(folder: str) -> str | None:
    """Writes a run's report again, and returns its path. A run that is still training writes its own when it ends."""
    result = RunResult.read(folder)
    if not result or (result.status == "running" and not paths.is_file(paths.join(folder, "report.html"))):
        return None
    return write_report(folder)


def _run(result: RunResult, record: ResolvedRun) -> dict[str, Any]:
    rows, best = read_metrics(result.folder), result.best
    figures = {}
    if losses := points_of(rows, "total_loss"):
        series = {"training": losses, "validation": points_of(rows, "total_val_loss")}
        marked = (best.step, best.value) if best and best.metric == "total_val_loss" else None
        figures["Loss"] = charts.curves(series, "step", "total loss", marked)
    scores = [name for name in result.metrics if name.endswith(("/AP", "/mIoU", "/PQ")) or name == "bbox/AP50"]
    if scores:
        marked = (best.step, best.value) if best and best.metric in scores else None
        figures["Scores"] = charts.curves({name: points_of(rows, name) for name in scores}, "step", "score", marked)

    analysis = documents.read(paths.join(result.folder, "analysis.json"), ANALYSIS_VERSION) or {"step": 0, "sets": []}
    if not best or (analysis["step"] != best.step and is_score(best.metric)):
        analysis = {"step": 0, "sets": []}  # it describes other weights than the best
    images = dict(zip(record.facts["classes"], record.facts["images_per_class"], strict=True))
    job = paths.join(result.folder, "job.yaml")
    settings = RunSettings.read(result.folder)
    step = best.step if best else result.step
    summary = summarise_run(result.folder, step)
    return {
        "result": result,
        "summary": summary,
        "step": step,
        "has_test_set": bool(settings and settings.job.data.test),
        "cautions": cautions(result.metrics),
        "warnings": [printable(line) for line in warning_record.read(result.folder)],
        "figures": figures,
        **analysis_content(analysis, images, settings),
        "worse": _worse_classes(result, rows),
        "boxes_by_source": record.sampling.get("boxes_by_source", {}),
        "job": printable(paths.read_text(job)) if paths.is_file(job) else "",
    }


def analysis_content(analysis: dict[str, Any], images: dict[str, int], settings: RunSettings | None) -> dict[str, Any]:
    """For advice.html and analysis.html. `images` has each class's number of training images."""
    costs = analysis.get("costs", ())[:_COSTS_SHOWN]
    return {
        "analysed_step": analysis["step"],
        "interval": analysis.get("interval"),
        "costs": [(cost["ap"], advise(cost["cause"], settings, cost["source"])) for cost in costs],
        "frequency_bounds": settings and settings.job.evaluation.frequency_bounds,
        "breakdown": analysis.get("breakdown", ()),
        "sets": [
            entry | {"figures": _set_figures(entry, images), "matrix": confusion.as_table(entry)}
            for entry in analysis["sets"]
        ],
        "examples": [item for entry in analysis["sets"] for item in _each_object_once(entry.get("examples", ()))],
        "label_maps": analysis.get("label_maps", []),
        "images": images,
        "thresholds": analysis.get("thresholds", {}),
    }


def _each_object_once(examples: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those that have a picture. An analysis of format 2 may have several of one object."""
    shown: list[dict[str, Any]] = []
    for item in examples:
        if "picture" in item and not any(crops.show_one_object(item, other) for other in shown):
            shown.append(item)
    return shown


def _worse_classes(result: RunResult, rows: list[Row]) -> list[tuple[str, float, float]] | None:
    """Each with its AP under the starting weights and under the best. None unless those came from another run."""
    if not (result.starting_scores and result.best):
        return None
    scores = result.metrics | next((row for row in rows if row["step"] == result.best.step), {})
    pairs = [(name, before, scores.get(f"bbox/AP-{name}")) for name, before in result.starting_scores.items()]
    worse = [(name, before, now) for name, before, now in pairs if now is not None and now < before]
    return sorted(worse, key=lambda entry: entry[2] - entry[1])


def _set_figures(entry: dict[str, Any], images: dict[str, int]) -> dict[str, str]:
    if not entry["ap"]:
        return {}
    curves = {
        name: [(point / 100, value) for point, value in enumerate(values)]
        for name, values in zip(entry["classes"], entry["precision"], strict=True)
    }
    return {
        "AP against class frequency": charts.against_frequency(
            {name: (images.get(name, 0), ap) for name, ap in entry["ap"].items()}
        ),
        "Precision and recall": charts.curves(curves, "recall", "precision", ylim=(0, 1.03)),
    }
