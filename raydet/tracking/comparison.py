"""One page that puts several runs side by side."""

from collections.abc import Sequence
from typing import Any

from raydet.job.schema import flatten
from raydet.store.metrics import read_metrics
from raydet.store.result import RunResult
from raydet.store.run import RunRecord
from raydet.tracking import charts
from raydet.tracking.report import points_of, render, require_room_for_a_page
from raydet.utils import paths, yamlio
from raydet.utils.errors import InputError


def write_comparison(folders: Sequence[str], path: str) -> str:
    """Curves, AP by class at each run's best step, and the settings that differ. Returns `path`."""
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
    return render("comparison.html", path, " and ".join(runs), content)


def _read(folder: str) -> dict[str, Any]:
    result, record = RunResult.read(folder), RunRecord.read(folder)
    if not result or not record:
        raise InputError(f"{folder} is not a run folder: it has no result.json. For a sweep, name its trials.")
    rows, job = read_metrics(folder), paths.join(folder, "job.yaml")
    at_best = next((row for row in rows if result.best and row["step"] == result.best.step), {})
    settings = flatten(yamlio.parse(paths.read_text(job), job)) | flatten(record.identity)
    settings["the training data"] = "{images} images, checksum {boxes}".format(**record.training)
    settings["the validation data"] = f"checksum {record.validation}"
    return {"result": result, "rows": rows, "scores": result.metrics | at_best, "settings": settings}
