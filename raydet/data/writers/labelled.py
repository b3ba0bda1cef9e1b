"""What every writer takes: images with their objects, in COCO's terms."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from raydet.data.marks import MODEL_LABELLED
from raydet.data.outlines import stated_rotated_box
from raydet.tasks import shape_tasks
from raydet.utils import paths
from raydet.utils.secrets import redact

if TYPE_CHECKING:
    from raydet.evaluation.scoring import Detections

Json = dict[str, Any]


@dataclass(frozen=True)
class LabelledImage:
    """One image and all of its objects.

    Attributes:
        file: An absolute path or a URL.
        objects: COCO annotations without `id` and `image_id`. A model's have `score` and `model_labelled`.
        fields: Further fields of the COCO image record.
        is_from_people: Whether people have labelled it, which its objects cannot tell where they found none.
        url: Its address in Label Studio, if its labels came from there.
    """

    file: str
    height: int
    width: int
    objects: list[Json]
    fields: Json = field(default_factory=dict)
    is_from_people: bool = False
    url: str = ""

    @property
    def peoples_objects(self) -> list[Json]:
        """Those that are not marked as model-labelled."""
        return [item for item in self.objects if not item.get(MODEL_LABELLED)]

    @property
    def models_objects(self) -> list[Json]:
        """Those that are marked as model-labelled."""
        return [item for item in self.objects if item.get(MODEL_LABELLED)]

    @property
    def is_prelabelled(self) -> bool:
        """Whether only a model has looked at it."""
        return not self.is_from_people and not self.peoples_objects


@dataclass(frozen=True)
class LabelSet:
    """The content of one annotation file or folder.

    Attributes:
        images: May be called several times. Their order is kept in every format that has one.
        categories: COCO's, in the model's class order.
        root: The folder that file names are relative to.
    """

    images: Callable[[], Iterable[LabelledImage]]
    categories: list[Json]
    root: str
    description: str

    def has_rotated_boxes(self) -> bool:
        """Whether any object states an angle."""
        return any(stated_rotated_box(item) for image in self.images() for item in image.objects)

    def name_of(self, image: LabelledImage) -> str:
        """Its path below `root`, or its whole path if it is elsewhere."""
        prefix = paths.address(self.root).rstrip("/") + "/"
        address = paths.address(image.file)
        has_own_query = image.file.startswith(("http://", "https://")) and "?" in image.file
        return address.removeprefix(prefix) if address.startswith(prefix) and not has_own_query else redact(image.file)


def common_folder(files: Sequence[str]) -> str:
    """The deepest folder that holds all the files. Where they are on several file systems, those on the first one's."""
    if not paths.is_remote(files[0]):
        return os.path.commonpath([os.path.dirname(file) for file in files if not paths.is_remote(file)])
    folder = paths.parent(files[0])
    bucket = "/".join(paths.address(folder).split("/")[:3]) + "/"
    for address in map(paths.address, files):
        while address.startswith(bucket) and not address.startswith(paths.address(folder).rstrip("/") + "/"):
            folder = paths.parent(folder)
    return folder


def model_labelled(category: Json, box: Sequence[float], score: float, **shapes: Any) -> Json:
    """A model's object. `box` is x, y, width and height, and `shapes` are a detection's, by their tasks' keys."""
    fields = {
        "category_id": category["id"],
        "bbox": [round(float(value), 2) for value in box],
        "area": round(float(box[2] * box[3]), 2),
        "iscrowd": 0,
        "score": round(float(score), 4),
        MODEL_LABELLED: True,
    }
    for task in shape_tasks():
        if shapes.get(task.key):
            fields |= task.as_label(shapes[task.key], category)
    return fields


def detected_objects(found: "Detections", categories: Sequence[Json]) -> list[Json]:
    """A model's object for each detection, with its shapes. `categories` are in the model's order."""
    objects = []
    for row, (_, *box, score, label) in enumerate(found.rows.tolist()):
        category = categories[int(label)]
        objects.append(model_labelled(category, box, score, **found.shapes_at(row)))
    return objects
