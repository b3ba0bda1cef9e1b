"""Checks every label map of a job against its image, and against the classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from raydet.data.checks.problems import Problems
from raydet.data.images.label_maps import summarise
from raydet.data.records import LABEL_MAP_KEYS, LABEL_VALUES, Records
from raydet.data.requirements import DataRequirements
from raydet.data.sets import LabelledSet
from raydet.utils import paths
from raydet.utils.errors import InputError, some

Side = Sequence[tuple[LabelledSet, Records]]  # the sets of one role, each with its records in the job's label space
_HOW_TO_NAME_VALUES = "list each class's value on the dataset, as in `{catalog: NAME, label_values: [0, 255]}`"


class NoLabelMaps(InputError):
    """None of the job's sets has any."""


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

    def not_in(self, labels: set[int]) -> list[str]:
        """The names of the other classes. A name for the ignored value is no class."""
        return [name for label, name in enumerate(self.names) if label not in labels and label != self.ignore_label]


def check_label_maps(train: Side, val: Side, test: Side, needs: DataRequirements, problems: Problems) -> None:
    """Refuses maps that cannot be read, do not fit their images, or would teach or score the wrong classes."""
    error = InputError if any(records.label_map_keys for _, records in (*train, *val)) else NoLabelMaps
    for item, records in (*train, *val, *test):
        if not records.label_map_keys:
            raise error(f"{item.origin} has no `sem_seg_file_name`. Use a DatasetCatalog set that has label maps.")
    first, records = (*train, *val)[0]
    classes = MapClasses.of(first.annotations.metadata, records.classes)
    if not classes.names:
        return
    if any(item.entry.label_values for item, _ in (*train, *val, *test)):
        _require_room_for_values(classes, needs)
    everywhere: set[int] = set()
    for side in (train, val, test):
        # The scorer reads maps as they are stored, but a mapper of the user's may renumber those of training.
        may_be_renumbered = needs.own_mapper and side is train
        present: set[int] = set()
        for item, records in side:
            own = _labels_in(records, item.origin, classes, may_be_renumbered, problems)
            if own and not may_be_renumbered:
                # A training set may show only the background, beside others that show more.
                _require_two_classes(own, item, classes, side is train and len(side) > 1, problems)
            present |= own
        if len(present - {classes.ignore_label}) > 1 and not may_be_renumbered:
            message = (
                "{n} [class has|classes have] no pixel in its label maps, and [is|are] neither learnt nor scored there"
            )
            problems.add(
                "class_without_pixels", some([item.origin for item, _ in side]), message, classes.not_in(present)
            )
        everywhere |= present
    if train and not needs.own_mapper:
        _require_last_class(everywhere, first.origin, classes, problems)


def _require_room_for_values(classes: MapClasses, needs: DataRequirements) -> None:
    if needs.own_mapper:
        raise InputError("`label_values` needs raydet's own mapper. Remove yours, or number the label maps from 0.")
    if classes.ignore_label in range(len(classes.names)):
        raise InputError(
            f"`label_values` numbers the classes from 0, and the `ignore_label` is {classes.ignore_label}.\nRemove it, "
            "and give the ignored value a name of its own in `stuff_classes`, at its place."
        )


def _labels_in(
    records: Records, name: str, classes: MapClasses, may_be_renumbered: bool, problems: Problems
) -> set[int]:
    """Those that a set's semantic maps have, among them the one to ignore. It reports each map that is faulty."""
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
        f"the {len(classes.names)} `stuff_classes` nor the `ignore_label`, {classes.ignore_label}.\nFix them, or if "
        f"the classes are not numbered from 0, {_HOW_TO_NAME_VALUES}"
    )
    if not (may_be_renumbered and len(stray) > len(records) / 2):
        problems.add_text("stray_label", name, message, stray, fatal=True)
    return present


def _require_two_classes(
    present: set[int], item: LabelledSet, classes: MapClasses, may_be_background: bool, problems: Problems
) -> None:
    """On maps of one class, a model that finds nothing scores 100. Mostly, the other class passes for ignored."""
    if len(present - {classes.ignore_label}) > 1:
        return
    absent = classes.not_in(present) or classes.names
    if classes.ignore_label in present and not item.entry.label_values:
        message = (
            f"its label maps have one class at most, since {classes.ignore_label} is the `ignore_label`.\n"
            f"If that value is a class, name it in `stuff_classes` and {_HOW_TO_NAME_VALUES}"
        )
        problems.add_text("ignored_class", item.origin, message, absent, fatal=True)
    elif not may_be_background:
        message = "its label maps have one class only, so a model that finds nothing else is always right. Add others"
        problems.add("one_class", item.origin, message, absent, fatal=True)


def _require_last_class(present: set[int], name: str, classes: MapClasses, problems: Problems) -> None:
    """Refuses a job whose maps have every class but the last, and 255. That class may have been painted white."""
    count = len(classes.names)
    if 2 < count <= classes.ignore_label and present == {*range(count - 1), classes.ignore_label}:
        message = (
            f"the last class has no pixel, and {classes.ignore_label} is the `ignore_label`.\nIf that value is the "
            f"class, {_HOW_TO_NAME_VALUES}. If not, take the class out of `stuff_classes`"
        )
        problems.add_text("ignored_class", name, message, classes.names[-1:], fatal=True)
