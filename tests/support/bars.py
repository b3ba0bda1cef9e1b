"""Drawn images of rotated boxes, and shapely's view of such boxes."""

import json
import math
from pathlib import Path

import numpy as np
import shapely
from PIL import Image, ImageDraw
from shapely import affinity

CLASSES = {"bar": ((36, 12), (255, 60, 60)), "square": ((22, 22), (60, 255, 60))}  # the sides and the colour of each
CELL = 48


def polygon(box):
    """With y pointing down, shapely's positive angles are clockwise."""
    x, y, width, height, angle = map(float, box)
    upright = shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return affinity.rotate(upright, angle, origin=(x, y), use_radians=True)


def true_iou(first, second):
    # Without a grid, GEOS may take two boxes that share an edge for one inside the other.
    shared = shapely.intersection(polygon(first), polygon(second), grid_size=1e-9).area
    return shared / (first[2] * first[3] + second[2] * second[3] - shared)


def picture_of(objects, size):
    """`objects` are pairs of a class and a rotated box. It is drawn larger and then shrunk, so that edges are exact."""
    picture = Image.new("RGB", (4 * size[1], 4 * size[0]))
    for name, box in objects:
        corners = 4 * np.array(polygon(box).exterior.coords) - 0.5
        ImageDraw.Draw(picture).polygon(corners.ravel().tolist(), fill=CLASSES[name][1])
    return picture.reduce(4)


def scattered(random, size):
    """Objects at any angle, each in a cell of its own."""
    cells = [(x, y) for x in range(CELL // 2, size[1], CELL) for y in range(CELL // 2, size[0], CELL)]
    names = random.choice(list(CLASSES), len(cells), p=[0.6, 0.4]).tolist()
    return [
        (name, [*(cell + random.uniform(-4, 4, 2)).tolist(), *CLASSES[name][0], random.uniform(0, math.pi)])
        for name, cell in zip(names, cells, strict=True)
    ]


def write_bars(folder, images, size=(96, 96), labels=None):
    """A COCO file as CVAT exports it, for each image's objects. `labels` may differ from what is drawn."""
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    content = {"images": [], "annotations": []}
    content["categories"] = [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)]
    for number, objects in enumerate(images):
        picture_of(objects, size).save(folder / f"{number}.png")
        content["images"].append({"id": number, "file_name": f"{number}.png", "height": size[0], "width": size[1]})
        for name, (x, y, width, height, angle) in (labels or images)[number]:
            content["annotations"].append(
                {
                    "id": len(content["annotations"]) + 1,
                    "image_id": number,
                    "category_id": list(CLASSES).index(name) + 1,
                    "bbox": [x - width / 2, y - height / 2, width, height],
                    "attributes": {"rotation": math.degrees(angle)},
                }
            )
    (folder / "labels.json").write_text(json.dumps(content))
    return {"path": str(folder / "labels.json")}


def random_bars(folder, count, seed, size=(96, 96)):
    """The dataset's entry, and each image's objects."""
    random = np.random.default_rng(seed)
    images = [scattered(random, size) for _ in range(count)]
    return write_bars(folder, images, size), images


def best_ious(objects, boxes):
    """For each object, its highest IoU with any of the boxes."""
    return np.array([max((true_iou(true, box) for box in boxes), default=0) for _, true in objects])
