"""Finds the training images that are too like a validation image to be trained on."""

from collections.abc import Sequence

import numpy as np

from raydet.data.checks.problems import MOST_PICTURES, Problems
from raydet.data.sets import LabelledSet
from raydet.data.splits import names
from raydet.data.splits.relations import Relations
from raydet.utils.errors import some

OVERLAP = "train_val_overlap"
_MOST_LEFT_OUT = 1 / 5  # of the training images


def too_like_validation(
    train: Sequence[LabelledSet],
    held: Sequence[LabelledSet],
    val: Sequence[LabelledSet],
    relations: Relations,
    problems: Problems,
) -> np.ndarray:
    """For each image: the scored one for which it is left out of training, or -1.

    `held` are the held-out parts of training sets, and `val` the user's own validation sets.
    """
    is_training = relations.marked(item.records for item in train)
    # What the starting weights have seen is left out of the score instead, so it costs no training image.
    is_val, is_held = (relations.marked(item.records for item in sets) & ~relations.was_trained for sets in (val, held))
    of_val = np.where(is_training, relations.duplicates_among(is_val, is_training), -1)
    of_held = np.where(is_training & (of_val < 0), _next_to(is_held, relations), -1)
    message = "{n} training [image is|images are] next to held-out ones, or like them, and [is|are] left out"
    _report("next_to_holdout", message, of_held, train, relations, problems)
    if (of_val >= 0).sum() > _MOST_LEFT_OUT * is_training.sum():
        message = _refusal(int(is_training.sum()), has_holdout=any(item.entry.holdout for item in held))
        _report(OVERLAP, message, of_val, train, relations, problems, fatal=True)
        return of_held
    message = "{n} training [image is a duplicate|images are duplicates] of validation images, and [is|are] left out"
    _report(OVERLAP, message, of_val, train, relations, problems)
    return np.maximum(of_val, of_held)  # type: ignore[no-any-return]


def _next_to(is_held: np.ndarray, relations: Relations) -> np.ndarray:
    """For each image: a held-out one that it is a copy of, or in whose gap it lies, or -1."""
    near = relations.neighbours_among(is_held)
    return np.where((near >= 0) & ~relations.was_trained, near, relations.copies_among(is_held))


def _refusal(training_images: int, has_holdout: bool) -> str:
    instead = "" if has_holdout else " and set `holdout: 0.2` on this set"
    return (
        f"{{n}} of the {training_images:,} training images [is a duplicate|are duplicates] of images in data.val, "
        "which is too many to leave out\n"
        f"To score on new images, remove data.val{instead}.\n"
        "To score on training images, name the training set itself in data.val.\n"
        "If they are different photos, set data.near_duplicates: ignore."
    )


def _report(
    kind: str,
    message: str,
    found: np.ndarray,
    train: Sequence[LabelledSet],
    relations: Relations,
    problems: Problems,
    fatal: bool = False,
) -> None:
    pairs = [(image, int(found[image])) for image in np.flatnonzero(found >= 0).tolist()]
    if pairs:
        files = relations.photos.files
        cases = [f"{names.shown_name(files[one])} like {names.shown_name(files[other])}" for one, other in pairs]
        owners = dict.fromkeys(item.name for item in train if (found[relations.of_set(item.records)] >= 0).any())
        pictures = [relations.shown([trained], [scored]) for trained, scored in pairs[:MOST_PICTURES]]
        problems.add(kind, some(owners), message, cases, fatal, pictures)
