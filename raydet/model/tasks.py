"""What a model is scored as. The names are those of detectron2's scores, and the model's own task comes last."""

from collections.abc import Sequence

from raydet.data.datasets import Datasets
from raydet.data.needs import Needs

LABEL_MAP_TASKS = ("sem_seg", "panoptic_seg")
_MAIN_SCORES = {"sem_seg": "mIoU", "panoptic_seg": "PQ"}


def tasks_of(needs: Needs, has_boxes: bool) -> tuple[str, ...]:
    """Those of one of detectron2's own models."""
    tasks = {
        "sem_seg": needs.semantic,
        "panoptic_seg": needs.semantic and needs.masks,
        "bbox": has_boxes,
        "segm": needs.masks,
        "keypoints": needs.keypoints,
    }
    return tuple(task for task, present in tasks.items() if present)


def object_tasks(tasks: Sequence[str]) -> list[str]:
    """Those that are about `instances`."""
    return [task for task in tasks if task not in LABEL_MAP_TASKS]


def label_map_tasks(tasks: Sequence[str]) -> list[str]:
    """Those that give each pixel a class."""
    return [task for task in tasks if task in LABEL_MAP_TASKS]


def has_only_label_maps(datasets: Datasets) -> bool:
    """Whether there is no object in any set."""
    return all(records.label_map_keys and not len(records.objects.label) for records in datasets.all_records)


def scorable(tasks: Sequence[str], datasets: Datasets) -> tuple[str, ...]:
    """Less the objects, where the data has none. A model that was not seen to predict is taken to fit its data."""
    if not has_only_label_maps(datasets):
        return tuple(tasks)
    is_panoptic = all("pan_seg_file_name" in records.label_map_keys for records in datasets.all_records)
    return tuple(label_map_tasks(tasks)) or ("panoptic_seg" if is_panoptic else "sem_seg",)


def main_score(tasks: Sequence[str], datasets: Datasets) -> str:
    """The key by which the best weights are chosen, unless the job names one."""
    task = tasks[-1]
    if task == "panoptic_seg" and not any(val.is_panoptic for val in datasets.val):
        task = "sem_seg"
    return f"{task}/{_MAIN_SCORES.get(task, 'AP')}"
