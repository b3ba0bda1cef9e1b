"""The forms that labelling tools really produce. In `cases/`, images are 64x48 and the true box is [8, 8, 24, 16]."""

import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from pycocotools import mask as rle

import raydet
from raydet import InputError
from raydet.api.init.job_file import write_starter
from raydet.data import datasets, readers
from raydet.data.images.reading import read_image
from raydet.data.readers.discover import discover
from raydet.data.requirements import DataRequirements
from raydet.job.schema import Data, Dataset
from raydet.run.resolve import Resolver
from tests.support.jobs import edit_json, write_coco

CASES = Path(__file__).parent / "cases"
BOX, OTHER = (8, 8, 24, 16), (36, 28, 20, 12)


@pytest.fixture
def case(tmp_path, monkeypatch):
    """Copies a case here, writes its job with `init` if it has none, and returns the job."""

    def open_case(name, overrides=()):
        shutil.copytree(CASES / name, tmp_path, dirs_exist_ok=True)
        monkeypatch.setattr(sys, "path", list(sys.path))
        if not Path("job.yaml").exists():
            write_starter("export", Path("job.yaml"), [], print)
        return raydet.load_job("job.yaml", overrides)

    return open_case


def load(data):
    return datasets.load(
        data if isinstance(data, Data) else Data(train=[{"path": str(Path(data).absolute())}]), DataRequirements(), True
    )


def objects(*sets):
    """How often each class and box occurs, crowds apart."""
    return Counter(
        (records.classes[item["category_id"]], *np.round(item["bbox"], 2).tolist())
        for records in sets
        for record in records
        for item in record["annotations"]
        if not item["iscrowd"]
    )


def everything(loaded):
    return objects(loaded.train, *(val.records for val in loaded.val))


def kinds(loaded, severity="warning"):
    return {problem.kind for problem in loaded.problems if problem.severity == severity}


@pytest.mark.parametrize(
    ("name", "expected", "warning"),
    [
        ("init-takes-model-output", {("bolt", *BOX): 5}, None),
        ("init-drops-second-file", {("bolt", *BOX): 3, ("nut", *BOX): 5}, None),
        ("classes-differ-by-case", {("M", *BOX): 5, ("m", *OTHER): 5}, None),
        ("coco-ignore-flag", {("bolt", *BOX): 5}, "ignored_object"),
        ("cvat-rotated-box", {("bolt", 28, 4, 8, 40): 3}, "rotated_box"),
        ("yolo-obb-labeltxt", {("bolt", *BOX): 4}, "rotated_box"),
        ("voc-same-stem-mask", {("bolt", *BOX): 3}, None),
        ("yolo-duplicate-rows", {("bolt", *BOX): 5}, "duplicate_box"),
        ("label-studio-result-json", {("bolt", *BOX): 5}, None),
        ("label-studio-server-paths", {("bolt", *BOX): 3}, "image_found_by_name"),
        ("cvat-yolo-capital-splits", {("bolt", *BOX): 5}, None),
        ("via-repeated-categories", {("bolt", *BOX): 5}, None),
        ("yolo-classes-txt", {("bolt", *BOX): 5}, None),
        ("fiftyone-data-folder", {("bolt", *BOX): 5}, None),
        ("yolo-empty-val-folder", {("bolt", *BOX): 5}, None),
        ("voc-gbk", {("螺栓", *BOX): 3}, None),
        ("coco-nan-area", {("bolt", *BOX): 3}, None),
        ("voc-swapped-corners", {("bolt", *BOX): 3}, "swapped_corners"),
        ("label-studio-native-json", {("bolt", *BOX): 1}, None),
        ("labelme-native-json", {("bolt", *BOX): 2}, None),
        ("cvat-xml-for-images", {("bolt", *BOX): 2}, None),
        ("multiband-cut-silently", {("bolt", *BOX): 3}, "dropped_pages"),
        ("multiband-cut-silently", {("bolt", *BOX): 3}, "dropped_bands"),
    ],
)
def test_an_export_gives_its_true_objects(case, name, expected, warning):
    loaded = load(case(name).data)
    assert everything(loaded) == expected
    assert set(loaded.classes) == {key[0] for key in expected}
    assert not kinds(loaded, "error")
    assert warning is None or warning in kinds(loaded)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("deep-images-go-flat", [], r"cannot share the range.*float01.tif: 0.1 to 0.9"),
        ("coco-relative-boxes", [], "under one pixel, so their numbers are shares"),
        ("cvat-brush-iscrowd", [], "`iscrowd: crowds` or `iscrowd: objects`"),
        ("cvat-brush-iscrowd", ["data.train.0.path=all_crowd.json"], "iscrowd"),
        ("evaluator-found-late", [], r"f\(cfg, dataset_name\)"),
        (
            "yolo-val-without-labels",
            [],
            r"2 of 2 images have no label file in \S*labels/val. They are in \S*labels/valid",
        ),
        ("job-no-break-space", [], "line 1: there is a no-break space"),
    ],
)
def test_an_export_that_cannot_be_used_is_refused_with_the_cause(case, name, overrides, message):
    with pytest.raises(InputError, match=message):
        raydet.train(case(name, overrides))
    assert not Path("runs/job").exists()


@pytest.mark.parametrize("name", ["coco-ignore-flag", "yolo-duplicate-rows"])
def test_a_perfect_model_scores_100(case, name):
    assert raydet.train(case(name)).best.value == pytest.approx(100)


def test_a_users_mapper_may_read_images_that_raydet_does_not(case):
    job = case("multiband-own-mapper")
    Path("s0.tif").write_bytes(b"a format of the user's own")
    assert raydet.train(job).step == 2


def test_the_recorded_file_name_wins_over_the_stem_and_two_guesses_are_an_error(case):
    data = case("voc-same-stem-mask").data
    assert {Path(record["file_name"]).suffix for record in load(data).train} == {".jpg"}
    Path("export/p0.xml").write_text(Path("export/p0.xml").read_text().replace("p0.jpg", "elsewhere.jpg"))
    with pytest.raises(InputError, match=r"p0\.jpg or p0\.png"):
        load(data)


@pytest.mark.parametrize("file", ["thermal14.png", "camera12.png", "float01.tif", "kelvin.tif", "signed.tif"])
def test_a_deep_image_shows_its_object_in_training_and_in_prediction(case, file):
    job = case("deep-images-go-flat", {"training.steps": 1})

    def keep_one(content):
        content["images"] = [image for image in content["images"] if image["file_name"] == file]
        content["annotations"] = [
            item for item in content["annotations"] if item["image_id"] == content["images"][0]["id"]
        ]

    edit_json("train.json", keep_one)
    resolved, seen = Resolver()(job), []
    predictor = raydet.load_model(raydet.train(job).folder)
    predictor.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]["image"]))
    predictor(file)
    for image in (resolved.builder.mapper(False)(resolved.datasets.train[0])["image"], *seen):
        assert (image[0, 0, 0], image[0, len(image[0]) // 3, len(image[0]) // 3]) == (0, 255)


def test_16_bit_colour_is_scaled_from_its_own_values_and_never_flattened_in_silence():
    import imagecodecs

    file, pixels = write_coco("a.json", [[("cat", BOX)]]), np.full((40, 60, 3), (1000, 1100, 1200), np.uint16)
    for write in (
        lambda: tifffile.imwrite("a0.png", pixels),
        lambda: Path("a0.png").write_bytes(imagecodecs.png_encode(pixels)),
    ):
        write()
        scaling = load(file).train.scaling
        assert read_image("a0.png", scaling=scaling).getpixel((0, 0)) == (0, 128, 255)
        with pytest.raises(InputError, match="pixel_range"):
            read_image("a0.png")
    chosen = load(Data(train=[{"path": str(file)}], pixel_range=(1000, 1100)))
    assert read_image("a0.png", scaling=chosen.train.scaling).getpixel((0, 0)) == (0, 255, 255)
    assert "clipped_pixels" in kinds(chosen)


def test_init_accounts_for_every_file_and_asks_where_there_are_two_readings():
    write_coco("d/Training/labels.json", [[("cat", BOX)]] * 3)
    write_coco("d/VALID/labels.json", [[("cat", BOX)]])
    write_coco("d/test/labels.json", [[("cat", BOX)]])
    write_coco("d/.ipynb_checkpoints/labels.json", [[("owl", BOX)]])
    Path("d/notes.json").write_text("{}")
    Path("d/found.json").write_text('[{"image_id": 1, "score": 0.5}]')
    fates = {finding.name: finding.fate for finding in discover(str(Path("d").absolute())).findings}
    assert fates == {
        "Training/labels.json": "used for training",
        "VALID/labels.json": "used for validation",
        "test/labels.json": "kept as the test set, for `raydet eval --test`",
        "notes.json": "left out, as it holds no annotations",
        "found.json": "left out, as it holds a model's detections",
    }
    shutil.copy("d/Training/labels.json", "d/Training/second.json")
    edit_json("d/Training/second.json", lambda content: content["annotations"][0].update(bbox=OTHER))
    with pytest.raises(InputError, match=r"Training/labels\.json and Training/second\.json .* two readings"):
        discover(str(Path("d").absolute()))
    (chosen,) = discover(str(Path("d").absolute()), ["Training/labels.json"]).data.train
    assert chosen.path.endswith("second.json")


def test_an_image_in_two_places_is_an_error_and_init_leaves_a_job_to_settle_it():
    write_coco("d/set.json", [[("cat", BOX)]] * 2)
    for folder in ("day", "night", ".hidden"):
        Path("d", folder).mkdir()
        for name in ("set0.png", "set1.png"):
            shutil.copy(f"d/{name}", f"d/{folder}")
    for file in Path("d").glob("*.png"):
        file.unlink()
    with pytest.raises(InputError, match=r"day/set0\.png or \S*night/set0\.png\. Set this dataset's `images`"):
        write_starter("d", Path("job.yaml"), [], print)
    assert len(load(raydet.load_job("job.yaml", ["data.train.0.images=d/night"]).data).train) == 1


def test_two_classes_that_differ_in_case_can_be_listed_and_renamed(case):
    assert load(case("classes-differ-by-case", ["data.classes=[m, M]"]).data).train.boxes_per_class().tolist() == [3, 3]
    renamed = load(
        case("classes-differ-by-case", {"data.train.0.rename": {"M": "upper", "m": "lower"}, "data.val": []}).data
    )
    assert everything(renamed) == {("upper", *BOX): 3, ("lower", *OTHER): 3}


def yolo(rows, description=""):
    for folder in ("images", "labels"):
        Path(folder).mkdir(exist_ok=True)
    Image.new("RGB", (64, 48)).save("images/a.png")
    Path("labels/a.txt").write_text(rows)
    Path("data.yaml").write_text(f"train: images\nnames: [bolt]\n{description}")
    return "data.yaml"


def test_yolo_poses_oriented_boxes_and_skipped_images_are_honoured_or_named():
    pose = "0 0.5 0.5 0.5 0.5 0.5 0.25 2 0.75 0.5 1"
    with pytest.raises(InputError, match=r"kpt_shape: \[2, 3\]"):
        load(yolo(pose))
    (item,) = load(yolo(pose, "kpt_shape: [2, 3]")).train[0]["annotations"]
    assert (item["bbox"], item["keypoints"]) == ([16, 12, 32, 24], [32, 12, 2, 48, 24, 1])
    Image.new("RGB", (64, 48)).save("images/b.gif")
    Path("labels/b.txt").write_text("0 0.5 0.5 0.5 0.5")
    oriented = load(yolo("0 0.5 0.25 0.6875 0.5 0.5 0.75 0.3125 0.5"))
    assert (everything(oriented), kinds(oriented)) == ({("bolt", 20, 12, 24, 24): 1}, {"rotated_box", "skipped_image"})


def test_cvats_rotations_masks_and_subsets_are_read_and_its_other_shapes_named():
    Image.new("RGB", (64, 48)).save("a.png")
    Path("annotations.xml").write_text(
        '<annotations><image name="a.png" subset="Train" width="64" height="48">'
        '<box label="bolt" xtl="12" ytl="20" xbr="52" ybr="28" rotation="90"/>'
        '<mask label="rust" rle="1, 2, 2, 1" left="10" top="20" width="3" height="2"/>'
        '<polyline label="crack" points="1,1;5,5"/></image><image name="b.png" subset="Test"/></annotations>'
    )
    read = readers.read(Dataset(path=str(Path("annotations.xml").absolute()), split="train"), "")
    assert objects(read.records) == {("bolt", 28, 4, 8, 40): 1, ("rust", 11, 20, 2, 2): 1}
    mask = rle.decode(read.records[0]["annotations"][1]["segmentation"])
    assert np.argwhere(mask).tolist() == [[20, 11], [20, 12], [21, 12]]
    assert {problem.kind for problem in read.problems} == {"rotated_box", "unread_shape"}


def test_label_studio_turns_about_the_corner_and_leaves_out_what_nobody_labelled():
    Image.new("RGB", (100, 200)).save("a b.png")
    value = {"x": 50, "y": 10, "width": 40, "height": 5, "rotation": 90, "rectanglelabels": ["bolt"]}
    result = [{"original_width": 100, "original_height": 200, "value": value}]
    tasks = [
        {"data": {"photo": "/data/upload/3/0a1b2c3d-a%20b.png"}, "annotations": [{"result": result}]},
        {"data": {"photo": "b.png"}, "annotations": [{"result": [], "was_cancelled": True}], "predictions": result},
    ]
    Path("export.json").write_text(json.dumps(tasks))
    loaded = load("export.json")
    assert (everything(loaded), len(loaded.train)) == ({("bolt", 40, 20, 10, 40): 1}, 1)
    assert "unannotated_image" in kinds(loaded)


@pytest.mark.parametrize(
    "change",
    [{"category_id": 1}, {"valid3D": False}, {"lidar_pts": 0}, {"depth_error": 0.6}, {"dimensions": [1, 0, 1]}],
)
def test_what_omni3ds_loader_ignores_is_no_object_and_no_class(change):
    good = {"image_id": 0, "category_id": 0, "bbox2D_proj": [8, 8, 32, 24], "valid3D": True, "lidar_pts": -1}
    Image.new("RGB", (64, 48)).save("a.png")
    content = {
        "images": [{"id": 0, "dataset_id": 0, "file_path": "a.png", "height": 48, "width": 64}],
        "categories": [{"id": 0, "name": "car"}, {"id": 1, "name": "dontcare"}],
        "annotations": [good, good | {"bbox2D_proj": [1, 1, 9, 9]} | change],
    }
    Path("omni.json").write_text(json.dumps(content))
    loaded = load("omni.json")
    assert (loaded.classes, everything(loaded)) == (("car",), {("car", *BOX): 1})
