"""How many planted label errors the audit finds.

`audit.py find RUN... [--cleanlab PYTHON]` plants errors in each run's validation labels, with a seed for each run.
`audit.py weak FOLDER` trains in short stretches, and counts the planted errors among each model's first findings.
"""

import argparse
import json
import shutil
import statistics
import subprocess
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import common
from planted_errors import errors_found, objects_of, plant, records_with

import raydet
from raydet.evaluation.audit import KINDS, ap_by_label, find_label_errors
from raydet.evaluation.kept import KeptEvaluation
from raydet.evaluation.scoring import Detections, Scorer
from raydet.inference.sources import open_model

CLEANLAB_THRESHOLDS = [0.95, 0.5, 0.3]  # the first is its default


def validation_of(run):
    (val,) = open_model(run, None, print, for_scoring=True).datasets.val
    return val, KeptEvaluation.read(run).sets[0]


def audit(val, records, rows, groups):
    """As (kind, image, box, class), likeliest first."""
    matches = Scorer(replace(val, records=records), ["bbox"], groups).matches(Detections(rows), "bbox")
    listed = []
    for finding in find_label_errors(records, rows, matches):
        if finding.object is None:
            box, label = rows[finding.detection, 1:5], rows[finding.detection, 6]
        else:
            box, label = records.objects.box[finding.object], records.objects.label[finding.object]
        listed.append((finding.kind, finding.image, box.tolist(), int(label)))
    return listed


def by_cleanlab(python, records, rows):
    rows = rows[rows[:, 5] >= min(CLEANLAB_THRESHOLDS)]  # it takes the others for no evidence, and is slow on them
    given = {"classes": len(records.classes), "objects": objects_of(records), "rows": rows.tolist()}
    command = [python, str(common.ROOT / "benchmarks/objectlab.py")]
    printed = subprocess.check_output(command, input=json.dumps(given | {"sure": CLEANLAB_THRESHOLDS}), text=True)
    return {f"ObjectLab at {sure}": findings for sure, findings in json.loads(printed).items()}


def measures(findings, errors, groups):
    """In per cent, among as many findings as there are errors. A kind's precision counts any planted error."""
    hits = errors_found([finding[1:3] for finding in findings], errors)
    first, found = list(zip(findings, hits, strict=True))[: len(errors)], {}
    found["planted"] = sum(hit is not None for _, hit in first) / len(errors)
    frequent = [
        hit for finding, hit in zip(findings, hits, strict=True) if groups[hit.label if hit else finding[3]] == "f"
    ]
    count = sum(groups[error.label] == "f" for error in errors)
    found["on frequent classes"] = sum(hit is not None for hit in frequent[:count]) / count
    for kind in KINDS:
        if named := [hit is not None for finding, hit in first if finding[0] == kind]:
            found[f"{kind} precision"] = statistics.mean(named)
        recalled = sum(hit is not None and hit.kind == kind for _, hit in first)
        found[f"{kind} recall"] = recalled / sum(error.kind == kind for error in errors)
    return {name: 100 * value for name, value in found.items()}


def find(options):
    table = defaultdict(lambda: defaultdict(list))
    for seed, run in enumerate(options.places, options.seed):
        val, kept = validation_of(run)
        objects, errors = plant(val.records, seed)
        records = records_with(val.records, objects)
        rankings = {"raydet": audit(val, records, kept.rows, kept.groups)}
        if options.cleanlab:
            rankings |= by_cleanlab(options.cleanlab, records, kept.rows)
        for name, findings in rankings.items():
            for measure, value in measures(findings, errors, kept.groups).items():
                table[name][measure].append(value)
    print(f"{len(errors)} errors in {len(val.records)} images")
    for name, row in table.items():
        print(f"{name}:", "; ".join(f"{measure} {common.mean_and_range(values)}" for measure, values in row.items()))


def weak(options):
    folder = Path(options.places[0]).absolute()
    aquarium = {f"data.{role}": [{"path": str(common.DATA / "aquarium"), "split": role}] for role in ("train", "val")}
    cases = {"bccd": (128, {}, [10, 20, 40, 80, 160]), "aquarium": (224, aquarium, [40, 80, 160, 320])}
    for name, (side, data, lengths) in cases.items():
        settings = {"storage": str(folder), "name": name, "seed": options.seed, "loggers": []}
        settings |= {"model": common.preset_at("aligned_r18", side), "scaling": {"workers": 0, "cpus_per_worker": 1}}
        for steps in lengths:
            copy = folder / f"{name}-{steps}"
            if not copy.exists():
                training = {"training": {"steps": steps, "batch_size": 4}}
                run = raydet.train(common.bccd_job("raydet/aligned_r18", settings | training | data)).folder
                shutil.copytree(run, copy, ignore=shutil.ignore_patterns("checkpoints", "model_final*"))
            val, kept = validation_of(str(copy))
            first_ten, as_many = [], []
            for seed in range(5):
                objects, errors = plant(val.records, seed)
                findings = audit(val, records_with(val.records, objects), kept.rows, kept.groups)
                are_planted = [hit is not None for hit in errors_found([item[1:3] for item in findings], errors)]
                first_ten.append(sum(are_planted[:10]))
                as_many.append(100 * sum(are_planted[: len(errors)]) / len(errors))
            print(
                f"{name}, {steps} steps: AP {ap_by_label(kept.matches).mean():.1f}; "
                f"planted among the first ten {common.mean_and_range(first_ten)}; "
                f"per cent among as many findings as errors {common.mean_and_range(as_many)}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["find", "weak"])
    parser.add_argument("places", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cleanlab", metavar="PYTHON", help="that of an environment with cleanlab")
    arguments = parser.parse_args()
    print(common.hardware())
    {"find": find, "weak": weak}[arguments.what](arguments)
