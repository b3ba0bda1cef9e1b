"""Which classes of a training set are rare. `init`, `check`, a sweep's default space and the report all ask here."""

from collections.abc import Sequence

import numpy as np

from raydet.data.records import Records

_LEAST_IMBALANCE = 10  # between the boxes of the commonest class and of a rare one
_LARGEST_SHARE = 1 / 3  # of the images


def rare_by_counts(classes: Sequence[str], boxes: Sequence[int], images: Sequence[int], all_images: int) -> list[str]:
    """The rare classes, the rarest first.

    A class is rare if it has at most a tenth of the commonest class's boxes, is in at most a third of the images, and
    has fewer boxes than the mean class. The last is what `paste_rare` goes by, so it pastes every rare class.

    Args:
        classes: The names.
        boxes: How many each class has. One with none is not rare, as nothing could show it more often.
        images: How many each class is in.
        all_images: How many there are.
    """
    present = [count for count in boxes if count]
    if not present:
        return []
    most = max(present)
    mean = np.mean(present)
    rare = {
        name: count
        for name, count, its_images in zip(classes, boxes, images, strict=True)
        if 0 < count < mean and count * _LEAST_IMBALANCE <= most and its_images / all_images <= _LARGEST_SHARE
    }
    return sorted(rare, key=rare.__getitem__)


def rare_classes(train: Records) -> list[str]:
    """As `rare_by_counts`. Images without objects do not count, so it is the same whether or not a job keeps them."""
    with_objects = len(np.unique(train.image_classes()[0]))
    boxes = train.boxes_per_class().tolist()
    return rare_by_counts(train.classes, boxes, train.images_per_class().tolist(), with_objects)


def is_long_tailed(train: Records) -> bool:
    """Whether some class is rare."""
    return bool(rare_classes(train))


def imbalance(train: Records) -> float:
    """How many times as many boxes the commonest class has as the rarest."""
    boxes = train.boxes_per_class()
    return float(boxes.max() / boxes[boxes > 0].min()) if boxes.any() else 1
