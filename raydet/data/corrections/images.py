"""Finds the images that decisions are about, also after a dataset has moved."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

from raydet.data.corrections.decisions import Decision, Listed
from raydet.data.images.hashes import index_images
from raydet.data.readers.splits import split_in
from raydet.data.sets import LabelledSet
from raydet.utils import paths
from raydet.utils.errors import InputError, some


@dataclass(frozen=True)
class Place:
    """An image in one set."""

    set: int
    image: int
    file: str  # without a URI's login
    source: str

    def looks_audited(self, decision: Decision) -> bool:
        """Whether it has the decision's source or folder. A copy of the image in another set has neither."""
        return self.source == decision.source or _shared_parts(self.file, decision.file_name) > 1


def checksums_of(files: Sequence[str]) -> list[str | None]:
    """Each image's `image_checksum`, or None for one that cannot be opened."""
    return [f"{checksum:016x}" if checksum else None for checksum in index_images(files)["checksum"].tolist()]


def find_images(decisions: Sequence[Listed], sets: Sequence[LabelledSet], has_every_set: bool) -> list[list[Place]]:
    """For each decision, the images of its name and content. Without a checksum, the likeliest path must do."""
    names = {paths.name(item.decision.file_name) for item in decisions}
    by_name = defaultdict(list)
    files = {}  # as they are opened, by their addresses
    for number, item in enumerate(sets):
        records = item.records
        for image, file in enumerate(records.files()):
            if (name := paths.name(file)) in names:
                address = paths.address(file)
                by_name[name].append(Place(number, image, address, records.sources[records.images.source[image]]))
                files[address] = file
    for decision in (item.decision for item in decisions):
        if not decision.image_checksum and os.path.isfile(decision.file_name):
            files.setdefault(decision.file_name, decision.file_name)
    checksums = dict(zip(files, checksums_of(list(files.values())), strict=True))
    return [_choose(item, by_name[paths.name(item.decision.file_name)], checksums, has_every_set) for item in decisions]


def _choose(item: Listed, namesakes: list[Place], checksums: dict[str, str | None], has_every_set: bool) -> list[Place]:
    decision = item.decision
    at_its_path = [place for place in namesakes if place.file == paths.address(decision.file_name)]
    if at_its_path and not decision.image_checksum:
        return at_its_path
    checksum = decision.image_checksum or checksums.get(decision.file_name)
    if not checksum:
        return _by_path(item, [place for place in namesakes if has_every_set or place.looks_audited(decision)])
    if same := [place for place in namesakes if checksums[place.file] == checksum]:
        return same
    if at_its_path and checksums[at_its_path[0].file] and decision.is_accepted:
        raise InputError(
            f"{item}: the image has changed since the audit. Remove the decision, or its `image_checksum` if the "
            "picture is still the same."
        )
    return at_its_path


def _by_path(item: Listed, namesakes: list[Place]) -> list[Place]:
    """Those whose path ends most like the decision's."""
    written = item.decision.file_name
    namesakes = [place for place in namesakes if not _are_in_two_splits(place.file, written)]
    likeness = [(_shared_parts(place.file, written), place.source == item.decision.source) for place in namesakes]
    likeliest = [place for place, own in zip(namesakes, likeness, strict=True) if own == max(likeness)]
    if len(files := sorted({place.file for place in likeliest})) > 1:
        raise InputError(f"{item} may be about any of {some(files)}. Write the right one as its `file_name`.")
    return likeliest


def _parts(file: str) -> list[str]:
    """From the name upwards."""
    return paths.address(file).split("/")[::-1]


def _shared_parts(one: str, other: str) -> int:
    return sum(takewhile(bool, map(eq, _parts(one), _parts(other))))


def _are_in_two_splits(one: str, other: str) -> bool:
    """As `train/images/1.jpg` and `valid/images/1.jpg` are."""
    for ours, theirs in zip(_parts(one), _parts(other), strict=False):
        if ours != theirs:
            splits = {split_in(ours), split_in(theirs)}
            return len(splits - {None}) == 2
    return False
