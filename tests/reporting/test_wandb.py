import json
import socket
import threading
from pathlib import Path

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


def test_the_offline_files_hold_one_run_with_its_scalars_and_each_image_once(tiny):
    overrides = {
        "model.config": "raydet/mask_rcnn_r18",
        "wandb": {"mode": "offline", "project": "cells", "tags": ["a"], "images": 2, "log_model": True},
        "hooks": [hook("Pictures"), hook("Scores", by_step=[[3, 0.5]])],
        "evaluation.schedule.every": 5,
        "validation_loss.every": 4,
    }
    folder = train_on_ranks(tiny(overrides), 2)
    found = wandb_files.records(folder)
    (run,) = wandb_files.runs(found)
    assert (run["project"], run["tags"], run["display_name"]) == ("cells", ["a"], "run")
    assert run["config"]["update"]["training"]["lr"] == 0.002
    history = wandb_files.history(found)
    for name in ("total_loss", "total_val_loss", "segm/AP", "score"):
        assert [(row["step"], row[name]) for row in history if name in row] == list(column(folder, name).items())
    assert column(folder, "score") == {3: 0.5}

    def pictures(key):
        (row,) = (row for row in history if f"{key}.filenames" in row)
        colours = [Image.open(wandb_files.media(folder, name)).getpixel((0, 0)) for name in row[f"{key}.filenames"]]
        return row["step"], row[f"{key}.captions"], colours

    assert pictures("samples") == (3, ["blue.jpg", "image_1"], [(0, 0, 255), (255, 0, 0)])
    assert pictures("green") == (5, ["green"], [(0, 255, 0)])
    overlays = [row for row in history if "predictions.filenames" in row]
    assert [(row["step"], row["predictions.captions"]) for row in overlays] == [
        (step, ["studio_val_000.png", "studio_val_002.png"]) for step in (5, 8)
    ]
    assert (
        set(overlays[0]["predictions.all_boxes"][0])
        == set(overlays[0]["predictions.all_masks"][0])
        == {"predictions", "ground_truth"}
    )
    table = json.loads(wandb_files.media(folder, overlays[-1]["per_class.path"]).read_text())
    assert table["columns"] == ["set", "class", "boxes", "bbox/AP", "segm/AP"]
    assert "model" in [record["artifact"]["type"] for record in found if "artifact" in record]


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
