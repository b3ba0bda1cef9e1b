"""What the weights know of the images that they are scored on. An image that they have seen leaves the score."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from raydet.data.checks.problems import MOST_PICTURES, Problems
from raydet.data.records import Records
from raydet.data.splits import names, stretches
from raydet.data.splits.relations import Relations
from raydet.data.splits.seen import VALIDATED
from raydet.utils.errors import counted

SEEN = "seen_by_the_weights"
MAY_BE_SEEN = "may_be_seen"
_ENOUGH_IMAGES = 10
_STRETCHES = 10  # that an interval resamples, where a set is one video or one scene
_SHOWN_OF_A_GROUP = 2  # from each side
_CAUSE_AND_FIX = {
    "val": (
        "the weights were trained on {n} of these {all} validation images, or on duplicates of them",
        "Name other images in data.val, or use weights that have not seen these.\n"
        "To score on training images, name the same set in data.train and data.val.",
    ),
    "test": (
        "{n} of these {all} images in data.test [is a duplicate|are duplicates] of training or validation images",
        "Name other images in data.test, or remove it.",
    ),
    "fold": (
        "the starting weights were trained on {n} of this fold's {all} images, and would miss errors in their labels",
        "Set model.weights to weights that have not seen these images, or remove it.",
    ),
}


def are_too_few(left: int, whole: int) -> bool:
    """Whether so many of a set's images cannot stand for it."""
    return left < min(_ENOUGH_IMAGES, whole / 2) or not left


def _no_images() -> np.ndarray:
    return np.zeros(0, bool)


@dataclass(frozen=True)
class Leakage:
    """Each array has a value for each image of one scored set. Without a look at the images they are empty."""

    group: np.ndarray = field(default_factory=_no_images)  # a number that related images share
    was_trained: np.ndarray = field(default_factory=_no_images)  # it, or a duplicate of it
    was_validated: np.ndarray = field(default_factory=_no_images)  # likewise, for a test set: by this run or an earlier
    is_shared: np.ndarray = field(default_factory=_no_images)  # it is new, and others of its group were trained on
    is_in_validation: np.ndarray = field(default_factory=_no_images)  # as `was_validated`, by this very run
    left_out: int = 0  # how many more images the set has, which are not scored

    def without(self, is_left_out: np.ndarray) -> Self:
        """Of the set less those images."""
        arrays = {name: value[~is_left_out] for name, value in vars(self).items() if name != "left_out"}
        return type(self)(**arrays, left_out=self.left_out + int(is_left_out.sum()))


@dataclass(frozen=True)
class LeakCheck:
    """Knows, for each image of `relations`, whether the weights train on it and whether the run validates on it."""

    relations: Relations
    is_trained: np.ndarray
    is_validated: np.ndarray

    def leakage(self, records: Records, is_test: bool = False, is_held_out: bool = False) -> Leakage:
        """Held-out frames are kept from training by their gap, so only their copies count."""
        relations, images = self.relations, self.relations.of_set(records)
        was_trained = self._duplicates(records, self.is_trained, is_held_out) >= 0
        is_in_validation = self._duplicates(records, self.is_validated & is_test) >= 0
        was_validated = is_in_validation | (relations.copies_among(relations.used(VALIDATED) & is_test)[images] >= 0)
        is_shared = relations.related_to_training(self.is_trained)
        group, origins = relations.group[images], [relations.origins[image] for image in images.tolist()]
        if len({(origin.series, origin.can_be_cut) for origin in origins}) == 1 and origins[0].can_be_cut:
            group = stretches.cut(origins, _STRETCHES)
        return Leakage(
            group, was_trained, was_validated & ~was_trained, is_shared[images] & ~was_trained, is_in_validation
        )

    def _duplicates(self, records: Records, is_marked: np.ndarray, is_held_out: bool = False) -> np.ndarray:
        is_asked = self.relations.marked([] if is_held_out else [records])
        return self.relations.duplicates_among(is_marked, is_asked)[self.relations.of_set(records)]  # type: ignore[no-any-return]

    def report_seen(
        self, name: str, records: Records, is_seen: np.ndarray, role: str, may_refuse: bool, problems: Problems
    ) -> None:
        """Says which images leave the score. It is an error if too few are left. `role` is val, test or fold."""
        if not is_seen.any():
            return
        cause, fix = _CAUSE_AND_FIX[role]
        left = int((~is_seen).sum())
        is_refused = may_refuse and are_too_few(left, len(records))
        ending = "[It is|They are] left out of the score"
        if is_refused:
            ending = f"That leaves {counted(left, 'image')}, too few for a score\n{fix}"
        images = self.relations.of_set(records)[is_seen].tolist()
        others = self._duplicates(records, self.is_trained | (self.is_validated & (role == "test")))[is_seen].tolist()
        pictures = []
        for image, other in zip(images[:MOST_PICTURES], others, strict=False):
            earlier = [] if other in (-1, image) else [other]
            pictures.append(self.relations.shown(earlier, [image], role="seen by the weights"))
        message = f"{cause.replace('{all}', f'{len(records):,}')}. {ending}"
        problems.add(SEEN, name, message, self._names(images), is_refused, pictures)

    def report_shared(self, name: str, records: Records, leakage: Leakage, problems: Problems) -> None:
        """Shows the groups that are on both sides, and names the images of which that cannot be told."""
        group, images = self.relations.group, self.relations.of_set(records)[leakage.is_shared]
        pictures = []
        for number in list(dict.fromkeys(group[images].tolist()))[:MOST_PICTURES]:
            scored, trained = images[group[images] == number], np.flatnonzero(self.is_trained & (group == number))
            pictures.append(self.relations.shown(trained[:_SHOWN_OF_A_GROUP], scored[:_SHOWN_OF_A_GROUP]))
        whole = counted(len(records), "image")
        message = f"{{n}} of its {whole} [is|are] from videos, scenes or groups that training has too"
        if len(images) < len(records):
            message += ". AP is also given without [it|them]"
        problems.add("shared_groups", name, message, self._names(images.tolist()), pictures=pictures)
        every_image = self.relations.of_set(records)
        unsure = every_image[self.relations.is_namesake_of_the_gone[every_image] & ~leakage.was_trained]
        message = (
            "{n} [image has|images have] the Roboflow name of a training image that is not available to compare\n"
            "If [it is a near-duplicate|they are near-duplicates], the score is too high"
        )
        problems.add(MAY_BE_SEEN, name, message, self._names(unsure.tolist()))

    def _names(self, images: Sequence[int]) -> list[str]:
        return [names.shown_name(self.relations.photos.files[image]) for image in images]
