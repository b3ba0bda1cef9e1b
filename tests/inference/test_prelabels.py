"""`raydet label RUN FOLDER`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools.coco import COCO

import raydet
from raydet.api.init.command import init
from raydet.api.labelling import Request, prelabel
from raydet.cli import main
from raydet.data import readers
from raydet.data.demo import draw_dataset
from raydet.data.splits.new_images import NewImages
from raydet.data.splits.seen import Seen
from raydet.evaluation.acquisition import priority
from raydet.inference.saved_run import SavedRun
from raydet.job.schema import Dataset
from raydet.utils import yamlio
from tests.support.jobs import ROOT, write_coco

NEW = 12


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """Drawn images that are in none of the sets of `shapes`, whose seeds are the places of their sets."""
    folder = tmp_path_factory.mktemp("fresh")
    draw_dataset(folder, {**{("studio", str(place)): 0 for place in range(9)}, ("studio", "new"): NEW})
    return folder / "images"


@pytest.fixture
def photos(fresh):
    return Path(shutil.copytree(fresh, "photos"))


def label(run, folder="photos", out="out", threshold=0.2, **more):
    prelabel(Request(str(run), str(folder), out, threshold=threshold, **more))
    return json.loads(Path(out, "prelabels.json").read_text())


def names(content):
    return [image["file_name"] for image in content["images"]]


def test_the_prelabels_are_the_models_detections_at_each_classes_best_threshold(trained, photos):
    with pytest.raises(SystemExit) as ended:
        main(["label", trained.folder, "photos"])
    assert ended.value.code == 0
    written = COCO("prelabels/prelabels.json")
    model = raydet.load_model(trained.folder)
    assert len(written.imgs) == NEW and len(written.anns) > 3
    for image in written.imgs.values():
        found = model(photos / image["file_name"], threshold="best")["instances"]
        boxes = written.imgToAnns[image["id"]]
        assert [written.cats[box["category_id"]]["name"] for box in boxes] == [
            model.classes[label] for label in found.pred_classes
        ]
        corners = [[x, y, x + width, y + height] for x, y, width, height in (box["bbox"] for box in boxes)]
        assert np.reshape(corners, (-1, 4)) == pytest.approx(found.pred_boxes.tensor.numpy(), abs=0.02)
        assert all(box["model_labelled"] for box in boxes)
    tasks = json.loads(Path("prelabels/label-studio.json").read_text())
    assert sum(len(task["predictions"][0]["result"]) for task in tasks) == len(written.anns)
    assert not any("annotations" in task for task in tasks)


def test_a_count_takes_the_least_certain_images_and_copies_them(trained, photos):
    model = raydet.load_model(trained.folder)
    counts = SavedRun.open(trained.folder).data_metadata.images_per_class

    def priority_of(file):
        found = model(file)["instances"]
        return priority(found.scores.numpy(), found.pred_classes.numpy(), counts)

    expected = [file.name for file in sorted(photos.iterdir(), key=priority_of, reverse=True)[:3]]
    assert names(label(trained.folder, count=3)) == expected
    copies = {file.name: file.read_bytes() for file in Path("out/images").iterdir()}
    assert copies == {name: (photos / name).read_bytes() for name in expected}


def test_copies_of_labelled_scored_and_chosen_images_are_left_out(trained, shapes, photos):
    originals = sorted(file.name for file in photos.iterdir())
    shutil.copy(shapes / "images/studio_train_000.png", photos / "trained.png")
    Image.open(shapes / "images/studio_train_001.png").resize((192, 192)).save(photos / "resized.jpg", quality=95)
    Image.open(shapes / "images/field_val_000.png").save(photos / "scored.jpg", quality=95)
    shutil.copy(photos / originals[0], photos / "a copy with a longer name.png")
    Image.open(photos / originals[1]).resize((96, 96), Image.Resampling.LANCZOS).save(photos / "a.png")
    (photos / "broken.jpg").write_bytes(b"no image")
    assert sorted(names(label(trained.folder))) == originals


def test_test_images_and_images_that_were_labelled_after_the_run_are_left_out(tiny, shapes, fresh, photos):
    shutil.copytree(shapes / "images", "images")
    shutil.copy(shapes / "studio_train.json", "train.json")
    data = {"train": [{"path": "train.json"}], "test": [{"path": str(shapes / "field_val.json")}]}
    run = raydet.train(tiny({"data": data, "training.steps": 1}))
    content = json.loads(Path("train.json").read_text())
    content["images"].append({"id": 99, "file_name": str(fresh / "studio_new_003.png"), "width": 128, "height": 128})
    Path("train.json").write_text(json.dumps(content))
    shutil.copy(shapes / "images/field_val_001.png", photos)
    expected = {file.name for file in fresh.iterdir()} - {"studio_new_003.png"}
    assert set(names(label(run.folder, threshold="best"))) == expected
    assert set(names(label(Path(run.folder, "model_final.pth"), out="by-weights"))) == expected


def test_a_weights_file_alone_knows_exact_copies_of_images_that_are_gone(tiny, shapes, photos):
    shutil.copytree(shapes, "data")
    run = raydet.train(tiny({"data": {"train": [{"path": "data/studio_train.json"}]}, "training.steps": 1}))
    shutil.copy("data/images/studio_train_002.png", photos / "renamed.png")
    shutil.rmtree("data")
    shutil.move(Path(run.folder, "model_final.pth"), "model.pth")
    assert len(names(label("model.pth"))) == NEW


def test_a_second_batch_skips_the_first_and_never_touches_its_folder(trained, photos, capsys):
    first = label(trained.folder, count=4)
    Path("out/prelabels.json").write_text(edited := json.dumps(first | {"annotations": []}))
    label(trained.folder, count=4)
    assert "already" in capsys.readouterr().out
    with pytest.raises(raydet.InputError, match="--skip"):
        label(trained.folder, count=5)
    assert Path("out/prelabels.json").read_text() == edited
    Path("out/prelabels.json").rename("out/corrected.json")
    with pytest.raises(raydet.InputError, match="other pre-labels"):
        label(trained.folder, count=5)
    shutil.rmtree("out/images")  # they have been uploaded
    second = label(trained.folder, out="next", skip=["out"])
    assert sorted(names(first) + names(second)) == sorted(file.name for file in photos.iterdir())


def test_skip_leaves_out_every_split_of_a_dataset_and_refuses_one_without_its_images(trained, photos):
    for split, number in (("train", 0), ("val", 1), ("test", 2)):
        for part in ("images", "labels"):
            Path("set", part, split).mkdir(parents=True)
        shutil.copy(photos / f"studio_new_00{number}.png", f"set/images/{split}/{number}.png")
        Path(f"set/labels/{split}/{number}.txt").write_text("0 0.5 0.5 0.3 0.3\n")
    Path("set/data.yaml").write_text("train: images/train\nval: images/val\ntest: images/test\nnames: [circle]\n")
    assert sorted(names(label(trained.folder, skip=["set"])))[0] == "studio_new_003.png"
    write_coco("lost/a.json", [[("circle", [1, 1, 9, 9])]])
    Path("lost/a0.png").unlink()
    with pytest.raises(raydet.InputError, match=r"a0\.png"):
        label(trained.folder, out="other", skip=["lost/a.json"])


@pytest.mark.parametrize("count", [None, NEW])
def test_prelabels_name_their_own_images_and_not_others_of_the_same_names(trained, photos, count):
    Path("images").mkdir()
    for file in photos.iterdir():
        Image.new("RGB", (128, 128)).save(Path("images", file.name))
    label(trained.folder, count=count)
    Path("out").rename("moved")
    files = readers.read(Dataset(path=str(Path("moved/prelabels.json").absolute())), "").records.files()
    assert {Path(file).parent for file in files} == {Path("moved/images" if count else "photos").absolute()}


def test_a_folder_with_other_files_is_not_written_to_and_init_takes_no_prelabels_for_labels(trained, photos):
    with pytest.raises(raydet.InputError, match="has other files"):
        label(trained.folder, out="photos")
    label(trained.folder, count=4)
    with pytest.raises(raydet.InputError, match="that raydet wrote: left out"):
        init("out", Path("new.yaml"), [], gpus=0)


def test_a_name_that_json_cannot_hold_is_named_and_left_out(trained, photos, capsys):
    (photos / "studio_new_000.png").rename(photos / os.fsdecode(b"caf\xe9.png"))
    assert len(names(label(trained.folder))) == NEW - 1
    assert "not UTF-8" in capsys.readouterr().out


def test_a_turned_photo_has_its_upright_size(trained, photos):
    exif = Image.Exif()
    exif[0x0112] = 6
    Path("turned").mkdir()
    Image.open(photos / "studio_new_000.png").resize((160, 120)).save("turned/a.jpg", exif=exif)
    (image,) = label(trained.folder, "turned")["images"]
    assert (image["width"], image["height"]) == (120, 160)


def test_a_yolo_set_gets_rows_in_its_own_numbers_also_for_images_among_its_own(scoring, shapes, photos):
    classes = ["unused", "cross", "triangle", "block", "circle"]
    Path("set/labels/train").mkdir(parents=True)
    shutil.copytree(photos, "set/images/train")
    for number in range(4):
        shutil.copy(shapes / f"images/studio_train_00{number}.png", f"set/images/train/{number}.png")
        Path(f"set/labels/train/{number}.txt").write_text(f"{number + 1} 0.5 0.5 0.3 0.3\n")
    Path("set/data.yaml").write_text(yamlio.dump({"train": "images/train", "names": classes}))
    data = {"train": [{"path": "set/data.yaml", "rename": {"block": "square"}}], "background_images": "with_label_file"}
    run = raydet.train(scoring({"data": data, "training.steps": 1}))
    content = label(run.folder, "set/images/train")
    assert len(content["images"]) == NEW
    assert list(yamlio.parse(Path("out/yolo/data.yaml").read_text(), "")["names"].values()) == classes
    name_of = {category["id"]: category["name"].replace("square", "block") for category in content["categories"]}
    expected = [name_of[box["category_id"]] for box in content["annotations"]]
    files = [Path("out/yolo/labels/train", name).with_suffix(".txt") for name in names(content)]
    rows = [row for file in files for row in file.read_text().splitlines()]
    assert [classes[int(row.split()[0])] for row in rows] == expected and "circle" in expected


def test_a_mask_model_writes_masks(tiny, photos):
    changes = {"model.config": "raydet/mask_rcnn_r18", "training.steps": 1, "evaluation.max_detections": 3}
    run = raydet.train(tiny(changes))
    label(run.folder, threshold=0, count=2)
    written = COCO("out/prelabels.json")
    assert written.anns and all(written.annToMask(box).shape == (128, 128) for box in written.anns.values())


def test_no_two_frames_that_are_chosen_from_a_slow_video_are_copies():
    """The scene changes a little with each frame, so that the first and the last are nothing alike."""
    rng = np.random.default_rng(0)
    start, end = (Image.fromarray(rng.integers(0, 255, (16, 16, 3), np.uint8)).resize((128, 128)) for _ in range(2))
    ImageDraw.Draw(start).text((40, 40), "start")
    files = [str(Path(f"clip_frame_{number:04}.png").absolute()) for number in range(60)]
    for number, file in enumerate(files):
        Image.blend(start, end, number / 59).save(file)
    new = NewImages(files, [], Seen(), compares_pixels=True)
    chosen = list(new.without_equal_frames(range(len(new.files))))
    assert len(new.files) == 60
    assert 3 < len(chosen) < 30 and np.diff(chosen).min() > 1


_KILLED_AFTER_TWO_PARTS = """
import os, signal, sys
from raydet.cli import main
from raydet.cluster import predict
from raydet.store.predictions import PredictionParts

predict.PART = 4
write = PredictionParts.write

def write_and_die(self, number, content):
    write(self, number, content)
    if number == 1:
        os.kill(os.getpid(), signal.SIGKILL)

PredictionParts.write = write_and_die
main(sys.argv[1:])
"""


def test_a_killed_command_goes_on_with_the_images_that_are_left(trained, photos, monkeypatch):
    from raydet.cluster import predict

    arguments = ["label", trained.folder, "photos", "-o", "out", "--threshold", "0.2"]
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{_KILLED_AFTER_TWO_PARTS}"
    assert subprocess.run([sys.executable, "-c", code, *arguments]).returncode == -signal.SIGKILL
    monkeypatch.setattr(predict, "PART", 4)
    whole = label(trained.folder, out="whole")
    predicted = []
    make_part = predict._part
    monkeypatch.setattr(predict, "_part", lambda *given: predicted.append(given[1]) or make_part(*given))
    assert label(trained.folder) == whole and whole["annotations"]
    assert predicted == [2] and not Path("out/.unfinished").exists()


def test_ray_gives_what_one_process_does(cluster, trained, photos):
    spread = label(trained.folder, workers=1)
    assert spread["annotations"] and names(spread) == names(label(trained.folder, out="alone"))


@pytest.mark.parametrize("command", ["init", "check"])
def test_init_and_check_point_a_folder_of_bare_images_to_label(command, photos, capsys):
    Path("bare.yaml").write_text("model: {config: raydet/aligned_r18}\ndata: {train: [{path: photos}]}\n")
    for place in ["photos", *(["bare.yaml"] if command == "check" else [])]:
        with pytest.raises(SystemExit) as ended:
            main([command, place])
        assert ended.value.code == 2 and "raydet label RUN" in capsys.readouterr().err
