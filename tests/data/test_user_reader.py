"""A reader of the user's own gets all that the built-in formats get."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from detectron2.structures import BoxMode
from PIL import Image

import raydet
from raydet import InputError
from raydet.data import readers
from raydet.job import jobfile
from raydet.job.schema import Dataset
from raydet.store import documents
from tests.support.jobs import differing

CAT = {"bbox": [1, 2, 11, 22], "bbox_mode": BoxMode.XYXY_ABS, "category": "cat"}
COCO_READER = """
import json

def read(path):
    coco = json.load(open(path))
    names = {category["id"]: category["name"] for category in coco["categories"]}
    for image in coco["images"]:
        objects = [item for item in coco["annotations"] if item["image_id"] == image["id"]]
        objects = [{"bbox": item["bbox"], "bbox_mode": 1, "category": names[item["category_id"]]} for item in objects]
        yield {"file_name": image["file_name"], "annotations": objects}
"""


@pytest.fixture(autouse=True)
def _own_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_format", None)


def read_with(function, **settings):
    """The records that `function` gives for labels.bin, which lies beside a.png."""
    sys.modules["my_format"] = type(sys)("my_format")
    sys.modules["my_format"].read = function
    Path("labels.bin").touch()
    Image.new("RGB", (60, 40)).save("a.png")
    entry = {"path": str(Path("labels.bin").absolute()), "format": "my_format:read"} | settings
    return readers.read(Dataset(**entry), "source").records


def one_image(*annotations, **fields):
    return lambda path: [{"file_name": "a.png", "annotations": list(annotations), **fields}]


def test_corners_become_a_box_without_rounding():
    records = read_with(one_image(CAT | {"bbox": np.array([0.1, 0.2, 10.1, 20.2])}))
    assert records[0]["annotations"][0]["bbox"] == [0.1, 0.2, 10.1 - 0.1, 20.2 - 0.2]


@pytest.mark.parametrize(("flag", "is_set"), [("0", False), ("", False), ("1", True), (np.True_, True)])
def test_a_flag_may_be_text(flag, is_set):
    objects = read_with(one_image(CAT | {"iscrowd": flag, "difficult": flag})).objects
    assert (bool(objects.crowd[0]), bool(objects.difficult[0])) == (is_set, is_set)


def test_the_records_are_indexed_as_a_list_is():
    records = read_with(one_image(CAT))
    assert [records[-1]] == records[:5] == [records[0]]


def test_an_id_of_numpys_can_be_stored():
    record = read_with(one_image(CAT, image_id=np.int64(7)))[0]
    assert json.loads(documents.encode({"image_id": record["image_id"]})) == {"image_id": 7}


def test_a_relative_file_name_starts_beside_the_labels():
    assert read_with(one_image(CAT)).files() == [str(Path("a.png").absolute())]


def test_a_relative_file_name_starts_at_the_datasets_images():
    Path("photos").mkdir()
    Image.new("RGB", (60, 40)).save("photos/a.png")
    records = read_with(one_image(CAT), images=str(Path("photos").absolute()))
    assert records.files() == [str(Path("photos/a.png").absolute())]


def test_other_fields_reach_the_mapper():
    record = read_with(one_image(CAT | {"depth": 3.5}, camera="left"))[0]
    assert (record["camera"], record["annotations"][0]["depth"]) == ("left", 3.5)


def test_a_crowd_without_a_class_is_a_region_to_ignore():
    objects = read_with(one_image(CAT | {"iscrowd": 1}, CAT | {"iscrowd": 1, "category": None})).objects
    assert list(zip(objects.label, objects.crowd, strict=True)) == [(0, True), (-1, True)]


def test_it_gets_the_split_and_its_arguments():
    def read(path, split, name):
        return one_image(CAT | {"category": f"{name} in {split}"})(path)

    assert read_with(read, split="val", format={"target": "my_format:read", "name": "owl"}).classes == ("owl in val",)


def test_a_split_that_it_would_ignore_is_refused():
    with pytest.raises(InputError, match="Give the reader a parameter `split`"):
        read_with(one_image(CAT), split="val")


def _fails_late(path):
    yield {"file_name": "a.png", "annotations": []}
    raise KeyError("left")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (_fails_late, r"'my_format:read' failed: KeyError: 'left' \(.*test_user_reader.py, line \d+\)"),
        (lambda path: None, "returned None. Return or yield one dict for each image"),
        (lambda path: {"images": []}, "Return or yield one dict for each image"),
        (lambda path: [("a.png", [])], "record 0 of 'my_format:read' is .* Make it a dict"),
        (lambda path: [{"annotations": []}], "record 0 .* has no `file_name`"),
        (lambda path: [{"file_name": "a.png", "objects": [CAT]}], "has no `annotations`"),
        (one_image(CAT, [1, 2, 3, 4]), r"\(a.png\), annotation 1 is .* Make it a dict"),
        (one_image({"bbox": [1, 2, 3, 4], "category": "cat"}), "has no `bbox_mode`. Give BoxMode.XYXY_ABS"),
        (one_image(CAT | {"bbox_mode": BoxMode.XYXY_REL}), "has the `bbox_mode`"),
        (one_image(CAT | {"bbox": [1, 2, 3, 4, 45]}), "Give four numbers"),
        (one_image(CAT | {"bbox": [1, 2, 3, float("nan")]}), "annotation 0 is malformed.* not numbers of pixels"),
        (one_image(CAT | {"category": None, "category_id": 0, "iscrowd": 1}), "has no `category`. Give the name"),
        (one_image(CAT, sem_seg_file_name="map.png"), "Register the set in DatasetCatalog"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_its_fix(function, message):
    with pytest.raises(InputError, match=f"labels.bin: .*{message}"):
        read_with(function)


def test_an_unknown_module_is_named_with_the_dataset():
    with pytest.raises(InputError, match=r"labels.bin: the format 'nowhere:read' cannot be found .*python_path"):
        read_with(None, format="nowhere:read")


def test_an_unknown_format_lists_the_known_ones(toy):
    with pytest.raises(InputError, match=r"data.train.0.format: expected coco, .* module:name, not 'csv'"):
        toy({"data.train.0.format": "csv"})


def test_an_override_gives_a_reader_an_argument(toy):
    job = toy({"data.train.0.format": "my_format:read", "data.train.0.format.scale": 2})
    assert jobfile.value_at(job, "data.train.0.format") == {"target": "my_format:read", "scale": 2}


def test_a_job_lists_all_the_modules_that_it_names(toy):
    named = {"data.val.0.format": "a:read", "sampling.sampler": "b.c:Own", "augment": ["mosaic", "d:Blur"]}
    assert sorted(toy(named).user_modules) == ["a", "b.c", "d", "tests.support.toy"]


@pytest.fixture
def job(tiny, shapes):
    """It names no code but its reader, which is in neither the working directory nor sys.path."""
    Path("code").mkdir()
    Path("code/my_format.py").write_text(COCO_READER)
    entry = {"path": str(shapes / "studio_train.json"), "format": "my_format:read", "holdout": 0.25}
    return tiny({"python_path": ["code"], "data": {"train": [entry]}, "training.steps": 2})


def forget_the_reader():
    del sys.modules["my_format"]
    sys.path.remove(str(Path("code").absolute()))


def test_it_trains_the_same_weights_as_the_built_in_format(job):
    job = jobfile.override(job, {"data.classes": ["circle", "square", "triangle", "cross"]})
    built_in = jobfile.override(job, {"name": "built-in", "data.train.0.format": "coco"})
    assert differing(raydet.train(job).folder, raydet.train(built_in).folder) == []


def test_a_run_finds_its_reader_again_to_be_scored(job):
    result = raydet.train(job)
    forget_the_reader()
    assert raydet.evaluate(result.folder)["bbox/AP"] == result.best.value


def test_a_run_predicts_without_its_reader(job, shapes):
    result = raydet.train(job)
    forget_the_reader()
    Path("code/my_format.py").write_text("raise ImportError")
    assert "instances" in raydet.load_model(result.folder)(shapes / "images/studio_val_000.png")


def test_a_run_keeps_a_checksum_of_its_reader(job):
    assert "the code in my_format" in json.loads(Path(raydet.train(job).folder, "run.json").read_text())["checksums"]
