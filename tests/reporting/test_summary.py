"""What a run's report begins with, and what an export's model.json repeats."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import raydet
from raydet.data.demo import draw_dataset
from raydet.inference.export.exporting import export
from raydet.reporting.report import write_report
from raydet.reporting.summary import summarise_run
from tests.support.jobs import ROOT, edit_json

RELEASED = ROOT / "tests" / "store" / "released"


def part(folder, name):
    """The text of one of the tables at the top of the report."""
    table = Path(folder, "report.html").read_text().partition(f'id="{name}"')[2].partition("</table>")[0]
    return " ".join(re.sub("<.*?>", " ", table).split())


def counts_in(*files):
    contents = [json.loads(Path(file).read_text()) for file in files]
    labels = [item["category_id"] for content in contents for item in content["annotations"]]
    images = sum(len(content["images"]) for content in contents)
    return {"images": images, "boxes": len(labels), "classes": len(set(labels))}


@pytest.fixture(scope="module")
def tested(workspace, trained):
    """A run's result, its page before `eval --test`, the file of its test set and its scores there."""
    with workspace() as tiny:
        draw_dataset(Path.cwd(), {("studio", "known"): 30, ("studio", "test"): 4})  # it starts with the same pictures
        labels = Path("studio_test.json").absolute()
        settings = {"model.weights": trained.folder, "training.lr": 0.0005, "training.steps": 2}
        run = raydet.train(tiny(settings | {"data.test": [{"path": str(labels)}]}))
        before = shutil.copytree(run.folder, Path("before").absolute())
        return {"run": run, "before": before, "labels": labels, "scores": raydet.evaluate(run.folder, test=True)}


@pytest.fixture
def moved(tested):
    return shutil.copytree(tested["run"].folder, str(Path("moved").absolute()))


def test_the_report_begins_with_the_model_and_the_counts_of_all_three_splits(tested, shapes):
    for fact in ("raydet/retinanet_r18", "timm/test_resnet", "starting weights run", "96 pixels"):
        assert fact in part(tested["before"], "model")
    files = {
        "training": [shapes / "studio_train.json", shapes / "field_train.json"],
        "validation": [shapes / "studio_val.json"],
        "test": [tested["labels"]],
    }
    for split, own in files.items():
        assert "{} {images} {boxes} {classes}".format(split, **counts_in(*own)) in part(tested["before"], "data")


def test_the_report_says_how_to_get_a_test_score_until_eval_has_added_it(tested):
    def shown(scores):
        assert scores["bbox/AP"] > 0
        return f"{scores['bbox/AP']:.2f} 95%: {scores['bbox/AP/low']:.1f} to {scores['bbox/AP/high']:.1f}"

    run = tested["run"]
    assert "raydet eval RUN --test" in Path(tested["before"], "report.html").read_text()
    assert f"bbox/AP {shown(run.metrics)} bbox/AP50" in part(tested["before"], "scores")
    assert "raydet eval RUN --test" not in Path(run.folder, "report.html").read_text()
    assert f"bbox/AP {shown(run.metrics)} {shown(tested['scores'])}" in part(run.folder, "scores")


def test_other_data_or_settings_never_give_the_runs_test_score(tested, moved, shapes):
    for overrides in ({"data.test": [{"path": str(shapes / "field_val.json")}]}, {"evaluation.max_detections": 1}):
        assert raydet.evaluate(moved, overrides, test=True)["bbox/AP"] != tested["scores"]["bbox/AP"]
    write_report(moved)
    assert part(moved, "scores") == part(tested["run"].folder, "scores")


def test_the_hardware_and_the_file_that_holds_the_same_weights_do_not_matter(tested, moved):
    shutil.rmtree(Path(moved, "evaluations"))
    write_report(moved)
    assert "test" not in part(moved, "scores")
    raydet.evaluate(moved, {"scaling.cpus_per_worker": 1, "wandb.mode": "offline"}, weights="final", test=True)
    assert part(moved, "scores") == part(tested["run"].folder, "scores")


def other_weights(folder):
    content = torch.load(folder / "model_best.pth")
    next(iter(content["model"].values())).add_(1)
    torch.save(content, folder / "model_best.pth")


def another_test_set(folder):
    (folder / "job.yaml").write_text((folder / "job.yaml").read_text().replace("studio_test", "other_test"))


def an_earlier_format(folder):
    def as_format_1(content):
        content["version"] = 1
        del content["weights"], content["own_settings"], content["counts"]

    edit_json(next(folder.glob("evaluations/*/scores.json")), as_format_1)


@pytest.mark.parametrize("change", [other_weights, another_test_set, an_earlier_format])
def test_a_test_score_that_is_not_known_to_be_the_runs_own_is_left_out(moved, change):
    assert "test" in summarise_run(moved, 2)["evaluation"]
    change(Path(moved))
    assert "test" not in summarise_run(moved, 2)["evaluation"]


def test_a_page_of_the_users_is_not_replaced_by_eval(moved):
    Path(moved, "report.html").write_text("mine")
    assert raydet.evaluate(moved, test=True)["bbox/AP"] > 0
    assert Path(moved, "report.html").read_text() == "mine"


def test_an_export_has_the_reports_facts_and_one_of_a_weights_file_has_what_it_can(tested, moved):
    def exported(source):
        export(source, "out", "torchscript", None, print)
        return json.loads(Path("out/model.json").read_text())

    whole = exported(moved)
    assert summarise_run(moved, 2).items() <= whole.items()
    assert whole["evaluation"]["test"]["scores"]["bbox/AP"]["low"] == tested["scores"]["bbox/AP/low"]
    alone = exported(shutil.move(Path(moved, "model_best.pth"), "alone.pth"))
    assert (alone["model"], alone["input_size"]) == (whole["model"], {"shorter_side": 96, "max_side": 544})
    assert alone["data"] == {"train": whole["data"]["train"]}
    assert alone["evaluation"]["val"]["scores"] == {"bbox/AP": {"value": tested["run"].best.value}}


@pytest.mark.parametrize("name", sorted(file.parent.name for file in RELEASED.glob("*/run.json")))
def test_a_released_run_begins_with_what_its_folder_knows(name):
    folder = shutil.copytree(RELEASED / name, str(Path("run").absolute()))
    write_report(folder)
    stored = json.loads(Path(folder, "run.json").read_text())
    assert f"{stored['identity']['INPUT.MIN_SIZE_TEST']} pixels" in part(folder, "model")
    assert "training {images} {boxes}".format(**stored["sampling"]) in part(folder, "data")
    assert f"{json.loads(Path(folder, 'result.json').read_text())['best']['value']:.2f}" in part(folder, "scores")


def test_a_test_score_that_leaves_out_a_class_says_so(tiny, tested, trained):
    labels = shutil.copy(tested["labels"], "test.json")
    images = str(tested["labels"].parent)
    settings = {"model.weights": trained.folder, "training.steps": 1, "data.test": [{"path": labels, "images": images}]}
    run = raydet.train(tiny(settings))
    edit_json(labels, lambda content: content["categories"][0].update(name="disc"))
    raydet.evaluate(run.folder, test=True)
    assert "leaves out classes that the model lacks: disc" in Path(run.folder, "report.html").read_text()
