"""Versions of one photo never stand in both training and validation."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

import raydet
from raydet import InputError
from raydet.data import splitting
from raydet.data.images import thumbnails
from raydet.data.twins import likeness
from raydet.data.twins.groups import find_twins
from raydet.preflight.resolve import Resolver
from raydet.preflight.starter import write_starter
from tests.data.test_datasets import load, problem
from tests.support.drawn import names, photo, photos, write_set
from tests.support.jobs import shared

COPIES = {
    "saved again": lambda picture: picture,
    "resized": lambda picture: picture.resize((picture.width * 2 // 3, picture.height // 2)),
    "brighter": lambda picture: ImageEnhance.Brightness(picture).enhance(1.2),
    "mirrored": ImageOps.mirror,
    "upside down": ImageOps.flip,
}


def saved(pictures):
    for name, picture in pictures.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(name)
    return [str(Path(name).absolute()) for name in pictures]


def groups(files):
    by_photo = {}
    for file, number in find_twins(files).items():
        by_photo.setdefault(number, []).append(Path(file).name)
    return sorted(group for group in by_photo.values() if len(group) > 1)


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_is_found_among_other_photos(kind):
    assert groups(saved(photos(range(20)) | {"copy.jpg": COPIES[kind](photo(7))})) == [["photo7.png", "copy.jpg"]]


def test_a_fixed_cameras_photos_stay_apart_and_their_copies_are_found():
    frames = {}
    for number in range(40):  # more than a bucket in which all pairs are compared
        frames[f"{number}.png"] = frame = photo(0, 192)
        left, top = 10 + number % 8 * 22, 10 + number // 8 * 34
        ImageDraw.Draw(frame).rectangle([left, top, left + 6, top + 6], "white")
    assert groups(saved(frames | {"copy.jpg": frames["17.png"]})) == [["17.png", "copy.jpg"]]


def test_nearly_blank_images_are_twins_only_by_name():
    blank = Image.new("RGB", (64, 64), "grey")
    files = saved(dict.fromkeys(["a.png", "b.png", "c_jpg.rf.1.png", "c_jpg.rf.2.png"], blank))
    assert groups(files) == [["c_jpg.rf.1.png", "c_jpg.rf.2.png"]]


def test_two_exports_may_each_have_a_photo_of_one_name():
    places = ["a/train/1_jpg.rf.x.png", "a/valid/1_jpg.rf.y.png", "b/train/1_jpg.rf.z.png"]
    files = saved({place: photo(seed) for seed, place in enumerate(places)})
    assert groups(files) == [["1_jpg.rf.x.png", "1_jpg.rf.y.png"]]


def test_no_two_photos_of_the_chess_board_are_joined():
    assert groups(sorted(map(str, shared("chess").glob("*/*.jpg")))) == []


def test_a_second_search_decodes_only_what_has_changed(monkeypatch):
    files = saved(photos(range(4)) | {"copy.jpg": photo(1)})
    first, decoded, decode = groups(files), [], thumbnails.thumbnail
    monkeypatch.setattr(thumbnails, "thumbnail", lambda *given: decoded.append(given[1]) or decode(*given))
    monkeypatch.setattr(likeness, "are_one_photo", lambda *given: pytest.fail("a verdict was not cached"))
    photo(50).save("photo3.png")
    assert (groups(files), decoded) == (first, [files[3]])


@given(st.lists(st.integers(0, 25), min_size=8, max_size=40, unique=False), st.floats(0.1, 0.6))
def test_a_holdout_keeps_twins_together_and_moves_no_other_image(numbers, share):
    files = [f"/set/{index}.jpg" for index in range(len(numbers))]
    is_held = splitting.hold_out(files, share, dict(zip(files, numbers, strict=True)), {})
    order = sorted(files, key=lambda file: hashlib.sha256(Path(file).name.encode()).hexdigest())
    by_name = order[: max(round(share * len(files)), 1)]
    for file, number, held in zip(files, numbers, is_held, strict=True):
        assert {is_held[index] for index in np.flatnonzero(np.array(numbers) == number)} == {held}
        assert numbers.count(number) > 1 or held == (file in by_name)


def test_init_holds_a_fifth_of_roboflows_photos_out_with_all_their_versions():
    versions = {
        f"p{seed}_jpg.rf.{copy}{seed}.jpg": photo(seed).rotate(30 * copy) for seed in range(20) for copy in range(3)
    }
    write_set("export/train", versions)
    write_starter("export", Path("job.yaml"), [], print)
    datasets = Resolver()(raydet.load_job("job.yaml")).datasets
    trained, held = ({name.split("_")[0] for name in names(side)} for side in (datasets.train, datasets.val[0].records))
    assert (len(datasets.train), len(trained), len(held), trained & held) == (48, 16, 4, set())


def test_two_sets_that_share_photos_hold_out_the_same_ones():
    copies = {f"copy{seed}.jpg": photo(seed) for seed in range(10)}
    loaded = load([write_set("a", photos(range(10))) | {"holdout": 0.3}, write_set("b", copies) | {"holdout": 0.3}])
    held = [sorted(name[-5] for name in names(val.records)) for val in loaded.val]
    assert (held[0], len(held[0]), len(loaded.train)) == (held[1], 3, 14)


def test_twins_of_validation_images_are_left_out_and_listed(tiny):
    sets = {"data.train": [write_set("a", photos(range(10))) | {"name": "a"}]}
    sets["data.val"] = [write_set("b", photos([20, 21]) | {"again.jpg": photo(3)})]
    result = raydet.train(tiny(sets | {"training.steps": 1}))
    assert json.loads(Path(result.folder, "images.json").read_text())["left_out"] == {"a": {"photo3.png": "again.jpg"}}
    assert json.loads(Path(result.folder, "run.json").read_text())["training"]["images"] == 9
    assert "on_training_images" not in result.metrics | raydet.evaluate(result.folder)
    # What was left out stays out, so other validation data is no change to the training data.
    other = {"data.val": [write_set("c", photos([22]))], "training.steps": 2}
    assert raydet.train(tiny(sets | other)).step == 2


def test_past_a_fifth_the_job_is_refused_with_the_ways_on():
    train = write_set("a", photos(range(10)))
    assert problem(load([train], [write_set("b", photos([0, 1], ".jpg"))]), "train_val_overlap").severity == "warning"
    refusal = problem(load([train], [write_set("c", photos([0, 1, 2], ".jpg"))]), "train_val_overlap")
    assert (refusal.severity, refusal.count, "holdout" in refusal.message) == ("error", 3, True)


def test_scores_on_training_images_are_marked_wherever_they_are_shown(tiny, capsys):
    train = write_set("a", photos(range(4)))
    result = raydet.train(tiny({"data.train": [train], "data.val": [train], "training.steps": 1}))
    assert result.metrics["on_training_images"] == raydet.evaluate(result.folder)["on_training_images"] == 100
    assert "on training images" in capsys.readouterr().out
    assert "on training images" in Path(result.folder, "report.html").read_text()

    partly = {"data.val": [write_set("b", photos([0], ".jpg") | photos([1, 30, 31]))]}
    assert raydet.evaluate(result.folder, partly)["on_training_images"] == 50
    assert "on_training_images" not in raydet.evaluate(result.folder, {"data.val": [write_set("c", photos([32]))]})
    shutil.rmtree("a")
    assert raydet.evaluate(result.folder, partly)["on_training_images"] == 25  # the exact copy


def test_eval_scores_the_images_that_the_run_held_out_after_the_set_has_grown(tiny):
    from raydet.inference.sources import open_model

    entry = write_set("a", photos(range(10))) | {"holdout": 0.3, "name": "a"}
    result = raydet.train(tiny({"data.train": [entry], "data.val": [], "training.steps": 1}))
    held = json.loads(Path(result.folder, "images.json").read_text())["held_out"]["a"]
    write_set("a", photos(range(30)))
    assert names(open_model(result.folder, None, print, for_scoring=True).datasets.val[0].records) == held
    assert len(held) == 3


def test_a_set_of_one_photo_cannot_be_split():
    with pytest.raises(InputError, match="versions of one photo"):
        load([write_set("a", {"x.png": photo(0), "y.jpg": photo(0)}) | {"holdout": 0.5}])
