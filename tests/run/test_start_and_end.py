"""Every way of starting a run makes the same checks, and a run that is called finished has all its files."""

import json
from pathlib import Path

import pytest

import raydet
from raydet.reporting import analysis
from raydet.run import end
from raydet.store.weights import read_weights
from tests.support.drawn import photos, write_set


@pytest.mark.parametrize("entry", ["train", "sweep", "train_loop", "trainable"])
def test_storage_that_would_vanish_with_a_ray_job_is_refused(toy, monkeypatch, entry):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    with pytest.raises(raydet.InputError, match="Ray deletes"):
        getattr(raydet, entry)(toy({"storage": "working_dir_files/_ray_pkg_1/runs"}))


def test_a_finished_run_that_lacks_its_report_gets_it_from_the_same_command(toy):
    report = Path(raydet.train(toy()).folder, "report.html")
    report.unlink()
    raydet.train(toy())
    assert report.exists()


def last_files(folder):
    analysed = json.loads(Path(folder, "analysis.json").read_text())
    thresholds = read_weights(f"{folder}/model_final.pth")[1]["thresholds"]
    result = raydet.RunResult.read(folder)
    return analysed, thresholds, result.status, result.evaluations, Path(folder, "report.html").exists()


@pytest.mark.parametrize(
    "ending",
    [
        {},
        {"validation_loss.every": 2, "evaluation.best.metric": "total_val_loss"},
        {"training.lr": 0.003, "training.steps": 10, "evaluation": {"schedule": {"every": 1}, "best": {"patience": 2}}},
    ],
    ids=["best by AP", "best by a loss", "patience"],
)
def test_a_kill_during_the_last_writes_loses_nothing(scoring, monkeypatch, ending):
    def killed(folder, sets):
        raise SystemExit

    whole = raydet.train(scoring(ending | {"name": "whole"}))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(analysis, "add_pictures", killed)
        patch.setattr(end, "record_failure", lambda folder, error: None)  # as after a kill, nothing more is written
        raydet.train(scoring(ending))
    assert read_weights(f"{whole.folder}/model_final.pth")[1]["thresholds"]
    assert last_files(raydet.train(scoring(ending)).folder) == last_files(whole.folder)


@pytest.fixture
def with_a_damaged_image(toy):
    """Makes jobs on two sets, of which the first has a damaged 11.png."""
    names = ["1.png", "11.png", *(f"{number}.png" for number in range(20, 30))]
    sets = [
        write_set(folder, dict(zip(names, photos(range(start, start + len(names))).values(), strict=True)))
        for folder, start in (("one", 0), ("other", 50))
    ]
    (damaged,) = Path("one").rglob("11.png")
    damaged.write_bytes(damaged.read_bytes()[:200])
    keys = {"data": {"train": sets, "on_bad_image": "skip"}, "training.batch_size": 8}
    return lambda steps: toy(keys | {"training.steps": steps})


def repaint(folder, name):
    (file,) = Path(folder).rglob(name)
    write_set("spare", {name: photos([99]).popitem()[1]})
    next(Path("spare").rglob(name)).replace(file)


@pytest.mark.parametrize(("folder", "name"), [("one", "1.png"), ("other", "11.png")])
def test_changed_pixels_are_refused_in_an_image_that_is_named_like_a_skipped_one(with_a_damaged_image, folder, name):
    assert raydet.train(with_a_damaged_image(4)).skipped_images
    repaint(folder, name)
    with pytest.raises(raydet.InputError, match=f"the pixels of {name} have changed"):
        raydet.train(with_a_damaged_image(5))


def test_a_skipped_image_may_be_replaced(with_a_damaged_image):
    assert raydet.train(with_a_damaged_image(4)).skipped_images
    repaint("one", "11.png")
    assert raydet.train(with_a_damaged_image(5)).step == 5
