"""What raydet writes, it reads back the same. `test_trip_through_tools.py` puts the tools in between."""

import tempfile
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from lxml import etree
from PIL import Image
from pycocotools import mask as rle

from raydet.data import outlines
from raydet.data.readers import masks
from raydet.data.writers import brush, coco, label_studio, voc, yolo
from raydet.data.writers.labelled import LabelledImage, LabelSet, model_labelled
from raydet.utils import paths
from tests.laws.formats import TASKS_AND_FORMATS, WITH_ROTATED_BOXES
from tests.laws.made_up import PLANS
from tests.laws.read_back import (
    ROTATED,
    as_prelabels,
    assert_same,
    assert_same_rotated_boxes,
    made_up_labels,
    objects_in,
    read,
)

WITH_OBJECTS = [pair for pair in TASKS_AND_FORMATS if pair[0] in ("boxes", "masks", "keypoints")]
WRITERS = {"coco.json": coco, "tasks.json": label_studio, "yolo": yolo, "voc": voc}
PIXELS = arrays(bool, st.tuples(st.integers(1, 12), st.integers(1, 12)), fill=st.nothing()).filter(np.any)
BOLT = {"id": 7, "name": "bolt"}


@pytest.mark.parametrize(("task", "form"), WITH_OBJECTS + WITH_ROTATED_BOXES)
@settings(max_examples=3)
@given(plan=PLANS)
def test_peoples_labels_in_any_format_come_back_whole_from_coco_and_label_studio(task, form, plan):
    with tempfile.TemporaryDirectory() as root:
        labels, expected = made_up_labels(Path(root, "set"), task, form, plan)
        needs, compare = (ROTATED, assert_same_rotated_boxes) if task == "rotated" else (None, assert_same)
        if task == "rotated":  # they are written as boxes that a tool can turn
            assert not [
                item for image in labels.images() for item in image.objects if {"obb", "segmentation"} & {*item}
            ]
        for writer in (coco, label_studio):
            found = read(writer.write(labels, f"{root}/written.json"), needs)
            compare(objects_in(found.records), expected)
            assert (found.model_labelled, found.unkept) == ((), ())


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("task", ["masks", "keypoints", "rotated"])
@settings(max_examples=3)
@given(plan=PLANS)
def test_prelabels_come_back_the_same_and_marked(name, task, plan):
    with tempfile.TemporaryDirectory() as root:
        labels, expected = as_prelabels(*made_up_labels(Path(root, "set"), task, "coco", plan))
        found = read(WRITERS[name].write(labels, f"{root}/{name}"), ROTATED if task == "rotated" else None)
    objects = objects_in(found.records)
    assert found.model_labelled == tuple(found.records.files())
    if name == "tasks.json":  # a task in which the model has found nothing is not background
        expected = {file: own for file, own in expected.items() if own}
    if name == "yolo" and task == "masks":  # a box among polygons becomes its corners
        boxes = {(file, own.box) for file in expected for own in expected[file] if own.mask is None}
        objects = {
            file: [replace(own, mask=None) if (file, own.box) in boxes else own for own in objects[file]]
            for file in objects
        }
    has = {"voc": [], "yolo": ["mask" if task == "masks" else "keypoints"]}.get(name, ["mask", "keypoints"])
    if task == "rotated":
        assert_same_rotated_boxes(objects, expected)
    else:
        assert_same(objects, expected, has)


@given(PIXELS)
def test_a_brush_mask_comes_back_pixel_for_pixel(pixels):
    assert (rle.decode(masks.from_label_studio(brush.packed(pixels), pixels.shape)) == pixels).all()


@given(PIXELS)
def test_one_polygon_covers_a_mask_of_any_parts_and_holes(pixels):
    pixels = pixels.repeat(8, 0).repeat(8, 1)
    polygon = outlines.one_polygon({"segmentation": rle.encode(np.asfortranarray(pixels, np.uint8))})
    drawn = rle.decode(rle.frPyObjects([polygon.ravel().tolist()], *pixels.shape)[0]) > 0
    assert (drawn != pixels).sum() <= 0.02 * pixels.sum()  # a slanting bridge may touch a few


def prelabels_of(names, root, categories=(BOLT,)):
    """The box of the nth image begins at n."""

    def images():
        for number, name in enumerate(names):
            yield LabelledImage(
                paths.join(root, name), 30, 40, [model_labelled(categories[0], [number, 2, 10, 11.5], 0.5)]
            )

    return LabelSet(images, list(categories), root, "Model-labelled.\nBy a test.")


@pytest.mark.parametrize("name", WRITERS)
def test_awkward_names_keep_their_own_labels_and_their_order(name, tmp_path):
    names = ["z.jpg", "a.jpg", "a.png", "a.jpg.png", "day 2/a.jpg", "images/train/ü%20&#.jpg"]
    for file in names:
        (tmp_path / "new" / file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 30)).save(tmp_path / "new" / file)
    labels = prelabels_of(names, str(tmp_path / "new"), [{"id": 0, "name": '<no>: "1" & #2'}])
    records = read(WRITERS[name].write(labels, str(tmp_path / "out" / name))).records
    assert records.files() == [str(tmp_path / "new" / file) for file in names]
    assert records.objects.box[:, 0].round(3).tolist() == [0, 1, 2, 3, 4, 5]
    assert records.classes == ('<no>: "1" & #2',)
    if name in ("yolo", "voc"):
        assert sorted(WRITERS[name].names(labels)) == paths.visible_files(str(tmp_path / "out" / name))
    if name == "tasks.json":
        assert etree.fromstring(label_studio.config(labels)).xpath("//Label/@value") == list(records.classes)


@pytest.mark.parametrize("name", WRITERS)
def test_images_and_labels_may_be_at_a_url(name, tmp_path):
    (tmp_path / "new").mkdir()
    Image.new("RGB", (40, 30)).save(tmp_path / "new" / "a.png")
    labels = prelabels_of(["a.png"], f"file://{tmp_path}/new")
    records = read(WRITERS[name].write(labels, f"file://{tmp_path}/out/{name}")).records
    assert (records.files(), records.objects.box.round(3).tolist()) == (
        [f"file://{tmp_path}/new/a.png"],
        [[0, 2, 10, 11.5]],
    )


def test_a_yolo_class_is_its_place_among_the_categories(tmp_path):
    labels = replace(prelabels_of(["a.png"], "/new"), categories=[{"id": 9, "name": "nut"}, BOLT])
    yolo.write(labels, str(tmp_path))
    assert (tmp_path / "labels/train/a.txt").read_text() == "1 0.125 0.2583333 0.25 0.3833333\n"


@pytest.mark.parametrize("name", WRITERS)
def test_memory_does_not_grow_with_the_images(name, tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "write_bytes", lambda path, content: None)  # thousands of files would take seconds

    def peak(count):
        def images():
            return (
                LabelledImage(f"/new/{number}.png", 30, 40, [model_labelled(BOLT, [1, 2, 3, 4], 0.5)])
                for number in range(count)
            )

        tracemalloc.start()
        WRITERS[name].write(LabelSet(images, [BOLT], "/new", ""), str(tmp_path / name))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    few = peak(200)
    assert peak(1200) - few < 1000 * 64  # two hashes of each name, and less than any of its labels
