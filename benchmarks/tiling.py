"""Tiling against single images: `python benchmarks/tiling.py`.

The large images are BCCD's, pasted 4 by 4 with a margin, so that the tiles' seams cut objects.
A tile of 480 pixels is shown at the same scale as a single image, and both sides train on the same number of pixels.
Finished runs in --storage are reused.
"""

import argparse
import os
import statistics
from pathlib import Path

import common
import torch
from detectron2.structures import Boxes, pairwise_ioa, pairwise_iou
from more_itertools import batched
from PIL import Image
from planted_errors import objects_of

import raydet
from raydet.run.resolve import Resolver

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--preset", default="aligned_r18")
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--storage", type=os.path.abspath, default="runs/tiling")
options = parser.parse_args()

MARGIN = 100
SINGLE = {role: [{"path": str(common.DATA / "bccd"), "split": role}] for role in ("train", "val")}
PASTED = {role: [{"path": f"{options.storage}/pasted/{role}.json"}] for role in ("train", "val")}
SIDES = {  # the data, the tiling and the steps
    "single": (SINGLE, None, 300),
    "tiled": (PASTED, {"size": 480}, 400),
}


def write_pasted(file, records):
    file.parent.mkdir(parents=True, exist_ok=True)
    objects = objects_of(records)
    images = []
    for number, group in enumerate(batched(range(len(records)), 16)):
        sheet = Image.new("RGB", (4 * 640 + MARGIN, 4 * 480 + MARGIN), (200, 190, 190))
        moved = []
        for place, index in enumerate(group):
            left = MARGIN + place % 4 * 640
            top = MARGIN + place // 4 * 480
            sheet.paste(Image.open(records.file(index)), (left, top))
            moved += [(label, (left + x, top + y, width, height)) for label, (x, y, width, height) in objects[index]]
        name = f"{file.stem}{number}.jpg"
        sheet.save(file.with_name(name), quality=95)
        images.append((name, sheet.height, sheet.width, moved))
    common.write_coco(file, images, records.classes)


def job(side, seed):
    data, tiling, steps = SIDES[side]
    return raydet.Job(
        name=f"{side}-{options.preset}-{seed}",
        storage=options.storage,
        seed=seed,
        model=common.preset_at(options.preset, 160),
        training={"steps": steps, "batch_size": 4},
        data=data,
        tiling=tiling,
        evaluation={"schedule": {"every": steps}, "max_detections": 1000},
        wandb={"mode": "disabled"},
        scaling={"workers": 0, "cpus_per_worker": 1},
    )


def duplicates(folder, records):
    """How many boxes above a score of 0.5 there are, and how many of them show an object that a better one has shown.

    A box shows the object of its class that it overlaps most, if half of the box lies on it. So a piece counts too.
    """
    model, boxes, repeated = raydet.load_model(folder), 0, 0
    for index in range(len(records)):
        found = model(records.file(index), threshold=0.5)["instances"]
        true = torch.tensor(records.objects.box[records.rows(index)]).float()
        true = Boxes(torch.cat([true[:, :2], true[:, :2] + true[:, 2:]], 1))
        is_same_class = torch.tensor(records.objects.label[records.rows(index)])[:, None] == found.pred_classes
        nearest = (pairwise_iou(true, found.pred_boxes) * is_same_class).argmax(0)
        lies_on_it = (pairwise_ioa(true, found.pred_boxes) * is_same_class).gather(0, nearest[None])[0] > 0.5
        shown = nearest[lies_on_it]
        boxes, repeated = boxes + len(found), repeated + len(shown) - len(shown.unique())
    return boxes, repeated


bccd = Resolver()(job("single", 0)).datasets
write_pasted(Path(PASTED["train"][0]["path"]), bccd.train)
write_pasted(Path(PASTED["val"][0]["path"]), bccd.val[0].records)
print(common.hardware())
for side in SIDES:
    results = [raydet.train(job(side, seed)) for seed in options.seeds]
    records = Resolver()(job(side, 0)).datasets.val[0].records
    boxes, repeated = map(sum, zip(*(duplicates(result.folder, records) for result in results), strict=True))
    ap, ap50 = ([result.metrics[name] for result in results] for name in ("bbox/AP", "bbox/AP50"))
    spread = common.mean_and_range(ap)
    print(f"| {side} | {spread} | {statistics.mean(ap50):.1f} | {repeated} of {boxes} |")
