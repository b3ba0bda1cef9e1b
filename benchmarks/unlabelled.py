"""BCCD as two sources that each label only some classes: `python benchmarks/unlabelled.py PRESET`.

Source a labels the red cells in half of the training images. Source b labels the other classes in the rest, and has a
colour cast. AP is the mean over the validation images with and without the cast. Finished runs in --storage are reused.
"""

import argparse
import statistics
from pathlib import Path

import common
from common import DATA, hardware
from PIL import Image
from planted_errors import objects_of

import raydet
from raydet.data import datasets
from raydet.data.requirements import DataRequirements
from raydet.inference.label import label

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("preset", choices=["retinanet_r18", "faster_rcnn_r18"])
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--storage", default="runs/unlabelled")
options = parser.parse_args()
plain = str(DATA / "bccd/JPEGImages")
split = Path(options.storage, "split").absolute()
cast = str(split / "cast")


def write_labels(name, records, images, classes):
    """A COCO file of these images, which declares and labels only `classes`."""
    objects = objects_of(records)
    listed = []
    for image in images:
        named = [(records.classes[label], box) for label, box in objects[image]]
        kept = [(classes.index(label), box) for label, box in named if label in classes]
        listed.append((Path(records.file(image)).name, *records.images.size[image].tolist(), kept))
    common.write_coco(split / f"{name}.json", listed, classes)


def write_split():
    Path(cast).mkdir(parents=True, exist_ok=True)
    for file in Path(plain).glob("*.jpg"):
        red, green, blue = Image.open(file).split()
        Image.merge("RGB", (red, green, blue.point(lambda value: 0.8 * value))).save(Path(cast, file.name), quality=95)
    bccd = datasets.load(common.bccd_job(f"raydet/{options.preset}").data, DataRequirements())
    for source, first, classes in (("a", 0, ["RBC"]), ("b", 1, ["Platelets", "WBC"])):
        half = range(first, len(bccd.train), 2)
        write_labels(source, bccd.train, half, classes)
        write_labels(f"{source}-full", bccd.train, half, bccd.classes)
    val = bccd.val[0].records
    write_labels("val", val, range(len(val)), bccd.classes)


def job(name, seed, suffix="", **more):
    def dataset(file, images, **own):
        return {"path": str(split / f"{file}.json"), "images": images, **own}

    return raydet.Job(
        name=f"{options.preset}-{name}-{seed}",
        storage=options.storage,
        seed=seed,
        model=common.preset_at(options.preset, 160),
        training={"steps": 300, "batch_size": 4},
        data={
            "train": [
                dataset(f"a{suffix}", plain, source="a", **more),
                dataset(f"b{suffix}", cast, source="b", **more),
            ],
            "val": [dataset("val", cast, name="cast"), dataset("val", plain, name="plain")],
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


if not (split / "val.json").exists():
    write_split()
by_seed = [one_seed(seed) for seed in options.seeds]
print(hardware())
full = statistics.mean(own["all labels"].best.value for own in by_seed)
for name in by_seed[0]:
    scores = [own[name].best.value for own in by_seed]
    red = statistics.mean(own[name].metrics["cast/bbox/AP-RBC"] for own in by_seed)
    mean = statistics.mean(scores)
    print(f"| {name} | {mean:.1f} ({min(scores):.1f} to {max(scores):.1f}) | {mean / full:.0%} | {red:.1f} |")
