"""Says where a validation or test set differs widely from the training set. Often its labels are at fault."""

import numpy as np
import scipy  # `scipy.stats` then loads at its first use, which spares each worker a tenth of its start

from raydet.data.checks.problems import SHIFTS, Problems
from raydet.data.records import Records

_BY_CHANCE = 0.001  # a difference must be less likely than this, and also as large as those below
_EMPTY_SHARE = 0.15
_CLASS_RATIO, _CLASS_SHARE = 3, 0.1
_SIZE_RATIO = 1.8


def report_shifts(train: Records, other: Records, origin: str, problems: Problems) -> None:
    """Both are in one label space. A set of one of the training sources is compared with that source."""
    known = [number for number, source in enumerate(train.sources) if source in other.sources]
    if known:
        train = train.take(np.flatnonzero(np.isin(train.images.source, known)))
    for kind, find in zip(SHIFTS, (_empty_images, _classes, _sizes), strict=True):
        if found := find(train, other):
            problems.add_text(kind, origin, *found)


def _is_unlikely(count: int, total: int, count_in_training: int, total_in_training: int) -> bool:
    table = [[count, total - count], [count_in_training, total_in_training - count_in_training]]
    return bool(scipy.stats.fisher_exact(table).pvalue < _BY_CHANCE)


def _empty_images(train: Records, other: Records) -> tuple[str, list[str]] | None:
    is_empty, in_training = (np.bincount(part.objects.image, minlength=len(part)) == 0 for part in (other, train))
    counts = int(is_empty.sum()), len(other), int(in_training.sum()), len(train)
    if abs(is_empty.mean() - in_training.mean()) < _EMPTY_SHARE or not _is_unlikely(*counts):
        return None
    has_more = is_empty.mean() > in_training.mean()
    suspect, is_suspect = (other, is_empty) if has_more else (train, in_training)
    effect = "right detections there count as false alarms" if has_more else "training takes objects for background"
    text = (
        f"{counts[0]:,} of its {counts[1]:,} images ({is_empty.mean():.0%}) have no labels, against "
        f"{in_training.mean():.0%} in training. If labels were lost, {effect}. Look at these"
    )
    return text, [suspect.file(index).rpartition("/")[2] for index in np.flatnonzero(is_suspect).tolist()]


def _classes(train: Records, other: Records) -> tuple[str, list[str]] | None:
    """By the share of images that have each class, among those that have objects and could have it labelled."""

    def counts(records: Records) -> tuple[np.ndarray, np.ndarray]:
        could_have = records.has_objects().sum() - records.unlabelled()[records.has_objects()].sum(0)
        return records.images_per_class(), np.maximum(could_have, records.images_per_class())

    (here, of_here), (trained, of_trained) = counts(other), counts(train)
    share, in_training = here / np.maximum(of_here, 1), trained / np.maximum(of_trained, 1)
    low, high = np.minimum(share, in_training), np.maximum(share, in_training)
    cases = [
        f"{train.classes[label]} is in {share[label]:.0%} of them and in {in_training[label]:.0%} of training's"
        for label in np.flatnonzero((high >= _CLASS_RATIO * low) & (high - low >= _CLASS_SHARE)).tolist()
        if _is_unlikely(here[label], of_here[label], trained[label], of_trained[label])
    ]
    return (
        ("its images have other classes than training's. Check that both were labelled alike", cases) if cases else None
    )


def _sizes(train: Records, other: Records) -> tuple[str, list[str]] | None:
    """By each image's typical object, as a share of the image, since images are resized."""

    def sides(records: Records) -> np.ndarray:
        objects, areas = records.objects, records.images.size.prod(1, dtype=float)
        counted = objects.is_single() & (areas[objects.image] > 0)
        images = objects.image[counted]
        logs = np.log(objects.box[counted, 2:].prod(1) / areas[images]) / 2
        return np.exp(np.bincount(images, logs)[np.unique(images)] / np.bincount(images)[np.unique(images)])  # type: ignore[no-any-return]

    here, trained = sides(other), sides(train)
    if not (len(here) and len(trained)):
        return None
    ratio = np.median(here) / np.median(trained)
    if max(ratio, 1 / ratio) < _SIZE_RATIO or scipy.stats.mannwhitneyu(here, trained).pvalue >= _BY_CHANCE:
        return None
    case = f"typically {np.median(here):.1%} of an image's side, against {np.median(trained):.1%}"
    return "its objects have another size than training's. Check the boxes' units and the images' scale", [case]
