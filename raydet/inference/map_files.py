"""The files in which `raydet predict` leaves an image's label maps."""

from collections.abc import Sequence

from raydet.evaluation.label_maps import SegmentNames
from raydet.inference.inputs import Input
from raydet.store import documents
from raydet.tasks import LabelMapTask, label_map_tasks
from raydet.tasks.label_maps import LabelMaps
from raydet.utils import paths

FORMAT_VERSION = 1
CLASSES = "label_maps.json"


def _names_for(item: Input, task: LabelMapTask) -> list[str]:
    """They follow the name of the drawn copy, which is unique."""
    stem = item.drawing.removeprefix("images/").removesuffix(".jpg")
    return [f"{task.name}/{stem}{suffix}" for suffix in task.suffixes]


def names(files: Sequence[Input], tasks: Sequence[str]) -> list[str]:
    """All that a model with these tasks writes for these inputs. A video's frames are only drawn."""
    images = [item for item in files if not item.is_video]
    per_image = [name for item in images for task in label_map_tasks(tasks) for name in _names_for(item, task)]
    return [CLASSES, *per_image] if tasks else []


def write_classes(out: str, class_names: SegmentNames) -> None:
    """What each value in a semantic map means."""
    documents.write(paths.join(out, CLASSES), FORMAT_VERSION, {"classes": class_names.semantic})


def write_maps(out: str, item: Input, maps: LabelMaps, tasks: Sequence[str], class_names: SegmentNames) -> None:
    """Writes the files of one image into the folder `out`."""
    for task in label_map_tasks(tasks):
        contents = task.files(maps, class_names, paths.address(item.file))
        for name, content in zip(_names_for(item, task), contents, strict=False):
            if isinstance(content, bytes):
                paths.write_bytes(paths.join(out, name), content)
            else:
                documents.write(paths.join(out, name), FORMAT_VERSION, content)
