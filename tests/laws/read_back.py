"""For the law that what raydet writes, it reads back the same: a made-up set to write, and what "the same" means."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from pycocotools import mask as rle

from raydet.data import readers
from raydet.data.marks import MODEL_LABELLED
from raydet.data.requirements import DataRequirements
from raydet.data.sets import read_set
from raydet.data.writers.labelled import LabelSet
from raydet.data.writers.whole_sets import WholeSets
from raydet.job.schema import Dataset
from tests.laws.formats import FORMATS
from tests.laws.made_up import SIDE, marks_of, picture
from tests.support.bars import polygon

ROTATED = DataRequirements(tasks=("bbox", "obb"))


@dataclass(frozen=True)
class Seen:
    """One object, as training and scoring see it."""

    name: str | None  # None for a region to ignore
    box: tuple
    is_crowd: bool
    is_difficult: bool
    keypoints: tuple  # those that are labelled, each with its number
    mask: np.ndarray | None
    obb: list | None  # where it was read for a model of rotated boxes


def made_up_labels(folder, task, form, plan):
    """A set that a tool has exported in `form`: as labels to write, and the objects that raydet reads in it."""
    folder.mkdir(parents=True)
    marks_by_image = marks_of(plan, FORMATS[form].kinds(task), 0, task == "rotated")
    images = {f"{number}.png": own for number, own in enumerate(marks_by_image)}
    for number, (name, marks) in enumerate(images.items()):
        picture(marks, number).save(folder / name)
    entry = Dataset(**FORMATS[form].write(folder, images, task))
    item = read_set(entry, "set", "train", ROTATED if task == "rotated" else DataRequirements())
    if entry.catalog:
        DatasetCatalog.remove(entry.catalog)
        MetadataCatalog.remove(entry.catalog)
    expected = objects_in(item.records)
    assert {name: len(own) for name, own in expected.items()} == {name: len(own) for name, own in images.items()}
    if task == "rotated":
        for name, marks in images.items():
            assert all(any(is_same_box(own.obb, mark.obb) for own in expected[name]) for mark in marks)
    whole = WholeSets([item])
    assert not whole.lacking
    return LabelSet(lambda: map(whole.image, whole.files), whole.categories, whole.root, "Made up."), expected


def as_prelabels(labels, expected):
    """The same, as if a model had found its single objects."""

    def images():
        for image in labels.images():
            single = [item for item in image.objects if not item["iscrowd"] and item["category_id"] != -1]
            objects = [item | {"score": 0.75, MODEL_LABELLED: True} for item in single]
            yield replace(image, objects=objects, is_from_people=False)

    single = {file: [own for own in objects if own.name and not own.is_crowd] for file, objects in expected.items()}
    return replace(labels, images=images), single


def read(entry, needs=None):
    return readers.read(Dataset(**entry), "set", needs)


def is_same_box(one, other, pixels=0.01):
    """Whether two rotated boxes have one outline, however each counts its sides and its angle."""
    return polygon(one).hausdorff_distance(polygon(other)) < pixels


def objects_in(records):
    """By the name of each image."""
    return {
        Path(file).name: [_seen(records, row) for row in records.rows(index)]
        for index, file in enumerate(records.files())
    }


def _seen(records, row):
    objects, fields = records.objects, records.annotation(row)
    label = objects.label[row]
    mask = fields.get("segmentation")
    if isinstance(mask, list):
        mask = rle.merge(rle.frPyObjects(mask, SIDE, SIDE))
    points = np.reshape(fields.get("keypoints", []), (-1, 3)).round(3).tolist()
    return Seen(
        name=records.classes[label] if label >= 0 else None,
        box=tuple(objects.box[row].round(3).tolist()),
        is_crowd=bool(objects.crowd[row]) and label >= 0,
        is_difficult=bool(objects.difficult[row]),
        keypoints=tuple((number, *point) for number, point in enumerate(points) if point[2]),
        mask=rle.decode(mask) > 0 if mask and label >= 0 else None,
        obb=fields.get("obb"),
    )


def assert_same(found, expected, has=("mask", "keypoints", "is_difficult"), least_iou=1.0):
    """`has` is what the format holds beside classes, boxes and crowds."""
    assert found.keys() == expected.keys()
    for file in expected:
        ours, theirs = (sorted(side[file], key=lambda own: own.box) for side in (found, expected))
        keys = ["name", "box", "is_crowd", *(key for key in has if key != "mask")]
        assert [[getattr(own, key) for key in keys] for own in ours] == [
            [getattr(own, key) for key in keys] for own in theirs
        ]
        for one, other in zip(ours, theirs, strict=True) if "mask" in has else ():
            assert (one.mask is None) == (other.mask is None)
            if other.mask is not None:
                assert (one.mask & other.mask).sum() / (one.mask | other.mask).sum() >= least_iou


def assert_same_rotated_boxes(found, expected):
    """Formats round in their own ways, so the boxes need only be close."""
    assert found.keys() == expected.keys()
    for file in expected:
        ours, theirs = (
            sorted(side[file], key=lambda own: np.round(own.obb[:2]).tolist()) for side in (found, expected)
        )
        for one, other in zip(ours, theirs, strict=True):
            assert (one.name, one.is_crowd) == (other.name, other.is_crowd)
            assert is_same_box(one.obb, other.obb)
            assert np.allclose(one.box, other.box, atol=0.01)
