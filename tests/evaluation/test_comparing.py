"""`raydet report A B`: one set of labels, images that neither run has seen, and what changed between them."""

import json
import re
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import raydet
from raydet import InputError
from raydet.api.comparing import compare
from raydet.data.demo import draw_dataset
from raydet.evaluation import common_scores
from raydet.evaluation.label_changes import ImageChange, LabelChange, MatchedLabels
from raydet.evaluation.scoring import Detections
from raydet.store.label_record import LabelRecord
from tests.support.command_line import exit_code
from tests.support.jobs import ROOT, edit_json
from tests.support.released import draw_data
from tests.support.scored import scored, val_of

SETS = {("studio", "known"): 1, ("field", "known"): 1, ("studio", "other"): 1, ("field", "other"): 1}  # `trained`'s
SETS |= {("studio", "train"): 6, ("studio", "val"): 8, ("studio", "test"): 4}


def mend(content):
    """Circles become discs. Of the other objects, one is moved, one gets another class and one is removed."""
    content["categories"][0]["name"] = "disc"
    squares = [item for item in content["annotations"] if item["category_id"] == 2]
    squares[0]["bbox"][0] += 4
    squares[1]["category_id"] = 3
    content["annotations"].remove(squares[2])


@pytest.fixture(scope="module")
def rounds(workspace, trained):
    """Two rounds from `trained`. Between them the label files are edited in place."""
    with workspace() as tiny:
        draw_dataset(Path.cwd(), SETS)
        data = {role: [{"path": f"studio_{role}.json"}] for role in ("train", "val")}
        short = {"training.steps": 1, "training.lr": 1e-6, "data": data}
        first = raydet.train(tiny(short | {"name": "first", "model.weights": trained.folder}))
        edit_json("studio_val.json", mend)
        for role in ("train", "test"):
            edit_json(f"studio_{role}.json", lambda content: content["categories"][0].update(name="disc"))
        changes = {"name": "second", "model.weights": first.folder, "model.rename": {"circle": "disc"}}
        changes |= {"training.lr": 0.01, "training.steps": 3, "data.test": [{"path": "studio_test.json"}]}
        second = raydet.train(tiny(short | changes))
        return SimpleNamespace(first=first.folder, second=second.folder, folder=Path.cwd())


def coco_ap(run, file, left_out=(), classes=(1, 2, 3, 4)):
    """By pycocotools. A renamed class has kept its id."""
    truth, model, found = COCO(file), raydet.load_model(run), []
    for image in truth.imgs.values():
        instances = model(Path(file).parent / image["file_name"], threshold=0.05)["instances"]  # the config's floor
        for box, score, label in zip(instances.pred_boxes, instances.scores, instances.pred_classes, strict=True):
            x, y, right, bottom = box.tolist()
            place = {"image_id": image["id"], "category_id": model.class_ids[label]}
            found.append(place | {"bbox": [x, y, right - x, bottom - y], "score": float(score)})
    evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
    evaluation.params.imgIds = [number for number in truth.imgs if number not in left_out]
    evaluation.params.catIds = list(classes)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] > 0
    return pytest.approx(100 * evaluation.stats[0], abs=0.02)


@pytest.fixture
def no_model_is_run(monkeypatch):
    monkeypatch.setattr("raydet.api.comparing.evaluation_of", lambda *_: pytest.fail("a model was run"))


def compared(*runs, **options):
    return compare([str(Path(run).absolute()) for run in runs], str(Path("page.html").absolute()), **options)


def command(capsys, *arguments):
    code = exit_code(arguments)
    printed = capsys.readouterr()
    assert code == 0, printed.err
    return printed.out


@contextmanager
def moved_away(file):
    place = Path("elsewhere.json").absolute()
    shutil.move(file, place)
    try:
        yield place
    finally:
        shutil.move(place, file)


def test_both_are_scored_on_the_mended_labels_from_their_stored_detections(rounds, no_model_is_run):
    gain = compared(rounds.first, rounds.second).verdicts[0].gain
    labels = rounds.folder / "studio_val.json"
    assert (gain.first, gain.second) == (coco_ap(rounds.first, labels), coco_ap(rounds.second, labels))
    assert gain.difference.low < gain.difference.value < gain.difference.high


def test_neither_the_order_of_the_runs_nor_a_copy_changes_whose_labels_are_newer(rounds, no_model_is_run):
    shutil.copytree(rounds.first, "copy", copy_function=shutil.copy)
    one, other = compared(rounds.first, rounds.second), compared(rounds.second, "copy", rounds.first)
    assert "validation labels of second" in one.notes[0] == other.notes[0]
    assert [verdict.gain.difference.value for verdict in other.verdicts] == pytest.approx(
        [-one.verdicts[0].gain.difference.value] * 2
    )


def test_the_page_begins_with_what_changed_and_the_terminal_has_the_verdict(rounds, capsys):
    changes = compared(rounds.second, rounds.first).changes["first"]
    assert (changes.renamed_classes, changes.added_classes, changes.gone_classes) == ({"circle": "disc"}, [], [])
    by_class = {name: (row.added, row.removed, row.changed) for name, row in changes.changed_labels.items()}
    assert by_class == {"square": (0, 1, 1), "triangle": (0, 0, 1)}
    expected = {"model.weights", "model.rename.circle", "training.lr", "training.steps", "data.test.0.path"}
    assert changes.settings.keys() == expected
    printed = command(capsys, "report", rounds.first, rounds.second)
    assert "95% interval" in printed and "not seed variance" in printed
    page = Path("comparison.html").read_text()
    assert page.index("circle → disc") < page.index("95% interval") < page.index("AP by class")


def test_a_test_set_that_only_the_newer_job_has_is_scored_by_both(rounds):
    gain = compared(rounds.first, rounds.second, test=True).verdicts[0].gain
    labels = rounds.folder / "studio_test.json"
    assert (gain.first, gain.second) == (coco_ap(rounds.first, labels), coco_ap(rounds.second, labels))


def test_a_near_duplicate_that_only_the_older_runs_ancestor_trained_on_is_left_out(rounds, shapes, tiny):
    """The newer run starts from nothing and lacks a class, which then counts apart."""
    shutil.copytree(rounds.folder, "data", ignore=shutil.ignore_patterns("runs", ".cache"))
    Image.open(shapes / "images/studio_train_005.png").save("data/copy.jpg", quality=90)
    copied = [
        item for item in json.loads((shapes / "studio_train.json").read_text())["annotations"] if item["image_id"] == 5
    ]

    def add_the_copy(content):
        content["images"].append({"id": 99, "file_name": "copy.jpg", "width": 128, "height": 128})
        content["annotations"] += [item | {"id": 900 + item["id"], "image_id": 99} for item in copied]

    def drop_the_squares(content):
        content["annotations"] = [item for item in content["annotations"] if item["category_id"] != 2]

    edit_json("data/studio_val.json", add_the_copy)
    edit_json("data/studio_train.json", drop_the_squares)
    data = {role: [{"path": f"data/studio_{role}.json"}] for role in ("train", "val")}
    third = raydet.train(tiny({"data": data, "training.steps": 1}))
    found = compared(rounds.first, third.folder)
    (verdict,) = found.verdicts
    assert "leaves out 1 image of 9" in found.notes[1]
    assert found.changes["run"].renamed_classes == {"circle": "disc"}  # which only the labels show
    assert found.changes["run"].images["validation"] == ImageChange(8, 9, 1, 0, 0)
    apart = [row.name for row in verdict.classes if row.only_in]
    assert "square" in apart
    shared = [number for number, name in enumerate(("disc", "square", "triangle", "cross"), 1) if name not in apart]
    assert verdict.gain.first == coco_ap(rounds.first, "data/studio_val.json", [99], shared)
    assert verdict.with_all.first == coco_ap(rounds.first, "data/studio_val.json", [99])


def test_without_unseen_images_there_is_no_verdict(rounds):
    found = compared(rounds.first, rounds.second, overrides={"data.val": str(rounds.folder / "studio_train.json")})
    assert "No image with an object is left of the 6" in found.summary()[0]
    assert "95% interval" not in Path("page.html").read_text()


def test_without_the_data_equal_labels_still_compare_and_others_get_advice_that_works(rounds, capsys, no_model_is_run):
    shutil.copytree(rounds.second, "copy")
    with moved_away(rounds.folder / "studio_val.json") as elsewhere:
        assert compared(rounds.second, "copy").verdicts[0].gain.first == pytest.approx(
            raydet.RunResult.read(rounds.second).best.value
        )
        printed = command(capsys, "report", rounds.first, rounds.second)
        assert re.search("no verdict.*studio_val.json.*were scored on different labels", printed)
        advice = re.search("raydet (report .*)", printed)[1].replace(
            "val.json", f"{elsewhere}, images: {rounds.folder}"
        )
        assert "95% interval" in command(capsys, *shlex.split(advice))


def test_a_run_that_kept_no_classes_is_compared_by_its_boxes(rounds, no_model_is_run):
    for name in ("first", "second"):
        shutil.copytree(getattr(rounds, name), name)
        Path(name, "labels.npz").unlink()
    found = compared("second", "first")
    (row,) = found.changes["first"].labels.values()
    assert (row.added, row.removed, row.changed) == (0, 1, 1)
    assert found.verdicts[0].gain.second == coco_ap(rounds.first, rounds.folder / "studio_val.json")


def test_runs_of_earlier_releases_are_run_again():
    draw_data("data")
    runs = [
        shutil.copytree(run, f"runs/{run.name}") for run in sorted((ROOT / "tests/store/released").glob("retinanet-*"))
    ]
    gain = compared(*runs).verdicts[0].gain
    assert [gain.first, gain.second] == pytest.approx([raydet.RunResult.read(run).best.value for run in runs], abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"test": True}, "None of these runs has a data.test"), ({"overrides": ["tiling.size=64"]}, "cannot be set")],
)
def test_what_cannot_be_compared_is_refused(rounds, trained, options, message):
    with pytest.raises(InputError, match=message):
        compared(trained.folder, rounds.first, **options)


def record(images):
    """Each image is its checksum, whether it is trained on, and its (label, x)."""
    objects = np.array([(place, *item) for place, (_, _, own) in enumerate(images) for item in own])
    is_trained = np.array([image[1] for image in images])
    checksums = np.array([image[0] for image in images])
    boxes = np.array([[x, 0, 10, 10] for x in objects[:, 2]], float)
    sides = (is_trained, ~is_trained)
    crowd = np.zeros(len(boxes), bool)
    return LabelRecord(
        0, ["cat", "dog"], [""] * len(images), checksums, *sides, objects[:, 0], boxes, objects[:, 1], crowd
    )


def test_changes_are_counted_by_content_and_not_by_order():
    old = record([(1, True, [(0, 0), (1, 0)]), (2, False, [(0, 0), (0, 50)]), (3, True, [(1, 0)])])
    new = record([(4, False, [(0, 0)]), (2, True, [(0, 2), (1, 90)]), (1, True, [(1, 0), (0, 0)])])
    matched = MatchedLabels.of(old, new)
    assert matched.images() == {"training": ImageChange(2, 2, 1, 1, 1), "validation": ImageChange(1, 1, 1, 1, 0)}
    assert matched.labels({}) == {"cat": LabelChange(3, 3, 0, 1, 1, 1, 0), "dog": LabelChange(2, 2, 1, 0, 0, 0, 1)}


def test_an_object_that_was_found_as_both_of_two_merged_classes_is_no_false_alarm():
    one, other = [0, 0, 10, 10], [50, 0, 10, 10]
    val = val_of([[(0, one), (0, other)]], ["pet"])
    rows = np.array([[0, *one, 0.9, 0], [0, *one, 0.8, 1], [0, *other, 0.7, 1]], float)
    rules = SimpleNamespace(scorer=lambda val: scored(val, []).scorer)
    kept = common_scores.matched([Detections(rows)], np.array([0, 0]), [val], rules, "bbox")
    assert kept.sets[0].matches.class_ap(np.ones((1, 1))).tolist() == [[100]]
