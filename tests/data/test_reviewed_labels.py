"""Pre-labels and an audit's review files, as they come back from a labelling tool or without having been in one."""

import json
import shutil
from pathlib import Path

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances

from raydet.data import readers
from raydet.data.checks.problems import raise_fatal
from raydet.data.datasets import load
from raydet.data.requirements import DataRequirements
from raydet.data.writers import coco, label_studio, voc, yolo
from raydet.data.writers.labelled import LabelledImage, LabelSet, model_labelled
from raydet.job.schema import Data, Dataset
from raydet.utils.errors import InputError
from tests.support.drawn import BOX, names, photos, write_set

WRITERS = {"coco.json": coco, "tasks.json": label_studio, "yolo": yolo, "voc": voc}
BOLT = {"id": 1, "name": "bolt"}
ELSEWHERE = (40, 40, 16, 16)
ACCEPTED = {"score": 0.8, "attributes": {"model_labelled": True}}


def loaded(**data):
    found = load(Data(**data), DataRequirements())
    raise_fatal(found.problems)
    return found


def boxes(records):
    classes = [*records.classes, None]
    return sorted(
        (
            (classes[label], *box)
            for label, box in zip(records.objects.label, records.objects.box.round(3).tolist(), strict=True)
        ),
        key=str,
    )


def notes(found):
    return [problem.kind for problem in found.problems if problem.kind != "image_found_by_name"]


def prelabels(name, box=ELSEWHERE, count=3):
    """A model's box in each of the images of the folder `new`."""
    root = Path("new").absolute()
    root.mkdir(exist_ok=True)
    for file, picture in photos(range(count)).items():
        picture.save(root / file)
    images = [
        LabelledImage(str(root / file), 64, 64, [model_labelled(BOLT, box, 0.8)]) for file in photos(range(count))
    ]
    return WRITERS[name].write(LabelSet(lambda: images, [BOLT], str(root), ""), str(Path("out", name).absolute()))


def export(folder, objects, classes=("bolt",), count=3, file="export.json"):
    """A tool's COCO export, with the same objects in each image."""
    entry = write_set(folder, photos(range(count)), classes, [objects] * count)
    return {"path": str(Path(entry["path"]).rename(Path(entry["path"]).with_name(file)))}


@pytest.mark.parametrize("name", WRITERS)
def test_unreviewed_prelabels_are_trained_on_with_one_line(name):
    found = loaded(train=[prelabels(name)])
    assert boxes(found.train) == [("bolt", *ELSEWHERE)] * 3
    assert notes(found) == ["model_labelled"]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("role", ["val", "test", "holdout"])
def test_no_model_is_scored_against_unreviewed_prelabels(name, role):
    data = {"train": [write_set("old", photos(range(10, 14)))]}
    if role == "holdout":
        data["train"].append(prelabels(name) | {"holdout": 0.34})
    else:
        data[role] = [prelabels(name)]
    with pytest.raises(InputError, match=r"3 images have model-labelled .* scored against a model"):
        loaded(**data)


def test_a_yolo_file_that_was_edited_in_place_is_a_persons():
    entry = prelabels("yolo")
    Path("out/yolo/labels/train/photo0.txt").write_text("0 0.5 0.5 0.25 0.25\n")
    untouched = Path("out/yolo/labels/train/photo1.txt")
    untouched.write_bytes(untouched.read_bytes().replace(b"\n", b"\r\n"))
    marked = readers.read(Dataset(**entry), "").model_labelled
    assert [Path(file).name for file in marked] == ["photo1.png", "photo2.png"]


def test_an_export_in_which_the_marks_survive_as_attributes_is_peoples():
    found = loaded(train=[write_set("old", photos(range(10, 14)))], val=[export("new", [("bolt", BOX, ACCEPTED)])])
    assert (len(found.val[0].records), notes(found)) == (3, [])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("folder", ["new", "copies"])
@pytest.mark.parametrize("order", [1, -1])
def test_prelabels_give_way_to_their_corrected_export(name, folder, order):
    found = loaded(train=[prelabels(name), export(folder, [("bolt", BOX)], count=2)][::order])
    assert boxes(found.train) == sorted([("bolt", *BOX)] * 2 + [("bolt", *ELSEWHERE)], key=str)


def test_two_models_prelabels_for_one_image_are_refused():
    with pytest.raises(InputError, match=r"coco\.json and .*tasks\.json both label"):
        loaded(train=[prelabels("coco.json"), prelabels("tasks.json", BOX)])


SQUARE = {"segmentation": [[8, 8, 32, 8, 32, 24, 8, 24]], "keypoints": [10, 10, 2]}
CORRECTIONS = {
    "an accepted box": [("bolt", BOX, SQUARE), ("bolt", ELSEWHERE, ACCEPTED)],
    "a box with only its score": [("bolt", BOX, SQUARE), ("bolt", ELSEWHERE, {"score": 0.8})],
    "a deleted box": [],
    "a mask": [("bolt", BOX, SQUARE | {"segmentation": [[8, 8, 32, 8, 32, 24]]})],
    "a keypoint": [("bolt", BOX, SQUARE | {"keypoints": [14, 10, 2]})],
    "a crowd": [("bolt", BOX, SQUARE | {"iscrowd": 1})],
}


@pytest.mark.parametrize("correction", CORRECTIONS)
def test_a_reviewed_file_beside_the_first_is_refused_with_both_names(correction):
    first = export("set", [("bolt", BOX, SQUARE)], file="first.json")
    with pytest.raises(InputError, match=r"first\.json and .*export\.json both label"):
        loaded(train=[first, export("set", CORRECTIONS[correction])])


def test_a_reviewed_file_with_its_own_copies_of_the_images_is_refused_too():
    first = export("set", [("bolt", BOX)], file="first.json")
    reviewed = export("download", [("bolt", ELSEWHERE)], ("bolt", "model-labelled: bolt"))
    with pytest.raises(InputError, match=r"first\.json and .*export\.json both label .* in place of"):
        loaded(train=[first, reviewed])


def test_sets_that_a_model_has_filled_in_for_each_other_share_an_image():
    by_model = {"score": 0.8, "model_labelled": True}
    classes = ("bolt", "nut")
    bolts = export("set", [("bolt", BOX), ("nut", (41, 40, 16, 16), by_model)], classes, file="bolts.json")
    nuts = export("set", [("bolt", (9, 8, 24, 16), by_model), ("nut", ELSEWHERE)], classes, file="nuts.json")
    assert len(loaded(train=[bolts, nuts]).train) == 6


def test_a_filled_in_set_gives_way_to_its_corrected_export():
    classes = ("bolt", "nut")
    filled = export(
        "set", [("bolt", BOX), ("nut", (30, 40, 16, 16), {"model_labelled": True})], classes, file="filled.json"
    )
    found = loaded(train=[filled, export("set", [("bolt", BOX), ("nut", ELSEWHERE, ACCEPTED)], classes)])
    assert boxes(found.train) == [("bolt", *BOX)] * 3 + [("nut", *ELSEWHERE)] * 3


def with_left_overs(name):
    """A person's bolt, and three suggestions: to remove it, to call it a nut, and to add another."""
    root = Path("set").absolute()
    root.mkdir()
    photos([0])["photo0.png"].save(root / "photo0.png")
    objects = {
        "model-labelled: remove": BOX,
        "Model-labelled- nut": BOX,
        "bolt": BOX,
        "model-labelled: bolt": ELSEWHERE,
    }
    if name == "cvat":
        shapes = "".join(
            f'<box label="{label}" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>'
            for label, (x, y, w, h) in objects.items()
        )
        (root / "a.xml").write_text(
            f'<annotations><image name="photo0.png" width="64" height="64">{shapes}</image></annotations>'
        )
        return {"path": str(root / "a.xml")}
    categories = [{"id": number, "name": label} for number, label in enumerate(objects, 1)]
    drawn = [{"category_id": number, "bbox": list(box)} for number, box in enumerate(objects.values(), 1)]
    image = LabelledImage(str(root / "photo0.png"), 64, 64, drawn)
    return WRITERS[name].write(LabelSet(lambda: [image], categories, str(root), ""), str(Path(name).absolute()))


@pytest.mark.parametrize("name", [*WRITERS, "cvat"])
def test_a_left_over_suggestion_is_neither_a_class_nor_background(name):
    found = loaded(train=[with_left_overs(name)])
    assert found.classes == ("bolt",)
    assert boxes(found.train) == [("bolt", *BOX), (None, *ELSEWHERE)]
    assert notes(found) == ["left_over_suggestion"]


def test_a_left_over_suggestion_does_not_excuse_a_detection():
    found = loaded(train=[write_set("old", photos(range(10, 14)))], val=[with_left_overs("coco.json")])
    assert boxes(found.val[0].records) == [("bolt", *BOX)]


def test_a_catalog_that_has_a_suggestions_class_is_refused():
    register_coco_instances("left-overs", {}, with_left_overs("coco.json")["path"], "set")
    try:
        with pytest.raises(InputError, match="'model-labelled: remove' of an audit's review"):
            loaded(train=["left-overs"])
    finally:
        DatasetCatalog.remove("left-overs")
        MetadataCatalog.remove("left-overs")


def test_rename_cannot_accept_suggestions_since_some_would_label_an_object_twice():
    with pytest.raises(InputError, match="cannot accept 'model-labelled: bolt'"):
        loaded(train=[with_left_overs("coco.json") | {"rename": {"model-labelled: bolt": "bolt"}}])


def edited_tasks(entry, edit):
    tasks = json.loads(Path(entry["path"]).read_text())
    edit(tasks)
    Path(entry["path"]).write_text(json.dumps(tasks))
    return entry


def test_tasks_that_people_have_not_reached_are_left_out():
    def submit_the_first(tasks):
        tasks[0]["annotations"] = [{"result": tasks[0]["predictions"][0]["result"]}]

    found = loaded(train=[edited_tasks(prelabels("tasks.json"), submit_the_first)])
    assert (names(found.train), notes(found)) == (["photo0.png"], ["unannotated_image"])


def test_tasks_still_open_after_their_images_have_moved():
    entry = prelabels("tasks.json")
    assert names(loaded(train=[entry | {"images": str(Path(shutil.move("new", "moved")).absolute())}]).train) == list(
        photos(range(3))
    )


def posed_task(box=BOX):
    Path("a.png").write_bytes(b"")
    item = {"category_id": 1, "bbox": list(box)} | SQUARE | {"keypoints": [10, 10, 1, 0, 0, 0]}
    image = LabelledImage(str(Path("a.png").absolute()), 64, 64, [item])
    labels = LabelSet(lambda: [image], [BOLT | {"keypoints": ["head", "tip"]}], str(Path.cwd()), "")
    return label_studio.write(labels, str(Path("tasks.json").absolute()))


def test_a_keypoint_that_was_added_without_nesting_joins_the_box_around_it():
    def add_the_tip(tasks):
        value = {"x": 25, "y": 25, "keypointlabels": ["tip"]}
        tasks[0]["annotations"][0]["result"].append(
            {"id": "new", "original_width": 64, "original_height": 64, "value": value}
        )

    records = readers.read(Dataset(**edited_tasks(posed_task(), add_the_tip)), "").records
    assert records.annotation(0)["keypoints"] == [10.5, 10.5, 1, 16, 16, 2]


def test_a_box_grows_with_an_outline_that_was_dragged_out_but_not_with_one_that_always_passed_it():
    def drag(tasks):
        tasks[0]["annotations"][0]["result"][1]["value"]["points"][2] = [75, 50]

    assert boxes(readers.read(Dataset(**edited_tasks(posed_task(), drag)), "").records) == [("bolt", 8, 8, 40, 24)]
    assert boxes(readers.read(Dataset(**posed_task((8, 8, 12, 8))), "").records) == [("bolt", 8, 8, 12, 8)]


def test_a_rectangle_of_another_class_than_its_outline_is_refused():
    def relabel(tasks):
        tasks[0]["annotations"][0]["result"][0]["value"]["rectanglelabels"] = ["nut"]

    with pytest.raises(InputError, match=r"task number 1 .*is a 'nut'.* 'bolt'\. Give both one class"):
        readers.read(Dataset(**edited_tasks(posed_task(), relabel)), "")
