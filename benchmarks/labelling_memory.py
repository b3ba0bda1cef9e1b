"""The peak memory of `raydet label RUN FOLDER`, and a resume after a kill: `python benchmarks/labelling_memory.py`.

The images are drawn shapes of 64 pixels. The model is a tiny one, whose training set is in YOLO's format, so that a
label file is written for each image too. All runs in one process, whose memory is then all that there is.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import ROOT, hardware
from PIL import Image, ImageDraw

import raydet
from tests.support.jobs import TINY_MODEL

SIDE = 64


def draw(folder, numbers, labels=None):
    """Two squares on a background that no other image has."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        rng = np.random.default_rng(number)
        picture = Image.fromarray(rng.integers(0, 160, (16, 16, 3), np.uint8)).resize((SIDE, SIDE))
        rows = []
        for label, colour in enumerate(["yellow", "cyan"]):
            left, top = rng.integers(0, 12) + 32 * label, rng.integers(0, 44)
            ImageDraw.Draw(picture).rectangle((left, top, left + 19, top + 19), colour)
            rows.append(f"{label} {(left + 10) / SIDE} {(top + 10) / SIDE} {20 / SIDE} {20 / SIDE}\n")
        picture.save(folder / f"{number:x}g.jpg", quality=90)
        if labels:
            labels.mkdir(parents=True, exist_ok=True)
            (labels / f"{number:x}g.txt").write_text("".join(rows))


def train(folder):
    draw(folder / "set/images/train", range(60), folder / "set/labels/train")
    (folder / "set/data.yaml").write_text("train: images/train\nnames: [yellow, cyan]\n")
    sizes = {"INPUT.MIN_SIZE_TRAIN": [SIDE], "INPUT.MIN_SIZE_TEST": SIDE}
    job = raydet.Job(
        storage=str(folder / "runs"),
        model={"config": "raydet/aligned_r18", "weights": "none", "overrides": TINY_MODEL | sizes},
        training={"steps": 100, "batch_size": 4},
        data={"train": [{"path": str(folder / "set/data.yaml"), "holdout": 0.2}]},
        evaluation={"batch_size": 16},
        scaling={"workers": 0, "cpus_per_worker": 1},
        loggers=[],
    )
    return raydet.train(job).folder


def label(run, images, out, kill_at=None):
    """The peak memory in MB. With `kill_at`, the command is killed once it has predicted so many parts."""
    command = [sys.executable, "-m", "raydet", "label", run, str(images), "--out", str(out)]
    process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)})
    if kill_at:
        while len(parts_in(out)) < kill_at:
            time.sleep(1)
        os.kill(process.pid, 9)
    _, status, usage = os.wait4(process.pid, 0)
    assert kill_at or status == 0
    print(f"{images.name}: {usage.ru_maxrss / 1024:,.0f} MB, {usage.ru_utime + usage.ru_stime:,.0f} CPU seconds")
    return usage.ru_maxrss / 1024


def parts_in(out):
    return list(out.glob(".unfinished/detections/*.parquet"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    many = parser.parse_args().images
    few = many // 10
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        os.environ["RAYDET_CACHE"] = str(folder / "cache")
        run = train(folder)
        draw(folder / "few", range(100, 100 + few))
        draw(folder / "many", range(100, 100 + many))
        small = label(run, folder / "few", folder / "few-out")
        killed = label(run, folder / "many", folder / "out", kill_at=many // 512)
        print(f"Killed with {len(parts_in(folder / 'out'))} parts written.")
        large = max(killed, label(run, folder / "many", folder / "out"))
        written = json.loads((folder / "out/prelabels.json").read_text())
        assert len({image["file_name"] for image in written["images"]}) == many
    print(hardware())
    print(f"{len(written['annotations']):,} boxes were written.")
    print(f"Each further image takes {1024 * (large - small) / (many - few):.1f} kB.")


if __name__ == "__main__":
    main()
