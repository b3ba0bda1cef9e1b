"""Small drawn photos that differ from each other, and COCO files of them."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from raydet.data.images.hashes import index_images
from raydet.data.splits.duplicates import ImageFiles, components, find_duplicates

BOX = (8, 8, 24, 16)


def photo(seed, side=64, blobs=6):
    """Smooth blobs of colour. Two seeds are never versions of one photo."""
    colours = np.random.default_rng(seed).integers(30, 200, (blobs, blobs, 3), np.uint8)
    return Image.fromarray(colours).resize((side, side), Image.BICUBIC)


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


def photo_numbers(files, boxes=None):
    """A number for each file, which duplicates share. `boxes` has the labels of some, by file."""

    def labels(image):
        return np.array((boxes or {}).get(files[image], []), float).reshape(-1, 4)

    pairs, _ = find_duplicates(ImageFiles(files, index_images(files), labels), np.ones(len(files), bool))
    return dict(zip(files, components(len(files), pairs).tolist(), strict=True))


def frame(clip, number, pixels_a_frame=2):
    """A white square of 20 pixels moves to the right, before a scene that is the clip's own."""
    scene = Image.eval(photo(1000 + clip).resize((128, 64)), lambda value: value // 2).resize((640, 320))
    left = round(5 * number * pixels_a_frame)
    ImageDraw.Draw(scene).rectangle([left, 100, left + 99, 199], "white")
    return scene.resize((128, 64), Image.BOX)


def video(folder, name, numbers, pixels_a_frame):
    """A set of some frames of one clip, with the square labelled."""
    pictures = {name.format(number): frame(0, number, pixels_a_frame) for number in numbers}
    return write_set(
        folder, pictures, objects=[[("bolt", (number * pixels_a_frame, 20, 20, 20))] for number in numbers]
    )
