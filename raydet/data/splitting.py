"""Keeps the versions of a photo on one side: in training, or in validation."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.sets import LabelledSet
from raydet.utils import paths
from raydet.utils.errors import InputError, some

Twins = Mapping[str, int]  # a number for each file, which the versions of a photo share
MOST_LEFT_OUT = 1 / 5  # of the training images


def short_names(files: Sequence[str]) -> list[str]:
    """Each file's name, with as many of its folders as tell the files apart. They survive a move of the set."""
    depth, distinct = 1, len(set(map(paths.address, files)))
    while len(set(names := [_path_end(file, depth) for file in files])) < distinct:
        depth += 1
    return names


def are_listed(files: Sequence[str], names: Iterable[str]) -> np.ndarray:
    """For each file, whether `names`, which came from `short_names`, has it."""
    listed = set(names)
    depth = max((name.count("/") + 1 for name in listed), default=1)
    return np.array([_path_end(file, depth) in listed for file in files], bool)


def _path_end(file: str, depth: int) -> str:
    return "/".join(paths.address(file).split("/")[-depth:])


def held_out_by_name(files: Sequence[str], share: float) -> np.ndarray:
    """For each file. A hash of its name decides, so no seed or order matters."""
    order = np.argsort([_name_hash(file) for file in files], kind="stable")
    is_held = np.zeros(len(files), bool)
    is_held[order[: min(max(round(share * len(files)), 1), len(files) - 1)]] = True
    return is_held


def held_out_before(files: Sequence[str], share: float, names: Iterable[str] | None) -> np.ndarray:
    """For each file, by a run's stored list. A run that stored none went by the names alone."""
    return held_out_by_name(files, share) if names is None else are_listed(files, names)


def _name_hash(file: str) -> str:
    return hashlib.sha256(paths.name(file).encode(errors="replace")).hexdigest()


def hold_out(files: Sequence[str], share: float, twins: Twins, sides: dict[int, bool]) -> np.ndarray:
    """For each file, whether it is held out. An image without a twin goes by its name, and twins go together.

    `sides` says of the photos that earlier sets were split by whether they are held out, and gains those of this set.
    """
    is_held = held_out_by_name(files, share)
    wanted, by_photo = int(is_held.sum()), defaultdict(list)
    for index, file in enumerate(files):
        by_photo[twins[file]].append(index)
    undecided = []
    for photo, versions in by_photo.items():
        if photo in sides:
            is_held[versions] = sides[photo]
        elif len(versions) > 1:
            is_held[versions] = False
            undecided.append(versions)
    undecided.sort(key=lambda versions: min(_name_hash(files[index]) for index in versions))
    count = int(is_held.sum())
    for versions in undecided:
        comes_nearer = count + len(versions) / 2 <= wanted
        if (comes_nearer or not count) and count + len(versions) < len(files):
            is_held[versions] = True
            count += len(versions)
    sides.update({photo: bool(is_held[versions[0]]) for photo, versions in by_photo.items()})
    return is_held


def deal_folds(files: Sequence[str], folds: int, twins: Twins) -> np.ndarray:
    """For each file, its fold from 1. The versions of a photo go together, each photo to the smallest fold so far."""
    by_photo = defaultdict(list)
    for index, file in enumerate(files):
        by_photo[twins[file]].append(index)
    if len(by_photo) < folds:
        raise InputError(f"The training set has {len(by_photo)} different photos, too few for {folds} folds.")
    fold_of, sizes = np.zeros(len(files), int), [0] * folds
    for versions in sorted(by_photo.values(), key=lambda versions: min(_name_hash(files[index]) for index in versions)):
        smallest = sizes.index(min(sizes))
        fold_of[versions] = smallest + 1
        sizes[smallest] += len(versions)
    return fold_of


def require_two_sides(item: LabelledSet, is_held: np.ndarray) -> None:
    """Refuses a holdout that leaves nothing to train on or nothing to validate on."""
    if len(is_held) < 2:
        raise InputError(f"{item.origin} has one image, so none can be held out. Remove `holdout`.")
    if is_held.all() or not is_held.any():
        raise InputError(
            f"{item.origin} cannot be split in two, as its images are versions of one photo. "
            "Remove `holdout`, or add other photos."
        )


def is_same_set(one: LabelledSet, other: LabelledSet) -> bool:
    """Whether their files state the same boxes on the same images."""
    ours, theirs = one.annotations.records, other.annotations.records
    return np.array_equal(ours.objects.box, theirs.objects.box) and ours.files() == theirs.files()


def twins_in_training(
    train: Sequence[LabelledSet], val: Sequence[LabelledSet], twins: Twins
) -> dict[str, dict[str, str]]:
    """By training set and file: the validation image that it is a version of.

    A set that is named on both sides is meant to be scored on training images.
    """
    unseen = [item for item in val if item.entry.holdout or not any(is_same_set(item, other) for other in train)]
    validated = {twins[file]: file for item in unseen for file in item.records.files()}
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for item in train:
        found[item.name] |= {file: validated[twins[file]] for file in item.records.files() if twins[file] in validated}
    return {name: pairs for name, pairs in found.items() if pairs}


def report_twins(
    found: Mapping[str, Mapping[str, str]], training_images: int, has_begun: bool, problems: Problems
) -> bool:
    """Returns whether training can go on without them. A run that `has_begun` goes on while any image is left."""
    pairs = [
        f"{paths.name(file)} like {paths.name(twin)}" for by_file in found.values() for file, twin in by_file.items()
    ]
    is_refused = len(pairs) == training_images or (len(pairs) > MOST_LEFT_OUT * training_images and not has_begun)
    if is_refused:
        message = (
            f"{{n}} of the {training_images:,} training images [is a version|are versions] of validation images, "
            "which is over a fifth, so the scores would not tell how the model does on new photos. Remove data.val and "
            "set `holdout: 0.2` on the training set; or validate on other photos; or, to score on training images, "
            "name the training set itself in data.val"
        )
    else:
        message = "{n} training [image is a version|images are versions] of validation images, and [is|are] left out"
    problems.add("train_val_overlap", some(found), message, pairs, fatal=is_refused)
    return not is_refused


def count_trained_on(val_files: Iterable[str], train_files: Iterable[str], twins: Twins) -> int:
    """How many of the validation images have a version in training."""
    versions = Counter(twins[file] for file in val_files)
    return sum(versions[photo] for photo in {twins[file] for file in train_files})
