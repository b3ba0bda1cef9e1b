"""Whether a dataset has rare classes."""

from raydet.data.records import Records

_LEAST_IMBALANCE = 10  # between the boxes of the commonest and of the rarest class


def imbalance(train: Records) -> float:
    """How many times as many boxes the commonest class has as the rarest."""
    boxes = train.boxes_per_class()
    return float(boxes.max() / boxes[boxes > 0].min()) if boxes.any() else 1


def is_long_tailed(train: Records) -> bool:
    """Whether some class has far fewer boxes than another, and is in at most a third of the images."""
    images = train.images_per_class()
    return imbalance(train) >= _LEAST_IMBALANCE and bool(images[images > 0].min() <= len(train) / 3)
