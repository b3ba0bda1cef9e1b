"""Labels that tools write in a way of their own, and those that only the job can settle."""

import base64
import json
from pathlib import Path

import pytest

import raydet
from raydet import InputError
from raydet.api.init.job_file import write_starter
from raydet.data import datasets
from raydet.data.readers.discover import discover
from raydet.data.requirements import DataRequirements
from raydet.job.schema import Data
from raydet.run.resolve import Resolver
from tests.data.test_exports import kinds, load, objects
from tests.support.drawn import photo, photos, write_set
from tests.support.jobs import edit_json, shared

BOX = (8, 8, 24, 16)
OUTLINE = [8, 8, 32, 8, 8, 24]
PAINTED = {"segmentation": {"size": [64, 64], "counts": [64 * 40 + 40, *[10, 54] * 9, 10, 64 * 14 + 14]}, "iscrowd": 1}
VOC_BOX = "<bndbox><xmin>8</xmin><ymin>8</ymin><xmax>32</xmax><ymax>24</ymax></bndbox>"


def put(file, text):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(text if isinstance(text, str) else json.dumps(text))


def put_photo(file, seed):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    photo(seed).save(file)


def started(place):
    write_starter(place, Path("job.yaml"), [], print)
    return raydet.load_job("job.yaml", {"model.weights": "none"})


def stains(painted, outlined=1, **category):
    marks = [("stain", BOX, {"segmentation": [[*OUTLINE, 8, 9 + number]]}) for number in range(outlined)]
    return write_set(
        "set", photos(range(3)), ("stain",), [[*marks, ("stain", (40, 40, 10, 10), painted)]] * 3, **category
    )


@pytest.mark.parametrize(
    ("painted", "options", "says", "are_objects"),
    [
        (PAINTED | {"attributes": {"occluded": False}}, {}, None, True),
        (PAINTED, {"supercategory": "common-objects"}, None, True),
        (PAINTED | {"attributes": {"occluded": False, "is_crowd": True}}, {}, None, False),
        (PAINTED | {"attributes": {"occluded": False}}, {}, "crowds", False),
        (PAINTED | {"attributes": {"occluded": False}, "ignore": 1}, {}, "objects", False),
        (PAINTED, {"outlined": 13}, None, False),
        ({"iscrowd": 1}, {}, None, False),
        (PAINTED, {}, "objects", True),
        (PAINTED, {}, "crowds", False),
    ],
)
def test_a_painted_mask_with_iscrowd_is_what_its_tool_or_the_job_says(painted, options, says, are_objects):
    loaded = load(Data(train=[stains(painted, **options) | {"iscrowd": says}]))
    assert not kinds(loaded, "error")
    assert objects(loaded.train)["stain", 40, 40, 10, 10] == 3 * are_objects


def test_where_the_file_cannot_tell_the_refusal_names_the_key():
    (problem,) = [own for own in load(Data(train=[stains(PAINTED)])).problems if own.severity == "error"]
    assert "`iscrowd: crowds` or `iscrowd: objects`" in problem.message


def test_cocos_real_crowds_stay_crowds_also_without_its_info():
    put("val.json", json.loads((shared("coco_scoring") / "instances_val2014_100.json").read_text()) | {"info": {}})
    loaded = load("val.json")
    assert loaded.counts[0]["boxes"] == 839 - 9
    assert "flagged_mask" in kinds(loaded) - kinds(loaded, "error")


def yolo_batch(labelled, bare, empty=0, folder="batch"):
    for number in range(labelled + bare + empty):
        put_photo(f"set/images/{folder}/{folder}{number}.png", number + 100 * len(folder))
        if number < labelled + empty:
            put(f"set/labels/{folder}/{folder}{number}.txt", "0 .5 .5 .4 .4\n" * (number < labelled))
    put("set/data.yaml", "names: [mug]\nnc: 1\n")  # as supervision writes it, with no splits


@pytest.mark.parametrize(("says", "images"), [("keep", 25), ("with_label_file", 10), ("drop", 8)])
def test_init_does_not_guess_what_many_images_without_a_label_file_are(says, images):
    yolo_batch(labelled=8, bare=15, empty=2)
    job = started("set")
    assert "  # background_images: with_label_file" in Path("job.yaml").read_text()
    with pytest.raises(
        InputError, match=r"15 of 25 images have no label file.*\n.*data\.background_images: with_label_file"
    ):
        Resolver()(job)
    found = Resolver()(
        raydet.load_job(
            "job.yaml",
            {"data.background_images": says, "data.train.0.holdout": None, "evaluation": None, "validation_loss": None},
        )
    )
    assert len(found.datasets.train) == images


def test_images_that_are_not_labelled_yet_are_not_scored_either():
    yolo_batch(labelled=10, bare=15)
    loaded = load(
        Data(train=[{"path": str(Path("set").absolute()), "holdout": 0.2}], background_images="with_label_file")
    )
    assert loaded.val[0].records.has_objects().tolist() == [True, True]


def test_a_few_images_without_a_label_file_stay_background_until_a_new_batch_comes():
    yolo_batch(labelled=30, bare=3, empty=12)
    job = started("set")
    found = Resolver()(job).datasets
    assert len(found.train) + len(found.val[0].records) == 45
    yolo_batch(labelled=1, bare=5, folder="new")
    with pytest.raises(InputError, match="8 of 51 images have no label file"):
        Resolver()(job)


def test_a_new_batch_is_noticed_in_the_folder_of_a_larger_set():
    yolo_batch(labelled=120, bare=25)
    assert kinds(load("set"), "error") == {"unlabelled_images"}


def voc_folder(folder, objects_xml, seeds):
    for seed in seeds:
        put_photo(f"{folder}/{seed}.png", seed)
        put(f"{folder}/{seed}.xml", f"<annotation>{objects_xml}</annotation>")


def test_init_trains_on_a_folder_of_checked_images_without_objects():
    voc_folder("set/cracks", f"<object><name>crack</name>{VOC_BOX}</object>", range(5))
    voc_folder("set/clean", "", range(5, 8))
    voc_folder("set/clean", f"<object><name>blur</name><ignore>1</ignore>{VOC_BOX}</object>", [8])
    found = Resolver()(started("set")).datasets
    assert (len(found.train), found.train.has_unlabelled) == (4 + 3, False)


@pytest.mark.parametrize(
    "shape",
    [
        "<polygon><x1>20</x1><y1>10</y1><x2>60</x2><y2>20</y2><x3>55</x3><y3>40</y3><x4>15</x4><y4>30</y4></polygon>",
        "<bndbox><x0>20</x0><x1>60</x1><x2>55</x2><x3>15</x3><y0>10</y0><y1>20</y1><y2>40</y2><y3>30</y3></bndbox>",
        "<polygon><x>20</x><y>10</y><x>60</x><y>20</y><x>55</x><y>40</y><x>15</x><y>30</y></polygon>",
        "<robndbox><x_left_top>20</x_left_top><y_left_top>10</y_left_top><x_right_top>60</x_right_top>"
        "<y_right_top>20</y_right_top><x_right_bottom>55</x_right_bottom><y_right_bottom>40</y_right_bottom>"
        "<x_left_bottom>15</x_left_bottom><y_left_bottom>30</y_left_bottom></robndbox>",
    ],
)
def test_four_corners_in_voc_give_the_box_around_them(shape):
    voc_folder("set", f"<object><name>truck</name><difficult>1</difficult>{shape}</object>", [0])
    train = load("set").train
    assert objects(train) == {("truck", 15, 10, 45, 30): 1}
    assert train.objects.difficult.all()


def test_a_coco_box_of_five_numbers_needs_its_corners():
    corners = [20, 10, 60, 20, 55, 40, 15, 30]
    for box, fields in (((37, 25, 41, 21, 0.24), {"segmentation": [corners]}), (corners, {})):
        loaded = load(write_set("set", photos([0]), objects=[[("bolt", box, fields)]])["path"])
        assert objects(loaded.train) == {("bolt", 15, 10, 45, 30): 1}
    with pytest.raises(InputError, match="annotation 1 has a rotated bbox"):
        load(write_set("set", photos([0]), objects=[[("bolt", (37, 25, 41, 21, 0.24))]])["path"])


def test_a_voc_test_list_without_labels_is_left_out_and_a_training_list_is_not():
    for seed in range(4):
        put_photo(f"set/JPEGImages/{seed}.jpg", seed)
    for seed in range(3):
        put(f"set/Annotations/{seed}.xml", f"<annotation><object><name>sofa</name>{VOC_BOX}</object></annotation>")
    for split, listed in (("train", "0\n1\n"), ("val", "2\n"), ("test", "3\n")):
        put(f"set/ImageSets/Main/{split}.txt", listed)
    data = started("set").data
    assert [[own.split for own in sets] for sets in (data.train, data.val, data.test)] == [["train"], ["val"], []]
    put("set/ImageSets/Main/train.txt", "0\n3\n")
    with pytest.raises(InputError, match=r"train\.txt, line 2: there is no 3\.xml"):
        discover(str(Path("set").absolute()))


@pytest.mark.parametrize("boxes", ["instances_train2017.json", "boxes.json"])
def test_cocos_files_for_other_tasks_are_passed_over(boxes):
    content = json.loads(Path(write_set("set/train2017", photos(range(5)))["path"]).read_text())
    Path("set/train2017/labels.json").unlink()
    put(f"set/annotations/{boxes}", content)
    others = {"captions": {"caption": "A bolt."}, "panoptic": {"file_name": "0.png", "segments_info": []}}
    if boxes != "boxes.json":
        others["person_keypoints"] = content["annotations"][0] | {"bbox": [1, 1, 9, 9]}
    for task, annotation in others.items():
        put(f"set/annotations/{task}_train2017.json", content | {"annotations": [{"image_id": 0} | annotation]})
    assert [Path(own.path).name for own in started("set").data.train] == [boxes]


def test_a_description_without_splits_takes_them_from_its_folders():
    for seed, split in enumerate(("train", "train", "valid")):
        put_photo(f"set/{split}/images/{seed}.png", seed)
        put(f"set/{split}/labels/{seed}.txt", "0 .5 .5 .4 .4\n")
    for place in ("set", "set/train", "set/valid"):
        put(f"{place}/data.yaml", "names: [mug]\n")
    for train, val in (("set", "set"), ("set/train", "set/valid")):
        loaded = load(Data(train=[{"path": str(Path(train).absolute())}], val=[{"path": str(Path(val).absolute())}]))
        assert (len(loaded.train), len(loaded.val[0].records)) == (2, 1)


@pytest.mark.parametrize("name", ["scan.dcm", "page.png", "0.json", "", None])
def test_labelmes_own_picture_is_used_where_its_path_names_no_image(name):
    put_photo("picture.png", 0)
    put("set/scan.dcm", "DICM")
    put("set/page.png", "version https://git-lfs.github.com/spec/v1")
    shapes = [{"label": "bolt", "shape_type": "rectangle", "points": [[8, 8], [32, 24]]}]
    put(
        "set/0.json",
        {"imagePath": name, "imageData": base64.b64encode(Path("picture.png").read_bytes()).decode(), "shapes": shapes},
    )
    loaded = load("set")
    assert not kinds(loaded, "error")
    assert Path(loaded.train.file(0)).read_bytes() == Path("picture.png").read_bytes()


def label_studio(*values, from_name="label"):
    """Of an image of 100 pixels, so that a per cent is a pixel."""
    photo(0, 100).save("0.png")
    about = {"original_width": 100, "original_height": 100, "from_name": from_name}
    regions = [
        about
        | {
            "value": {"labels": ["leaf"]}
            | ({"points": own} if isinstance(own, list) else dict(zip(("x", "y", "width", "height"), own, strict=True)))
        }
        for own in values
    ]
    put("export.json", [{"data": {"image": "0.png"}, "annotations": [{"result": regions}]}])
    train = load("export.json").train
    return [(item["bbox"], len(item.get("segmentation", ()))) for item in train[0]["annotations"]]


def test_label_studios_rectangle_and_outlines_are_one_object_only_where_they_fit():
    box, left, right = (10, 10, 60, 20), [[10, 10], [30, 10], [10, 30]], [[50, 10], [70, 10], [70, 30]]
    assert label_studio(left, right, box) == [([10, 10, 60, 20], 2)]
    assert label_studio(box, left) == [([10, 10, 60, 20], 0), ([10, 10, 20, 20], 1)]  # a small leaf on a large one
    assert label_studio(box, left, from_name="label_rectangles") == [([10, 10, 60, 20], 1)]  # it imports one part
    assert label_studio((10, 10, 20, 20), (11, 11, 20, 20), left) == [([10, 10, 20, 20], 1), ([11, 11, 20, 20], 0)]


def test_label_studios_other_exports_have_an_imported_object_once_too():
    large, small = [[10, 10], [60, 10], [10, 30]], [[65, 20], [70, 20], [70, 30]]
    rows = [("leaf", (10, 10, 60, 20), {"segmentation": []})]
    rows += [
        ("leaf", box, {"segmentation": [[at for point in own for at in point]]})
        for box, own in (((10, 10, 50, 20), large), ((65, 20, 5, 10), small))
    ]
    file = write_set("set", {"0.png": photo(0, 100)}, ("leaf",), [rows])["path"]
    edit_json(file, lambda content: content.update(info={"contributor": "Label Studio"}))
    about = {"original_width": 100, "original_height": 100, "labels": ["leaf"]}
    by_tool = {
        "label_rectangles": [about | {"x": 10, "y": 10, "width": 60, "height": 20}],
        "labelpolygons": [about | {"points": points} for points in (large, small)],
    }
    put("set/min.json", [{"image": "0.png", "annotation_id": 1} | by_tool])
    for export in (file, "set/min.json"):
        (leaf,) = load(export).train[0]["annotations"]
        assert (leaf["bbox"], len(leaf["segmentation"])) == ([10, 10, 60, 20], 2)


def test_roboflows_empty_parent_does_not_move_the_class_of_its_name():
    classes = ("door", "window")
    file = write_set("set", photos([0]), classes, [[(name, BOX) for name in classes]])["path"]
    edit_json(file, lambda content: content["categories"].insert(0, {"id": 0, "name": "window"}))
    loaded = load(file)
    assert (loaded.classes, loaded.class_ids) == (classes, (1, 2))


def test_a_model_that_needs_every_mask_leaves_a_few_images_out_and_refuses_more():
    def with_boxes_in(count):
        marks = [[("bolt", BOX, {"segmentation": [OUTLINE]})] for _ in range(10)]
        for own in marks[:count]:
            own.append(("bolt", (40, 40, 9, 9)))
        entry = write_set("set", photos(range(10)), objects=marks)
        return datasets.load(Data(train=[entry]), DataRequirements(("bbox", "segm"), supports_box_only=False))

    few = with_boxes_in(2)
    assert (kinds(few, "error"), few.train.objects_per_image().tolist()) == (set(), [1] * 8)
    assert kinds(with_boxes_in(3), "error") == {"image_without_mask"}


def test_a_shape_with_a_null_in_it_leaves_the_box():
    broken = {"segmentation": [[8, None, *OUTLINE]], "keypoints": [9, None, 2]}
    whole = {"segmentation": [OUTLINE], "keypoints": [9, 9, 2]}
    entry = write_set("set", photos([0, 1]), objects=[[("bolt", BOX, broken)], [("bolt", BOX, whole)]])
    loaded = datasets.load(Data(train=[entry]), DataRequirements(("bbox", "segm", "keypoints"), min_keypoints=1))
    assert objects(loaded.train) == {("bolt", *BOX): 2}  # the config's least number of keypoints spares the first
    assert {"no_mask", "no_keypoints"} <= kinds(loaded)


def test_yolos_names_of_keypoints_are_read_class_by_class():
    put_photo("set/images/0.png", 0)
    put("set/labels/0.txt", "".join(f"{label} .5 .5 .4 .4{' .5 .5 2' * 3}\n" for label in range(2)))
    put(
        "set/data.yaml",
        {
            "names": ["duck", "carp"],
            "kpt_shape": [3, 3],
            "kpt_names": {0: ["beak", "wing_l", "wing_r"], 1: ["fin_l", "fin_r"]},
        },
    )
    loaded = datasets.load(Data(train=[{"path": str(Path("set").absolute())}]), DataRequirements(("bbox", "keypoints")))
    assert loaded.mirror.flips["horizontal"].keypoints == ((0, ((1, 2),)), (1, ((0, 1),)))


def test_a_set_of_boxes_joins_a_set_of_masks_but_cannot_stand_alone():
    boxes = write_set("boxes", photos([0]))
    masks = write_set("masks", photos([1]), objects=[[("bolt", BOX, {"segmentation": [OUTLINE]})]])

    def errors(**sets):
        return kinds(datasets.load(Data(**sets), DataRequirements(("bbox", "segm"))), "error")

    assert errors(train=[boxes, masks]) == set()
    assert errors(train=[boxes]) == errors(train=[masks], val=[boxes]) == {"no_mask"}
