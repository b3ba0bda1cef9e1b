"""Which tasks a model has, by its config, its output and its data. Tasks go by name, and the model's own comes last."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from raydet.tasks import (
    TASKS,
    BoxTask,
    KeypointTask,
    MaskTask,
    PanopticTask,
    SemanticTask,
    ShapeTask,
    label_map_tasks,
    object_tasks,
    shape_tasks,
)
from raydet.utils.errors import InputError

if TYPE_CHECKING:
    from raydet.data.datasets import Datasets


def tasks_of(parts: Collection[str]) -> tuple[str, ...]:
    """By the `parts` that a config names: its architecture's class, and heads such as `mask_head`."""
    return tuple(name for name, task in TASKS.items() if task.is_in_model(parts))


def with_shapes(names: Sequence[str], shapes: Collection[ShapeTask]) -> tuple[str, ...]:
    """These tasks and `shapes`, if the tasks are about objects."""
    return tuple(name for name, task in TASKS.items() if name in names or (task in shapes and object_tasks(names)))


def tasks_in(output: object) -> tuple[str, ...] | None:
    """The tasks that one image's output can be scored as, or None if it has too little in it to tell."""
    if not isinstance(output, dict):
        return None
    names = [task.name for task in label_map_tasks() if task.name in output]
    if (instances := output.get("instances")) is not None:
        if not instances.get_fields() or not len(instances):
            return (*names, MaskTask.name) if PanopticTask.name in names else None
        found = [task for task in object_tasks() if task.is_in(instances)]
        if any(task.replaces_box for task in shape_tasks() if task in found) and BoxTask() not in found:
            found.insert(0, BoxTask())  # those around them
        names += [task.name for task in found]
    return tuple(names) or None


def trained_as(stated: Sequence[str], seen: Sequence[str]) -> tuple[str, ...]:
    """Those whose labels a project's model needs, where its config has `stated` some and its output has `seen` some."""
    names = set(seen) - {KeypointTask.name}  # only the config can make the mapper give keypoints
    names |= {task.name for task in object_tasks(stated) if object_tasks(seen) or task == KeypointTask()}
    return tuple(name for name in TASKS if name in names)


def scorable(names: Sequence[str], datasets: Datasets) -> tuple[str, ...]:
    """Less the objects or the label maps, where the data has none. The last is one that the data can score.

    A model that was not seen to predict is taken to fit its data.
    """
    if not datasets.has_only_label_maps:
        if not any(records.label_map_keys for records in datasets.all_records):
            names = [task.name for task in object_tasks(names)] or names
        if names[-1] not in without_labels(names, datasets):
            return tuple(names)
        return (*(name for name in names if name != BoxTask.name), BoxTask.name)
    is_panoptic = all("pan_seg_file_name" in records.label_map_keys for records in datasets.all_records)
    by_the_data = PanopticTask.name if is_panoptic else SemanticTask.name
    return tuple(task.name for task in label_map_tasks(names)) or (by_the_data,)


def without_labels(names: Iterable[str], datasets: Datasets) -> list[str]:
    """Those shapes that no validation object has. The model still predicts them."""
    return [task.name for task in shape_tasks(names) if task.is_absent_from(val.records for val in datasets.val)]


def require_labels(names: Sequence[str], datasets: Datasets, is_foreign: bool) -> None:
    """Refuses data that does not suit these tasks. A model that `is_foreign` may use label maps in any way."""
    if not is_foreign and object_tasks(names) and datasets.has_only_label_maps:
        raise InputError(
            "The data has label maps and no boxes, and this model trains on boxes. Use a semantic model, or for "
            "Panoptic FPN a set of register_coco_panoptic_separated."
        )
    if not label_map_tasks(names):
        return
    if not is_foreign and any("sem_seg_file_name" not in records.label_map_keys for records in datasets.all_records):
        raise InputError("The data has no `sem_seg_file_name`, which this model trains on. Add it to the records.")
    if not datasets.metadata.get("stuff_classes"):
        raise InputError("The dataset's metadata has no `stuff_classes`. Set them in MetadataCatalog.")


def require_object_task(names: Sequence[str], refusal: str) -> None:
    """Raises the `refusal` for a model that predicts only label maps."""
    if not object_tasks(names):
        raise InputError(refusal)


def main_score(names: Sequence[str], datasets: Datasets) -> str:
    """The key by which the best weights are chosen, unless the job names one."""
    task = TASKS[names[-1]]
    if task == PanopticTask() and not any(val.is_panoptic for val in datasets.val):
        task = SemanticTask()
    return task.metric
