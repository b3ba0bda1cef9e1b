"""What a model predicts. Each task is one module here and one entry in `TASKS`, and `base.py` says what it decides.

Every layer may ask a task, so this package imports torch, detectron2 and hotcoco only inside its functions.
"""

from collections.abc import Iterable, Mapping

from raydet.tasks.base import LabelMapTask, ObjectTask, ShapeTask, Task
from raydet.tasks.boxes import BoxTask
from raydet.tasks.keypoints import KeypointTask
from raydet.tasks.masks import MaskTask
from raydet.tasks.panoptic import PanopticTask
from raydet.tasks.rotated_boxes import RotatedBoxTask
from raydet.tasks.semantic import SemanticTask

# Of the tasks that a model has, the last in this order is its own.
TASKS: dict[str, Task] = {
    task.name: task
    for task in (SemanticTask(), PanopticTask(), BoxTask(), RotatedBoxTask(), MaskTask(), KeypointTask())
}


def object_tasks(names: Iterable[str] = TASKS) -> list[ObjectTask]:
    """Of the tasks with these names, or of all: those that are about `instances`."""
    return [task for name in names if isinstance(task := TASKS[name], ObjectTask)]


def shape_tasks(names: Iterable[str] = TASKS) -> list[ShapeTask]:
    """Of the tasks with these names, or of all: those that give an object more than its box."""
    return [task for name in names if isinstance(task := TASKS[name], ShapeTask)]


def box_task(names: Iterable[str]) -> ObjectTask:
    """Of the tasks with these names: the one whose boxes say where an object is, and what a mistake is."""
    return next((task for task in shape_tasks(names) if task.replaces_box), BoxTask())


def label_map_tasks(names: Iterable[str] = TASKS) -> list[LabelMapTask]:
    """Of the tasks with these names, or of all: those that give each pixel a class."""
    return [task for name in names if isinstance(task := TASKS[name], LabelMapTask)]


def label_maps_in(sample: Mapping[str, object]) -> list[str]:
    """The keys of a mapper's output that hold a label map, which must follow every change to the image."""
    return [task.target for task in label_map_tasks() if task.target in sample]
