"""The near-duplicate finder: `python benchmarks/twins.py accuracy | search`.

accuracy  plants copies among real sets and made-up fixed cameras, and draws the pairs that it joins into --out
search    times the search for candidates on made-up hashes of 100,000 and of a million images
"""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from common import DATA, hardware
from PIL import Image, ImageEnhance, ImageOps

from raydet.data import readers
from raydet.data.images.hashes import ENTRY
from raydet.data.splits.alignment import moved
from raydet.data.splits.candidates import candidate_pairs
from raydet.job.schema import Dataset
from raydet.reporting.drawing import sheet
from tests.support import fixed_cameras
from tests.support.drawn import photo_numbers

SETS = {
    "BCCD": [{"path": "bccd", "split": split} for split in ("train", "val", "test")],
    "chess": [{"path": f"chess/{split}/_annotations.coco.json"} for split in ("valid", "test")],
    "drone": [{"path": f"drone/{split}"} for split in ("train", "val")],
    "aquarium": [{"path": "aquarium/data.yaml", "split": split} for split in ("train", "val")],
    "circuits": [{"path": f"circuits/{split}.json"} for split in ("train", "val")],
}
NAMESAKES = 6  # so many different photos are given one name, as where each class's photos were 1.jpg, 2.jpg


COPIES = {
    "JPEG again": lambda picture, rng: picture,
    "resized": lambda picture, rng: picture.resize((np.array(picture.size) * rng.uniform(0.4, 0.9, 2)).astype(int)),
    "brighter": lambda picture, rng: ImageEnhance.Brightness(picture).enhance(rng.uniform(1.1, 1.3)),
    "flipped": lambda picture, rng: (ImageOps.mirror if rng.random() < 0.5 else ImageOps.flip)(picture),
}
VERSIONS = {"rotated": (45, 1, False), "cropped": (0, 0.7, False), "all at once": (45, 0.7, True)}


def version(picture, boxes, rng, most_degrees, least_kept, is_mirrored_and_brighter):
    """As Roboflow makes one, with its labels."""
    size = np.array(picture.size)
    kept = rng.uniform(least_kept, max(least_kept, 0.95), 2)
    crop = np.vstack([np.column_stack([np.diag(1 / kept), -rng.uniform(0, 1 - kept) * size / kept]), [0, 0, 1]])
    matrix = cv2.getRotationMatrix2D((size / 2).tolist(), rng.uniform(-most_degrees, most_degrees), 1)
    if is_mirrored_and_brighter:
        picture, boxes = COPIES["brighter"](ImageOps.mirror(picture), rng), boxes.copy()
        boxes[:, 0] = size[0] - boxes[:, 0] - boxes[:, 2]
    pixels = cv2.warpAffine(cv2.warpAffine(np.asarray(picture), crop[:2], picture.size), matrix, picture.size)
    corners = boxes[:, None, :2] + boxes[:, None, 2:] * [[0, 0], [1, 0], [1, 1], [0, 1]]
    corners = moved(matrix @ crop, corners).clip(0, size)
    boxes = np.hstack([corners.min(1), np.ptp(corners, axis=1)])
    return Image.fromarray(pixels), boxes[boxes[:, 2:].all(1)]


def labelled_files(scratch):
    """By set: each image's boxes, by its file."""
    for name, entries in SETS.items():
        sets = [readers.read(Dataset(**entry | {"path": str(DATA / entry["path"])}), name).records for entry in entries]
        yield name, {own.file(image): own.objects.box[own.rows(image)] for own in sets for image in range(len(own))}
    for name, draw in fixed_cameras.KINDS.items():
        boxes = {}
        for number, (picture, box) in enumerate(draw(30)):
            picture.save(file := f"{scratch}/{name}-{number}.jpg", quality=90)
            boxes[file] = np.array([box], float)
        yield name, boxes


def joined_in(boxes):
    by_photo = defaultdict(list)
    for file, number in photo_numbers(list(boxes), boxes).items():
        by_photo[number].append(file)
    return [group for group in by_photo.values() if len(group) > 1]


def accuracy(scratch, out, count):
    """A copy has another name and has lost its labels. A version has its photo's name, and its labels."""
    kinds = [*COPIES, *VERSIONS]
    print("| set | images |", " | ".join(kinds), "| groups among its own images | and if six share each name |")
    for name, own_boxes in labelled_files(scratch):
        rng, boxes, planted = np.random.default_rng(0), {}, {}
        for number, file in enumerate(rng.permutation(list(own_boxes))):
            os.symlink(file, link := f"{scratch}/{name}{number // NAMESAKES}_jpg.rf.{number}.jpg")
            boxes[link] = own_boxes[file]
        joined, joined_namesakes, originals = joined_in(own_boxes), joined_in(boxes), list(boxes)
        for number in range(count * len(kinds)):
            kind, file = kinds[number % len(kinds)], originals[number % len(originals)]
            picture = Image.open(file).convert("RGB")
            if kind in VERSIONS:
                copy = f"{file[:-4]}v{number}.jpg"
                picture, boxes[copy] = version(picture, boxes[file], rng, *VERSIONS[kind])
            else:
                copy = f"{scratch}/{name}-copy-{number}.jpg"
                picture, boxes[copy] = COPIES[kind](picture, rng), np.empty((0, 4))
            picture.save(copy, quality=int(rng.integers(50, 96)))
            planted[copy] = kind, file
        twins, found = photo_numbers(list(boxes), boxes), defaultdict(list)
        for copy, (kind, file) in planted.items():
            found[kind].append(twins[copy] == twins[file])
        shares = " | ".join(f"{np.mean(found[kind]):.0%}" for kind in kinds)
        print(f"| {name} | {len(originals):,} | {shares} | {len(joined)} | {len(joined_namesakes)} |")
        if joined_namesakes:
            out.mkdir(parents=True, exist_ok=True)
            ends = [file for group in joined_namesakes for file in (group[0], group[-1])]
            sheet([Image.open(file).resize((160, 110)) for file in ends], columns=12).save(out / f"{name}.png")


def made_up_index(count, is_fixed_camera):
    """One image in a hundred is a copy of its neighbour, with a few bits changed."""
    rng, index = np.random.default_rng(0), np.zeros(count, ENTRY)
    index["hashes"] = rng.integers(0, 256, index["hashes"].shape, np.uint8)
    index["sketch"] = rng.integers(0, 256, index["sketch"].shape, np.uint8)
    if is_fixed_camera:  # one scene, with one object somewhere in it
        index["hashes"], index["sketch"] = index["hashes"][0], index["sketch"][0] // 2
        for _ in range(3):
            index["sketch"][np.arange(count), *rng.integers(0, 12, (2, count))] += rng.integers(5, 40, count, np.uint8)
    index[1::100] = index[::100]
    index["hashes"][1::100, :, :, :6] ^= 1
    return index


def search():
    for count in (100_000, 1_000_000):
        for kind in ("varied photos", "one fixed camera"):
            index, start = made_up_index(count, kind != "varied photos"), time.perf_counter()
            pairs = candidate_pairs(index)
            found = len(np.unique(pairs[(pairs[:, 0] % 100 == 0) & (pairs[:, 1] == pairs[:, 0] + 1), 0])) / (
                count / 100
            )
            print(
                f"{count:,} of {kind}: {time.perf_counter() - start:.1f} s, {len(pairs):,} pairs, {found:.1%} of copies"
            )


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("what", choices=["accuracy", "search"])
parser.add_argument("--out", type=Path, default=Path("runs/twins"))
parser.add_argument("--count", type=int, default=40, help="of each kind of copy, in each set")
options = parser.parse_args()
print(hardware())
with tempfile.TemporaryDirectory() as scratch:
    os.environ["RAYDET_CACHE"] = f"{scratch}/cache"
    if options.what == "accuracy":
        accuracy(scratch, options.out, options.count)
    else:
        search()
