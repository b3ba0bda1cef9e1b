"""What each remedy for rare classes gains over plain training, with paired seeds.

`python benchmarks/long_tail.py circuits` or `python benchmarks/long_tail.py cells --preset faster_rcnn_r18`. Finished
runs in the storage folder are read and not trained again.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
from common import DATA, hardware, mean_and_gain, write_coco
from PIL import Image

import raydet
from raydet.data import datasets
from raydet.data.requirements import DataRequirements
from raydet.job import jobfile
from raydet.job.schema import Data

RECIPES = {
    "plain": {},
    "repeat-images": {"sampling": {"repeat_threshold": 0.3}},
    "repeat": {"sampling": {"repeat_threshold": 0.3, "repeat_by": "instances"}},
    "prior": {"evaluation.class_prior": "auto"},
    "paste": {"augment": ["paste_rare"]},
    "balanced": {"training.class_loss": "balanced"},
    "recipe": {"augment": ["paste_rare"], "training.class_loss": "balanced"},
}
TILES_WITH = {"Platelets": 20, "WBC": 5}  # how many training tiles keep each of the thinned classes


def circuits(folder):
    images = str(DATA / "circuits/images")
    data = {role: [{"path": str(DATA / f"circuits/{role}.json"), "images": images}] for role in ("train", "val")}
    return data, (192, 288), 700


def cells(folder):
    """BCCD's images in quarters. Training keeps those with red cells alone, and a few that have another class."""
    data = {role: [{"path": str(folder / f"{role}.json")}] for role in ("train", "val")}
    if not (folder / "val.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        whole = datasets.load(
            Data(**{role: [{"path": str(DATA / "bccd"), "split": role}] for role in data}), DataRequirements()
        )
        write_tiles(folder / "train.json", thinned(quarters(whole.train)), whole.classes)
        write_tiles(folder / "val.json", list(quarters(whole.val[0].records)), whole.classes)
    return data, (96, 128), 150


def quarters(records):
    """Each as its picture at 128 by 96, and the (class, box) of the objects that are at least a third inside it."""
    for image in range(len(records)):
        picture = Image.open(records.file(image)).resize((256, 192))
        for corner in np.array([(0, 0), (128, 0), (0, 96), (128, 96)]):
            objects = []
            for row in records.rows(image):
                start, size = records.objects.box[row].reshape(2, 2) * 0.4
                first, last = ((point - corner).clip(0, (128, 96)) for point in (start, start + size))
                if (last - first).prod() > size.prod() / 3:
                    objects.append((records.classes[records.objects.label[row]], [*first, *(last - first)]))
            yield picture.crop((*corner, *(corner + np.array([128, 96])))), objects


def thinned(tiles):
    tiles, left, kept = list(tiles), dict(TILES_WITH), []
    for place in np.random.default_rng(0).permutation(len(tiles)):
        rare = {name for name, _ in tiles[place][1]} & left.keys()
        if all(left[name] for name in rare):
            kept.append(tiles[place])
            left = {name: count - (name in rare) for name, count in left.items()}
    return kept


def write_tiles(file, tiles, classes):
    images = []
    for number, (picture, objects) in enumerate(tiles):
        picture.save(file.with_name(name := f"{file.stem}{number}.png"))
        images.append((name, picture.height, picture.width, [(classes.index(label), box) for label, box in objects]))
    write_coco(file, images, classes)


def job_on(dataset, preset, storage):
    data, (short, long), steps = {"circuits": circuits, "cells": cells}[dataset](Path(storage).absolute() / "cells")
    sizes = {f"INPUT.MIN_SIZE_{use}": short for use in ("TRAIN", "TEST")}
    sizes |= {f"INPUT.MAX_SIZE_{use}": long for use in ("TRAIN", "TEST")}
    return raydet.Job(
        storage=storage,
        model={"config": f"raydet/{preset}", "overrides": sizes},
        training={"steps": steps, "batch_size": 4},
        data=data,
        evaluation={"schedule": {"every": steps}},
        scaling={"workers": 0, "cpus_per_worker": 1},
        loggers=[],
    )


def print_table(results):
    """`results` has each recipe's runs by seed. The first recipe is the one that the others are compared with."""
    print("| recipe | AP | frequent | common | rare | time |")
    plain = next(iter(results.values()))
    for name, runs in results.items():
        row = [mean_and_gain(runs, plain, f"bbox/AP{group}") for group in ("", "f", "c", "r")]
        # As a share of the step's own computing, since that is the same work and a busy machine slows both alike.
        waits = statistics.mean(1 + run.seconds["data"] / run.seconds["compute"] for run in runs.values())
        print(f"| {name} |", " | ".join(row), f"| {waits:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=["circuits", "cells"])
    parser.add_argument("--preset", default="aligned_r18")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["plain", "recipe"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--storage", default="runs/long-tail")
    options = parser.parse_args()
    job, results = job_on(options.dataset, options.preset, options.storage), {}
    for seed in options.seeds:
        for recipe in options.recipes:
            name = f"{options.dataset}-{options.preset}-{recipe}-{seed}"
            run = raydet.train(jobfile.override(job, RECIPES[recipe] | {"name": name, "seed": seed}))
            results.setdefault(recipe, {})[seed] = run
    print(hardware())
    print_table(results)


if __name__ == "__main__":
    main()
