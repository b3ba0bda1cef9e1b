"""What the order of `raydet label` gains over a random choice, on circuits with labels hidden.

`python benchmarks/labelling.py`. A model is trained on some random images, and ranks the rest. Their labels are then
revealed in that order, and the model is fine-tuned. Finished runs in the storage folder are read and not trained again.
"""

import argparse
import json
import statistics
from collections import Counter
from pathlib import Path

import numpy as np
from common import DATA, hardware, mean_and_gain

import raydet
from raydet.evaluation import acquisition
from raydet.inference.saved_run import SavedRun

FIRST_IMAGES = 200
ADDED_IMAGES = 150
FIRST_STEPS = 450
FURTHER_STEPS = 300
IMAGES = DATA / "circuits/images"


def train(name, whole, images, seed, storage, weights=None):
    """Trains on the labels of `images` alone."""
    ids = {image["id"] for image in images}
    annotations = [box for box in whole["annotations"] if box["image_id"] in ids]
    file = storage / f"{name}.json"
    file.write_text(json.dumps(whole | {"images": images, "annotations": annotations}))
    steps = FURTHER_STEPS if weights else FIRST_STEPS
    sizes = {f"INPUT.MIN_SIZE_{use}": 160 for use in ("TRAIN", "TEST")}
    sizes |= {f"INPUT.MAX_SIZE_{use}": 224 for use in ("TRAIN", "TEST")}
    job = raydet.Job(
        name=name,
        seed=seed,
        storage=str(storage),
        model={"config": "raydet/aligned_r18", "weights": weights, "overrides": sizes},
        training={"steps": steps, "batch_size": 4, "class_loss": "balanced"},
        data={
            "train": [{"path": str(file), "images": str(IMAGES)}],
            "val": [{"path": str(DATA / "circuits/val.json"), "images": str(IMAGES)}],
            "classes": [category["name"] for category in whole["categories"]],
        },
        evaluation={"schedule": {"every": steps}},
        validation_loss={"every": steps, "max_images": 4},
        scaling={"workers": 0, "cpus_per_worker": 1},
        loggers=[],
    )
    return raydet.train(job)


def ranked(run, pool, seed):
    """The images of `pool` in the order of `raydet label`, with the same random share."""
    model = raydet.load_model(run.folder)
    images_per_class = SavedRun.open(run.folder).data_metadata.images_per_class
    priorities = []
    for image in pool:
        found = model(IMAGES / image["file_name"])["instances"]
        priorities.append(acquisition.priority(found.scores.numpy(), found.pred_classes.numpy(), images_per_class))
    return [pool[image] for image in acquisition.ranking(np.array(priorities), seed)]


def choices(run, pool, boxes_of, seed):
    """The images that each row of the table adds. `pool` is in a random order."""
    at_random = pool[:ADDED_IMAGES]
    budget = sum(boxes_of[image["id"]] for image in at_random)
    order = ranked(run, pool, seed)
    spent = np.cumsum([boxes_of[image["id"]] for image in order])
    return {
        "random": at_random,
        "raydet's order, as many images": order[:ADDED_IMAGES],
        "raydet's order, as many boxes": order[: int((spent <= budget).sum())],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--storage", type=Path, default="runs/labelling")
    options = parser.parse_args()
    storage = options.storage.absolute()
    storage.mkdir(parents=True, exist_ok=True)
    whole = json.loads((DATA / "circuits/train.json").read_text())
    boxes_of = Counter(box["image_id"] for box in whole["annotations"])
    results = {}
    added = {}
    for seed in options.seeds:
        shuffled = [whole["images"][place] for place in np.random.default_rng(seed).permutation(len(whole["images"]))]
        labelled = shuffled[:FIRST_IMAGES]
        first = train(f"first-{seed}", whole, labelled, seed, storage)
        for row, (name, images) in enumerate(choices(first, shuffled[FIRST_IMAGES:], boxes_of, seed).items()):
            run = train(f"second-{seed}-{row}", whole, labelled + images, seed, storage, first.folder)
            results.setdefault(name, {})[seed] = run
            added.setdefault(name, []).append((len(images), sum(boxes_of[image["id"]] for image in images)))
            print("RESULT", seed, name, added[name][-1], run.metrics["bbox/AP"], flush=True)
    print(hardware())
    print("| choice | images added | boxes added | AP, and its gain over random |")
    for name, runs in results.items():
        counts = [f"{statistics.mean(column):,.0f}" for column in zip(*added[name], strict=True)]
        print(f"| {name} |", " | ".join(counts), f"| {mean_and_gain(runs, results['random'], 'bbox/AP')} |")


if __name__ == "__main__":
    main()
