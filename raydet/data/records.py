"""A dataset as a few flat arrays, so that one copy in shared memory serves a whole node."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, overload

import msgspec
import numpy as np

from raydet.data.images.deep_images import PixelScaling
from raydet.tasks import RotatedBoxTask, shape_tasks
from raydet.tasks.rotated_boxes import as_detectron2_has_it
from raydet.utils import downloads

IGNORED = -1  # the label of a region to ignore
LABEL_MAP_KEYS = ("sem_seg_file_name", "pan_seg_file_name")
LVIS_LISTS = ("neg_category_ids", "not_exhaustive_category_ids")  # in an image's record
LABEL_VALUES = "sem_seg_values"  # in a record: what its label map stores for each class, if not the class's number


@dataclass(frozen=True)
class Blobs:
    """Byte strings in one buffer. Selecting some of them copies no content."""

    content: np.ndarray
    spans: np.ndarray

    @classmethod
    def of(cls, items: Sequence[Any]) -> Self:
        lengths = np.fromiter(map(len, items), np.int64, len(items))
        ends = lengths.cumsum()
        return cls(np.frombuffer(b"".join(items), np.uint8), np.stack([ends - lengths, ends], 1))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        shifts = np.cumsum([0, *(len(part.content) for part in parts)])
        spans = [part.spans + shift for part, shift in zip(parts, shifts, strict=False)]
        return cls(np.concatenate([part.content for part in parts]), np.concatenate(spans))

    def __getitem__(self, selection: np.ndarray) -> Self:
        return replace(self, spans=self.spans[selection])

    def item(self, index: int) -> bytes:
        start, end = self.spans[index]
        return self.content[start:end].tobytes()

    def fields(self, index: int) -> dict[str, Any]:
        """The dict stored at `index`: JSON straight from a file, or pickled by this same run."""
        blob = self.item(index)
        return pickle.loads(blob) if blob.startswith(pickle.PROTO) else msgspec.json.decode(blob or b"{}")


class _Columns:
    """A dataclass whose fields all have one row for each item."""

    def _columns(self) -> dict[str, Any]:
        return {column.name: getattr(self, column.name) for column in fields(self)}  # type: ignore[arg-type]

    def __getitem__(self, selection: np.ndarray) -> Self:
        return type(self)(**{name: column[selection] for name, column in self._columns().items()})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns = {name: [getattr(part, name) for part in parts] for name in parts[0]._columns()}
        joined = {
            name: Blobs.join(column) if isinstance(column[0], Blobs) else np.concatenate(column)
            for name, column in columns.items()
        }
        return cls(**joined)


@dataclass(frozen=True)
class Images(_Columns):
    file: Blobs
    size: np.ndarray  # height, width; 0 where the annotations do not say
    source: np.ndarray
    extra: Blobs
    unlabelled: np.ndarray  # a bit for each class that the image may show without a box


@dataclass(frozen=True)
class Objects(_Columns):
    image: np.ndarray  # rising, so an image's objects are one slice
    box: np.ndarray  # x, y, width, height
    label: np.ndarray
    crowd: np.ndarray
    difficult: np.ndarray
    area: np.ndarray  # NaN where the annotations do not say
    extra: Blobs

    def is_single(self, rows: Any = slice(None)) -> Any:
        """For a row, or by default for each: whether it is one object, and neither a crowd nor a region to ignore."""
        return ~self.crowd[rows] & (self.label[rows] >= 0)


@dataclass(frozen=True)
class Records:
    """A sequence of detectron2 dataset dicts, each built on demand with all of the user's own fields."""

    images: Images
    objects: Objects
    classes: tuple[str, ...]
    sources: tuple[str, ...]
    scaling: PixelScaling = field(default_factory=PixelScaling)
    keeps_ignored: bool = False  # as Omni3D's mapper and heads want them: marked `ignore`, and not as crowds
    keypoints_per_class: tuple[int, ...] = ()  # for a keypoint model; 0 for a class that has only boxes
    keypoint_count: int = 0  # the model's. A class with fewer is filled up with points that are not labelled.
    is_rotated: bool = False  # whether it was read for a model of rotated boxes. Its objects then have `obb`.

    def __len__(self) -> int:
        return len(self.images.size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...

    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...

    def __getitem__(self, index: int | slice) -> dict[str, Any] | list[dict[str, Any]]:
        """detectron2's dataset dicts, indexed as a list of them is."""
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        index = range(len(self))[index]
        height, width = self.images.size[index].tolist()
        record = self.images.extra.fields(index)
        record.setdefault("source", self.sources[self.images.source[index]])
        record |= {"file_name": downloads.path_of(self.file(index)), "height": height, "width": width}
        if record.pop("annotations", ()) is None:  # as in a semantic set, which detectron2 tells by the missing key
            return record
        record["annotations"] = [self._as_detectron2_has_it(row) for row in self.rows(index)]
        return record

    def _as_detectron2_has_it(self, row: int) -> dict[str, Any]:
        from detectron2.structures import BoxMode

        annotation, label = self.annotation(row), int(self.objects.label[row])
        box, mode = self.objects.box[row].tolist(), annotation.get("bbox_mode")
        rotated = annotation.get(RotatedBoxTask.key)
        if self.is_rotated and rotated:
            annotation |= {"bbox": as_detectron2_has_it(rotated), "bbox_mode": BoxMode.XYWHA_ABS}
        elif mode == BoxMode.XYWHA_ABS:
            pass  # a catalog's, which a project's model may take as it is
        elif not isinstance(mode, BoxMode):
            annotation |= {"bbox": box, "bbox_mode": BoxMode.XYWH_ABS}
        elif box != BoxMode.convert([float(value) for value in annotation["bbox"]], mode, BoxMode.XYWH_ABS):
            annotation["bbox"] = BoxMode.convert(box, BoxMode.XYWH_ABS, mode)  # a catalog's box, which was mended
        # detectron2 cannot train on a region to ignore, but it does skip crowds.
        annotation |= {"category_id": label, "iscrowd": int(self.objects.crowd[row] or label < 0)}
        if self.keypoint_count:
            annotation.setdefault("keypoints", [0.0] * (3 * self.keypoint_count))  # it has only a box
        if self.keeps_ignored:
            annotation |= {"ignore": label < 0, "iscrowd": 0, "pose": annotation.get("R_cam")}
        return annotation

    @property
    def label_map_keys(self) -> set[str]:
        """Which of `sem_seg_file_name` and `pan_seg_file_name` it has, by its first record, as in detectron2."""
        return set(LABEL_MAP_KEYS) & self.images.extra.fields(0).keys() if len(self) else set()

    def file(self, index: int) -> str:
        return self.images.file.item(index).decode(errors="surrogateescape")

    def files(self) -> list[str]:
        return [self.file(index) for index in range(len(self))]

    def with_files(self, files: Sequence[str]) -> Self:
        """The same records, with each image at another path."""
        encoded = Blobs.of([file.encode(errors="surrogateescape") for file in files])
        return replace(self, images=replace(self.images, file=encoded))

    def rows(self, index: int) -> range:
        """Where an image's objects are in `objects`."""
        return range(*np.searchsorted(self.objects.image, (index, index + 1)))

    def annotation(self, row: int) -> dict[str, Any]:
        """An object's own fields, with its shapes as detectron2 wants them."""
        annotation = self.objects.extra.fields(row)
        for task in shape_tasks():
            task.read(annotation, self, row)
        return annotation

    def take(self, indices: np.ndarray) -> Self:
        """Only the images at `indices`, which must rise."""
        if len(indices) == len(self):
            return self
        new_index = np.full(len(self), -1)
        new_index[indices] = np.arange(len(indices))
        objects = self.objects[new_index[self.objects.image] >= 0]
        return replace(self, images=self.images[indices], objects=replace(objects, image=new_index[objects.image]))

    def keep_objects(self, wanted: np.ndarray) -> Self:
        return self if wanted.all() else replace(self, objects=self.objects[wanted])

    def unlabelled(self, images: Any = slice(None)) -> np.ndarray:
        """For an image, or by default for each: which classes it may show without a box."""
        bits = self.images.unlabelled[images]
        if not bits.shape[-1]:
            return np.zeros((*bits.shape[:-1], len(self.classes)), bool)
        return np.unpackbits(bits, axis=-1, count=len(self.classes)).view(bool)

    @property
    def has_unlabelled(self) -> bool:
        return bool(self.images.unlabelled.any())

    def objects_per_image(self) -> np.ndarray:
        """Crowds and regions to ignore do not count."""
        return np.bincount(self.objects.image[self.objects.is_single()], minlength=len(self))

    def has_objects(self) -> np.ndarray:
        """For each image."""
        return self.objects_per_image() > 0

    def image_classes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each (image, class) pair that occurs, once."""
        named = self.objects.label >= 0
        pairs = np.unique(self.objects.image[named] * len(self.classes) + self.objects.label[named])
        return np.divmod(pairs, max(len(self.classes), 1))

    def images_per_class(self) -> np.ndarray:
        return np.bincount(self.image_classes()[1], minlength=len(self.classes))

    def boxes_per_class(self, with_crowds: bool = False) -> np.ndarray:
        counted = (self.objects.label >= 0) & (with_crowds | ~self.objects.crowd)
        return np.bincount(self.objects.label[counted], minlength=len(self.classes))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The sets one after another. They must share their classes."""
        if len(parts) == 1:
            return parts[0]
        sources = tuple(dict.fromkeys(source for part in parts for source in part.sources))
        images, objects, shift = [], [], 0
        for part in parts:
            numbers = np.array([sources.index(source) for source in part.sources], np.int32)
            images.append(replace(part.images, source=numbers[part.images.source]))
            objects.append(replace(part.objects, image=part.objects.image + shift))
            shift += len(part)
        return replace(parts[0], images=Images.join(images), objects=Objects.join(objects), sources=sources)


class RecordsBuilder:
    """Collects images and their objects row by row."""

    def __init__(self, classes: Sequence[str] = ()) -> None:
        self.classes = list(classes)
        self._sources: dict[str, int] = {}
        self._images: list[tuple[bytes, tuple[int, int], int, bytes]] = []
        self._objects: list[tuple[int, Sequence[float], int, bool, bool, float, bytes]] = []

    def add_image(self, file: str, height: int, width: int, source: str, extra: dict[str, Any]) -> None:
        number = self._sources.setdefault(source, len(self._sources))
        self._images.append((file.encode(errors="surrogateescape"), (height, width), number, pickle.dumps(extra)))

    def add_object(
        self, box: Sequence[float], label: int, crowd: bool = False, difficult: bool = False, extra: Any = None
    ) -> None:
        """Adds an object to the image that was added last."""
        area = extra.get("area", np.nan) if extra else np.nan
        blob = pickle.dumps(extra) if extra else b""
        self._objects.append((len(self._images) - 1, box, label, crowd, difficult, area, blob))

    def build(self) -> Records:
        file, size, source, extra = zip(*self._images, strict=True) if self._images else [()] * 4
        images = Images(
            Blobs.of(file),
            np.array(size, np.int32).reshape(-1, 2),
            np.array(source, np.int32),
            Blobs.of(extra),
            np.zeros((len(file), 0), np.uint8),
        )
        image, box, label, crowd, difficult, area, own = zip(*self._objects, strict=True) if self._objects else [()] * 7
        objects = Objects(
            np.array(image, np.int64),
            np.array(box, np.float64).reshape(-1, 4),
            np.array(label, np.int32),
            np.array(crowd, bool),
            np.array(difficult, bool),
            np.array(area, np.float64),
            Blobs.of(own),
        )
        return Records(images, objects, tuple(self.classes), tuple(self._sources))
