"""report.html: one file that opens offline, made from a run's or a sweep's folder alone."""

from collections import Counter
from typing import Any

import jinja2

from raydet.job.metrics import is_score
from raydet.store import documents
from raydet.store.metrics import Row, read_metrics
from raydet.store.outputs import one_file
from raydet.store.result import ANALYSIS_VERSION, RunResult
from raydet.store.run import RunRecord
from raydet.store.sweep import SweepResult, as_text
from raydet.tracking import charts
from raydet.tracking.console import duration, printable, training_image_cautions
from raydet.utils import paths
from raydet.utils.errors import InputError
from raydet.utils.secrets import redact

_MOST_POINTS = 1000
_MOST_BARS = 24


def require_room_for_a_page(path: str) -> None:
    """Refuses a file of the user's. A page says in its title that it is raydet's, so it needs no list beside it."""
    outputs, name = one_file(path, "report")
    if paths.is_file(path):
        with paths.open_input(path) as file:
            if " · raydet</title>".encode() in file.read(4096):
                outputs.adopt([name])
    outputs.require_free([name])


def write_report(folder: str) -> str:
    """Writes report.html into the folder of a run or a sweep, and returns its path."""
    require_room_for_a_page(paths.join(folder, "report.html"))
    if sweep := SweepResult.read(folder):
        template, content = "sweep.html", _sweep(sweep)
    elif (result := RunResult.read(folder)) and (record := RunRecord.read(folder)):
        template, content = "run.html", _run(result, record)
    else:
        raise InputError(f"{folder} is not the folder of a run or a sweep: it has no result.json or sweep.json.")
    return render(template, paths.join(folder, "report.html"), paths.name(folder), content)


def render(template: str, path: str, name: str, content: dict[str, Any]) -> str:
    """Writes a page to `path`, and returns that."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("raydet.tracking"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "as_text": as_text,
        "duration": duration,
        "score": lambda value: "-" if value is None else f"{value:.2f}",
    }
    page = environment.get_template(template).render(name=name, **content)
    paths.write_bytes(path, redact(page).encode(errors="backslashreplace"))
    return path


def points_of(rows: list[Row], name: str) -> list[tuple[float, float]]:
    points = [(row["step"], row[name]) for row in rows if row.get(name) is not None]
    return points[:: max(len(points) // _MOST_POINTS, 1)]


def _run(result: RunResult, record: RunRecord) -> dict[str, Any]:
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

    training = {}
    for title, key in (("class", "class_images"), ("source", "sources")):
        entries = sorted(record.sampling[key].items(), key=lambda entry: -entry[1]["images"])
        entries = entries[:: -(-len(entries) // _MOST_BARS) or 1]
        if len(entries) > 1:
            shares = {
                label: [100 * entry[share] for _, entry in entries]
                for label, share in (("in the data", "share"), ("as drawn", "sampled_share"))
            }
            training[f"Sampling by {title}"] = charts.bars(
                [name for name, _ in entries], shares, "% of images", height=max(2.2, len(entries) / 4)
            )
    if result.seconds:
        training["Where the time went"] = charts.bars(
            list(result.seconds), {"": list(result.seconds.values())}, "seconds", height=2.2
        )

    analysis = documents.read(paths.join(result.folder, "analysis.json"), ANALYSIS_VERSION) or {"step": 0, "sets": []}
    if not best or (analysis["step"] != best.step and is_score(best.metric)):
        analysis |= {"sets": [], "label_maps": []}  # they describe other weights than the best
    images = dict(zip(record.facts["classes"], record.facts["images_per_class"], strict=True))
    job = paths.join(result.folder, "job.yaml")
    return {
        "result": result,
        "cautions": training_image_cautions(result.metrics),
        "figures": figures,
        "training": training,
        "analysed_step": analysis["step"],
        "sets": [entry | {"figures": _set_figures(entry, images)} for entry in analysis["sets"]],
        "label_maps": analysis.get("label_maps", []),
        "images": images,
        "thresholds": analysis.get("thresholds", {}) if analysis["sets"] else {},
        "boxes_by_source": record.sampling.get("boxes_by_source", {}),
        "job": printable(paths.read_text(job)) if paths.is_file(job) else "",
    }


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
        "Confusion": charts.confusion(entry["confusion"], entry["classes"], height=max(3.2, len(entry["classes"]) / 4)),
    }


def _sweep(sweep: SweepResult) -> dict[str, Any]:
    curves = {}
    for trial in sweep.ranked:
        at_rungs = {
            rung.step: rung.score for rung in sweep.rungs if rung.trial == trial.name and rung.score is not None
        }
        own = dict(points_of(read_metrics(paths.join(sweep.folder, trial.name)), sweep.metric))
        curves[trial.name] = sorted((at_rungs | own).items())  # type: ignore[operator]
    # Trials that were stopped have lower scores only because they are shorter, so compare at a step that all reached.
    reached = Counter(rung.step for rung in sweep.rungs)
    step = min(reached) if any(trial.reason == "scheduler" for trial in sweep.trials) else None
    scores = (
        {rung.trial: rung.score for rung in sweep.rungs if rung.step == step}
        if step
        else {trial.name: trial.score for trial in sweep.trials if trial.is_complete}
    )
    effects = {}
    for key in sweep.swept_keys:
        points = [
            (trial.values.get(key), score) for trial in sweep.trials if (score := scores.get(trial.name)) is not None
        ]
        if not all(type(value) in (int, float) for value, _ in points) or len({value for value, _ in points}) <= 5:
            points = [(as_text(value), score) for value, score in sorted(points, key=lambda point: as_text(point[0]))]
        if points:
            effects[key] = charts.effect(points, sweep.metric, height=2.4)
    figures = {"Curves": charts.curves(curves, "step", sweep.metric, height=3.8)} if any(curves.values()) else {}
    return {"sweep": sweep, "figures": figures, "effects": effects, "effect_step": step}
