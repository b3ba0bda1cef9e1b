"""AP on validation data against wall time: `python benchmarks/accuracy.py bccd|chess [--yolo PYTHON] [--parts]`.

Each side trains in one process, on the same cores. The presets start from an ImageNet backbone. YOLO11n starts from
random weights, and gets the time that the first preset took. Ultralytics is AGPL, so PYTHON is that of an environment
of its own. One scorer scores all sides. Finished runs in --storage are reused.
"""

import argparse
import json
import os
import statistics
import subprocess
from pathlib import Path

import common
import numpy as np
from PIL import Image

import raydet
from raydet.evaluation.scoring import Detections
from raydet.job import jobfile
from raydet.run.resolve import Resolver

SETS = {
    "bccd": {role: [{"path": str(common.DATA / "bccd"), "split": role}] for role in ("train", "val")},
    "chess": {"train": [{"path": str(common.DATA / "chess/valid/_annotations.coco.json"), "holdout": 0.3}]},
}
PARTS = {  # the aligned preset, with one thing changed
    "no-finest-level": {
        "model.overrides.MODEL.FPN.IN_FEATURES": ["res3", "res4", "res5"],
        "model.overrides.MODEL.RETINANET.IN_FEATURES": ["p3", "p4", "p5"],
    },
    "step-decay": {
        "model.overrides.SOLVER.LR_SCHEDULER_NAME": "WarmupMultiStepLR",
        "model.overrides.SOLVER.STEPS": [240],
    },
    "ema": {"training.ema": 0.98},
    "mosaic": {"augment": [{"target": "mosaic", "chance": 0.5, "until": 0.9}]},
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset", choices=SETS)
parser.add_argument("--presets", nargs="+", default=["retinanet_r18", "aligned_r18"])
parser.add_argument("--yolo", metavar="PYTHON")
parser.add_argument("--parts", action="store_true", help="also change the aligned preset in one part at a time")
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--side", type=int, default=160, help="the images' short side")
parser.add_argument("--steps", type=int, default=300, help="of 4 images")
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--storage", type=os.path.abspath, default="runs/accuracy")
options = parser.parse_args()


def job(preset, seed):
    return raydet.Job(
        name=f"{options.dataset}-{preset}-{seed}",
        storage=options.storage,
        seed=seed,
        model=common.preset_at(preset, options.side),
        training={"steps": options.steps, "batch_size": 4},
        data=SETS[options.dataset],
        evaluation={"schedule": {"every": options.steps}},
        wandb={"mode": "disabled"},
        scaling={"workers": 0, "cpus_per_worker": options.threads},
    )


def preset_row(preset, seed, part=None):
    changes = {"name": f"{options.dataset}-{part}-{seed}", **PARTS[part]} if part else {}
    result = raydet.train(jobfile.override(job(preset, seed), changes))
    return sum(result.seconds.values()), result.metrics["bbox/AP"], result.metrics["bbox/AP50"]


def write_as_yolo(records, folder, split):
    """At most 640 pixels wide, so that YOLO's time does not go into decoding."""
    for kind in ("images", "labels"):
        (folder / kind / split).mkdir(parents=True, exist_ok=True)
    for index, (height, width) in enumerate(records.images.size.tolist()):
        picture = Image.open(records.file(index)).convert("RGB")
        picture.thumbnail((640, 640))
        picture.save(folder / f"images/{split}/{index}.jpg", quality=95)
        boxes = records.objects.box[records.rows(index)] / (width, height, width, height)
        rows = np.column_stack(
            [records.objects.label[records.rows(index)], boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]]
        )
        np.savetxt(folder / f"labels/{split}/{index}.txt", rows, "%g")


def yolo_row(seed, seconds):
    resolved = Resolver()(job(options.presets[0], seed))
    (val,), folder = resolved.datasets.val, Path(options.storage, f"{options.dataset}-yolo-{seed}")
    sizes = val.records.images.size[:, ::-1]
    if not (folder / "found.json").exists():
        write_as_yolo(resolved.datasets.train, folder, "train")
        write_as_yolo(val.records, folder, "val")
        about = {"path": str(folder), "train": "images/train", "val": "images/val", "names": val.records.classes}
        (folder / "data.yaml").write_text(json.dumps(about))
        long_side = 32 * int(np.ceil(options.side * sizes[0].max() / sizes[0].min() / 32))
        arguments = map(str, (seconds, long_side, seed, options.threads))
        subprocess.run([options.yolo, common.ROOT / "benchmarks/train_yolo.py", *arguments], cwd=folder, check=True)
    found = json.loads((folder / "found.json").read_text())
    rows = np.reshape(found["rows"], (-1, 7))
    rows[:, 1:5] *= np.tile(sizes[rows[:, 0].astype(int)], 2)
    rows[:, 3:5] -= rows[:, 1:3]
    scores = resolved.scoring_rules.scorer(val).score(Detections(rows))
    return found["seconds"], scores["bbox/AP"], scores["bbox/AP50"]


table = {preset: [preset_row(preset, seed) for seed in options.seeds] for preset in options.presets}
if options.parts:
    table |= {part: [preset_row("aligned_r18", seed, part) for seed in options.seeds] for part in PARTS}
if options.yolo:
    times = [row[0] for row in table[options.presets[0]]]
    table["YOLO11n"] = [yolo_row(seed, seconds) for seed, seconds in zip(options.seeds, times, strict=True)]
print(common.hardware())
for name, own in table.items():
    seconds, ap, ap50 = zip(*own, strict=True)
    spread = common.mean_and_range(ap)
    print(f"| {options.dataset} | {name} | {statistics.mean(seconds):.0f} | {spread} | {statistics.mean(ap50):.1f} |")
