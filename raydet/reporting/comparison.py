"""One page that puts several runs side by side."""

from collections.abc import Sequence
from typing import Any

from raydet.evaluation.kept import KeptEvaluation
from raydet.evaluation.paired import differences, has_same_truth
from raydet.job.roles import blocks_resume, changes_validation
from raydet.job.schema import flatten
from raydet.reporting import charts
from raydet.reporting.pages import points_of, render, require_room_for_a_page
from raydet.store import run as stored_run
from raydet.store.metrics import read_metrics
from raydet.store.result import RunResult
from raydet.store.run import TRAINING_DATA, ResolvedRun
from raydet.utils import paths, yamlio
from raydet.utils.errors import InputError


def write_comparison(folders: Sequence[str], path: str) -> str:
    """Paired differences from the first run, curves, AP by class, and the settings that differ. Returns `path`."""
    require_room_for_a_page(path)
    folders = list(dict.fromkeys(folders))
    names = list(map(paths.name, folders))
    runs = dict(zip(names if len(set(names)) == len(names) else folders, map(_read, folders), strict=True))
    metrics = dict.fromkeys(run["result"].best.metric for run in runs.values() if run["result"].best)
    figures = {}
    for metric in dict.fromkeys([*metrics, "total_loss", "total_val_loss"]):
        if any((series := {name: points_of(run["rows"], metric) for name, run in runs.items()}).values()):
            figures[metric] = charts.curves(series, "step", metric)
    scores = dict.fromkeys(
        key for run in runs.values() for key in run["scores"] if key.startswith(("bbox/AP-", "segm/AP-"))
    )
    keys = dict.fromkeys(key for run in runs.values() for key in run["settings"] if key not in ("name", "storage"))
    differing = [key for key in keys if len({repr(run["settings"].get(key)) for run in runs.values()}) > 1]
    content = {"runs": runs, "figures": figures, "scores": list(scores), "differing": differing}
    content |= _paired(runs)
    return render("comparison.html", path, " and ".join(runs), content)


def _paired(runs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Runs compare only on the same data. An earlier release kept no detections, so its runs get no interval."""
    first, *others = runs.values()
    by_name = dict(list(runs.items())[1:])
    if not all(_have_same_data(first, other) for other in others):
        return {"has_same_data": False, "differences": {}, "unpaired": []}
    pairable = [name for name, run in by_name.items() if first["kept"] and run["kept"]]
    pairable = [name for name in pairable if by_name[name]["kept"].task == first["kept"].task]
    return {
        "has_same_data": True,
        "differences": {name: differences(first["kept"], by_name[name]["kept"]) for name in pairable},
        "unpaired": [name for name in by_name if name not in pairable],
    }


def _have_same_data(one: dict[str, Any], other: dict[str, Any]) -> bool:
    if one["kept"] and other["kept"]:
        ours = one["run"].validation_parts
        theirs = other["run"].validation_parts
        return has_same_truth(one["kept"], other["kept"]) and ours.get("pixels") == theirs.get("pixels")
    return not stored_run.differences(one["run"], other["run"], changes_validation)


def _read(folder: str) -> dict[str, Any]:
    result, record = RunResult.read(folder), ResolvedRun.read(folder)
    if not result or not record:
        raise InputError(f"{folder} is not a run folder: it has no result.json. For a sweep, name its trials.")
    rows, job = read_metrics(folder), paths.join(folder, "job.yaml")
    at_best = next((row for row in rows if result.best and row["step"] == result.best.step), {})
    settings = flatten(yamlio.parse(paths.read_text(job), job)) | flatten(record.identity)
    settings[TRAINING_DATA] = record.values(blocks_resume)[TRAINING_DATA]
    settings["the validation data"] = f"checksum {record.validation}"
    return {
        "result": result,
        "rows": rows,
        "scores": result.metrics | at_best,
        "settings": settings,
        "run": record,
        "kept": KeptEvaluation.read(folder),
    }
