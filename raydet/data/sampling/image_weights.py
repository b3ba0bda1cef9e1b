"""How often each training image is drawn: repeat factors for rare classes, and balance between sources."""

from typing import Any

import numpy as np

from raydet.data.labels import boxes_by_source
from raydet.data.records import Records
from raydet.job.schema import Balance, RepeatBy, Sampling
from raydet.utils.errors import InputError, some

# A pass is held in memory as indices.
MAX_PASS_LENGTH = 200_000_000


def repeat_factors(records: Records, threshold: float, repeat_by: RepeatBy = "images") -> np.ndarray:
    """For each image, the largest of its classes' `max(1, sqrt(threshold / frequency))`."""
    factors = np.ones(len(records))
    if threshold:
        images, labels = records.image_classes()
        np.maximum.at(factors, images, np.sqrt(threshold / class_frequencies(records, repeat_by)[labels]))
    return factors


def class_frequencies(records: Records, repeat_by: RepeatBy = "images") -> np.ndarray:
    """Each class's share of the images, as in LVIS.

    By `instances`, the geometric mean of that and its share of the boxes (Yaman et al., arXiv 2305.08069).
    """
    images, labels = records.image_classes()
    # A class's share is among the images that could have it labelled.
    unlabelled = records.unlabelled()
    unlabelled[images, labels] = False
    of_images = np.bincount(labels, minlength=len(records.classes)) / np.maximum(len(records) - unlabelled.sum(0), 1)
    if repeat_by == "images":
        return of_images
    boxes = records.boxes_per_class(with_crowds=True)
    return np.sqrt(of_images * boxes / max(boxes.sum(), 1))


def balance_weights(records: Records, balance: Balance) -> np.ndarray:
    source = records.images.source
    counts = np.bincount(source, minlength=len(records.sources))
    if isinstance(balance, dict):
        if set(balance) != set(records.sources):
            raise InputError(
                f"sampling.balance has shares for {some(balance, 20)}, but the sources are "
                f"{some(records.sources, 20)}. Give each source a share."
            )
        weights = np.array([balance[name] for name in records.sources])[source] / counts[source]
    elif balance == "equal":
        weights = 1 / counts[source]
    elif balance and np.count_nonzero(counts) > 1:
        weights = 1 - counts[source] / len(records)
    else:
        weights = np.ones(len(records))
    return weights / weights.min()


def image_weights(records: Records, sampling: Sampling, factors: np.ndarray | None = None) -> np.ndarray:
    """How many times each image appears in a pass, on average; the least frequent one appears once.

    That is then multiplied by `factors`, a project's own. An image whose factor is 0 counts for nothing.
    """
    if factors is not None:
        drawn, weights = np.flatnonzero(factors), np.zeros(len(records))
        weights[drawn] = image_weights(records.take(drawn), sampling) * factors[drawn]
        return weights
    weights = repeat_factors(records, sampling.repeat_threshold or 0, sampling.repeat_by)
    if sampling.balance:
        weights = weights * balance_weights(records, sampling.balance)
        weights /= weights.min()
    if weights.sum() > MAX_PASS_LENGTH:
        raise InputError(f"sampling repeats some images {weights.max():,.0f} times an epoch. Use less extreme shares.")
    return weights.round(9)  # 9.999999999999998 is ten appearances


def suggest_threshold(records: Records) -> float:
    """The median class's share of the images, which lifts the rarer half; 0 if no class is far below it."""
    shares = records.images_per_class() / max(len(records), 1)
    shares = shares[shares > 0]
    return float(f"{np.median(shares):.2g}") if len(shares) and np.median(shares) > 2 * shares.min() else 0.0


def summarise(records: Records, weights: np.ndarray) -> dict[str, Any]:
    """By class and by source: the share of images before sampling, and among those drawn."""
    drawn = weights / weights.sum()

    def table(names: tuple[str, ...], images: np.ndarray, groups: np.ndarray) -> dict[str, dict[str, Any]]:
        counts, shares = np.bincount(groups, minlength=len(names)), np.bincount(groups, drawn[images], len(names))
        return {
            name: {"images": int(count), "share": float(count / len(records)), "sampled_share": float(share)}
            for name, count, share in zip(names, counts, shares, strict=True)
        }

    boxes = dict(zip(records.classes, records.boxes_per_class().tolist(), strict=True))
    return {
        "images": len(records),
        "boxes": sum(boxes.values()),
        "classes": boxes,
        "class_images": table(records.classes, *records.image_classes()),
        "boxes_by_source": boxes_by_source(records) if len(records.sources) > 1 else {},
        "sources": table(records.sources, np.arange(len(records)), records.images.source),
    }
