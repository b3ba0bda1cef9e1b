"""Runs are scored on images that their weights never saw, and say what they left out."""

import base64
import json
import re
import shutil
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch

import raydet
from raydet import InputError
from raydet.api.checking import check
from raydet.api.init.job_file import write_starter
from raydet.data import datasets
from raydet.data.requirements import DataRequirements
from raydet.data.splits.seen import Seen
from raydet.data.splits.stored_split import StoredSplit
from raydet.inference.sources import open_model
from raydet.job.schema import Data
from raydet.run.resolve import Resolver
from raydet.store.image_record import ImageRecord
from tests.data.test_datasets import load, problem
from tests.support import fixed_cameras
from tests.support.drawn import BOX, names, photo, photos, video, write_set
from tests.support.jobs import shared, tiny_job_file
from tests.support.servers import serving


@pytest.fixture
def run(tiny):
    """Trains for a step on one set."""

    def train(name, train, val=None, **more):
        data = {"data.train": [train], "data.val": [val] if val else [], "name": name, "training.steps": 1}
        return raydet.train(tiny(data | {key.replace("__", "."): value for key, value in more.items()}))

    return train


def scored_names(source, overrides=(), on_test=False):
    return names(open_model(source, None, print, overrides, True, on_test).datasets.val[0].records)


def test_twins_of_validation_images_are_left_out_and_listed(run):
    train = write_set("a", photos(range(10))) | {"name": "a"}
    result = run("run", train, write_set("b", photos([20, 21]) | {"again.jpg": photo(3)}))
    assert ImageRecord.read(result.folder).left_out == {"a": {"photo3.png": "again.jpg"}}
    assert json.loads(Path(result.folder, "run.json").read_text())["training"]["images"] == 9
    assert not {"on_training_images", "seen_images_left_out"} & {*result.metrics, *raydet.evaluate(result.folder)}
    # What was left out stays out, and a new validation image that was trained on leaves the score.
    resumed = run("run", train, write_set("c", photos([22, 23, 4])), training__steps=2)
    assert (resumed.step, resumed.metrics["seen_images_left_out"]) == (2, 1)


def test_past_a_fifth_the_job_is_refused_with_the_ways_on():
    train = write_set("a", photos(range(10)))
    assert problem(load([train], [write_set("b", photos([0, 1], ".jpg"))]), "train_val_overlap").severity == "warning"
    val = write_set("c", photos([0, 1, 2], ".jpg"))
    (refusal,) = load([train], [val]).problems
    assert (refusal.severity, refusal.count, "holdout" in refusal.message) == ("error", 3, True)
    ignored = load([train], [val], near_duplicates="ignore")
    assert (ignored.problems, len(ignored.train), len(ignored.val[0].records)) == ((), 10, 3)


def test_one_set_on_both_sides_is_marked_wherever_its_scores_are_shown(run, capsys):
    train = write_set("a", photos(range(4)))
    result = run("run", train, train)
    assert result.metrics["on_training_images"] == raydet.evaluate(result.folder)["on_training_images"] == 100
    assert "on training images" in capsys.readouterr().out
    assert "on training images" in Path(result.folder, "report.html").read_text()
    assert run("again", train, train, model__weights=result.folder).metrics["on_training_images"] == 100


def test_eval_leaves_out_what_was_trained_on_also_when_that_is_gone(run):
    folder = run("run", write_set("a", photos(range(4)))).folder
    partly = {"data.val": [write_set("b", photos([0], ".jpg") | photos([1, 30, 31]))]}
    assert raydet.evaluate(folder, partly)["seen_images_left_out"] == 2
    shutil.rmtree("a")
    assert scored_names(folder, partly) == ["photo30.png", "photo31.png"]
    with pytest.raises(InputError, match="trained on 2 of these 2 validation images"):
        raydet.evaluate(folder, {"data.val": [write_set("c", photos([2, 3]))]})


def test_a_lone_weights_file_knows_its_ancestors_images_and_holds_no_names(run, tiny, monkeypatch):
    monkeypatch.setenv("FVCORE_CACHE", str(Path("downloads").absolute()))
    first = run("first", write_set("a", photos(range(4))))
    entry = write_set("b", photos(range(10, 20))) | {"holdout": 0.3}
    second = run("second", entry, model__weights=first.folder)
    held = scored_names(second.folder)
    shutil.copy(Path(second.folder, "model_best.pth"), "lone.pth")
    shutil.rmtree("runs")
    shutil.rmtree("a")
    assert not re.search(r"photo\d+\.png", repr(torch.load("lone.pth")["raydet"]))
    assert scored_names("lone.pth") == held
    data = {"data.train": [write_set("c", photos([40, 41]))], "data.val": [write_set("d", photos([2, 50, 51], ".jpg"))]}
    with serving(SimpleHTTPRequestHandler) as server:
        for weights in ("lone.pth", shutil.copy("lone.pth", "renamed.pt"), f"http://{server.address}/lone.pth"):
            third = Resolver()(tiny(data | {"model.weights": weights}))
            assert names(third.datasets.val[0].records) == ["photo50.jpg", "photo51.jpg"]


def test_a_fixed_cameras_new_photos_are_not_taken_for_those_that_are_gone(run):
    pictures, boxes = zip(*fixed_cameras.lamps(9), strict=True)
    objects = [[("bolt", box)] for box in boxes]
    folder = run(
        "run", write_set("a", dict(zip([f"{c}.png" for c in "abcdef"], pictures, strict=False)), objects=objects)
    ).folder
    shutil.rmtree("a")
    val = write_set("b", dict(zip(["x.png", "y.png", "z.png"], pictures[6:], strict=True)), objects=objects[6:])
    assert len(scored_names(folder, {"data.val": [val]})) == 3


def test_a_run_keeps_the_sides_of_the_run_that_it_starts_from(run):
    first = run("first", write_set("a", photos(range(20))) | {"holdout": 0.2})
    before = scored_names(first.folder)
    grown = write_set("a", photos(range(40))) | {"holdout": 0.2}
    after = scored_names(run("second", grown, model__weights=first.folder).folder)
    assert (len(after), sorted(set(after) & set(photos(range(20))))) == (8, sorted(before))
    assert scored_names(first.folder) == before


def test_a_holdout_of_images_that_the_weights_saw_is_refused(run):
    entry = write_set("a", photos(range(8)))
    folder = run("first", entry).folder
    with pytest.raises(InputError, match="trained on 8 of its 8 images"):
        run("second", entry | {"holdout": 0.25}, model__weights=folder)


def test_the_score_is_also_given_without_the_videos_that_training_has(run, capsys):
    train = video("train", "frame_{}.png", [0, 30], 1)
    val = write_set("val", photos([1, 2, 3]) | {"frame_90.png": photo(4)})
    result = run("run", train, val)
    shutil.rmtree("train")
    moved = {"data.val": [{"path": f"{shutil.move('val', 'moved')}/labels.json"}]}
    assert result.metrics["from_shared_groups"] == raydet.evaluate(result.folder, moved)["from_shared_groups"] == 25
    assert "bbox/AP_unshared" in result.metrics and "Without those images" in capsys.readouterr().out


def test_test_images_that_copy_others_leave_the_score_and_cost_no_training_image(run):
    test = write_set("test", photos([0, 10], ".jpg") | photos([20, 21, 22]))
    result = run(
        "run", write_set("a", photos(range(4))), write_set("b", photos([10, 11])), data__test=[test], data__limit=2
    )
    assert ImageRecord.read(result.folder).left_out == {}
    assert scored_names(result.folder, on_test=True) == list(photos([20, 21, 22]))
    assert raydet.evaluate(result.folder, test=True)["seen_images_left_out"] == 2


def test_a_test_set_of_copies_is_refused_by_its_own_name():
    train, test = write_set("a", photos(range(10))) | {"holdout": 0.2}, write_set("b", photos(range(5), ".jpg"))
    (refusal,) = load([train], test=[test]).problems
    assert (refusal.severity, "data.test" in str(refusal), "holdout" in str(refusal)) == ("error", True, False)


def as_coco_export(**splits):
    for split, pictures in splits.items():
        write_set(f"export/{split}", pictures)
    write_starter("export", Path("job.yaml"), [], print)
    return Resolver()(raydet.load_job("job.yaml")).datasets


def test_init_writes_a_job_that_trains_for_an_export_that_leaks():
    datasets = as_coco_export(train=photos(range(10)), valid=photos([0, 1, 2, 3, 20], ".jpg"), test=photos([5], ".jpg"))
    trained, held = (
        {name[:-4] for records in side for name in names(records)}
        for side in ([datasets.train], [val.records for val in datasets.val])
    )
    assert (len(trained | held), trained & held, bool(held)) == (11, set(), True)


def test_init_holds_a_fifth_of_roboflows_photos_out_with_all_their_versions():
    versions = {
        f"p{seed}_jpg.rf.{copy}{seed}.jpg": photo(seed).rotate(30 * copy) for seed in range(20) for copy in range(3)
    }
    datasets = as_coco_export(train=versions)
    trained, held = ({name.split("_")[0] for name in names(side)} for side in (datasets.train, datasets.val[0].records))
    assert (len(datasets.train), len(trained), len(held), trained & held) == (48, 16, 4, set())


def test_checks_page_shows_pairs_groups_and_bad_boxes_and_names_stay_text(shapes, tmp_path):
    pictures = photos(range(8)) | {"<b>_mp4-1.png": photo(8)}
    train = write_set("a", pictures, objects=[[("bolt", BOX)]] * 8 + [[("bolt", BOX), ("bolt", (50, 50, 40, 40))]])
    val = write_set("b", photos([0], ".jpg") | {"<b>_mp4-2.png": photo(9)})
    found = check(str(tiny_job_file(shapes, tmp_path)), {"data.train": [train], "data.val": [val]}, None)
    page = Path(found["page"]).read_text()
    sections = {
        part.partition("<")[0]: re.findall(r'base64,([^"]+)" alt="([^"]+)"', part)
        for part in page.split("<h2>Warning: ")
    }
    assert [name for _, name in sections["train val overlap"]] == ["a/photo0.png", "b/photo0.jpg"]
    assert [name for _, name in sections["shared groups"]] == ["a/&lt;b&gt;_mp4-1.png", "b/&lt;b&gt;_mp4-2.png"]
    assert base64.b64decode(sections["clipped box"][0][0]).startswith(b"\xff\xd8")
    assert "<b>_mp4" not in page


def with_only_the_hashes_of(first, **sets):
    return datasets.load(
        Data(**sets), DataRequirements(), settled=StoredSplit(seen=Seen.of(first.seen.rows).handed_on())
    )


def test_hashes_alone_take_no_photo_of_the_chess_board_for_another():
    first, new = ({"path": str(shared("chess") / split / "_annotations.coco.json")} for split in ("valid", "test"))
    loaded = with_only_the_hashes_of(load([first]), train=[write_set("a", photos([1]))], val=[new])
    assert len(loaded.val[0].records) == 29


def test_new_versions_of_photos_that_are_gone_keep_their_sides():
    def export(degrees):
        pictures = {f"p{seed}_jpg.rf.{degrees}.jpg": photo(seed).rotate(degrees) for seed in range(20)}
        return write_set(f"v{degrees}", pictures) | {"holdout": 0.2}

    first = load([export(0)])
    second = with_only_the_hashes_of(first, train=[export(20)])
    assert [name.replace(".20.", ".0.") for name in names(second.val[0].records)] == names(first.val[0].records)


def test_a_checkpoint_knows_its_runs_images(run, tiny):
    (checkpoint,) = Path(run("first", write_set("a", photos(range(4)))).folder).glob("checkpoints/*/state.pt")
    data = {"data.train": [write_set("b", photos([9]))], "data.val": [write_set("c", photos([3, 4, 5]))]}
    assert Resolver()(tiny(data | {"model.weights": str(checkpoint)})).datasets.val[0].leakage.left_out == 1


def test_a_video_that_has_grown_keeps_its_stretch_and_gains_one_away_from_what_was_trained_on():
    def numbers(records):
        return np.array([int(name[6:-4]) for name in names(records)])

    first = load([video("a", "frame_{}.png", range(50), 1) | {"holdout": 0.2}])
    grown = Data(train=[video("a", "frame_{}.png", range(100), 1) | {"holdout": 0.2}])
    second = datasets.load(grown, DataRequirements(), settled=StoredSplit(seen=first.seen.handed_on()))
    held, trained = numbers(second.val[0].records), np.concatenate([numbers(first.train), numbers(second.train)])
    assert set(numbers(first.val[0].records)) < set(held) and len(held) in (19, 20)
    assert abs(held[:, None] - trained).min() == 3


def test_test_images_that_only_an_earlier_run_was_validated_on_are_scored_and_marked(run):
    train = write_set("a", photos(range(4)))
    first = run("first", train, write_set("b", photos([10])))
    more = {"data__test": [write_set("test", photos([10, 20]))], "model__weights": first.folder}
    scores = raydet.evaluate(run("second", train, write_set("c", photos([11])), **more).folder, test=True)
    assert (scores["on_validation_images"], "seen_images_left_out" in scores) == (50, False)
