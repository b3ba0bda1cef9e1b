"""BCCD as two sources that each label only some classes: `python benchmarks/unlabelled.py SPLIT PRESET [options]`.

SPLIT holds a.json (red cells in half of the training images), b.json (the other classes in the rest), a-full.json,
b-full.json, val.json, and in cast/ every image with its blue at 80%. Source b has that cast, and AP is the mean over
the validation images with and without it. Finished runs in --storage are reused.
"""

import argparse
import statistics
from pathlib import Path

import common
from common import DATA, hardware

import raydet
from raydet.inference.label import label

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("split", type=Path)
parser.add_argument("preset", choices=["retinanet_r18", "faster_rcnn_r18"])
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--no-cast", action="store_true")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--storage", default="runs/unlabelled")
options = parser.parse_args()
plain = str(DATA / "bccd/JPEGImages")
cast = plain if options.no_cast else str(options.split / "cast")


def job(name, seed, suffix="", **more):
    def dataset(file, images, **own):
        return {"path": str(options.split / f"{file}.json"), "images": images, **own}

    return raydet.Job(
        name=f"{options.preset}-{'plain' if options.no_cast else 'cast'}-{name}-{seed}",
        storage=options.storage,
        seed=seed,
        model=common.preset_at(options.preset, 160),
        training={"steps": 300, "batch_size": 4},
        data={
            "train": [
                dataset(f"a{suffix}", plain, source="a", **more),
                dataset(f"b{suffix}", cast, source="b", **more),
            ],
            "val": [dataset("val", images, name=name) for images, name in {cast: "cast", plain: "plain"}.items()],
        },
        evaluation={"schedule": {"every": 300}},
        wandb={"mode": "disabled"},
        scaling={"workers": 0, "cpus_per_worker": options.threads},
    )


def one_seed(seed):
    results = {
        "all labels": raydet.train(job("full", seed, "-full")),
        "ignored": raydet.train(job("ignored", seed, unlabelled=[])),
    }
    first = results["unlabelled"] = raydet.train(job("unlabelled", seed, unlabelled="others"))
    folder = Path(first.folder, "labelled")
    second = folder / "job.yaml" if folder.exists() else label(first.folder, folder, None, print)
    return results | {"one round of label": raydet.train(raydet.load_job(second))}


by_seed = [one_seed(seed) for seed in options.seeds]
print(hardware())
full = statistics.mean(own["all labels"].best.value for own in by_seed)
for name in by_seed[0]:
    scores = [own[name].best.value for own in by_seed]
    red = statistics.mean(
        own[name].metrics.get("cast/bbox/AP-RBC", own[name].metrics["bbox/AP-RBC"]) for own in by_seed
    )
    mean = statistics.mean(scores)
    print(f"| {name} | {mean:.1f} ({min(scores):.1f} to {max(scores):.1f}) | {mean / full:.0%} | {red:.1f} |")
