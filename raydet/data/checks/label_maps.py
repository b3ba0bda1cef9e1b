"""Checks every label map of a job against its image, and against the classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from raydet.data.checks.problems import Problems
from raydet.data.images.label_maps import summarise
from raydet.data.records import LABEL_MAP_KEYS, LABEL_VALUES, Records
from raydet.utils import paths
from raydet.utils.errors import some

_HOW_TO_NAME_VALUES = "list each class's value on the dataset, as in `{catalog: NAME, label_values: [0, 255]}`"


@dataclass(frozen=True)
class MapClasses:
    """What the numbers in a job's semantic label maps mean."""

    names: Sequence[str]
    ignore_label: int

    @classmethod
    def of(cls, metadata: dict[str, Any], things: Sequence[str]) -> Self:
        """From a set's metadata. A panoptic set may number its things in the maps too."""
        names = list(metadata.get("stuff_classes", ()))
        thing_labels = set(metadata.get("thing_dataset_id_to_contiguous_id", {}).values())
        stuff_labels = sorted(metadata.get("stuff_dataset_id_to_contiguous_id", {}).values())
        is_joint = metadata.get("evaluator_type") == "coco_panoptic_seg" and "sem_seg_root" not in metadata
        if (
            is_joint
            and len(names) == len(stuff_labels)
            and thing_labels == set(range(len(things)))
            and thing_labels.isdisjoint(stuff_labels)
        ):
            names = [*things, *names]  # each list names only its own kind, and the things come first
        return cls(names, int(metadata.get("ignore_label", 255)))


def check_label_maps(records: Records, name: str, classes: MapClasses, problems: Problems) -> set[int]:
    """Returns the labels that its semantic maps have, among them the one to ignore."""
    listed = []
    for image in range(len(records)):
        fields = records.images.extra.fields(image)
        listed += [(image, key, fields[key], fields.get(LABEL_VALUES)) for key in LABEL_MAP_KEYS if key in fields]
    present: set[int] = set()
    unreadable, mismatched, stray = [], [], []
    for (image, key, file, values), found in zip(listed, summarise([entry[2] for entry in listed]), strict=True):
        if found is None:
            unreadable.append(file)
            continue
        height, width = records.images.size[image].tolist()
        if height and found.size != (height, width):
            mismatched.append(f"{file} is {found.size[1]}x{found.size[0]}, and its image {width}x{height}")
        if key == "sem_seg_file_name":
            by_value = {value: label for label, value in enumerate(values or range(len(classes.names)))}
            by_value.setdefault(classes.ignore_label, classes.ignore_label)
            present |= {by_value[value] for value in found.values if value in by_value}
            if unknown := [str(value) for value in found.values if value not in by_value]:
                stray.append(f"{paths.name(file)} has {some(unknown, 3)}")
    problems.add("unreadable_label_map", name, "{n} label [map is|maps are] missing or damaged", unreadable, fatal=True)
    message = "{n} label [map has|maps have] another size than [its image|their images]. Export [it|them] again"
    problems.add("label_map_size", name, message, mismatched, fatal=True)
    message = (
        f"{'a label map has' if len(stray) == 1 else f'{len(stray):,} label maps have'} values that are neither one of "
        f"the {len(classes.names)} `stuff_classes` nor the `ignore_label`, {classes.ignore_label}. Correct them, or if "
        f"the classes are not numbered from 0, {_HOW_TO_NAME_VALUES}"
    )
    problems.add_text("stray_label", name, message, stray, fatal=True)
    return present


def report_absent_classes(present: set[int], name: str, classes: MapClasses, problems: Problems) -> None:
    """`present` are the labels of all the training or all the validation maps. One class alone would score 100."""
    absent = [own for label, own in enumerate(classes.names) if label not in present]
    has_one_class = len(classes.names) - len(absent) < 2
    if classes.ignore_label in present and has_one_class:
        message = (
            f"its label maps have one class at most, since {classes.ignore_label} is the `ignore_label`. If that value "
            f"is a class, name it in `stuff_classes` and {_HOW_TO_NAME_VALUES}"
        )
        problems.add_text("ignored_class", name, message, absent or classes.names, fatal=True)
    elif has_one_class:
        message = "its label maps have one class only, so a model that finds nothing else is always right. Add others"
        problems.add("one_class", name, message, absent or classes.names, fatal=True)
    else:
        message = (
            "{n} [class has|classes have] no pixel in its label maps, and [is|are] neither learnt nor scored there"
        )
        problems.add("class_without_pixels", name, message, absent)


def require_last_class(present: set[int], name: str, classes: MapClasses, problems: Problems) -> None:
    """`present` are those of all the job's maps. A last class that was painted white passes for what is ignored."""
    if len(classes.names) > 2 and present == {*range(len(classes.names) - 1), classes.ignore_label}:
        message = (
            f"the last class has no pixel, and {classes.ignore_label} is the `ignore_label`. If that value is the "
            f"class, {_HOW_TO_NAME_VALUES}. If not, take the class out of `stuff_classes`"
        )
        problems.add_text("ignored_class", name, message, classes.names[-1:], fatal=True)
