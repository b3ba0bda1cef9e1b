"""Sweeps whose command has ended early."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import raydet
from raydet.job import jobfile
from raydet.store.history import read_history
from raydet.store.result import RunResult
from raydet.store.sweep import SweepResult
from tests.cluster.test_sweep import leftovers
from tests.support.jobs import ROOT, column, edit_json, shared, weights

SWEEP = [sys.executable, "-m", "raydet", "sweep", "sweep.yaml"]


def kill_when(is_time, cluster):
    """Ray then ends the command's trials and workers."""
    environment = os.environ | {"RAY_ADDRESS": cluster.get_runtime_context().gcs_address}
    with subprocess.Popen(SWEEP, env=environment) as process:
        while not is_time():
            assert process.poll() is None
            time.sleep(0.1)
        process.kill()
    assert leftovers(cluster) == []


def test_a_pbt_trial_takes_over_from_another_and_the_sweep_resumes_after_sigkill(cluster, tiny):
    sets = {role: [{"path": str(shared("bccd")), "split": role}] for role in ("train", "val")}
    sweep = {"space": {"training.lr": [1e-7, 0.004], "sampling.repeat_threshold": [0.9]}, "scheduler": "pbt"}
    sweep |= {"rungs": [10, 20, 30, 40], "concurrency": 1}
    job = {"data": sets | {"limit": 16}, "sweep": sweep, "scaling.workers": 1, "training.steps": 50}
    job |= {
        "validation_loss.every": 10,
        "evaluation.best.metric": "total_val_loss",
        "model.overrides.SOLVER.LR_SCHEDULER_NAME": "WarmupMultiStepLR",
    }
    Path("sweep.yaml").write_text(jobfile.dump_job(tiny(job)))
    kill_when(lambda: list(Path("runs").glob("*/*/history.json")), cluster)
    (file,) = Path("runs").glob("*/*/history.json")
    first = read_history(str(file.parent))[0]
    assert first["before"]["training.lr"] == 1e-7

    raydet.sweep(raydet.load_job("sweep.yaml"))
    result = SweepResult.read("runs/run-sweep")
    assert [(trial.status, trial.step) for trial in result.trials] == [("finished", 50)] * 2
    takeovers = read_history(str(file.parent))
    assert takeovers[0] == first
    assert all(entry["step"] == entry["reached"] for entry in takeovers)  # trials are compared at one rung
    assert column(file.parent, "lr")[50] == pytest.approx(takeovers[-1]["values"]["training.lr"])
    # This bias starts at 0. With its own weights and its own rate of 1e-7, 50 steps would leave it below 1e-4.
    assert weights(file.parent)["head.bbox_pred.bias"].abs().max() > 1e-3


@pytest.mark.parametrize(
    "release", ["d4d115c", *(pytest.param(later, marks=pytest.mark.slow) for later in ("c51e132", "9f40423"))]
)
def test_a_released_sweep_gets_another_trial_and_refuses_other_data(cluster, shapes, release):
    shutil.copytree(ROOT / f"tests/store/released/unfinished-sweep-{release}", "runs/run-sweep")
    shutil.copytree(shapes, "data")
    job = {
        "name": "run",
        "imports": ["tests.support.toy"],
        "python_path": [str(ROOT)],
        "model": {"config": "raydet/retinanet_r18", "weights": "none", "overrides": {"MODEL.META_ARCHITECTURE": "Toy"}},
        "training": {"steps": 4, "batch_size": 2},
        "data": {"train": [{"path": "data/studio_train.json"}], "val": [{"path": "data/studio_val.json"}]},
        "validation_loss": {"every": 2},
        "evaluation": {"best": {"metric": "total_val_loss"}},
        "wandb": {"mode": "disabled"},
        "scaling": {"workers": 1},
        "sweep": {"space": {"training.lr": [0.01, 0.1]}, "scheduler": "none"},
    }
    Path("sweep.yaml").write_text(json.dumps(job))
    (stored,) = SweepResult.read("runs/run-sweep").trials
    edit_json("data/studio_train.json", lambda content: content["annotations"].pop())
    with pytest.raises(raydet.InputError, match="the training data was"):
        raydet.sweep(raydet.load_job("sweep.yaml"))
    shutil.copy(shapes / "studio_train.json", "data")
    raydet.sweep(raydet.load_job("sweep.yaml"))
    first, second = SweepResult.read("runs/run-sweep").trials
    assert (first.score, second.values) == (stored.score, {"training.lr": 0.1})
    assert 0 < second.score < first.score
    assert RunResult.read("runs/run-sweep/trial-001").classes == RunResult.read("runs/run-sweep/trial-000").classes
