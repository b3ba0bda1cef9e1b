"""What `raydet label RUN FOLDER` writes: COCO, Label Studio's tasks, and the training set's own YOLO or VOC."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import ModuleType

from raydet.data import readers
from raydet.data.labels import positions_in
from raydet.data.sets import LabelledSet
from raydet.data.writers import coco, label_studio, voc, yolo
from raydet.data.writers.labelled import Json, LabelledImage, LabelSet
from raydet.store.outputs import Outputs
from raydet.utils import paths

COCO_FILE = "prelabels.json"
TASKS_FILE = "label-studio.json"
INTERFACE_FILE = "label-studio.xml"
CVAT_LABELS_FILE = "cvat-labels.json"
NAMES = (COCO_FILE, CVAT_LABELS_FILE, TASKS_FILE, INTERFACE_FILE)
IMAGES = "images"
_WRITERS: dict[str, ModuleType] = {"yolo": yolo, "voc": voc}  # by format, which is also the name of its folder


def write_prelabels(outputs: Outputs, labels: LabelSet, train: Sequence[LabelledSet], copies_images: bool) -> list[str]:
    """Returns the names of the files and folders that it wrote.

    Args:
        outputs: The folder.
        labels: The chosen images where they are, with the model's objects.
        train: The run's training sets. The first in YOLO and the first in VOC each get the labels in their format.
        copies_images: Whether the images are copied, so that they can be uploaded without the others.
    """
    copies = []
    originals = labels
    if copies_images:
        copies = [f"{IMAGES}/{labels.name_of(image)}" for image in labels.images()]
        labels = _moved(labels, outputs.path(IMAGES))
    in_own_format = {kind: _in_classes_of(item, labels) for kind, item in _first_in_each_format(train).items()}
    names = [*NAMES, *copies]
    for kind, its_labels in in_own_format.items():
        names += (f"{kind}/{name}" for name in _WRITERS[kind].names(its_labels))
    outputs.remove_earlier()  # of a command that was killed while it wrote
    outputs.require_free(names)
    with outputs.writing(names):
        for name, image in zip(copies, originals.images(), strict=False):
            paths.write_bytes(outputs.path(name), paths.read_bytes(image.file))
        for kind, its_labels in in_own_format.items():
            _WRITERS[kind].write(its_labels, outputs.path(kind))
        label_studio.write(labels, outputs.path(TASKS_FILE))
        paths.write_bytes(outputs.path(INTERFACE_FILE), label_studio.config(labels))
        paths.write_bytes(outputs.path(CVAT_LABELS_FILE), coco.cvat_labels(labels))
        coco.write(labels, outputs.path(COCO_FILE))
    return [*NAMES, *in_own_format, *([IMAGES] if copies else [])]


def _moved(labels: LabelSet, root: str) -> LabelSet:
    def images() -> Iterator[LabelledImage]:
        return (replace(image, file=paths.join(root, labels.name_of(image))) for image in labels.images())

    return replace(labels, images=images, root=root)


def _first_in_each_format(train: Sequence[LabelledSet]) -> dict[str, LabelledSet]:
    found: dict[str, LabelledSet] = {}
    for item in train:
        kind = item.entry.path and (item.entry.format or readers.detect_format(item.entry.path))
        if isinstance(kind, str) and kind in _WRITERS:
            found.setdefault(kind, item)
    return found


def _in_classes_of(item: LabelledSet, labels: LabelSet) -> LabelSet:
    """With the set's classes as its files name and number them, so that the new files can join those.

    A class that the set lacks comes after them. One that `rename` has merged from several gets the first's name.
    """
    categories = list(labels.categories)
    model_classes = [category["name"] for category in categories]
    unused: dict[int | None, Json] = dict(enumerate(categories))
    own: list[Json] = []
    in_model = positions_in(model_classes, item.declared_classes)
    for name, label in zip(item.annotations.records.classes, in_model, strict=True):
        # One that the model lacks only keeps its place, under an id that no object has.
        own.append(unused.pop(label, {"id": f"absent {len(own)}"}) | {"name": name})
    return replace(labels, categories=[*own, *unused.values()])
