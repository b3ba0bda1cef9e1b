"""DOTA's label files, in the layouts that its own download, MMRotate and Roboflow have."""

from pathlib import Path

import pytest
from PIL import Image

from raydet import InputError
from raydet.data import readers
from raydet.data.readers.discover import discover
from raydet.data.requirements import DataRequirements
from raydet.data.sets import read_set
from raydet.job.schema import Dataset

CORNERS = "8 8 32 8 32 24 8 24"
ROW = f"{CORNERS} ship 0\n"
LAYOUTS = {  # the folders of a split's labels and of its images
    "DOTA": ("{}/labelTxt", "{}/images"),
    "with a version": ("{}/labelTxt-v1.0", "{}/images"),
    "unpacked": ("{}/labelTxt-v1.5/DOTA-v1.5_{}", "{}/images/part1"),
    "MMRotate": ("{}/annfiles", "{}/images"),
    "splits inside": ("labelTxt/{}", "images/{}"),
}


def add(labels, images, name, rows=ROW):
    """An image below `set`, and its label file unless `rows` is None."""
    for folder in (labels, images):
        Path("set", folder).mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (64, 48)).save(Path("set", images, f"{name}.png"))
    if rows is not None:
        Path("set", labels, f"{name}.txt").write_bytes(rows.encode())


def with_splits(layout="DOTA"):
    for split in ("train", "val"):
        add(*(folder.replace("{}", split) for folder in LAYOUTS[layout]), split)


def entry(path="set", **more):
    return Dataset(path=str(Path(path).absolute()), **more)


def names(dataset, role="train"):
    """Of the images that have an object."""
    records = read_set(dataset, "set", role, DataRequirements()).records
    return [Path(records.file(image)).stem for image in records.objects.image]


def read_rows(rows):
    add("labelTxt", "images", "a", rows)
    return readers.read(entry(), "set").records


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sets_folder_means_the_split_that_it_is_named_for(layout):
    with_splits(layout)
    assert names(entry()) == ["train"]
    assert names(entry(), "val") == ["val"]
    assert names(entry(split="valid")) == ["val"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_init_finds_each_split(layout):
    with_splits(layout)
    data = discover(str(Path("set").absolute())).data
    assert [names(dataset) for dataset in data.train] == [["train"]]
    assert [names(dataset, "val") for dataset in data.val] == [["val"]]


@pytest.mark.parametrize("path", ["set", "set/data.yaml"])
def test_roboflows_description_does_not_make_it_yolo(path):
    with_splits()
    Path("set/data.yaml").write_text("train: train/images\nval: val/images\nnames: [ship]")
    Path("set/README.roboflow.txt").write_text("Ships are annotated in YOLOv5 Oriented Object Detection format.")
    assert names(entry(path), "val") == ["val"]
    data = discover(str(Path(path).absolute())).data
    assert [names(dataset) for dataset in (*data.train, *data.val)] == [["train"], ["val"]]
    (problem,) = readers.read(entry(path, format="yolo"), "set").problems
    assert "labelTxt is in DOTA's format: set `path` to it, and `format` to dota" in problem.message


def test_a_yolo_set_stays_one_beside_the_dota_labels_that_it_was_made_from():
    add("labelTxt", "images", "a")
    add("labels", "images", "a", "0 0.5 0.5 0.2 0.2")
    Path("set/data.yaml").write_text("train: images\nnames: [ship]")
    assert readers.detect_format(entry().path) == "yolo"


@pytest.mark.parametrize("place", ["set", "set/labelTxt"])
def test_a_list_of_classes_is_no_label_file(place):
    add("labelTxt", "images", "a")
    Path(place, "classes.txt").write_text("ship")
    (dataset,) = discover(str(Path("set").absolute())).data.train
    assert [problem.kind for problem in readers.read(dataset, "set").problems] == ["rotated_box"]


def test_a_split_may_have_any_name_and_one_that_is_not_there_is_named():
    with_splits()
    add("day2/labelTxt", "day2/images", "a")
    assert names(entry(split="day2")) == ["a"]
    with pytest.raises(InputError, match=r"has no split 'test'.*train, val"):
        names(entry(), "test")


def test_of_two_versions_of_the_labels_the_path_must_name_one():
    add("labelTxt-v1.0", "images", "a")
    add("labelTxt-v1.5", "images", "a", ROW * 2)
    with pytest.raises(InputError, match=r"several folders of labels.*Set `path` to one"):
        names(entry())
    with pytest.raises(InputError, match="two readings"):
        discover(str(Path("set").absolute()))
    assert names(entry("set/labelTxt-v1.5")) == ["a", "a"]


def test_images_that_are_elsewhere_are_named_by_the_job():
    add("labelTxt", "photos", "a")
    with pytest.raises(InputError, match=r"labelTxt has no images.*Set this dataset's `images`"):
        names(entry())
    with pytest.raises(InputError, match="labelTxt: left out, as there is no folder `images`"):
        discover(str(Path("set").absolute()))
    assert names(entry(images=str(Path("set/photos").absolute()))) == ["a"]


def test_a_set_may_be_at_a_url():
    with_splits()
    assert names(Dataset(path=f"file://{Path('set').absolute()}"), "val") == ["val"]


def test_files_without_a_partner_are_reported():
    add("labelTxt", "images", "a")
    add("labelTxt", "images", "empty", "")
    add("labelTxt", "images", "bare", None)
    Path("set/labelTxt/lost.txt").write_text(ROW)
    Image.new("RGB", (64, 48)).save("set/images/a.jpg")
    found = readers.read(entry(), "set")
    assert [Path(file).name for file in found.without_label_file] == ["bare.png"]
    examples = {problem.kind: problem.examples for problem in found.problems}
    assert (examples["no_label_file"], examples["label_without_image"]) == (("bare.png",), ("lost.txt",))
    assert [problem.kind for problem in found.problems if problem.severity == "error"] == ["two_images_for_a_label"]


def test_headers_are_passed_over_and_any_flag_but_0_is_difficult():
    rows = ["\ufeffimagesource:GoogleEarth", "gsd:null", "", *(f"{CORNERS} ship {flag}" for flag in ("", 0, 1, 2))]
    records = read_rows("\r\n".join(rows))
    assert records.objects.difficult.tolist() == [False, False, True, True]
    assert records.objects.box.tolist() == [[8, 8, 24, 16]] * 4


@pytest.mark.parametrize(("end", "name"), [("oil tank 0", "oil tank"), ("oil tank", "oil tank"), ("7 0", "7")])
def test_a_class_may_have_spaces_or_be_a_whole_number(end, name):
    assert read_rows(f"{CORNERS} {end}").classes == (name,)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("8 8 32 24 ship 0", "does not begin with eight numbers. Write `x1 y1"),
        ("8,8,32,8,32,24,8,24,ship,0", "with spaces between them"),
        ("8 8 32 8 32 nan 8 24 ship 0", "does not begin with eight numbers"),
        (CORNERS, "has no class"),
        ("0 0.1 0.1 0.5 0.1 0.5 0.5 0.1 0.5", "has the number 0.5 where its class belongs.*in pixels"),
        (f"{CORNERS} 8 16 ship 0", "has the number 8 where its class belongs"),
        (f"{CORNERS} ship 0.93", "ends with 0.93. After the class, write 1 for a difficult object"),
    ],
)
def test_a_bad_row_is_refused_with_its_file_its_line_and_the_fix(row, message):
    with pytest.raises(InputError, match=rf"labelTxt/a.txt, line 2.*{message}"):
        read_rows(ROW + row)
