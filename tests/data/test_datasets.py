from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from raydet import InputError
from raydet.data import datasets
from raydet.data.images.reading import read_image
from raydet.data.readers.discover import discover
from raydet.data.requirements import DataRequirements
from raydet.job.schema import Data
from tests.support.jobs import edit_json, shared, write_coco

BOX = (2, 2, 10, 10)


def load(train, val=(), needs=None, thorough=False, **settings):
    def entries(items):
        return [item if isinstance(item, dict) else {"path": str(item)} for item in items]

    return datasets.load(
        Data(train=entries(train), val=entries(val), **settings), needs or DataRequirements(), thorough
    )


def problem(loaded, kind):
    (found,) = (item for item in loaded.problems if item.kind == kind)
    return found


def test_sets_that_number_and_spell_classes_differently_share_one_label_space():
    train = write_coco("train.json", [[("Dog", BOX), ("cat", BOX)]], {0: "dummy", 10: "Dog", 11: "cat"})
    val = write_coco("val.json", [[(" dog", BOX), ("owl", BOX)]], {0: "owl", 3: " dog"})
    loaded = load([train], [val])
    assert loaded.classes == ("Dog", "cat", "owl")
    assert loaded.class_ids == (10, 11, 0)
    assert loaded.val[0].records.objects.label.tolist() == [0, 2]
    assert problem(loaded, "class_only_in_val").examples == ("owl",)


def test_classes_and_rename_choose_the_label_space_and_what_they_drop_is_reported():
    file = write_coco("a.json", [[("puppy", BOX), ("cat", BOX), ("owl", BOX)]])
    loaded = load([{"path": str(file), "rename": {"puppy": "dog"}}], classes=["dog", "cat"])
    assert loaded.train.objects.label.tolist() == [0, 1]
    assert problem(loaded, "unlisted_class").examples == ("owl",)


def test_a_source_that_declares_a_class_and_has_no_box_of_it_is_warned_of():
    loaded = load(
        [
            write_coco("a.json", [[("cat", BOX), ("dog", BOX)]]),
            write_coco("b.json", [[("cat", BOX)]], {1: "cat", 2: "dog"}),
        ]
    )
    assert str(problem(loaded, "class_missing_in_source")).startswith("b: 1 class")


def test_empty_boxes_are_dropped_and_overshooting_ones_clipped_and_their_files_named():
    loaded = load([write_coco("a.json", [[("cat", (50, 30, 30, 30))], [("cat", BOX), ("cat", (5, 5, 0, 3))]])])
    assert loaded.train.objects.box.tolist() == [[50, 30, 10, 10], list(BOX)]
    assert (problem(loaded, "clipped_box").examples, problem(loaded, "empty_box").examples) == (
        ("a0.png",),
        ("a1.png",),
    )


def test_a_polygon_of_two_points_stays_for_boxes_and_is_reported_for_masks():
    file = write_coco("a.json", [[("cat", BOX)] * 2])
    polygons = [[[2, 2, 12, 12]], [[2, 2, 12, 2, 12, 12]]]
    edit_json(file, lambda content: [item.update(segmentation=polygons.pop()) for item in content["annotations"]])
    assert len(load([file]).train.objects.label) == 2
    with_masks = load([file], needs=DataRequirements(("bbox", "segm")))
    assert (len(with_masks.train.objects.label), problem(with_masks, "no_mask").count) == (2, 1)


def test_images_with_only_crowds_leave_training_but_stay_in_validation():
    file = write_coco("a.json", [[("cat", BOX)], [("cat", BOX)], []])
    edit_json(file, lambda content: content["annotations"][1].update(iscrowd=1))
    loaded = load([file], [file])
    assert (len(loaded.train), len(loaded.val[0].records), loaded.val[0].leakage.was_trained.sum()) == (1, 3, 1)
    assert [item.examples for item in loaded.problems if item.kind == "empty_image"] == [("a2.png",), ("a1.png",)]


def test_an_empty_set_is_an_error_that_names_it():
    with pytest.raises(InputError, match=r"none\.json has no images"):
        load([write_coco("a.json", [[("cat", BOX)]]), write_coco("none.json", [])])


def test_missing_truncated_and_resized_images_are_named():
    file = write_coco("a.json", [[("cat", BOX)]] * 3)
    Path("a0.png").unlink()
    Image.effect_noise((60, 40), 50).save("a1.png")
    Path("a1.png").write_bytes(Path("a1.png").read_bytes()[:300])
    Image.new("RGB", (30, 20)).save("a2.png")
    found = {item.kind: str(item) for item in load([file], thorough=True).problems if item.severity == "error"}
    assert "a0.png" in found["missing_image"]
    assert "a1.png" in found["unreadable_image"]
    assert "a2.png is 30x20 upright but recorded as 60x40" in found["size_mismatch"]


def test_an_exif_rotation_works_where_the_labels_are_upright_and_is_named_where_they_are_not():
    file = write_coco("a.json", [[("cat", BOX)]])
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 60)).save("a0.png", "JPEG", exif=exif)
    assert not load([file]).problems
    assert read_image(str(Path("a0.png").absolute()), (40, 60), (20, 30)).size == (30, 20)
    Image.new("RGB", (60, 40)).save("a0.png", "JPEG", exif=exif)
    assert "EXIF" in str(problem(load([file]), "size_mismatch"))


@pytest.mark.parametrize(
    ("image", "kind"),
    [
        *((Image.new("RGB", (4, 4), (102,) * 3).convert(mode), "PNG") for mode in ("L", "RGBA", "P", "LA")),
        (Image.new("RGB", (4, 4), (102,) * 3).convert("CMYK"), "JPEG"),
        (Image.fromarray(np.full((4, 4), 102 * 257, np.uint16)), "PNG"),
    ],
)
def test_any_kind_of_image_is_read_as_the_colour_it_shows(image, kind):
    image.save("image.jpg", kind)
    assert np.array(read_image("image.jpg")) == pytest.approx(np.full((4, 4, 3), 102), abs=1)


def test_an_image_with_too_many_pixels_is_refused_from_its_header():
    Path("huge.pgm").write_bytes(b"P5 13000 13000 255\n")
    with pytest.raises(InputError, match="Cut it into tiles"):
        read_image("huge.pgm")


def test_a_holdout_is_the_same_whatever_the_order_of_the_file():
    file = write_coco("a.json", [[("cat", BOX)]] * 10)

    def split():
        loaded = load([{"path": str(file), "holdout": 0.3}])
        return [{record["file_name"] for record in records} for records in (loaded.train, loaded.val[0].records)]

    train, val = split()
    edit_json(file, lambda content: content["images"].reverse())
    assert (len(train), len(val), train & val) == (7, 3, set())
    assert split() == [train, val]


@pytest.mark.parametrize(
    ("folder", "train", "val"),
    [
        ("bccd", 205, 87),
        ("chess", 58, 29),
        ("fruits_nuts", 14, 4),
        ("formats/cvat_coco", 80, 20),
        ("formats/cvat_yolo", 80, 20),
    ],
)
def test_an_export_is_split_as_its_makers_meant(folder, train, val):
    loaded = datasets.load(discover(str(shared(folder))).data, DataRequirements())
    assert (len(loaded.train), len(loaded.val[0].records)) == (train, val)
