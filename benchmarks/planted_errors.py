"""Plants label errors, and says which of an audit's findings are those."""

from dataclasses import dataclass

import numpy as np
from pycocotools import mask

from raydet.data.records import RecordsBuilder
from raydet.evaluation.audit import KINDS

SHARE = 0.05  # of the boxes, split evenly among the four kinds


@dataclass(frozen=True)
class Error:
    kind: str
    image: int
    label: int  # the true class, or that of a spurious box
    place: int  # in the image's list of objects
    right: tuple | None  # the (class, box) that should be there
    wrong: tuple | None  # what is there instead


def iou(box, others):
    return mask.iou([list(box)], [list(other) for other in others], [0] * len(others))[0] if others else np.zeros(1)


def objects_of(records):
    """For each image, a list of (class, box)."""
    columns = records.objects
    return [
        [(int(columns.label[row]), columns.box[row].tolist()) for row in records.rows(image)]
        for image in range(len(records))
    ]


def records_with(records, objects):
    """The same images, over and over if need be, with these objects."""
    builder = RecordsBuilder(records.classes)
    for number, listed in enumerate(objects):
        image = number % len(records)
        builder.add_image(records.file(image), *records.images.size[image].tolist(), "all", {"image_id": number})
        for label, box in filter(None, listed):
            builder.add_object(box, label)
    return builder.build()


def plant(records, seed):
    """The objects with errors in them, where None stands for a missing one, and the errors."""
    random, objects, errors = np.random.default_rng(seed), objects_of(records), []
    places = [(image, place) for image, listed in enumerate(objects) for place in range(len(listed))]
    for number, chosen in enumerate(random.choice(len(places), round(SHARE * len(places)), replace=False)):
        kind, (image, place) = KINDS[number % 4], places[chosen]
        right = label, box = objects[image][place]
        wrong = None
        if kind == "wrong_class":
            wrong = (label + int(random.integers(1, len(records.classes)))) % len(records.classes), box
        elif kind == "bad_box":
            wrong = label, _misplaced(random, box)
        elif kind == "spurious":
            others = [item[1] for item in objects_of(records.take(np.array([image])))[0]]
            wrong = label, _on_nothing(random, box, others, records.images.size[image][::-1])
            right, place = None, len(objects[image])
            objects[image].append(None)
        objects[image][place] = wrong
        errors.append(Error(kind, image, label, place, right, wrong))
    return objects, errors


def _misplaced(random, box):
    """Moved and resized, to an IoU between 0.2 and 0.5."""
    start, size = np.array(box).reshape(2, 2)
    while True:
        moved = [*(start + random.normal(0, 0.3, 2) * size).clip(min=0), *(size * np.exp(random.normal(0, 0.25, 2)))]
        if 0.2 <= iou(moved, [box])[0] <= 0.5:
            return list(map(float, moved))


def _on_nothing(random, box, others, image_size):
    """Of the same size, where it overlaps the other boxes least."""
    tried = [[*map(float, random.random(2) * (image_size - box[2:])), *box[2:]] for _ in range(10)]
    return min(tried, key=lambda place: iou(place, others).max())


def errors_found(findings, errors):
    """For each (image, box), the planted error that it lies on, or None. Each error is found once."""
    left, found = {}, []
    for error in errors:
        left.setdefault(error.image, []).append(error)
    for image, box in findings:
        near = left.get(image, [])
        hit = next((one for one in near if iou(box, [x[1] for x in (one.right, one.wrong) if x]).max() >= 0.5), None)
        if hit:
            near.remove(hit)
        found.append(hit)
    return found
