"""One rotated box, as each tool writes it. The numbers are derived below.

The image is 200 by 100. The box is 50 by 20, has its centre at (80, 40), and is turned clockwise by the angle whose
cosine is 0.8 and whose sine is 0.6. Half of its width is then (20, 15), and half of its height (-6, 8).
"""

import json
import math
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from lxml import etree
from PIL import Image

from raydet import InputError
from raydet.data.readers import rotated
from raydet.data.writers import coco, label_studio, voc, yolo
from raydet.data.writers.from_records import labelled_image
from raydet.data.writers.labelled import LabelledImage, LabelSet, model_labelled
from tests.laws.read_back import ROTATED, is_same_box, read
from tests.support.jobs import shared

RADIANS, DEGREES = 0.6435011088, 36.8698976458
OBB = [80, 40, 50, 20, RADIANS]
CORNERS = [[66, 17], [106, 47], [94, 63], [54, 33]]
FLAT = [66, 17, 106, 47, 94, 63, 54, 33]
UPRIGHT = [54, 17, 52, 46]
UNTURNED = [55, 30, 50, 20]
YOLO_ROW = "0 0.33 0.17 0.53 0.47 0.47 0.63 0.27 0.33"
CAR = {"id": 1, "name": "car"}
WRITERS = {"coco.json": coco, "tasks.json": label_studio, "yolo": yolo, "voc": voc}


@pytest.fixture(autouse=True)
def image():
    Image.new("RGB", (200, 100)).save("a.png")
    yield
    if "cars" in DatasetCatalog:
        DatasetCatalog.remove("cars")
        MetadataCatalog.remove("cars")


def saved(name, content, path=None):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return {"path": str(Path(path or name).absolute())}


def tags(**texts):
    return "".join(f"<{tag}>{text}</{tag}>" for tag, text in texts.items())


def in_voc(*boxes):
    objects = "".join(f"<object><name>car</name>{box}</object>" for box in boxes)
    return saved("a.xml", f"<annotation><size>{tags(width=200, height=100)}</size>{objects}</annotation>", ".")


def in_yolo(rows):
    saved("a.txt", rows)
    return saved("data.yaml", "train: .\nnames: [car]")


def in_coco(*objects):
    annotations = [{"id": number, "image_id": 1, "category_id": 1} | own for number, own in enumerate(objects, 1)]
    images = [{"id": 1, "file_name": "a.png", "width": 200, "height": 100}]
    return saved("set.json", {"images": images, "annotations": annotations, "categories": [CAR]})


def in_labelme(*shapes):
    content = {"imagePath": "a.png", "imageWidth": 200, "imageHeight": 100}
    return saved("a.json", content | {"shapes": [{"label": "car"} | shape for shape in shapes]}, ".")


def in_catalog(**fields):
    annotation = {"category_id": 0, "bbox_mode": BoxMode.XYWHA_ABS} | fields
    record = {"file_name": "a.png", "height": 100, "width": 200, "annotations": [annotation]}
    DatasetCatalog.register("cars", lambda: [record])
    MetadataCatalog.get("cars").thing_classes = ["car"]
    return {"catalog": "cars"}


def in_own_format(**fields):
    annotation = {"category": "car", "bbox_mode": BoxMode.XYWHA_ABS} | fields
    record = {"file_name": "a.png", "height": 100, "width": 200, "annotations": [annotation]}
    Path("labels.bin").write_bytes(pickle.dumps([record]))
    return {"path": str(Path("labels.bin").absolute()), "format": "tests.laws.formats:read_pickle"}


ROBNDBOX = tags(robndbox=tags(cx=80, cy=40, w=50, h=20, angle=RADIANS))
POLYGON = tags(polygon=tags(x1=66, y1=17, x2=106, y2=47, x3=94, y3=63, x4=54, y4=33))
AROUND = tags(bndbox=tags(xmin=54, ymin=17, xmax=106, ymax=63))
CVATS_VOC = tags(
    bndbox=tags(xmin=55, ymin=30, xmax=105, ymax=50),
    attributes=tags(attribute=tags(name="rotation", value=DEGREES)),
)
CVATS_XML = f"""<annotations><image name="a.png" width="200" height="100">
<box label="car" xtl="55" ytl="30" xbr="105" ybr="50" rotation="{DEGREES}"/></image></annotations>"""
RECTANGLE = {"x": 33, "y": 17, "width": 25, "height": 20, "rotation": DEGREES, "rectanglelabels": ["car"]}
SIZE = {"original_width": 200, "original_height": 100}
FORMS = {
    "DOTA": lambda: saved("a.txt", "66 17 106 47 94 63 54 33 car 0", "."),
    "DOTA, anticlockwise from another corner": lambda: saved("a.txt", "94 63 106 47 66 17 54 33 car", "."),
    "YOLO": lambda: in_yolo(YOLO_ROW),
    "roLabelImg": lambda: in_voc(ROBNDBOX),
    "corners in VOC": lambda: in_voc(POLYGON),
    "CVAT": lambda: saved("annotations.xml", CVATS_XML),
    "CVAT's VOC": lambda: in_voc(CVATS_VOC),
    "CVAT's COCO": lambda: in_coco({"bbox": UNTURNED, "segmentation": [], "attributes": {"rotation": DEGREES}}),
    "corners in COCO": lambda: in_coco({"bbox": FLAT}),
    "Label Studio": lambda: saved(
        "set.json", [{"data": {"image": "a.png"}, "annotations": [{"result": [SIZE | {"value": RECTANGLE}]}]}]
    ),
    "JSON-MIN": lambda: saved("set.json", [{"image": "a.png", "annotation_id": 1, "label": [SIZE | RECTANGLE]}]),
    "LabelMe": lambda: in_labelme({"shape_type": "oriented_rectangle", "points": CORNERS}),
    "X-AnyLabeling": lambda: in_labelme({"shape_type": "rotation", "points": CORNERS, "direction": RADIANS}),
    "catalog": lambda: in_catalog(bbox=[80, 40, 50, 20, -DEGREES]),
    "own reader": lambda: in_own_format(bbox=np.array([80, 40, 50, 20, -DEGREES])),
}
# These also state the upright box, so a model of upright boxes has nothing to be told.
BESIDE_THE_UPRIGHT_BOX = {
    "robndbox beside bndbox": lambda: in_voc(AROUND + ROBNDBOX),
    "corners beside bndbox": lambda: in_voc(AROUND + POLYGON),
    "polygon in COCO": lambda: in_coco({"bbox": UPRIGHT, "segmentation": [FLAT]}),
    "obb in COCO": lambda: in_coco({"bbox": UPRIGHT, "obb": OBB}),
}
EVERY_FORM = FORMS | BESIDE_THE_UPRIGHT_BOX


def close(numbers):
    return pytest.approx(numbers, abs=1e-4)


def rotated_boxes(entry):
    records = read(entry, ROTATED).records
    return [records.annotation(row).get("obb") for row in range(len(records.objects.label))]


def written(records):
    """The objects of the first image, as the writers get them."""
    return labelled_image(records, 0, [1]).objects


def labels_of(*objects):
    image = LabelledImage(str(Path("a.png").absolute()), 100, 200, list(objects), is_from_people=True)
    return LabelSet(lambda: [image], [CAR], str(Path.cwd()), "")


@pytest.mark.parametrize("form", EVERY_FORM)
def test_every_form_gives_the_same_rotated_box(form):
    found = read(EVERY_FORM[form](), ROTATED)
    (item,) = found.records[0]["annotations"]
    assert item["obb"] == close(OBB)
    assert (item["bbox"], item["bbox_mode"]) == (close([80, 40, 50, 20, -DEGREES]), BoxMode.XYWHA_ABS)
    assert found.records.objects.box[0].tolist() == close(UPRIGHT)
    assert not found.problems


@pytest.mark.parametrize("form", EVERY_FORM)
def test_a_box_model_gets_the_upright_box_and_init_can_still_see_the_angle(form):
    records = read(EVERY_FORM[form]()).records
    (item,) = records[0]["annotations"]
    assert BoxMode.convert(item["bbox"], item["bbox_mode"], BoxMode.XYXY_ABS) == close([54, 17, 106, 63])
    assert rotated.drawn_box(records, 0) == close(OBB)


@pytest.mark.parametrize("form", FORMS)
def test_a_box_model_is_told_which_model_learns_the_angle(form):
    (problem,) = read(FORMS[form]()).problems
    assert problem.kind == "rotated_box"
    assert "raydet/rotated_r18" in problem.message


@pytest.mark.parametrize("needs", [None, ROTATED], ids=["box model", "rotated model"])
@pytest.mark.parametrize("form", EVERY_FORM)
def test_every_form_keeps_its_angle_in_a_review_file(form, needs):
    labels = labels_of(*written(read(EVERY_FORM[form](), needs).records))
    for writer in (coco, label_studio):
        assert rotated_boxes(writer.write(labels, str(Path("review.json").absolute()))) == [close(OBB)]


@pytest.mark.parametrize(("degrees", "expected"), [(0, 0), (30, 30), (60, 30), (90, 0), (-100, 10), (225, 45)])
def test_tilt_is_the_angle_to_the_nearest_axis(degrees, expected):
    assert math.degrees(rotated.angle_off_axis([0, 0, 2, 1, math.radians(degrees)])) == close(expected)


@pytest.mark.parametrize(
    "entry",
    [
        lambda: in_voc(tags(robndbox=tags(cx=80, cy=40, w=50, h=20, angle=0))),
        lambda: saved("a.txt", "55 30 105 30 105 50 55 50 car 0", "."),
        lambda: in_yolo("0 0.275 0.3 0.525 0.3 0.525 0.5 0.275 0.5"),
        lambda: in_labelme({"shape_type": "rotation", "points": [[55, 30], [105, 30], [105, 50], [55, 50]]}),
        lambda: in_catalog(bbox=[80, 40, 50, 20, 0]),
        lambda: in_own_format(bbox=[80, 40, 50, 20, 0]),
    ],
)
def test_a_rotated_box_at_an_angle_of_0_is_still_one(entry):
    assert rotated_boxes(entry()) == [close([80, 40, 50, 20, 0])]


def test_an_upright_box_has_an_angle_of_0_only_among_rotated_boxes():
    upright = {"bbox": UNTURNED, "attributes": {"rotation": 0.0}}
    corners = {"bbox": UPRIGHT, "segmentation": [FLAT]}
    mask = {"bbox": UPRIGHT, "segmentation": [[*FLAT, 66, 25]]}
    assert rotated_boxes(in_coco(upright)) == [None]
    assert rotated_boxes(in_coco(upright, corners)) == [close([80, 40, 50, 20, 0]), close(OBB)]
    assert rotated_boxes(in_coco(upright, corners, mask))[0] is None


def test_a_mask_gives_the_smallest_rotated_box_around_all_of_its_parts():
    ends = [[66, 17, 70, 20, 54, 33], [106, 47, 94, 63, 90, 60]]
    assert rotated_boxes(in_coco({"bbox": UPRIGHT, "segmentation": ends})) == [close(OBB)]


@pytest.mark.parametrize("kind", ["oriented_rectangle", "rotation"])
def test_labelmes_rotated_rectangles_are_separate_objects_even_in_one_group(kind):
    shapes = [{"shape_type": kind, "points": np.add(CORNERS, (x, 0)).tolist(), "group_id": 1} for x in (0, 60)]
    assert rotated_boxes(in_labelme(*shapes)) == [close(OBB), close([140, *OBB[1:]])]


def test_a_catalogs_five_numbers_reach_a_mapper_as_they_are():
    (item,) = read(in_catalog(bbox=[80, 40, 50, 20, 170])).records[0]["annotations"]
    assert (item["bbox"], item["bbox_mode"]) == ([80, 40, 50, 20, 170], BoxMode.XYWHA_ABS)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (lambda: in_catalog(bbox=UNTURNED), "a.png has a `bbox` of 4 numbers.*Give five with BoxMode.XYWHA_ABS"),
        (lambda: in_catalog(bbox=OBB, bbox_mode=BoxMode.XYWH_ABS), "a.png has a `bbox` of 5 numbers"),
        (lambda: in_own_format(bbox=UNTURNED), "annotation 0 has the `bbox`.*five with BoxMode.XYWHA_ABS"),
        (lambda: in_own_format(bbox=[80, 40, 50, 20, math.nan]), "annotation 0 is malformed"),
        (lambda: in_coco({"bbox": UPRIGHT, "obb": FLAT}), "a.png has the `obb`.*width, height and radians"),
        (lambda: in_voc(tags(robndbox=tags(cx=80, cy=40, w=50, h=20))), "a.xml: <robndbox/angle> is ''"),
        (lambda: in_yolo("0 66 17 106 47 94 63 54 33"), "a.txt, line 1: coordinates must be shares"),
    ],
)
def test_a_malformed_rotated_box_is_refused_with_its_place(entry, message):
    with pytest.raises(InputError, match=message):
        read(entry(), ROTATED)


def test_a_field_named_obb_that_is_something_else_does_not_stop_a_box_model():
    assert rotated.drawn_box(read(in_coco({"bbox": UPRIGHT, "obb": "yes"})).records, 0) is None


def test_corners_that_are_no_rectangle_are_written_as_they_were_drawn():
    (item,) = written(read(saved("a.txt", "66 17 106 47 94 63 58 30 car 0", "."), ROTATED).records)
    assert item["segmentation"] == [[66, 17, 106, 47, 94, 63, 58, 30]]
    assert "obb" not in item


def test_an_object_with_a_mask_and_a_rotated_box_of_its_own_is_written_with_both():
    triangle = [70, 30, 90, 45, 70, 40]
    (item,) = written(read(in_catalog(bbox=[80, 40, 50, 20, -DEGREES], segmentation=[triangle]), ROTATED).records)
    assert (item["bbox"], item["segmentation"], item["obb"]) == (close(UPRIGHT), [triangle], close(OBB))


def test_yolo_gets_four_corners_for_every_object_of_a_set_with_a_rotated_box():
    turned = {"category_id": 1, "bbox": UNTURNED, "attributes": {"rotation": DEGREES}}
    first = labels_of({"category_id": 1, "bbox": [20, 10, 40, 30]}).images()[0]
    second = replace(first, file=str(Path("b.png").absolute()), objects=[turned])
    yolo.write(replace(labels_of(), images=lambda: [first, second]), "out")
    assert Path("out/labels/train/a.txt").read_text() == "0 0.1 0.1 0.3 0.1 0.3 0.4 0.1 0.4\n"
    assert Path("out/labels/train/b.txt").read_text() == f"{YOLO_ROW}\n"


def test_voc_has_a_rotated_box_both_as_cvat_and_as_rolabelimg_read_it():
    voc.write(labels_of({"category_id": 1, "bbox": UNTURNED, "attributes": {"rotation": DEGREES}}), "out")
    item = etree.parse("out/Annotations/a.xml").find("object")
    assert [float(tag.text) for tag in item.find("bndbox")] == [55, 30, 105, 50]
    assert float(item.findtext("attributes/attribute[name='rotation']/value")) == close(DEGREES)
    assert item.findtext("type") == "robndbox"
    assert [float(item.findtext(f"robndbox/{tag}")) for tag in ("cx", "cy", "w", "h", "angle")] == close(OBB)


@pytest.mark.parametrize("name", WRITERS)
def test_a_models_box_comes_back_whole_even_far_past_the_edge(name):
    box = [190, 90, 200, 10, 0.75]
    labels = labels_of(model_labelled(CAR, [0, 0, 1, 1], 0.5, obb=box))
    image = replace(labels.images()[0], is_from_people=False)
    entry = WRITERS[name].write(replace(labels, images=lambda: [image]), str(Path("out", name).absolute()))
    (found,) = rotated_boxes(entry)
    assert is_same_box(found, box)


def test_label_studio_gets_a_box_from_a_corner_that_is_in_the_image():
    # 45 pixels lower than the usual box and half a turn further, its first corners are at (94, 108) and (54, 78).
    item = {"category_id": 1, "bbox": [55, 75, 50, 20], "attributes": {"rotation": DEGREES + 180}}
    label_studio.write(labels_of(item), "tasks.json")
    (region,) = json.loads(Path("tasks.json").read_text())[0]["annotations"][0]["result"]
    numbers = [region["value"][key] for key in ("x", "y", "width", "height", "rotation")]
    assert numbers == close([27, 78, 10, 50, DEGREES + 270])


def test_every_object_of_a_real_rolabelimg_set_has_the_numbers_of_its_file():
    folder = shared("drone") / "val"
    expected = [
        close([float(box.findtext(tag)) for tag in ("cx", "cy", "w", "h", "angle")])
        for file in sorted(folder.glob("*.xml"))
        for box in etree.parse(file).iter("robndbox")
    ]
    assert len(expected) == 688
    assert rotated_boxes({"path": str(folder)}) == expected
