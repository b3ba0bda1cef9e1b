"""What `raydet eval` leaves in RUN/evaluations: its scores, its detections and a page."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from raydet.data.metadata import DataMetadata
from raydet.evaluation.evaluator import Evaluation
from raydet.evaluation.scoring import Scored
from raydet.job.schema import Job
from raydet.reporting import crops, evaluation_records
from raydet.reporting.analysis import analysis_of
from raydet.reporting.breakdown import cautions
from raydet.reporting.pages import render
from raydet.reporting.report import analysis_content
from raydet.reporting.run_settings import RunSettings
from raydet.reporting.summary import counts_of, main_metrics
from raydet.store import documents
from raydet.store.outputs import unused_name
from raydet.tasks import object_tasks
from raydet.utils import paths
from raydet.utils.class_ids import ClassId


def write_evaluation(
    run: str,
    about: Mapping[str, Any],
    evaluation: Evaluation,
    data_metadata: DataMetadata,
    thresholds: Mapping[str, float] | None,
    job: Job | None = None,
) -> str:
    """Returns the new folder. `about` has the `split`, the weights' `step`, and the job's `data` that was scored.

    With `evaluation_records.origin` in it too, the scores can count as the run's own. The page's advice is for `job`,
    by default the run's.
    """
    folder = unused_name(paths.join(run, "evaluations", f"{time.strftime('%Y%m%d-%H%M%S')}-{about['split']}"))
    files = {}
    for number, scored in enumerate(evaluation.sets, 1):
        name = "detections.json" if len(evaluation.sets) == 1 else f"detections-{number}.json"
        paths.write_bytes(paths.join(folder, name), documents.encode(_as_results(scored, data_metadata.class_ids)))
        files[scored.scorer.val.name] = name
    content = {**about, "scores": evaluation.scores, "thresholds": thresholds, "detections": files}
    scored_sets = [scored.scorer.val for scored in evaluation.sets] or [scored.val for scored in evaluation.maps]
    content["counts"] = counts_of([val.records for val in scored_sets]) if scored_sets else {}
    documents.write(paths.join(folder, evaluation_records.NAME), evaluation_records.FORMAT_VERSION, content)

    analysis = analysis_of(evaluation, thresholds) | {"step": about["step"]}
    for entry, scored in zip(analysis["sets"], evaluation.sets, strict=True):
        crops.add_crops(entry["examples"], scored.scorer.val.records)
    settings = RunSettings.read(run)
    if settings and job:  # an opened run's job names the run's copy of the config, and has lost its overrides
        settings = replace(settings, job=job.model_copy(update={"model": settings.job.model}))
    images = dict(zip(data_metadata.classes, data_metadata.images_per_class, strict=True))
    page = analysis_content(analysis, images, settings)
    headline = [*main_metrics(), *(f"{task.name}/F1" for task in object_tasks())]
    page["headline"] = {name: evaluation.scores[name] for name in headline if name in evaluation.scores}
    page["cautions"] = cautions(evaluation.scores)
    render("evaluation.html", paths.join(folder, "report.html"), f"{paths.name(run)} on {about['split']}", page)
    return folder


def _as_results(scored: Scored, class_ids: Sequence[ClassId]) -> list[dict[str, Any]]:
    """COCO's format for results, with the ids of the set's own file where it has them."""
    records, detections = scored.scorer.val.records, scored.detections
    ids = dict(enumerate(class_ids)) | {label: class_id for class_id, label in scored.scorer.val.labels_by_id.items()}
    images = [
        {"image_id": records.images.extra.fields(index).get("image_id", index), "file_name": records.file(index)}
        for index in range(len(records))
    ]
    results = []
    for row, (image, *box, score, label) in enumerate(detections.rows.tolist()):
        result = images[int(image)] | {"category_id": ids[int(label)], "category_name": records.classes[int(label)]}
        result |= {"bbox": [round(side, 3) for side in box], "score": round(score, 6)}
        results.append(result | detections.shapes_at(row))
    return results
