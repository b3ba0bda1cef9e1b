"""The time of a 95% interval, for 5,000 made-up images with 80 classes and 100 detections each.

With --coverage, also how often the interval of a set of hundreds of images holds the AP of a far larger one.
"""

import argparse
import time

import common
import numpy as np

from raydet.evaluation.intervals import ap_interval
from tests.support.scored import of_images, random_scene, scored

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--coverage", action="store_true")
options = parser.parse_args()
random = np.random.default_rng(0)
val, rows = random_scene(random, 5000, np.full(80, 1 / 80), np.full(80, 0.8))
image = np.repeat(np.arange(5000), 100 - np.bincount(rows[:, 0].astype(int), minlength=5000))
boxes, labels = random.uniform(20, 240, (len(image), 4)), random.integers(0, 80, len(image))
rows = np.vstack([rows, np.column_stack([image, boxes, random.beta(1, 9, len(image)), labels])])
start = time.perf_counter()
matches = scored(val, rows[np.argsort(rows[:, 0], kind="stable")]).matches
matched = time.perf_counter()
print(common.hardware())
print(ap_interval([matches]))
print(f"{len(rows):,} detections: {matched - start:.1f} s to match, {time.perf_counter() - matched:.1f} s to resample")

if options.coverage:  # on larger sets than the tests have time for
    val, rows = random_scene(random, 60_000, np.full(20, 1 / 20), np.linspace(0.95, 0.6, 20))
    matches = scored(val, rows).matches
    true_ap = matches.class_ap(np.ones((1, matches.images))).mean()
    for images in (400, 1500):
        drawn = (np.sort(random.choice(matches.images, images, replace=False)) for _ in range(200))
        intervals = [ap_interval([of_images(matches, chosen)]) for chosen in drawn]
        print(f"{images:,} images: {np.mean([item.low <= true_ap <= item.high for item in intervals]):.1%} hold the AP")
