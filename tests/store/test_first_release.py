"""Runs that the first release's own code began. It is taken from git history."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import raydet
from raydet.store.run import RunRecord
from tests.support.jobs import ROOT, TINY_MODEL, column, edit_json, weights

FIRST_RELEASE = "d4d115c"
BEGIN = """
import os, signal, raydet
from detectron2.engine import HookBase

class Interrupt(HookBase):
    def after_step(self):
        if self.trainer.iter == 2:
            os.kill(os.getpid(), signal.SIGINT)

raydet.train(raydet.load_job("job.yaml", {"name": "whole"}))
try:
    raydet.train(raydet.load_job("job.yaml", {"hooks": ["__main__:Interrupt"]}))
except KeyboardInterrupt:
    pass
"""


def first_release():
    """Unpacks its package, and returns the folder to put on PYTHONPATH."""
    archive = subprocess.run(["git", "archive", FIRST_RELEASE, "raydet"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout does not have the first release in its history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall("first", filter="data")
    return str(Path("first").absolute())


def test_an_interrupted_run_keeps_the_defaults_and_the_reading_that_it_began_with(shapes, tmp_path, capsys):
    shutil.copytree(shapes, "data")
    for file in Path("data/images").glob("studio_train_00[0-3].png"):  # 14 bits
        Image.fromarray(np.asarray(Image.open(file).convert("L"), np.uint16) * 64).save(file)

    def spoil(content):
        first, second, third, *_ = content["annotations"]
        content["categories"][1]["name"] = "Circle"
        first["ignore"], second["attributes"] = 1, {"rotation": 45}
        content["annotations"] += [third, third | {"bbox": [50, 50, -20, -20]}]

    edit_json("data/studio_train.json", spoil)
    settings = {"SEED": 9, "SOLVER.WARMUP_ITERS": 1, "TEST.PRECISE_BN": {"ENABLED": True, "NUM_ITER": 2}}
    settings |= {"MODEL.FPN.IN_FEATURES": ["res3", "res4", "res5"], "MODEL.RESNETS.NORM": "BN"}
    job = {
        "model": {
            "config": "COCO-Detection/retinanet_R_50_FPN_1x",
            "weights": "none",
            "overrides": TINY_MODEL | settings,
        },
        "training": {"steps": 8, "batch_size": 4, "lr": 0.001},
        "data": {"train": [{"path": "data/studio_train.json"}], "val": [{"path": "data/studio_val.json"}]},
        "validation_loss": {"every": 4},
        "wandb": {"mode": "disabled"},
        "scaling": {"workers": 0, "cpus_per_worker": 1, "gpus_per_worker": 0},
    }
    Path("job.yaml").write_text(json.dumps(job))
    subprocess.run([sys.executable, "-c", BEGIN], env=os.environ | {"PYTHONPATH": first_release()}, check=True)
    assert json.loads(Path("runs/job/run.json").read_text())["version"] == 1

    resumed = raydet.train(raydet.load_job("job.yaml"))
    said = capsys.readouterr().out
    assert "Resuming from step 4" in said and "A new run could differ" in said
    torch.testing.assert_close(weights(resumed.folder), weights("runs/whole"))
    assert column(resumed.folder, "total_val_loss") == pytest.approx(column("runs/whole", "total_val_loss"))
    anew = raydet.train(raydet.load_job("job.yaml", ["name=anew"]))
    assert (RunRecord.read(anew.folder).identity["seed"], len(anew.classes)) == (9, len(resumed.classes) + 1)
