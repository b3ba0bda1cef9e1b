"""Folders as released formats wrote them. They must open in every later release, so never write them again."""

import shutil
from pathlib import Path

import pytest

import raydet
from raydet.store.result import RunResult
from raydet.store.sweep import SweepResult
from raydet.tracking.report import write_report
from tests.support.jobs import ROOT, rows

RELEASED = Path(__file__).parent / "released"


@pytest.mark.parametrize("folder", sorted(RELEASED.glob("run-*")), ids=lambda folder: folder.name)
def test_a_released_run_is_read_scored_and_resumed(folder, shapes, tmp_path):
    run = shutil.copytree(folder, tmp_path / "runs/run")
    (tmp_path / "data").symlink_to(shapes)
    stored = RunResult.read(str(run))
    assert (stored.status, stored.step) == ("finished", 4)
    assert "Confusion" in Path(write_report(str(run))).read_text()
    assert raydet.evaluate(run, {"python_path": [str(ROOT)]})["bbox/AP"] == stored.best.value
    resumed = raydet.train(raydet.load_job(run / "job.yaml", {"training.steps": 6, "python_path": [str(ROOT)]}))
    assert (resumed.evaluations, resumed.best) == (stored.evaluations + 1, stored.best)
    assert rows(run)[:-1] == rows(folder)


@pytest.mark.parametrize("folder", sorted(RELEASED.glob("sweep-*")), ids=lambda folder: folder.name)
def test_a_released_sweep_is_read_and_reported(folder, tmp_path):
    sweep = SweepResult.read(str(shutil.copytree(folder, tmp_path / "sweep")))
    assert sweep.rungs
    assert sweep.best.name in Path(write_report(sweep.folder)).read_text()
