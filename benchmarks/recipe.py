"""The presets' AP against CPU time: `python benchmarks/recipe.py PRESET:STEPS... [--sets aquarium ...]`.

Each run takes one core, and the presets take turns. Finished runs in --storage are reused.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import common

SIZES = {f"INPUT.{end}_SIZE_{use}": side for end, side in (("MIN", 160), ("MAX", 224)) for use in ("TRAIN", "TEST")}
SETS = {"bccd": "bccd", "aquarium": "aquarium/data.yaml"}


def job_of(dataset, preset, steps, seed, folder):
    return {
        "name": "run",
        "storage": str(folder),
        "seed": seed,
        "python_path": [str(common.ROOT / "benchmarks")],
        "model": {"config": f"raydet/{preset}", "overrides": SIZES},
        "training": {"steps": steps, "batch_size": 4, "class_loss": "balanced"},
        "data": {role: [{"path": str(common.DATA / SETS[dataset]), "split": role}] for role in ("train", "val")},
        "evaluation": {"schedule": {"every": steps}},
        "checkpoint": {"every": steps},
        "hooks": [{"target": "clock_hook:CpuClock", "file": str(folder / "seconds.txt")}],
        "wandb": {"mode": "disabled"},
        "scaling": {"workers": 0, "cpus_per_worker": 1},
    }


def trained(dataset, side, seed, storage):
    """The AP and the CPU seconds per step of one run. `side` is PRESET:STEPS."""
    preset, steps = side.split(":")
    folder = storage / f"{dataset}-{preset}-{steps}-{seed}"
    if not (folder / "run/result.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "job.yaml").write_text(json.dumps(job_of(dataset, preset, int(steps), seed, folder)))
        command = [sys.executable, "-m", "raydet", "train", str(folder / "job.yaml")]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, cwd=common.ROOT, env=environment, check=True, stdout=sys.stderr)
    metrics = json.loads((folder / "run/result.json").read_text())["metrics"]
    return metrics["bbox/AP"], float((folder / "seconds.txt").read_text()) / int(steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", nargs="+", metavar="PRESET:STEPS")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--storage", type=lambda folder: Path(folder).absolute(), default="runs/recipe")
    options = parser.parse_args()
    print(common.hardware())
    print("| dataset | preset and steps | CPU seconds per step | AP |")
    for dataset in options.sets:
        runs = {side: [] for side in options.sides}
        for seed in options.seeds:
            for side in options.sides:
                runs[side].append(trained(dataset, side, seed, options.storage))
        for side, by_seed in runs.items():
            scores, seconds = zip(*by_seed, strict=True)
            print(f"| {dataset} | {side} | {statistics.mean(seconds):.2f} | {common.mean_and_range(scores)} |")


if __name__ == "__main__":
    main()
