"""Masks, groups and several images in the tools' own formats, and what `init` makes of a folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as rle

import raydet
from raydet import InputError
from raydet.api.init.job_file import write_starter
from raydet.data.readers import masks
from raydet.data.readers.labelme import unpack_images
from raydet.evaluation.scoring import Detections, Scorer
from raydet.job.schema import Data
from tests.data.test_exports import BOX, CASES, OTHER, load, objects
from tests.support.jobs import shared, write_coco


def copied(name):
    return Path(shutil.copytree(CASES / name / "export", "export"))


def started(place="export", skip=()):
    write_starter(str(place), Path("job.yaml"), skip, print)
    return raydet.load_job("job.yaml")


@pytest.mark.parametrize("name", ["cvat-mask-loose-frame", "label-studio-brush", "labelme-mask-shapes"])
def test_a_painted_mask_is_read_and_its_box_is_around_its_pixels(name):
    train = load(copied(name)).train
    assert [key[1:] for key in objects(train).elements()] == [BOX] * 3
    expected = np.zeros((48, 64))
    expected[8:24, 8:32] = 1
    assert np.array_equal(rle.decode(train.annotation(0)["segmentation"]), expected)


def test_cvats_shapes_of_one_group_and_class_are_one_object():
    file = copied("cvat-grouped-parts") / "annotations.xml"
    text = file.read_text().replace('z_order="0"/>', 'z_order="0" group_id="1"/>')  # the plug joins the group
    file.write_text(text)
    train = load(file).train
    assert objects(train) == {("cable", 4, 8, 52, 16): 3, ("plug", 24, 30, 16, 12): 3}
    assert len(train.annotation(0)["segmentation"]) == 2
    file.write_text(text.replace('group_id="1"', 'group_id="0"'))
    assert objects(load(file).train).total() == 9


def test_a_cvat_group_may_mix_a_mask_a_polygon_and_a_box():
    file = copied("cvat-mask-loose-frame") / "annotations.xml"
    name = load(file).classes[0]
    more = (
        f'<polygon label="{name}" points="40,30;50,30;50,40;40,40" group_id="4"/>'
        f'<box label="{name}" xtl="2" ytl="8" xbr="30" ybr="20" group_id="4"/><mask group_id="4" '
    )
    file.write_text(file.read_text().replace("<mask ", more))
    train = load(file).train
    assert objects(train) == {(name, 2, 8, 48, 32): 3}
    assert rle.area(train.annotation(0)["segmentation"]) == 24 * 16 + 100


def test_a_detection_in_labelmes_ignored_region_is_neither_right_nor_wrong():
    path = str(copied("labelme-ignore-label").absolute())
    (val,) = load(Data(train=[{"path": path}], val=[{"path": path}])).val
    assert val.records.classes == ("bolt",)
    found = val.records.objects
    right = [
        [image, *box, 0.5, 0]
        for image, box, label in zip(found.image, found.box, found.label, strict=True)
        if not label
    ]
    region = found.box[found.label < 0][0]

    def score(box):
        return Scorer(val, ["bbox"], ["f"]).score(Detections(np.array([*right, [0, *box, 0.9, 0]])))["bbox/AP"]

    assert (score(region), score([0, 40, 6, 6])) == (100, pytest.approx(75))


def test_labelmes_embedded_images_are_unpacked_on_any_machine_and_the_export_is_left_alone():
    export = copied("labelme-image-data")
    found = load(export)
    assert [key[1:] for key in objects(found.train).elements()] == [BOX] * 3
    assert [Path(file).name for file in found.train.files()] == ["p0.png", "p1.png", "p2.png"]
    assert not found.problems and not list(export.glob("*.png"))
    content = Path(found.train.file(0)).read_bytes()
    shutil.rmtree(".cache")
    unpack_images(found.embedded_images)
    assert Path(found.train.file(0)).read_bytes() == content


def by_image(file):
    return {
        Path(record["file_name"]).stem: [tuple(item["bbox"]) for item in record["annotations"]]
        for record in load(file).train
    }


def test_label_studios_to_name_says_which_image_a_box_is_on():
    file = copied("label-studio-two-images") / "project.json"
    assert by_image(file) == {f"{side}_{n}": [box] for side, box in (("left", BOX), ("right", OTHER)) for n in range(3)}
    tasks = json.loads(text := file.read_text())
    for task in tasks:  # the second image is now only shown, so it must not be taught as background
        del task["annotations"][0]["result"][1]
    file.write_text(json.dumps(tasks))
    assert by_image(file) == {f"left_{n}": [BOX] for n in range(3)}
    file.write_text(text.replace('"to_name": "image2"', '"to_name": "thermal"'))
    with pytest.raises(InputError, match=r"task 1 has several images .* \('thermal'\)"):
        load(file)


def test_label_studios_json_min_gives_the_same_brush_masks():
    file = copied("label-studio-brush") / "project.json"
    whole, entries = objects(load(file).train), []
    for task in json.loads(file.read_text()):
        (result,) = task["annotations"][0]["result"]
        region = result["value"] | {key: result[key] for key in ("original_width", "original_height")}
        entries.append(task["data"] | {"id": task["id"], "annotation_id": 1, "tag": [region]})
    file.write_text(json.dumps(entries))
    assert objects(load(file).train) == whole != {}


def test_a_null_coordinate_is_named():
    file = copied("label-studio-two-images") / "project.json"
    file.write_text(file.read_text().replace('"x": 56.25', '"x": null'))
    with pytest.raises(InputError, match=r"task 1 is malformed \(`x` is null in the region b"):
        load(file)


@given(arrays(bool, st.tuples(st.integers(1, 6), st.integers(1, 6))), st.booleans())
def test_label_studios_stream_is_read_whether_a_stretch_repeats_or_lists_its_values(mask, repeats):
    bits = f"{4 * mask.size:032b}{7:05b}" + "".join(f"{width - 1:04b}" for width in (3, 4, 8, 16))
    for value in 255 * mask.ravel():
        bits += f"{repeats:b}01{3:04b}" + f"{value:08b}" * (1 if repeats else 4)
    packed = np.packbits([int(bit) for bit in bits]).tolist()
    assert np.array_equal(rle.decode(masks.from_label_studio(packed, mask.shape)), mask)


def test_init_passes_over_logs_but_not_over_damaged_annotations(capsys):
    export = copied("labelme-mask-shapes")
    (export / "metrics.json").write_text('{"iteration": 19, "lr": 0.1}\n{"iteration": 39, "lr": 0.1}\n')
    (export / "camera.xml").write_text("<exposure>3</exposure><gain>2</gain>")
    (export / "batch2.json").write_text('{"images": [{"id": 1, "file_na')
    with pytest.raises(InputError, match=r"batch2\.json is cut off"):
        started()
    (export / "old").mkdir()
    (export / "batch2.json").rename(export / "old/batch2.json")
    assert len(load(started(skip=["old"]).data).counts) == 1
    assert "metrics.json: left out, as it holds no annotations" in capsys.readouterr().out


def test_init_names_sets_by_what_tells_them_apart():
    for name in ("line_a/annotations/instances_default", "line_b/result", "line_a/valid/_annotations.coco"):
        (file := Path(f"bolts/{name}.json")).parent.mkdir(parents=True, exist_ok=True)
        write_coco(file, [[("bolt", BOX)]] * 2)
    data = started("bolts").data
    assert [item.name for item in (*data.train, *data.val)] == ["bolts-line_a", "bolts-line_b", "bolts-line_a-valid"]


def test_init_picks_a_keypoint_model_for_keypoints():
    assert "keypoint_rcnn" in started(shared("keypoints_animals/zebra")).model.config
