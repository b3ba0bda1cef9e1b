"""The demo's dataset: long-tailed shapes from two sources of very different size.

Importing this registers `demo_<source>_<split>` in DatasetCatalog. It is drawn into datasets/demo on first use.
"""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import load_coco_json
from PIL import Image, ImageDraw

SIDE = 128
CELL = SIDE // 2
# Each class has a share of the objects and a colour, around which its objects vary.
CLASSES = {
    "circle": (0.58, (220, 60, 50)),
    "square": (0.26, (50, 110, 220)),
    "triangle": (0.12, (50, 180, 80)),
    "cross": (0.04, (230, 190, 40)),
}
# Each source has a background brightness and an amount of noise.
SOURCES = {"studio": (215, 4), "field": (70, 16)}
IMAGE_COUNTS = {("studio", "train"): 260, ("field", "train"): 40, ("studio", "val"): 32, ("field", "val"): 32}


def draw_dataset(folder: Path, counts: dict[tuple[str, str], int] = IMAGE_COUNTS) -> None:
    """Writes `<source>_<split>.json` in COCO format, and the images, the same every time."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for seed, ((source, split), count) in enumerate(counts.items()):
        rng = np.random.default_rng(seed)
        images = []
        annotations: list[dict[str, Any]] = []
        for image_id in range(count):
            picture, objects = _draw_image(source, rng)
            name = f"images/{source}_{split}_{image_id:03}.png"
            picture.save(folder / name, compress_level=1)
            images.append({"id": image_id, "file_name": name, "width": SIDE, "height": SIDE})
            for shape in objects:
                annotations.append({"id": len(annotations) + 1, "image_id": image_id, **shape})
        categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)]
        coco = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        (folder / f"{source}_{split}.json").write_text(json.dumps(coco))


def _draw_image(source: str, rng: np.random.Generator) -> tuple[Image.Image, list[dict[str, Any]]]:
    brightness, noise = SOURCES[source]
    background = brightness + rng.normal(0, 10, 3) + rng.normal(0, noise, (SIDE, SIDE, 3))
    picture = Image.fromarray(background.clip(0, 255).astype(np.uint8))
    names = list(CLASSES)
    objects = []
    for cell in rng.permutation(4)[: rng.integers(2, 5)]:
        label = int(rng.choice(len(names), p=[share for share, _ in CLASSES.values()]))
        size = int(rng.integers(24, 56))
        corner = np.array(divmod(cell, 2)) * CELL + rng.integers(0, CELL - size, 2)
        outline = (_outline(names[label]) * size + corner).round(1)
        colour = (CLASSES[names[label]][1] + rng.normal(0, 18, 3)).clip(0, 255).astype(int)
        ImageDraw.Draw(picture).polygon(outline.ravel().tolist(), fill=tuple(colour.tolist()))
        x, y = outline.T
        objects.append(
            {
                "category_id": label + 1,
                "bbox": [*corner.tolist(), size, size],
                "segmentation": [outline.ravel().tolist()],
                "area": round(float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2), 1),
                "iscrowd": 0,
            }
        )
    return picture, objects


def _outline(name: str) -> np.ndarray:
    """The shape's corners, filling the unit square."""
    if name == "circle":
        angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
        return (np.stack([np.cos(angles), np.sin(angles)], 1) + 1) / 2
    if name == "cross":
        return np.array([[1, 2, 2, 3, 3, 2, 2, 1, 1, 0, 0, 1], [0, 0, 1, 1, 2, 2, 3, 3, 2, 2, 1, 1]]).T / 3
    if name == "square":
        return np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    return np.array([[0.5, 0], [1, 1], [0, 1]])


def _load(source: str, split: str) -> list[dict[str, Any]]:
    folder = Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).absolute() / "demo"
    file = folder / f"{source}_{split}.json"
    if not file.exists():
        draw_dataset(folder)
    return list(load_coco_json(str(file), str(folder), f"demo_{source}_{split}", ["area"]))


for _source, _split in IMAGE_COUNTS:
    DatasetCatalog.register(f"demo_{_source}_{_split}", partial(_load, _source, _split))
