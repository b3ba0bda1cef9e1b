"""`data.test`, the records that `raydet eval` leaves, and sets that differ from the training set."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import raydet
from raydet import InputError
from raydet.api.comparing import compare
from raydet.api.evaluating import evaluation_of
from raydet.data.checks.problems import Problems
from raydet.data.checks.shifts import report_shifts
from raydet.data.demo import draw_dataset
from raydet.inference.sources import open_model
from raydet.reporting import logs
from raydet.reporting.console import Screen
from raydet.run.resolve import Resolver
from tests.support.jobs import differing, edit_json, rows
from tests.support.scored import val_of


@pytest.fixture(scope="module")
def tested(workspace, trained):
    """A run that has a test set, and is then scored on it."""
    with workspace() as tiny:
        draw_dataset(Path.cwd(), {("studio", "known"): 30, ("studio", "test"): 4})  # it starts with the same pictures
        labels = Path("studio_test.json").absolute()
        settings = {"model.weights": trained.folder, "training.lr": 0.0005, "training.steps": 2}
        run = raydet.train(tiny(settings | {"data.test": [{"path": str(labels)}]}))
        scores = raydet.evaluate(run.folder, test=True)
    (folder,) = Path(run.folder, "evaluations").iterdir()
    record = json.loads((folder / "scores.json").read_text())
    return SimpleNamespace(run=run, labels=labels, scores=scores, folder=folder, record=record)


def test_a_test_set_changes_nothing_in_training(tested, scoring):
    without = raydet.train(scoring({"training.steps": 2}))
    assert differing(tested.run.folder, without.folder) == []
    assert rows(tested.run.folder)[-1].keys() == rows(without.folder)[-1].keys()
    assert tested.run.best == without.best


def test_a_run_with_no_test_set_cannot_be_scored_on_one(trained):
    with pytest.raises(InputError, match=r"has no data\.test"):
        raydet.evaluate(trained.folder, test=True)


def test_the_scores_on_a_test_set_are_recorded(tested):
    assert tested.record["split"] == "test"
    assert tested.record["scores"] == tested.scores


def test_a_test_set_is_scored_with_the_thresholds_from_validation(tested):
    assert tested.record["thresholds"] == raydet.load_model(tested.run.folder).best_thresholds()
    assert "bbox/F1" in tested.scores
    assert "threshold from validation" in (tested.folder / "report.html").read_text()


def test_pycocotools_gives_the_same_ap_for_the_recorded_detections(tested):
    truth = COCO(tested.labels)
    for item in truth.anns.values():
        item.setdefault("iscrowd", 0)
    evaluation = COCOeval(truth, truth.loadRes(str(tested.folder / "detections.json")), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert 0 < tested.scores["bbox/AP"] == pytest.approx(100 * evaluation.stats[0], abs=0.01)


def test_a_test_score_has_an_interval(tested):
    assert tested.scores["bbox/AP/low"] < tested.scores["bbox/AP"] < tested.scores["bbox/AP/high"]


def test_a_later_evaluation_keeps_the_record_of_the_earlier_one(tested):
    raydet.evaluate(tested.run.folder)
    assert len(list(tested.folder.parent.iterdir())) == 2
    assert json.loads((tested.folder / "scores.json").read_text()) == tested.record


def test_thresholds_are_fitted_with_the_settings_that_the_test_set_is_scored_with(trained, shapes):
    run = shutil.copytree(trained.folder, "run", ignore=shutil.ignore_patterns("evaluations"))
    test = {"data.test": [{"path": str(shapes / "field_val.json")}]}

    def recorded(overrides, **options):
        raydet.evaluate(run, overrides, **options)
        (folder,) = Path(run, "evaluations").iterdir()
        thresholds = json.loads((folder / "scores.json").read_text())["thresholds"]
        shutil.rmtree(folder)
        return thresholds

    stored = raydet.load_model(run).best_thresholds()
    assert recorded(test, test=True) == stored
    for override in ({"evaluation.class_prior": 1}, {"model.overrides.INPUT.MIN_SIZE_TEST": 48}):
        with logs.quiet():
            opened = open_model(run, None, print, override, for_scoring=True)
            on_validation = evaluation_of(opened, Screen()).thresholds
        expected = {name: best["threshold"] for name, best in on_validation.items()}
        assert recorded(test | override, test=True) == expected != stored


def test_a_test_set_is_checked_before_training(tiny, shapes):
    damaged = shutil.copy(shapes / "studio_train.json", "damaged.json")
    edit_json(
        damaged, lambda content: content.update(images=content["images"][:1], annotations=content["annotations"][:1])
    )
    test = {"path": damaged, "images": str(shapes)}
    edit_json(damaged, lambda content: content["images"][0].update(file_name="gone.png"))
    with pytest.raises(InputError, match=r"gone\.png"):
        Resolver()(tiny({"data.test": [test]}))


@pytest.fixture(scope="module")
def fine_tuned(workspace, trained):
    """Two runs that start from `trained`: one with a ruinous rate, and one that hardly changes it."""
    with workspace() as tiny:
        start = {"model.weights": trained.folder}
        ruined = raydet.train(tiny(start | {"name": "ruined", "training.lr": 0.05}))
        kept = raydet.train(tiny(start | {"name": "kept", "training.lr": 0.0005, "training.steps": 1}))
    return SimpleNamespace(ruined=ruined, kept=kept)


def comparison_of(*runs):
    compare([run.folder for run in runs], str(Path("page.html").absolute()))
    return Path("page.html").read_text()


def test_the_starting_scores_are_those_of_the_starting_weights(fine_tuned, trained, shapes):
    before = raydet.evaluate(trained.folder, {"data.val": [{"path": str(shapes / "studio_val.json")}]})
    assert fine_tuned.ruined.starting_scores["circle"] == pytest.approx(before["bbox/AP-circle"], abs=0.01)


def test_the_report_names_the_classes_that_got_worse(fine_tuned):
    ruined = fine_tuned.ruined
    assert ruined.metrics["bbox/AP-circle"] < ruined.starting_scores["circle"]
    page = Path(ruined.folder, "report.html").read_text()
    assert "<td>circle</td>" in page.partition("Classes that got worse")[2].partition("</table>")[0]


def test_runs_on_one_set_are_compared_by_their_difference(fine_tuned):
    page = comparison_of(fine_tuned.kept, fine_tuned.ruined)
    assert f"{fine_tuned.ruined.best.value - fine_tuned.kept.best.value:+.2f}" in page
    assert "95% interval" in page


CAT, DOG, SMALL = (0, [0, 0, 100, 100]), (1, [0, 0, 100, 100]), (0, [0, 0, 20, 20])


@pytest.mark.parametrize(
    ("images", "kinds"),
    [
        ([[CAT, DOG]] * 40 + [[CAT]] * 40, []),
        ([[CAT, DOG], [CAT], []], []),  # too few to tell
        ([[CAT, DOG]] * 63 + [[CAT]] * 64 + [[]] * 74, ["empty_images_differ"]),
        ([[CAT]] * 80, ["classes_differ"]),
        ([[SMALL, (1, SMALL[1])]] * 40 + [[SMALL]] * 40, ["sizes_differ"]),
    ],
)
def test_a_set_that_differs_widely_from_training_is_named(images, kinds):
    problems = Problems()
    report_shifts(val_of([[CAT, DOG]] * 200 + [[CAT]] * 200).records, val_of(images).records, "val.json", problems)
    assert [problem.kind for problem in problems] == kinds
