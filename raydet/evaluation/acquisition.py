"""Active learning: which unlabelled images are most worth a person's time. `benchmarks/labelling.py` measures it."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

RANDOM_EVERY = 5  # one place in so many goes to a random image, which may show what the model overlooks


def priority(scores: np.ndarray, labels: np.ndarray, images_per_class: Sequence[int]) -> float:
    """How unsure the model is about one image, with more weight on the classes that it has seen least.

    Only the least certain detection of each class counts, so an image does not come first just for being crowded.

    Args:
        scores: Those of the image's detections, from 0 to 1.
        labels: Their classes.
        images_per_class: How many training images each class has.
    """
    uncertainty = np.zeros(len(images_per_class))
    np.maximum.at(uncertainty, labels.astype(int), 4 * scores * (1 - scores))
    return float((uncertainty / np.sqrt(1 + np.asarray(images_per_class))).sum())


def ranking(priorities: np.ndarray, seed: int) -> Iterator[int]:
    """Each image once, the highest priority first. Any first part of the order has the same share of random ones."""
    shuffled = np.random.default_rng(seed).permutation(len(priorities))
    # Ties are broken by another shuffle, or a model that detects nothing would choose by file name.
    ties = np.random.default_rng([seed, 1]).random(len(priorities))
    by_priority = iter(np.lexsort((ties, -priorities)))
    at_random = iter(shuffled)
    is_placed = np.zeros(len(priorities), bool)
    for place in count(1):
        waiting = at_random if place % RANDOM_EVERY == 0 else by_priority
        image = next((image for image in waiting if not is_placed[image]), None)
        if image is None:
            return
        is_placed[image] = True
        yield int(image)
