"""Drawn scenes in each form that detectron2 registers: a square of one of two things, on a floor."""

import json
import os

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import (
    load_sem_seg,
    register_coco_instances,
    register_coco_panoptic,
    register_coco_panoptic_separated,
)
from PIL import Image

COLOURS = {"zebra": (255, 0, 0), "apple": (0, 0, 255), "floor": (0, 160, 0)}  # ids 1 to 3, not in alphabetical order
NAMES = list(COLOURS)
SPLITS = ("train", "val")
KINDS = ("boxes", "semantic", "panoptic", "both_separated", "both_stuffonly")


def register(root):
    """Draws 8 images for each split, and registers them under names such as `val_panoptic`."""
    for split in SPLITS:
        folder = f"{root}/{split}"
        _draw(folder, seed=SPLITS.index(split))
        images, maps, listing, boxes = (f"{folder}/{name}" for name in ("img", "pan", "pan.json", "boxes.json"))
        register_coco_instances(f"{split}_boxes", {"loss_scale": 10.0, "prior": np.ones(2)}, boxes, images)
        DatasetCatalog.register(f"{split}_semantic", lambda at=folder: load_sem_seg(f"{at}/sem", f"{at}/img"))
        MetadataCatalog.get(f"{split}_semantic").set(stuff_classes=NAMES, ignore_label=255, evaluator_type="sem_seg")
        things = {"thing_dataset_id_to_contiguous_id": {1: 0, 2: 1}}
        joint = {"thing_classes": NAMES, "stuff_classes": NAMES, "stuff_dataset_id_to_contiguous_id": {3: 2}}
        register_coco_panoptic(f"{split}_panoptic", things | joint, images, maps, listing)
        apart = {"stuff_classes": ["things", "floor"], "stuff_dataset_id_to_contiguous_id": {0: 0, 3: 1}}
        register_coco_panoptic_separated(
            f"{split}_both", things | apart, images, maps, listing, f"{folder}/stuff", boxes
        )


def unregister():
    for name in (f"{split}_{kind}" for split in SPLITS for kind in KINDS):
        DatasetCatalog.remove(name)
        MetadataCatalog.remove(name)


def _draw(folder, seed):
    rng, images, boxes, listed = np.random.default_rng(seed), [], [], []
    for number in range(8):
        label, (left, top) = number % 2, rng.integers(4, 28, 2).tolist()
        inside = np.zeros((64, 64), bool)
        inside[top : top + 32, left : left + 32] = True
        pixels = np.where(inside[..., None], COLOURS[NAMES[label]], COLOURS["floor"]) + rng.integers(-9, 9, (64, 64, 3))
        pictures = {
            f"img/{number}.jpg": pixels.clip(0, 255),
            f"sem/{number}.png": np.where(inside, label, 2),
            f"stuff/{number}.png": ~inside,
            f"pan/{number}.png": np.dstack([1 + inside, 0 * inside, 0 * inside]),
        }
        for name, values in pictures.items():
            os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
            Image.fromarray(values.astype(np.uint8)).save(f"{folder}/{name}", quality=100, subsampling=0)
        images.append({"id": number, "file_name": f"{number}.jpg", "height": 64, "width": 64})
        outline = [left, top, left + 32, top, left + 32, top + 32, left, top + 32]
        square = {"category_id": label + 1, "iscrowd": 0, "area": 1024}
        boxes.append(
            square | {"id": number + 1, "image_id": number, "bbox": [left, top, 32, 32], "segmentation": [outline]}
        )
        segments = [{"id": 1, "category_id": 3, "iscrowd": 0, "area": 3072}, square | {"id": 2}]
        listed.append({"image_id": number, "file_name": f"{number}.png", "segments_info": segments})
    categories = [{"id": number, "name": name, "isthing": int(number < 3)} for number, name in enumerate(NAMES, 1)]
    for name, annotations, kinds in (("boxes", boxes, categories[:2]), ("pan", listed, categories)):
        with open(f"{folder}/{name}.json", "w") as file:
            json.dump({"info": {}, "images": images, "annotations": annotations, "categories": kinds}, file)
