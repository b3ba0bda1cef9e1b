"""What the data teaches when the job sets nothing."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import raydet
from raydet import InputError
from raydet.data.readers.discover import discover
from raydet.run.dry_run import dry_run
from raydet.run.resolve import Resolver
from raydet.utils.class_ids import unique_ids
from tests.data.test_datasets import load, problem
from tests.support.drawn import BOX, names, photos, write_set
from tests.support.jobs import edit_json, write_coco

OTHER = (30, 30, 20, 8)


def test_classes_follow_the_first_files_ids_and_further_ones_come_after():
    first = write_coco("a.json", [[("apple", BOX), ("zebra", OTHER)]], {7: "apple", 2: "zebra", 5: "mango", 6: "none"})
    second = write_coco("b.json", [[("bee", BOX), ("mango", OTHER)]])
    assert load([first, second]).classes == ("zebra", "mango", "apple", "bee")


def test_a_format_without_an_order_is_sorted():
    write_set("a", photos([0]))
    shapes = [{"label": name, "coordinates": {"x": 20, "y": 20, "width": 9, "height": 9}} for name in ("nut", "bolt")]
    Path("a/labels.json").write_text(json.dumps([{"image": "photo0.png", "annotations": shapes}]))
    assert load(["a/labels.json"]).classes == ("bolt", "nut")


def test_a_projects_model_keeps_a_row_for_each_declared_class(tiny):
    data = {"data.train": [write_set("a", photos([0]), ("zebra", "none", "apple"), [[("zebra", BOX), ("apple", BOX)]])]}
    project = {"imports": ["tests.support.toy"], "model.overrides.MODEL.META_ARCHITECTURE": "Toy", "data.val": []}
    assert Resolver()(tiny(data | {"data.val": []})).datasets.classes == ("zebra", "apple")
    assert Resolver()(tiny(data | project)).datasets.classes == ("zebra", "none", "apple")


@pytest.mark.parametrize("weights", ["", "model_best.pth"])
def test_the_classes_of_an_earlier_run_keep_their_numbers(tiny, trained, weights):
    data = write_set("a", photos([0]), ("arc", "triangle"), [[("arc", BOX), ("triangle", OTHER)]])
    job = tiny({"data.train": [data], "data.val": [], "model.weights": str(Path(trained.folder, weights))})
    assert Resolver()(job).datasets.classes == (*trained.classes, "arc")


def test_two_files_that_both_count_from_one_get_ids_of_their_own():
    assert load([write_set("a", photos([0]), ["car"]), write_set("b", photos([1]), ["sign"])]).class_ids == (1, 2)


@given(st.lists(st.none() | st.integers(0, 6) | st.sampled_from("ab")))
def test_ids_are_unique_and_the_first_to_want_one_gets_it(wanted):
    ids = unique_ids(wanted)
    assert len(set(ids)) == len(wanted)
    assert all(ids[wanted.index(class_id)] == class_id for class_id in wanted if class_id is not None)


def test_a_class_that_a_file_does_not_declare_is_unlabelled_there():
    cars, signs = write_set("a", photos([0]), ["car"]), write_set("b", photos([1]), ["sign", "car"])
    loaded = load([cars, signs])
    assert loaded.train.unlabelled().tolist() == [[False, True], [False, False]]
    assert problem(loaded, "undeclared_class").examples == ("sign",)
    assert not load([cars | {"unlabelled": []}, signs]).train.has_unlabelled


def test_a_model_whose_loss_is_out_of_reach_is_refused_until_the_job_decides(tiny):
    sets = [write_set("a", photos([0]), ["car"]), write_set("b", photos([1]), ["sign"])]
    toy = {"imports": ["tests.support.toy"], "model.overrides.MODEL.META_ARCHITECTURE": "Toy", "data.val": []}
    with pytest.raises(InputError, match=r"`unlabelled: \[\]`"):
        dry_run(Resolver()(tiny(toy | {"data.train": sets})))
    dry_run(Resolver()(tiny(toy | {"data.train": [entry | {"unlabelled": []} for entry in sets]})))


@pytest.mark.parametrize(
    ("settings", "is_kept"),
    [
        ({}, True),
        ({"data.background_images": "drop"}, False),
        ({"model.overrides.DATALOADER.FILTER_EMPTY_ANNOTATIONS": True}, False),
        ({"model.config": "COCO-Detection/retinanet_R_50_FPN_1x.yaml"}, False),
        ({"model.config": "COCO-Detection/retinanet_R_50_FPN_1x.yaml", "data.background_images": "keep"}, True),
    ],
)
def test_presets_keep_background_images_but_not_those_that_hide_objects(tiny, settings, is_kept):
    objects = [[("bolt", BOX)], [], [("bolt", BOX, {"iscrowd": 1})], [("bolt", (5, 5, 0, 0))]]
    data = {"data.train": [write_set("a", photos(range(4)), objects=objects)], "data.val": []}
    datasets = Resolver()(tiny(data | settings)).datasets
    assert names(datasets.train) == (["photo0.png", "photo1.png"] if is_kept else ["photo0.png"])
    assert "data.background_images" in " ".join(map(str, datasets.problems))


@pytest.mark.parametrize("preset", ["aligned_r18", "retinanet_r18", "mask_rcnn_r18"])
def test_a_batch_of_background_images_alone_trains(tiny, preset):
    objects = [[("bolt", BOX, {"segmentation": [[8, 8, 32, 8, 32, 24]]})], *[[]] * 9]
    data = {"data.train": [write_set("a", photos(range(10)), objects=objects)], "data.val": []}
    job = tiny(data | {"model.config": f"raydet/{preset}", "training.steps": 4, "training.batch_size": 2})
    assert raydet.train(job).metrics["total_loss"] > 0


def test_a_box_that_is_there_twice_is_scored_once():
    val = write_coco("val.json", [[("cat", BOX), ("cat", BOX), ("cat", OTHER)]])
    assert len(load([write_coco("train.json", [[("cat", BOX)]])], [val]).val[0].records.objects.label) == 2


def test_an_image_in_two_files_is_read_once_unless_they_disagree():
    write_set("a", photos(range(3)))
    shutil.copy("a/labels.json", "a/labels - Copy.json")
    files = [Path("a/labels.json").absolute(), Path("a/labels - Copy.json").absolute()]
    assert len(load(files).train.objects.label) == 3
    assert [Path(entry.path).name for entry in discover(str(Path("a").absolute())).data.train] == ["labels.json"]
    edit_json(files[1], lambda content: content["annotations"][1].update(bbox=OTHER))
    with pytest.raises(InputError, match=r"labels\.json and .*labels - Copy\.json both label .*photo1\.png"):
        load(files)


def test_copies_of_a_file_in_a_folder_of_them_are_read_once():
    write_set("a", photos(range(2)))
    Path("a/labels.json").unlink()

    def write(name, number, right):
        shape = {"label": "bolt", "shape_type": "rectangle", "points": [[8, 8], [right, 24]]}
        Path("a", name).write_text(json.dumps({"imagePath": f"photo{number}.png", "shapes": [shape]}))

    for name, number in (("photo0.json", 0), ("photo0 - Copy.json", 0), ("photo1.json", 1)):
        write(name, number, 32)
    assert names(load([Path("a").absolute()]).train) == ["photo0.png", "photo1.png"]
    write("photo0 - Copy.json", 0, 40)
    with pytest.raises(InputError, match=r"photo0 - Copy\.json and .*photo0\.json both label"):
        load([Path("a").absolute()])


def test_two_files_may_label_different_classes_in_one_image():
    cars = write_set("a", photos([0]), ["car"])
    shutil.move(cars["path"], "a/cars.json")
    signs = write_set("a", photos([0]), ["sign"])
    assert load([Path("a/cars.json").absolute(), signs]).train.unlabelled().tolist() == [[False, True], [True, False]]
