"""Each seam's example runs from examples/ as it is, on two workers and through a kill."""

import runpy

import pytest

import raydet
from raydet.data.demo import draw_dataset
from raydet.store.checkpoints import Checkpoints
from tests.support.jobs import ROOT, differing, hook
from tests.support.ranks import train_on_ranks

EXAMPLES = ROOT / "examples"
SHORT = {
    "training.steps": 8,
    "training.batch_size": 5,  # which two workers split unevenly
    "training.log_every": 1,
    "model.overrides.MODEL.FPN.OUT_CHANNELS": 32,
    "checkpoint.every": 2,
    "wandb.mode": "disabled",
    "loggers": [],
    "scaling.gpus_per_worker": 0,
}


def csv_reader(folder):
    runpy.run_path(str(EXAMPLES / "csv_reader/draw_data.py"))["draw"](folder, 12)
    return {"data.train.0.path": str(folder / "boxes.csv")}


def curriculum(folder):
    draw_dataset(folder / "demo", {("studio", "train"): 12, ("studio", "val"): 2})
    return {"sampling.sampler.ramp_steps": 6}


def distil(folder):
    draw_dataset(folder / "demo", {("studio", "train"): 12, ("studio", "val"): 2})
    return {"training.step.decay": 0.5}


# Each function is named as its example is. It makes the data, and returns the overrides that go with it.
@pytest.mark.parametrize("example", [csv_reader, curriculum, distil])
def test_an_example_whose_worker_is_killed_ends_as_an_unbroken_run(example, tmp_path):
    overrides = SHORT | example(tmp_path / "datasets")

    def job(changes):
        return raydet.load_job(EXAMPLES / example.__name__ / "job.yaml", overrides | changes)

    unbroken = train_on_ranks(job({"name": "unbroken"}), 2)
    killed = job({"hooks": [hook("Signal", step=5, rank=1, marker=str(tmp_path / "killed"))]})
    with pytest.raises(RuntimeError, match=r"terminated abruptly|by peer"):  # whichever rank is heard of first
        train_on_ranks(killed, 2)
    assert Checkpoints(killed.folder).newest_step() > 0, "the run must resume, and not start again"
    assert differing(unbroken, train_on_ranks(killed, 2)) == []
