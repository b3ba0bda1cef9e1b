"""Small drawn photos that differ from each other, and COCO files of them."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

BOX = (8, 8, 24, 16)


def photo(seed, side=64):
    """Smooth blobs of colour. Two seeds are never versions of one photo."""
    blobs = np.random.default_rng(seed).integers(30, 200, (6, 6, 3), np.uint8)
    return Image.fromarray(blobs).resize((side, side), Image.BICUBIC)


def scene(rng, side, cell, count, colour=(200, 40, 40)):
    """A noisy grey picture with `count` discs, each in a cell of its own, and their boxes."""
    picture = Image.fromarray(rng.normal(200, 5, (side, side, 3)).clip(0, 255).astype(np.uint8))
    boxes = []
    for place in rng.permutation((side // cell) ** 2)[:count]:
        size = int(rng.integers(0.6 * cell, 0.85 * cell))
        left, top = (np.array(divmod(place, side // cell)) * cell + rng.integers(0, cell - size + 1, 2)).tolist()
        ImageDraw.Draw(picture).ellipse([left, top, left + size - 1, top + size - 1], fill=colour)
        boxes.append((left, top, size, size))
    return picture, boxes


def write_set(folder, pictures, classes=("bolt",), objects=None, **category):
    """`pictures` are by file name. `objects` has each one's (class, box, other fields); by default there is one box."""
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for number, (name, picture) in enumerate(pictures.items()):
        picture.save(folder / name)
        images.append({"id": number, "file_name": name, "width": picture.width, "height": picture.height})
        for label, box, *fields in objects[number] if objects else [(classes[0], BOX)]:
            place = {"id": len(annotations) + 1, "image_id": number, "category_id": classes.index(label) + 1}
            annotations.append(place | {"bbox": list(box)} | (fields[0] if fields else {}))
    categories = [{"id": number, "name": name, **category} for number, name in enumerate(classes, 1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(content))
    return {"path": str(folder / "labels.json")}


def photos(seeds, suffix=".png"):
    return {f"photo{seed}{suffix}": photo(seed) for seed in seeds}


def names(records):
    return [Path(file).name for file in records.files()]
