"""Finds which objects have the shapes that the model trains on. The others keep their boxes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from raydet.data.checks.label_maps import Side
from raydet.data.checks.problems import Problems
from raydet.data.records import Records
from raydet.data.requirements import DataRequirements
from raydet.tasks.base import Shape, ShapeTask
from raydet.utils import paths
from raydet.utils.errors import InputError, some


@dataclass
class Shapes:
    """What the tasks found in the shapes of a set."""

    lacks: dict[ShapeTask, np.ndarray] = field(default_factory=dict)  # for each object
    has_rle: bool = False
    keypoints_per_class: tuple[int, ...] = ()
    unfit: list[tuple[str, np.ndarray, str]] = field(default_factory=list)  # what images have, which do, and the rule


def inspect_shapes(records: Records, name: str, needs: DataRequirements, problems: Problems) -> Shapes:
    """Reports the objects of the set `name` that lack a shape which the model `needs`."""
    found = Shapes()
    for task in needs.shapes:
        is_usable = task.survey(_checked_shapes(records, name, task), records, needs, found)
        found.lacks[task] = records.objects.is_single() & ~is_usable
        message = f"{{n}} [object has|objects have] no usable {task.noun}, so only [its box counts|their boxes count]"
        files = [paths.name(records.file(image)) for image in records.objects.image[found.lacks[task]]]
        problems.add(task.problem_kind("no"), name, message, files)
    return found


def _checked_shapes(records: Records, name: str, task: ShapeTask) -> Iterator[Shape | None]:
    sizes = records.images.size.tolist()
    for row, image in enumerate(records.objects.image.tolist()):
        try:
            shape = records.annotation(row).get(task.key)
            task.check(shape, sizes[image])
        except (ValueError, TypeError, KeyError) as error:
            file = records.file(image)
            raise InputError(f"{name}: a mask or keypoint list of {file} is malformed ({error}). Correct it.") from None
        yield shape


def require_some(side: Side, found: Sequence[Shapes], spared: Sequence[ShapeTask], problems: Problems) -> None:
    """Refuses sets that have objects, and among them all not one with a shape that is needed and not `spared`."""
    objects = sum(int(own.objects.is_single().sum()) for _, own in side)
    for task in found[0].lacks if objects else ():
        if task not in spared and sum(int(own.lacks[task].sum()) for own in found) == objects:
            message = f"the model needs {task.noun} labels, and no object has any. Use a model for boxes"
            origins = some([item.origin for item, _ in side])
            problems.add(task.problem_kind("no"), origins, message, side[0][1].classes, fatal=True)
