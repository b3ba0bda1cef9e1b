"""The peak memory and the seconds of what is worked out from detections, beside those of plain scoring.

`python benchmarks/scoring_memory.py [ROW...] [--images N...]` measures each side in a fresh process, on made-up data.
Both sides start from records and detections, so both include building the `Scorer`. It needs Linux.
The `regions` row scores and matches on both sides, and its plain side has no ignored regions.
"""

import argparse
import ctypes
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import common
import numpy as np

from raydet.data.records import RecordsBuilder
from raydet.data.validation import ValSet
from raydet.evaluation.audit import find_label_errors
from raydet.evaluation.intervals import ap_interval
from raydet.evaluation.scoring import Detections, Scorer

USUAL_IMAGES = {"interval": 1000, "regions": 500, "audit": 10_000}
# The classes, and the objects and detections in an image.
SCENES = {"interval": (1, 150, 150), "regions": (800, 7, 100), "audit": (3, 14, 20)}
REGION = [700, 700, 250, 250]


def scene(images, classes, objects, detections, has_regions):
    """Objects on a grid, of which the model finds nine in ten. Its other detections are anywhere, and of any class."""
    random, builder, rows = np.random.default_rng(0), RecordsBuilder([f"class {n}" for n in range(classes)]), []
    boxes = np.array([[60 * (n % 15), 60 * (n // 15), 40, 40] for n in range(objects)], float)
    for image in range(images):
        builder.add_image(f"{image}.png", 1000, 1000, "all", {})
        labels = random.integers(0, classes, objects)
        for box, label in zip(boxes.tolist(), labels.tolist(), strict=True):
            builder.add_object(box, label)
        if has_regions:
            builder.add_object(REGION, -1, True)
        hits = np.column_stack([boxes + random.normal(0, 1.5, boxes.shape), random.beta(4, 2, objects), labels])
        hits = hits[random.random(objects) < 0.9]
        count = detections - len(hits)
        places, sides = random.uniform(0, 940, (count, 2)), random.uniform(20, 60, (count, 2))
        others = np.column_stack([places, sides, random.beta(1.5, 4, count), random.integers(0, classes, count)])
        rows.append(np.column_stack([np.full(detections, image), np.vstack([hits, others])]))
    return ValSet("val", builder.build(), {}, False, {}, {}), Detections(np.vstack(rows))


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(row, images, is_plain):
    """The most megabytes above those of the data, and the seconds."""
    classes, objects, most = SCENES[row]
    val, detections = scene(images, classes, objects, most, has_regions=row == "regions" and not is_plain)
    ctypes.CDLL(None).malloc_trim(0)  # or the work would reuse, unseen, what making the data has freed
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before, start = megabytes("VmRSS"), time.perf_counter()
    scorer = Scorer(val, ["bbox"], ["f"] * classes, most=300 if most > 100 else None)
    if row == "regions":
        scorer.score(detections)
        scorer.matches(detections, "bbox")
    elif is_plain:
        scorer.score(detections)
    elif row == "interval":
        ap_interval([scorer.matches(detections, "bbox")])
    else:
        find_label_errors(val.records, detections.rows, scorer.matches(detections, "bbox"))
    return megabytes("VmHWM") - before, time.perf_counter() - start


def in_a_fresh_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(SCENES)}; by default all")
    parser.add_argument("--images", type=int, nargs="+", help="by default the row's usual number, and ten times that")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(SCENES):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    print(common.hardware())
    print("| row | images | MB of scoring | MB | ratio | seconds of scoring | seconds | ratio |")
    for row in options.rows or SCENES:
        for images in options.images or (USUAL_IMAGES[row], 10 * USUAL_IMAGES[row]):
            (plain_mb, plain_s), (mb, seconds) = (in_a_fresh_process(row, images, plain) for plain in (True, False))
            memory = f"{plain_mb:,.0f} | {mb:,.0f} | {mb / plain_mb:.2f}"
            print(
                f"| {row} | {images:,} | {memory} | {plain_s:.1f} | {seconds:.1f} | {seconds / plain_s:.2f} |",
                flush=True,
            )
