import json
import socket
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from detectron2.utils.events import EventStorage
from PIL import Image

import raydet
from raydet.engine.hooks import put_images
from raydet.job.schema import Wandb
from raydet.loggers import wandb_run
from tests.support import wandb_files
from tests.support.jobs import column, hook
from tests.support.ranks import train_on_ranks


@pytest.fixture(scope="module")
def logged(workspace):
    """What wandb's offline files hold after a Mask R-CNN has trained on two ranks."""
    overrides = {
        "model.config": "raydet/mask_rcnn_r18",
        "wandb": {"mode": "offline", "project": "cells", "tags": ["a"], "images": 2, "log_model": True},
        "hooks": [hook("Pictures"), hook("Scores", by_step=[[3, 0.5]])],
        "evaluation.schedule.every": 5,
        "validation_loss.every": 4,
    }
    with workspace() as tiny:
        folder = train_on_ranks(tiny(overrides), 2)
    records = wandb_files.records(folder)
    history = wandb_files.history(records)
    overlays = [row for row in history if "predictions.filenames" in row]
    return SimpleNamespace(folder=folder, records=records, history=history, overlays=overlays)


def test_two_ranks_log_one_run_with_the_jobs_names(logged):
    (run,) = wandb_files.runs(logged.records)
    assert (run["project"], run["tags"], run["display_name"]) == ("cells", ["a"], "run")


def test_the_runs_config_has_the_values_that_the_job_left_to_the_preset(logged):
    (run,) = wandb_files.runs(logged.records)
    assert run["config"]["update"]["training"]["lr"] == 0.002


@pytest.mark.parametrize(
    ("name", "steps"),
    [("total_loss", [2, 4, 5, 6, 8]), ("total_val_loss", [4, 8]), ("segm/AP", [5, 8]), ("score", [3])],
)
def test_each_scalar_is_logged_once_at_its_step(logged, name, steps):
    in_the_folder = column(logged.folder, name)
    found = [(row["step"], row[name]) for row in logged.history if name in row]
    assert found == [(step, in_the_folder[step]) for step in steps]


def test_a_hooks_scalar_keeps_its_value(logged):
    assert [row["score"] for row in logged.history if "score" in row] == [0.5]


@pytest.mark.parametrize(
    ("key", "step", "captions", "colours"),
    [("samples", 3, ["blue.jpg", "image_1"], [(0, 0, 255), (255, 0, 0)]), ("green", 5, ["green"], [(0, 255, 0)])],
    ids=["put_images", "detectron2's put_image"],
)
def test_a_hooks_images_are_logged_once_in_their_colours(logged, key, step, captions, colours):
    (row,) = (row for row in logged.history if f"{key}.filenames" in row)
    files = [wandb_files.media(logged.folder, name) for name in row[f"{key}.filenames"]]
    assert (row["step"], row[f"{key}.captions"]) == (step, captions)
    assert [Image.open(file).getpixel((0, 0)) for file in files] == colours


def test_each_evaluation_logs_the_same_images(logged):
    images = ["studio_val_000.png", "studio_val_002.png"]
    assert [(row["step"], row["predictions.captions"]) for row in logged.overlays] == [(5, images), (8, images)]


@pytest.mark.parametrize("kind", ["boxes", "masks"])
def test_an_overlay_has_the_predictions_and_the_labels(logged, kind):
    assert set(logged.overlays[0][f"predictions.all_{kind}"][0]) == {"predictions", "ground_truth"}


def test_the_table_of_classes_has_a_score_for_each_task(logged):
    table = json.loads(wandb_files.media(logged.folder, logged.overlays[-1]["per_class.path"]).read_text())
    assert table["columns"] == ["set", "class", "boxes", "bbox/AP", "segm/AP"]


def test_log_model_logs_an_artifact(logged):
    assert "model" in [record["artifact"]["type"] for record in logged.records if "artifact" in record]


def test_images_and_metadata_of_different_lengths_are_an_error():
    with EventStorage(), pytest.raises(ValueError, match="2 images and metadata for 1"):
        put_images("key", [np.zeros((2, 2, 3))] * 2, [{}])


@pytest.mark.parametrize(
    ("mode", "variable", "key", "chosen"),
    [
        ("auto", None, None, "offline"),
        ("auto", None, "k", "online"),
        ("auto", "disabled", "k", "disabled"),
        ("online", None, None, "offline"),
        ("offline", "online", "k", "offline"),
    ],
)
def test_wandb_goes_online_only_with_a_login(monkeypatch, mode, variable, key, chosen):
    monkeypatch.setenv("WANDB_MODE", variable) if variable else monkeypatch.delenv("WANDB_MODE", raising=False)
    assert wandb_run.choose_mode(Wandb(mode=mode), key) == chosen


def test_a_wandb_server_that_never_answers_holds_nothing_up_and_the_key_is_kept_secret(tiny, monkeypatch, capsys):
    key = "0123456789" * 4
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", key)
        monkeypatch.setattr(wandb_run, "START_SECONDS", 2)
        result = raydet.train(tiny({"wandb.mode": "auto"}))
    output = capsys.readouterr().out
    assert "so it logs offline" in output
    logged = wandb_files.history(wandb_files.records(result.folder))
    assert [row["step"] for row in logged if "total_loss" in row] == [2, 4, 6, 8]
    assert key not in output
    assert [
        file for file in Path(result.folder).rglob("*") if file.is_file() and key.encode() in file.read_bytes()
    ] == []


def test_a_finish_that_hangs_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.setattr("raydet.loggers.call_queue.FINISH_SECONDS", 0.1)
    run, said, release = (
        wandb_run.WandbRun(Wandb(mode="offline"), str(tmp_path), "run", None, {}),
        [],
        threading.Event(),
    )
    monkeypatch.setattr(run, "_open", lambda: release.wait() and None)
    run.say = said.append
    run.start()
    run.finish(failed=False)
    release.set()
    assert "has not finished" in said[0]
