"""The rotated preset against the upright one, on the drone set: `python benchmarks/rotated_boxes.py [SIDE...]`.

Each run takes one core, and finished runs in --storage are reused. The upright preset's boxes are also scored as
rotated ones of angle 0.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import common
import numpy as np

SIZES = {f"INPUT.{end}_SIZE_{use}": side for end, side in (("MIN", 256), ("MAX", 320)) for use in ("TRAIN", "TEST")}
DATA = {role: [{"path": str(common.DATA / "drone" / role)}] for role in ("train", "val")}
SIDES = {"upright": ("aligned_r18", []), "rotated": ("rotated_r18", []), "rotate": ("rotated_r18", ["rotate"])}
COLUMNS = ("seconds", "own AP50 on cars", "obb/AP50 on cars", "obb/AP on cars", "obb/AP")


def trained(side, seed, options):
    """The folder with the run, and with the CPU seconds of its steps."""
    folder = options.storage / f"{side}-{options.steps}-{seed}"
    preset, augment = SIDES[side]
    job = {
        "name": "run",
        "storage": str(folder),
        "seed": seed,
        "python_path": [str(common.ROOT / "benchmarks")],
        "model": {"config": f"raydet/{preset}", "overrides": SIZES},
        "training": {"steps": options.steps, "batch_size": 4},
        "augment": augment,
        "data": DATA,
        "evaluation": {"schedule": {"every": options.steps}},
        "checkpoint": {"every": options.steps},
        "hooks": [{"target": "clock_hook:CpuClock", "file": str(folder / "seconds.txt")}],
        "wandb": {"mode": "disabled"},
        "scaling": {"workers": 0, "cpus_per_worker": 1},
    }
    if not (folder / "run/model_final.pth").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "job.yaml").write_text(json.dumps(job))
        command = [sys.executable, "-m", "raydet", "train", str(folder / "job.yaml")]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, cwd=common.ROOT, env=environment, check=True, stdout=sys.stderr)
    return folder


def as_rotated(rows):
    """The matches of upright detections with the rotated labels."""
    from raydet.data.datasets import load
    from raydet.data.requirements import DataRequirements
    from raydet.evaluation.scoring import Detections, Scorer
    from raydet.job.schema import Data
    from raydet.tasks import RotatedBoxTask

    tasks = ("bbox", "obb")
    (val,) = load(Data.model_validate(DATA), DataRequirements(tasks)).val
    boxes = [[x + width / 2, y + height / 2, width, height, 0] for x, y, width, height in rows[:, 1:5].tolist()]
    scorer = Scorer(val, tasks, ["f"] * len(val.records.classes))
    return scorer.matches(Detections(rows, {RotatedBoxTask(): boxes}), "obb")


def figures(folder):
    """One for each of `COLUMNS`."""
    from raydet.evaluation.kept import KeptEvaluation

    kept = KeptEvaluation.read(str(folder / "run"))
    (val,) = kept.sets
    rotated = val.matches if kept.task == "obb" else as_rotated(val.rows)
    images, car = np.ones((1, rotated.images)), val.classes.index("Car")
    ap50s = [matches.class_ap(images, slice(1))[0, car] for matches in (val.matches, rotated)]
    ap = rotated.class_ap(images)[0]
    return [float((folder / "seconds.txt").read_text()), *ap50s, ap[car], np.nanmean(ap)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", nargs="*", metavar="SIDE", help=f"of {', '.join(SIDES)}; by default all")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--storage", type=lambda folder: Path(folder).absolute(), default="runs/rotated")
    options = parser.parse_args()
    folders = {side: [trained(side, seed, options) for seed in options.seeds] for side in options.sides or SIDES}
    print(common.hardware())
    print(f"| side | {' | '.join(COLUMNS)} |")
    for side, own in folders.items():
        seconds, *scores = zip(*map(figures, own), strict=True)
        print(f"| {side} | {statistics.mean(seconds):.0f} | {' | '.join(map(common.mean_and_range, scores))} |")


if __name__ == "__main__":
    main()
