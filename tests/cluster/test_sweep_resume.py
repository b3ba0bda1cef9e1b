"""Sweeps whose command ends early, each with a local Ray of its own."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from raydet.job import jobfile
from raydet.store.history import read_history
from raydet.store.sweep import SweepResult
from tests.store.test_first_release import first_release
from tests.support.jobs import column, shared

SWEEP = [sys.executable, "-m", "raydet", "sweep", "sweep.yaml"]


def kill_when(is_time, **settings):
    process = psutil.Popen(SWEEP, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **settings)
    while not is_time():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.1)
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def test_a_pbt_trial_takes_over_from_another_and_the_sweep_resumes_after_sigkill(tiny):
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
    kill_when(lambda: list(Path("runs").glob("*/*/history.json")))
    (file,) = Path("runs").glob("*/*/history.json")
    first = read_history(str(file.parent))[0]
    assert first["before"]["training.lr"] == 1e-7

    subprocess.run(SWEEP, check=True)
    result = SweepResult.read("runs/run-sweep")
    assert [(trial.status, trial.step) for trial in result.trials] == [("finished", 50)] * 2
    takeovers = read_history(str(file.parent))
    assert takeovers[0] == first
    assert column(file.parent, "lr")[50] == pytest.approx(takeovers[-1]["values"]["training.lr"])
    # With its own weights and its own rate of 1e-7, the loss would have stayed where it began.
    began = next(rung.score for rung in result.rungs if rung.trial == file.parent.name)
    assert column(file.parent, "total_val_loss")[50] < began - 0.05


def test_a_killed_sweep_of_the_first_release_resumes_and_refuses_other_data(tiny, shapes):
    Path("train.json").write_text((shapes / "studio_train.json").read_text())
    sweep = {
        "space": {"model.overrides.SOLVER.WEIGHT_DECAY": [0.01, 0.02]},
        "rungs": [10],
        "concurrency": 1,
        "reduction_factor": 1.01,
    }
    job = tiny({"data.train": [{"path": "train.json", "images": str(shapes)}], "sweep": sweep, "scaling.workers": 1})
    tree = job.model_dump(mode="json", exclude_unset=True, exclude_defaults=True)
    Path("sweep.yaml").write_text(
        json.dumps(tree | {"name": "run", "training": {"steps": 40, "batch_size": 4}, "checkpoint": {"every": 4}})
    )
    is_in_the_second = lambda: list(Path("runs").glob("*/trial-001/checkpoints/*/manifest.json"))  # noqa: E731
    kill_when(is_in_the_second, env=os.environ | {"PYTHONPATH": first_release()})
    assert json.loads(Path("runs/run-sweep/sweep.json").read_text())["version"] == 1
    written = Path("runs/run-sweep/trial-000/result.json").stat().st_mtime_ns

    content = json.loads(original := Path("train.json").read_text())
    Path("train.json").write_text(json.dumps(content | {"annotations": content["annotations"][1:]}))
    refused = subprocess.run(SWEEP, capture_output=True, text=True)
    assert (refused.returncode, "the training data was" in refused.stderr) == (2, True)
    Path("train.json").write_text(original)
    subprocess.run(SWEEP, check=True)
    assert [trial.is_over for trial in SweepResult.read("runs/run-sweep").trials] == [True, True]
    assert Path("runs/run-sweep/trial-000/result.json").stat().st_mtime_ns == written
