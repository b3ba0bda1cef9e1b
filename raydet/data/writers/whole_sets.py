"""Sets as the user's files state them, before any cleaning, renaming or holdout, as labels to write."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from raydet.data.images.headers import read_headers
from raydet.data.labels import positions_in, spelling
from raydet.data.readers.coco import normal_id
from raydet.data.records import LVIS_LISTS
from raydet.data.sets import LabelledSet
from raydet.data.writers.from_records import labelled_image
from raydet.data.writers.labelled import Json, LabelledImage, common_folder
from raydet.utils import paths
from raydet.utils.class_ids import ClassId, unique_ids

_LEFT_OUT_BY_READERS = {  # by the kind of the problem that reports it
    "label_without_image": "label files that have no image",
    "skipped_image": "images whose suffix is not read",
    "ignored_3d_object": "the classes of the objects that Omni3D's rules ignore",
}


class WholeSets:
    """One or several sets as one, with their own class names. An image that is listed twice has the labels of both.

    Attributes:
        categories: COCO's. They keep the ids of a set that has some, as far as those are free.
        root: The folder that the file names start from, which for one set is the one that its own names do.
        lacking: In words, what the files have and `image` cannot give. It is empty where the sets are whole.
    """

    def __init__(self, sets: Sequence[LabelledSet]) -> None:
        self._sets = sets
        self.categories = _categories(sets)
        by_name = {spelling(category["name"]): category["id"] for category in self.categories}
        self._ids = [[by_name[spelling(name)] for name in item.annotations.records.classes] for item in sets]
        self._records = [item.annotations.records for item in sets]
        self.lacking = list(dict.fromkeys(kind for item in sets for kind in _lacking(item)))
        self._places: dict[str, list[tuple[int, int]]] = defaultdict(list)  # by file: its sets, and its index in each
        for number, item in enumerate(sets):
            used = set(item.records.files())
            for index, file in enumerate(self._records[number].files()):
                if file in used:
                    self._places[file].append((number, index))
        self._sizes = self._read_missing_sizes()
        self.root = (len(sets) == 1 and _recorded_root(sets[0])) or common_folder(self.files)
        self._keeps_image_ids = len(sets) == 1 and _has_own_image_ids(sets[0])

    @property
    def files(self) -> list[str]:
        """Each image once, in the order of the sets."""
        return list(self._places)

    def image(self, file: str) -> LabelledImage:
        """One of `files`, with the objects of every set that lists it. A box that two sets share is there once."""
        first, *others = (self._listing(number, index) for number, index in self._places[file])
        objects = list(first.objects)
        for other in others:
            known = [(item["category_id"], item["bbox"]) for item in objects]
            objects += [item for item in other.objects if (item["category_id"], item["bbox"]) not in known]
        height, width = self._sizes.get(file, (first.height, first.width))
        return replace(first, objects=objects, height=height, width=width)

    def own_name(self, file: str, name: str) -> str:
        """What the set of this image calls a class of the job, before its `rename`."""
        for number, _ in self._places[file]:
            stated = self._records[number].classes
            renamed = self._sets[number].records.classes
            pairs = zip(stated, positions_in([name], renamed), strict=False)
            if names := [own for own, place in pairs if place is not None]:
                return name if name in names else names[0]
        return name

    def _listing(self, number: int, index: int) -> LabelledImage:
        annotations, ids = self._sets[number].annotations, self._ids[number]
        image = labelled_image(annotations.records, index, ids)
        fields = dict(image.fields)
        for key in fields.keys() & set(LVIS_LISTS):
            new_ids = dict(zip(annotations.class_ids, ids, strict=False))
            fields[key] = [new_ids[own] for own in map(normal_id, fields[key]) if own in new_ids]
        if self._keeps_image_ids:
            fields["id"] = annotations.records.images.extra.fields(index)["id"]
        recorded = annotations.image_names[index] if annotations.image_names else ""
        is_served = recorded.startswith(("/data/upload/", "/data/local-files/"))  # by Label Studio
        return replace(image, fields=fields, url=recorded if is_served else "")

    def _read_missing_sizes(self) -> dict[str, tuple[int, int]]:
        """Some formats record none. An image that has no size and cannot be opened is left out."""
        sizes = {}
        unknown = [
            file
            for file, ((number, index), *_) in self._places.items()
            if not self._records[number].images.size[index].all()
        ]
        for file, header in zip(unknown, read_headers(unknown), strict=True):
            if header:
                sizes[file] = header.size
            else:
                del self._places[file]
        if len(sizes) < len(unknown):
            self.lacking.append("images that cannot be opened")
        return sizes


def _categories(sets: Sequence[LabelledSet]) -> list[Json]:
    """One for each name. Roboflow's empty parent category comes first, and gives way to a real class of its name."""
    by_name: dict[str, Json] = {}
    for item in sets:
        own = {spelling(category["name"]): category for category in _categories_of(item)}
        by_name |= {name: category for name, category in own.items() if name not in by_name}
    ids: list[ClassId] = list(unique_ids([category.get("id") for category in by_name.values()]))
    return [category | {"id": class_id} for category, class_id in zip(by_name.values(), ids, strict=True)]


def _categories_of(item: LabelledSet) -> Iterator[Json]:
    """In the order that training gives them."""
    annotations = item.annotations
    names = annotations.records.classes
    for label in item.label_order:
        if annotations.categories:
            yield annotations.categories[label] | {"id": annotations.class_ids[label], "name": names[label]}
            continue
        own = annotations.keypoint_names[label] if any(annotations.keypoint_names) else None
        keypoints = annotations.metadata.get("keypoint_names") if own is None else own
        yield {"name": names[label]} | ({"keypoints": list(keypoints)} if keypoints else {})


def _lacking(item: LabelledSet) -> Iterator[str]:
    yield from item.annotations.unkept
    yield from filter(None, (_LEFT_OUT_BY_READERS.get(problem.kind) for problem in item.annotations.problems))
    if item.records.label_map_keys:
        yield "label maps"


def _recorded_root(item: LabelledSet) -> str | None:
    """The folder that the set's own names of its images start from, if there is one."""
    names, files = item.annotations.image_names, item.annotations.records.files()
    if not names or names[0].startswith("/") or paths.is_remote(names[0]):
        return None
    root = paths.join(files[0], *[".."] * len(names[0].split("/")))
    return root if all(paths.join(root, name) == file for name, file in zip(names, files, strict=True)) else None


def _has_own_image_ids(item: LabelledSet) -> bool:
    """A COCO file's are unique, and a tool wants integers."""
    records = item.annotations.records
    ids = (records.images.extra.fields(index).get("id") for index in range(len(records)))
    return bool(item.annotations.categories) and all(type(own) is int for own in ids)
