"""`holdout` and folds: related images stay on one side, and the share and the classes are as asked for."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageDraw

from raydet import InputError
from raydet.data.splits import groups
from raydet.data.splits.dealing import Unit, deal_folds, hold_out
from tests.data.test_datasets import load, problem
from tests.support.drawn import BOX, frame, names, photo, photos, video, write_set
from tests.support.jobs import edit_json

UNITS = st.lists(
    st.builds(Unit, st.integers(1, 9), st.frozensets(st.sampled_from("abcd"), max_size=2)), min_size=2, max_size=9
)


def sides(entry, **more):
    loaded = load([entry | {"holdout": 0.2} | more])
    return names(loaded.train), names(loaded.val[0].records)


@given(st.lists(st.integers(1, 30), min_size=2, max_size=6), st.floats(0.1, 0.5))
def test_a_holdout_is_as_near_to_the_share_as_any_choice_of_units(sizes, share):
    wanted = max(round(share * sum(sizes)), 1)
    held = sum(size for size, is_held in zip(sizes, hold_out(list(map(Unit, sizes)), wanted), strict=True) if is_held)
    choices = [sum(chosen) for count in range(1, len(sizes)) for chosen in combinations(sizes, count)]
    assert abs(held - wanted) == min(abs(size - wanted) for size in choices)


@given(UNITS, st.floats(0.1, 0.5))
def test_a_holdout_takes_no_class_from_training(units, share):
    is_held = hold_out(units, max(round(share * sum(unit.size for unit in units)), 1))
    trained = {label for unit, held in zip(units, is_held, strict=True) if not held for label in unit.classes}
    assert not all(is_held) and trained == {label for unit in units for label in unit.classes}
    others = [{label for other in units if other is not unit for label in other.classes} for unit in units]
    assert any(is_held) == any(unit.classes <= labels for unit, labels in zip(units, others, strict=True))


@given(UNITS, st.integers(2, 4))
def test_folds_differ_by_no_more_than_two_units(units, count):
    folds = deal_folds(units, count)
    sizes = np.bincount(folds, [unit.size for unit in units], count + 1)[1:]
    assert np.ptp(sizes) <= 2 * max(unit.size for unit in units)


def test_what_a_decided_fold_leaves_goes_to_the_empty_ones():
    assert sorted(deal_folds([Unit(1, side=1), *[Unit(1)] * 4], 3)) == [1, 2, 2, 3, 3]


def test_every_class_is_on_both_sides_and_one_in_a_single_image_is_trained_on_and_named():
    labels = ["common"] * 31 + [f"rare{number // 2}" for number in range(8)] + ["lone"]
    entry = write_set("a", photos(range(40)), tuple(dict.fromkeys(labels)), [[(label, BOX)] for label in labels])
    loaded = load([entry | {"holdout": 0.2}])
    assert loaded.train.boxes_per_class().tolist() == [27, 1, 1, 1, 1, 1]
    assert loaded.val[0].records.boxes_per_class().tolist() == [4, 1, 1, 1, 1, 0]
    assert ": lone." in problem(loaded, "class_not_scored").message


def test_a_large_group_of_copies_stays_in_training():
    copies = {f"{seed}-{copy}.png": photo(seed) for seed, count in enumerate([34, 2, 2, 2]) for copy in range(count)}
    assert [len(side) for side in sides(write_set("a", copies))] == [34, 6]


def test_two_sets_that_share_photos_hold_out_the_same_ones():
    copies = {f"copy{seed}.jpg": photo(seed) for seed in range(10)}
    loaded = load([write_set("a", photos(range(10))) | {"holdout": 0.3}, write_set("b", copies) | {"holdout": 0.3}])
    held = [sorted(name[-5] for name in names(val.records)) for val in loaded.val]
    assert (held[0], len(held[0]), len(loaded.train)) == (held[1], 3, 14)


def test_a_set_of_one_photo_cannot_be_split():
    with pytest.raises(InputError, match="all near-duplicates"):
        load([write_set("a", {"x.png": photo(0), "y.jpg": photo(0)}) | {"holdout": 0.5}])


@pytest.mark.parametrize(
    "name",
    [
        "walk{}_mp4-{:04}_jpg.rf.0a1b.jpg",
        "IMG_849{}_MOV-{}_jpg.rf.0a1b.jpg",
        "walk{}_frame_{:06}.png",
        "clip{}_{:04}.png",
        "yard{}-{:03}.png",  # only the pictures show that it is a video
        "DJI_004{}_{:04}.png",
        "cam{}_frame_{:03}_delay-0.1s.png",
        "walk{}_{:04}.00s.png",
    ],
)
def test_whole_videos_are_held_out(name):
    pictures = {name.format(clip, number): frame(clip, number) for clip in range(5) for number in range(8)}
    trained, held = sides(write_set("a", pictures))
    clip_of = dict(zip(pictures, np.repeat(range(5), 8), strict=True))
    assert (len(trained), len(held), len({clip_of[name] for name in held})) == (32, 8, 1)


@pytest.mark.parametrize("name", ["{}.jpg", "cat_{}.jpg", "cam_12_31_2021_{}.jpg"])
def test_numbered_photos_have_no_group(name):
    sketches = np.random.default_rng(0).integers(0, 255, (20, 12, 12))
    assert set(groups.origins_by_name([name.format(2277 + n) for n in range(20)], sketches)) == {groups.UNKNOWN}


def test_a_cameras_burst_is_no_video():
    sketches = np.arange(20)[:, None, None] * np.eye(12)
    assert set(groups.origins_by_name([f"IMG_{n}.jpg" for n in range(20)], sketches)) == {groups.UNKNOWN}
    assert (
        len({origin.group for origin in groups.origins_by_name([f"a{n}.jpg" for n in range(20)], sketches)} - {""}) == 1
    )


def fading(folder, name, numbers, step):
    """A video in which a square turns from red to yellow, so slowly that each frame is a copy of the next."""
    pictures = {name.format(number): photo(0) for number in numbers}
    for number, picture in enumerate(pictures.values()):
        ImageDraw.Draw(picture).rectangle([8, 8, 31, 23], (250, 2 * step * number, 0))
    return write_set(folder, pictures)


@pytest.mark.parametrize("draw", [video, fading])
def test_one_long_video_is_cut_into_stretches_with_a_gap(draw):
    trained, held = sides(draw("a", "frame_{:04}.png", range(60), 1))
    trained, held = (np.array([int(name[6:10]) for name in side]) for side in (trained, held))
    assert (len(held), np.ptp(held)) == (12, 11)
    assert len(trained) >= 44 and abs(trained[:, None] - held).min() == 3


@pytest.mark.parametrize("scenes", [5, 1])
def test_no_held_out_tile_overlaps_a_training_tile(scenes):
    corners = [(x, y) for x in range(0, 32 * 15 // scenes, 32) for y in (0, 32)]
    places = {f"s{s}_{s}_{x}_{y}_{x + 64}_{y + 64}.png": (s, x, y) for s in range(scenes) for x, y in corners}
    tiles = {name: photo(s, 512, 48).crop((x, y, x + 64, y + 64)) for name, (s, x, y) in places.items()}
    trained, held = sides(write_set("a", tiles))
    assert (len(held), len(trained) >= 20) == (6, True)
    for one, other in ((places[one], places[other]) for one in held for other in trained):
        assert one[0] != other[0] or abs(one[1] - other[1]) >= 64


@pytest.mark.parametrize("group_by", [None, "field:video_id", "field:patient", r"^(p\d)", "folder"])
def test_group_by_keeps_a_group_on_one_side(group_by):
    folder = "in{}/" if group_by == "folder" else ""
    for number in range(5):
        Path("a", folder.format(number)).mkdir(parents=True, exist_ok=True)
    entry = write_set("a", {f"{folder.format(n % 5)}p{n % 5}_{chr(97 + n)}.png": photo(n) for n in range(20)})
    field = (group_by or "field:video_id").removeprefix("field:")
    edit_json(entry["path"], lambda content: [item.update({field: item["id"] % 5}) for item in content["images"]])
    trained, held = sides(entry, group_by=group_by)
    assert (len(trained), len({name[:2] for name in held})) == (16, 1)


def test_group_by_none_splits_a_video_by_frames():
    trained, held = sides(video("a", "frame_{:04}.png", range(20), 3), group_by="none")
    assert (len(trained), len(held)) == (16, 4)


@pytest.mark.parametrize(
    ("group_by", "cause"), [("^patient", "not found"), ("field:day", "missing"), ("(", "or a pattern")]
)
def test_a_group_by_that_names_nothing_is_refused(group_by, cause):
    with pytest.raises(ValueError, match=cause):
        sides(write_set("a", photos(range(5))), group_by=group_by)


def test_nearly_equal_frames_leave_training_and_the_rest_of_a_shared_video_is_marked():
    train = video("train", "a_mp4-{}.png", [0, 9, 10, 20, 30, 40, 50, 60, 70, 80, 90], 1)
    val = video("val", "a_mp4-{}.png", [11, 100], 1)
    loaded = load([train], [val, write_set("other", photos([1]))])
    assert sorted(*loaded.left_out.values()) == ["a_mp4-10.png", "a_mp4-9.png"]
    assert [val.leakage.is_shared.tolist() for val in loaded.val] == [[True, True], [False]]


def test_frames_in_which_a_lamp_changes_its_colour_are_not_nearly_equal():
    def lamp(colour):
        picture = photo(0)
        ImageDraw.Draw(picture).ellipse([10, 10, 20, 20], colour)
        return picture

    labels = [[("bolt", (10, 10, 11, 11))]]
    train = write_set("train", {"a_mp4-1.png": lamp((255, 0, 0))}, objects=labels)
    assert (
        load([train], [write_set("val", {"a_mp4-2.png": lamp((255, 160, 0))}, objects=labels)]).problems[0].kind
        == "shared_groups"
    )


@pytest.mark.parametrize("holdouts", [(0.25, None), (0.25, 0.5)])
def test_two_splits_of_one_folder_are_each_split(holdouts):
    for split, seeds in (("train", range(8)), ("val", range(8, 12))):
        for kind in ("images", "labels"):
            Path("set", kind, split).mkdir(parents=True)
        for name, picture in photos(seeds).items():
            picture.save(f"set/images/{split}/{name}")
            Path(f"set/labels/{split}/{name[:-4]}.txt").write_text("0 0.5 0.5 0.2 0.2")
    Path("set/data.yaml").write_text(json.dumps({"train": "images/train", "val": "images/val", "names": ["bolt"]}))
    path = str(Path("set/data.yaml").absolute())
    loaded = load(
        [
            {"path": path, "split": "train", "holdout": holdouts[0]},
            {"path": path, "split": "val", "holdout": holdouts[1]},
        ]
    )
    held = [name for val in loaded.val for name in names(val.records)]
    assert sorted(held + names(loaded.train)) == sorted(photos(range(12)))
    assert (len(held), *map(sorted, loaded.held_out.values())) == (4 if holdouts[1] else 2, sorted(held))


def test_videos_that_each_have_a_class_of_their_own_are_cut_so_that_every_class_is_scored():
    pictures = {f"v{clip}_mp4-{n}.png": frame(clip, n) for clip in range(5) for n in range(15)}
    entry = write_set("a", pictures, tuple("abcde"), [[(label, BOX)] for label in "abcde" for _ in range(15)])
    loaded = load([entry | {"holdout": 0.2}])
    assert loaded.val[0].records.boxes_per_class().tolist() == [3] * 5
    assert loaded.train.boxes_per_class().min() >= 8
    with pytest.raises(InputError, match="a class that no other has"):
        sides(entry, group_by="^(v.)")


def test_images_of_one_name_in_many_folders_are_dealt_in_any_order():
    for number in range(10):
        Path(f"a/dev{number}").mkdir(parents=True)
    entry = write_set("a", {f"dev{n}/image.png": photo(n) for n in range(10)}) | {"holdout": 0.2, "group_by": "folder"}
    before = load([entry]).held_out["labels"]
    edit_json(entry["path"], lambda content: content["images"].reverse())
    assert (len(before), load([entry]).held_out["labels"]) == (2, before[::-1])


@pytest.mark.parametrize(
    ("folders", "numbers", "clip", "is_shared"),
    [
        (("train", "val"), [100, 105], 0, True),
        (("obj_train_data", "obj_valid_data"), [100, 105], 0, True),
        (("yard", "road"), [100, 105], 1, False),
        (("train", "val"), [0, 10], 1, False),
    ],
)
def test_frames_in_two_folders_are_one_video_unless_their_pictures_or_numbers_say_otherwise(
    folders, numbers, clip, is_shared
):
    train = write_set(
        folders[0], {f"frame_{n}.png": frame(0, n, 0.1) for n in (0, 10, 20)}, objects=[[("bolt", (0, 20, 20, 20))]] * 3
    )
    val = write_set(
        folders[1],
        {f"frame_{n}.png": frame(clip, n, 0.04).point(lambda value: 255 - value if clip else value) for n in numbers},
    )
    assert load([train], [val], near_duplicates="ignore").val[0].leakage.is_shared.tolist() == [is_shared] * 2


def test_a_whole_image_is_of_its_tiles_scene():
    train = write_set("a", {"field_3_0_0_64_64.png": photo(0), "field_3_32_0_96_64.png": photo(1)})
    val = write_set("b", {"field.png": photo(2), "road.png": photo(3)})
    assert load([train], [val]).val[0].leakage.is_shared.tolist() == [True, False]
