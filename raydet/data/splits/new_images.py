"""Which images of a folder are new: no copy of one that is labelled or scored, or of another in the folder."""

from bisect import bisect, insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.records import RecordsBuilder
from raydet.data.sets import LabelledSet
from raydet.data.splits.relations import Relations
from raydet.data.splits.seen import TRAINED, Seen


class NewImages:
    """Those of `files` that a person could label, with one file for each photo.

    Args:
        files: The images of the folder.
        labelled: The sets that have labels, or that wait for them.
        seen: What the weights were trained and validated on, and earlier batches. Of a file that is gone only an exact
            copy is known, since a hash alone would take a fixed camera's photos for one.
        compares_pixels: Whether to look for copies that were resized or saved again.

    Attributes:
        files: The new ones, in their given order. Other values name an image by its place among these.
        entries: What the image index has of each.
        unreadable: The files that cannot be decoded.
        left_out: How many others there are, as `labelled` and as `copies` of a new one.
    """

    def __init__(
        self, files: Sequence[str], labelled: Sequence[LabelledSet], seen: Seen, compares_pixels: bool
    ) -> None:
        folder = _as_a_set(files)
        self._relations = relations = Relations.of([*labelled, folder], [folder], seen, compares_pixels, Problems())
        entries = relations.photos.entries
        in_folder = relations.marked([folder.records])
        is_readable = in_folder & entries["is_readable"]
        is_known = relations.marked(item.records for item in labelled) | (relations.uses > 0)
        is_new = is_readable & (relations.duplicates_among(is_known, is_readable) < 0)
        self._places = _largest_of_each_photo(relations, np.flatnonzero(is_new))
        self.files = [relations.photos.files[place] for place in self._places]
        self.entries = entries[self._places]
        self.unreadable = [relations.photos.files[place] for place in np.flatnonzero(in_folder & ~is_readable).tolist()]
        self.left_out = Counter(labelled=int((is_readable & ~is_new).sum()), copies=int(is_new.sum()) - len(self.files))

    def as_seen(self, images: np.ndarray) -> Seen:
        """Some of the new images, in the form in which a later batch can leave them out."""
        uses = np.zeros(len(self._relations.photos), np.uint8)
        uses[self._places[images]] = TRAINED
        return self._relations.as_seen(uses)

    def without_equal_frames(self, order: Iterable[int]) -> Iterator[int]:
        """The images in `order`, less each frame that is a copy of an earlier choice next to it in its video.

        A slow video is not one photo, though each of its frames is like the next. So this depends on the order.
        """
        relations = self._relations
        chosen = defaultdict[str, list[tuple[int, int]]](list)  # by video: the number and the place of each frame
        for image in order:
            place = int(self._places[image])
            origin = relations.origins[place]
            if origin.frame is not None and relations.compares_pixels:
                frames = chosen[origin.series]
                following = bisect(frames, (origin.frame, place))
                neighbours = frames[max(following - 1, 0) : following + 1]
                if any(relations.photos.are_copies(place, other) for _, other in neighbours):
                    self.left_out["copies"] += 1
                    continue
                insort(frames, (origin.frame, place))
            yield image


def _as_a_set(files: Sequence[str]) -> LabelledSet:
    builder = RecordsBuilder()
    for file in files:
        builder.add_image(file, 0, 0, "", {})
    return LabelledSet.of_records(builder.build())


def _largest_of_each_photo(relations: Relations, places: np.ndarray) -> np.ndarray:
    """Of equally large versions it takes the shortest name, since a copy's is usually longer."""
    pixels = relations.photos.entries["size"][places].prod(1, np.int64)
    name_lengths = [len(relations.photos.files[place]) for place in places]
    best_first = places[np.lexsort((name_lengths, -pixels))]
    return np.sort(best_first[np.unique(relations.photo_of[best_first], return_index=True)[1]])
