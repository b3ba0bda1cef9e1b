"""The twin finder: `python benchmarks/twins.py accuracy | search`.

accuracy  plants copies among BCCD, chess and circuits, and draws the pairs that it joins into --out
search    times the search for candidates on made-up hashes of 100,000 and of a million images
"""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from common import DATA, hardware
from PIL import Image, ImageEnhance, ImageOps

from raydet.data.twins.candidates import candidate_pairs
from raydet.data.twins.groups import find_twins
from raydet.data.twins.hashes import ENTRY
from raydet.reporting.drawing import sheet

SETS = {"BCCD": "bccd/JPEGImages/*.jpg", "chess": "chess/*/*.jpg", "circuits": "circuits/images/*.jpg"}
COPIES = {
    "JPEG again": lambda picture, rng: picture,
    "resized": lambda picture, rng: picture.resize((np.array(picture.size) * rng.uniform(0.4, 0.9, 2)).astype(int)),
    "brighter": lambda picture, rng: ImageEnhance.Brightness(picture).enhance(rng.uniform(1.1, 1.3)),
    "flipped": lambda picture, rng: (ImageOps.mirror if rng.random() < 0.5 else ImageOps.flip)(picture),
}


def accuracy(scratch, out):
    print("| set | images |", " | ".join(COPIES), "| groups among the set's own images |")
    for name, pattern in SETS.items():
        rng, files, planted = np.random.default_rng(0), sorted(map(str, DATA.glob(pattern))), {}
        for kind, change in COPIES.items():
            for number, file in enumerate(rng.choice(files, min(100, len(files)), replace=False)):
                copy = f"{scratch}/{name}-{kind}-{number}.jpg"
                change(Image.open(file).convert("RGB"), rng).save(copy, quality=int(rng.integers(50, 96)))
                planted[copy] = kind, file
        twins, found, by_photo = find_twins([*files, *planted]), defaultdict(list), defaultdict(list)
        for copy, (kind, file) in planted.items():
            found[kind].append(twins[copy] == twins[file])
        for file in files:
            by_photo[twins[file]].append(file)
        joined = [group for group in by_photo.values() if len(group) > 1]
        print(f"| {name} | {len(files):,} |", *(f"{np.mean(found[kind]):.0%} |" for kind in COPIES), len(joined), "|")
        if joined:
            out.mkdir(parents=True, exist_ok=True)
            pairs = [Image.open(file).resize((160, 110)) for group in joined for file in (group[0], group[-1])]
            sheet(pairs, columns=12).save(out / f"{name}.png")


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
options = parser.parse_args()
print(hardware())
with tempfile.TemporaryDirectory() as scratch:
    os.environ["RAYDET_CACHE"] = f"{scratch}/cache"
    if options.what == "accuracy":
        accuracy(scratch, options.out)
    else:
        search()
