"""How a job's images are related: to each other, and to those that its weights have seen."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress
from typing import Self
from urllib.parse import urlsplit

import numpy as np

from raydet.data.checks.problems import Problems, Shown
from raydet.data.images.hashes import index_images
from raydet.data.records import Records
from raydet.data.sets import LabelledSet
from raydet.data.splits import candidates, duplicates, groups, names, recognition, stretches, videos
from raydet.data.splits.candidates import NO_PAIRS
from raydet.data.splits.duplicates import ImageFiles, components, pairs_with_equal_keys
from raydet.data.splits.groups import Origin
from raydet.data.splits.likeness import Likeness
from raydet.data.splits.seen import ROW, SHARED, TRAINED, Seen, text_hash
from raydet.utils import paths

_WHOLE_IMAGE = np.array([[0, 0, 1e9, 1e9]])  # a label map labels all of it
_NEAREST_FRAMES = 2  # of the other side, that each frame is compared with


@dataclass(frozen=True)
class Relations:
    """The images are the job's own, and then those of `seen` that are still where they were."""

    photos: ImageFiles
    origins: Sequence[Origin]
    photo_of: np.ndarray  # a number for each image, which the versions of a photo share
    scenes: np.ndarray  # pairs of namesakes that show one scene
    uses: np.ndarray  # for each image, the bits of `Seen`
    seen: Seen
    compares_pixels: bool

    @classmethod
    def of(
        cls,
        sets: Sequence[LabelledSet],
        scored: Sequence[LabelledSet],
        seen: Seen,
        compares_pixels: bool,
        problems: Problems,
        rules: Sequence[str] = (),
    ) -> Self:
        """`scored` are those of `sets` that are scored, wholly or in part. Duplicates are followed from there.

        `rules` has the `group_by` of each set, for where its entry has none.
        """
        photos = _photos(sets, seen if scored else Seen())
        origins = _origins(sets, rules, photos, problems)
        is_scored = np.zeros(len(photos), bool)
        is_scored[photos.places(chain.from_iterable(item.records.files() for item in scored))] = True
        pairs, scenes = (
            duplicates.find_duplicates(photos, is_scored) if scored and compares_pixels else (NO_PAIRS, NO_PAIRS)
        )
        photo_of = components(len(photos), _without_drift(pairs, photos, origins))
        uses = recognition.uses_by_content(photos, seen, compares_pixels)
        if scored and compares_pixels:
            uses |= recognition.uses_by_hash(photos, photo_of, _gone(seen, photos))
        return cls(photos, origins, photo_of, scenes, uses, seen, compares_pixels)

    def of_set(self, records: Records) -> np.ndarray:
        """The place of each of its images."""
        return self.photos.places(records.files())

    def marked(self, sets: Iterable[Records]) -> np.ndarray:
        """For each image, whether one of the sets has it."""
        is_in = np.zeros(len(self.photos), bool)
        for records in sets:
            is_in[self.of_set(records)] = True
        return is_in

    def used(self, use: int) -> np.ndarray:
        """For each image, whether the weights have had that use of it."""
        return (self.uses & use) > 0

    @cached_property
    def was_trained(self) -> np.ndarray:
        """For each image, whether the starting weights were trained on it or on a copy of it."""
        return self.copies_among(self.used(TRAINED)) >= 0

    def copies_among(self, is_marked: np.ndarray) -> np.ndarray:
        """For each image, a marked one that it is a version of, which may be itself, or -1."""
        by_photo = np.full(len(self.photos), -1)
        by_photo[self.photo_of[is_marked]] = np.flatnonzero(is_marked)
        return by_photo[self.photo_of]  # type: ignore[no-any-return]

    def duplicates_among(self, is_marked: np.ndarray, is_asked: np.ndarray) -> np.ndarray:
        """As `copies_among`. For the images that are asked about, a nearly equal frame of the same video counts too."""
        found = self.copies_among(is_marked)
        while self.compares_pixels and len(pairs := self._equal_frames(is_asked & (found < 0), is_marked)):
            found[pairs[:, 0]] = pairs[:, 1]
        return found

    def neighbours_among(self, is_marked: np.ndarray) -> np.ndarray:
        """For each image of a video or a scene that is partly marked: a marked one in whose gap it lies, or -1."""
        found = np.full(len(self.photos), -1)
        for members in self.series.values():
            if self.origins[members[0]].can_be_cut and 0 < is_marked[members].sum() < len(members):
                near = stretches.neighbours([self.origins[image] for image in members], is_marked[members])
                found[members[near >= 0]] = members[near[near >= 0]]
        return found

    def _equal_frames(self, is_ours: np.ndarray, is_theirs: np.ndarray) -> np.ndarray:
        pairs = [NO_PAIRS]
        for frames in self.series.values():
            ours, theirs = frames[is_ours[frames]], frames[is_theirs[frames]]
            if self.origins[frames[0]].frame is not None:
                pairs.append(candidates.nearest_among(self.photos.entries, ours, theirs, _NEAREST_FRAMES))
                pairs.append(candidates.nearest_among(self.photos.entries, theirs, ours, _NEAREST_FRAMES)[:, ::-1])
        near = np.unique(np.concatenate(pairs), axis=0)
        near = near[self.photos.entries["is_readable"][near].all(1)]
        return near[self.photos.compare(np.insert(near, 2, duplicates.AS_FRAMES, 1)) == Likeness.SAME_PHOTO]  # type: ignore[no-any-return]

    @cached_property
    def series(self) -> dict[str, np.ndarray]:
        """The images of each video and of each scene."""
        images = defaultdict(list)
        for image, origin in enumerate(self.origins):
            if origin.series:
                images[origin.series].append(image)
        return {name: np.array(members) for name, members in images.items()}

    @cached_property
    def group(self) -> np.ndarray:
        """A number for each image, which all that are related share."""
        by_origin = pairs_with_equal_keys(origin.group or None for origin in self.origins)
        return components(len(self.photos), pairs_with_equal_keys(self.photo_of.tolist()), by_origin, self.scenes)

    @cached_property
    def _group_hashes(self) -> np.ndarray:
        return np.array([text_hash(origin.group) for origin in self.origins], np.uint64)

    @cached_property
    def group_was_trained(self) -> np.ndarray:
        """For each image, whether the weights were trained on its video, scene or named group."""
        hashes = self.seen.rows["group"][(self.seen.rows["uses"] & TRAINED) > 0]
        return np.isin(self._group_hashes, hashes[hashes != 0])

    @cached_property
    def is_namesake_of_the_gone(self) -> np.ndarray:
        """For each image, whether Roboflow gave its name to one that was trained on and cannot be compared with it."""
        gone = _gone(self.seen, self.photos)
        hashes = gone["roboflow_name"][((gone["uses"] & TRAINED) > 0) & (gone["roboflow_name"] != 0)]
        return np.isin(self._name_hashes, hashes) if len(hashes) else np.zeros(len(self.photos), bool)

    @cached_property
    def _name_hashes(self) -> np.ndarray:
        return np.array([text_hash(names.roboflow_name(file)) for file in self.photos.files], np.uint64)

    def related_to_training(self, is_trained: np.ndarray) -> np.ndarray:
        """For each image, whether its group has one that `is_trained`, or had one that is gone."""
        return np.isin(self.group, self.group[is_trained]) | self.group_was_trained | self.used(SHARED)  # type: ignore[no-any-return]

    def as_seen(self, uses: np.ndarray) -> Seen:
        """The images that have any of the bits in `uses`, which has them for each."""
        images = np.flatnonzero(uses)
        entries, rows = self.photos.entries[images], np.zeros(len(images), ROW)
        rows["checksum"], rows["group"], rows["uses"] = entries["checksum"], self._group_hashes[images], uses[images]
        rows["hash"] = np.where(entries["has_detail"][:, None], entries["hashes"][:, 0, 0], 0)
        rows["layout"], rows["roboflow_name"] = recognition.layouts(self.photos, images), self._name_hashes[images]
        boxes = [self.photos.boxes(image).tobytes() for image in images.tolist()]
        return Seen.of(rows, [self.photos.files[image] for image in images.tolist()], boxes)

    def shown(self, trained: Iterable[int], scored: Iterable[int], role: str = "training") -> list[Shown]:
        """For a problem's pictures: images that have the `role`, beside scored ones."""
        roles = [*((image, role) for image in trained), *((image, "scored") for image in scored)]
        return [Shown(self.photos.files[image], self.photos.boxes(image).tolist(), role=own) for image, own in roles]


def _photos(sets: Sequence[LabelledSet], seen: Seen) -> ImageFiles:
    listings: dict[str, tuple[Records, int]] = {}
    for item in sets:
        for index, file in enumerate(item.records.files()):
            listings.setdefault(file, (item.records, index))
    entries = index_images(list(listings))
    # A bucket that the job does not read may be out of reach, and would be tried for minutes.
    buckets = {_bucket(file) for file in listings} | {""}
    is_absent = ~np.isin(seen.rows["checksum"], entries["checksum"])
    places = zip(seen.files(), is_absent.tolist(), strict=True)
    earlier = {file: row for row, (file, absent) in enumerate(places) if absent and file and _bucket(file) in buckets}
    found = index_images(list(earlier))
    is_unchanged = (found["checksum"] == seen.rows["checksum"][list(earlier.values())]) & found["is_readable"]
    earlier = dict(compress(earlier.items(), is_unchanged))
    files = [*listings, *earlier]

    def boxes(image: int) -> np.ndarray:
        if files[image] in earlier:
            return seen.boxes(earlier[files[image]])
        records, index = listings[files[image]]
        own = records.rows(index)
        return _WHOLE_IMAGE if not own and records.label_map_keys else records.objects.box[own.start : own.stop]

    return ImageFiles(files, np.concatenate([entries, found[is_unchanged]]), boxes)


def _gone(seen: Seen, photos: ImageFiles) -> np.ndarray:
    """The rows whose pixels are not to be had."""
    return seen.rows[~np.isin(seen.rows["checksum"], photos.entries["checksum"])]  # type: ignore[no-any-return]


def _bucket(file: str) -> str:
    return urlsplit(file).netloc if paths.is_remote(file) else ""


def _origins(sets: Sequence[LabelledSet], rules: Sequence[str], photos: ImageFiles, problems: Problems) -> list[Origin]:
    by_name = groups.origins_by_name(photos.files, photos.entries["sketch"])
    origins = list(by_name)
    for item, rule in zip(sets, rules or ["auto"] * len(sets), strict=True):
        files = item.records.files()
        images = photos.places(files).tolist()
        group_by = item.entry.group_by or rule
        found, is_named = groups.origins_in(item.records, [by_name[image] for image in images], group_by)
        if item.entry.group_by and not is_named.all():
            groups.report_unnamed(item.origin, group_by, files, is_named, problems)
        for image, origin in zip(images, found, strict=True):
            origins[image] = origin
    return videos.joined_across_folders(origins, photos.entries)


def _without_drift(pairs: np.ndarray, photos: ImageFiles, origins: Sequence[Origin]) -> np.ndarray:
    """Each frame of a slow video is like the next. Such a chain is one photo only if it is still throughout."""
    photo_of, checksums, chains = components(len(photos), pairs), photos.entries["checksum"], defaultdict(list)
    for image in np.unique(pairs).tolist():
        if origins[image].frame is not None and photos.entries["is_readable"][image]:
            chains[photo_of[image], origins[image].series].append((origins[image].frame, image))
    ends = []
    for frames in chains.values():
        if len({number for number, _ in frames}) > 2:
            in_order = [image for _, image in sorted(frames)]
            ends += [(in_order[0], later, 0) for later in (in_order[len(frames) // 2], in_order[-1])]
    checks = np.array(ends, np.int64).reshape(-1, 3)
    drifting = set(photo_of[checks[photos.compare(checks) != Likeness.SAME_PHOTO, 0]].tolist())

    def is_a_step(one: int, other: int) -> bool:
        are_frames = origins[one].series == origins[other].series and origins[one].frame != origins[other].frame
        return photo_of[one] in drifting and are_frames and checksums[one] != checksums[other]

    return pairs[np.array([not is_a_step(*pair) for pair in pairs.tolist()], bool)]  # type: ignore[no-any-return]
