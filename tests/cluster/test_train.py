"""Runs on real Ray workers."""

import json
from pathlib import Path

import pytest

import raydet
from raydet import InputError, TrainingError
from raydet.cluster.train import supervisor
from raydet.install.installed import code_checksums
from raydet.store.metrics import read_metrics
from raydet.store.result import RunResult
from raydet.utils.background import Background
from tests.support import wandb_files
from tests.support.hooks import watched
from tests.support.jobs import ALL_FIVE, ROOT, column, differing, hook, rows
from tests.support.ranks import train_on_ranks

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_run_whose_workers_are_killed_ends_as_an_unbroken_one(tiny, tmp_path):
    overrides = {
        **ALL_FIVE,
        "training": {"steps": 12, "batch_size": 6, "log_every": 1},
        "scaling.workers": 3,
        "checkpoint.every": 3,
    }
    whole = train_on_ranks(tiny({**overrides, "name": "whole"}), 3)
    kills = [
        hook("Signal", step=step, rank=rank, marker=str(tmp_path / f"killed{rank}")) for step, rank in ((5, 2), (11, 0))
    ]
    # One failure is allowed, and there are two: the checkpoints between them start the count again.
    result = raydet.train(tiny({**overrides, "hooks": kills, "wandb.mode": "offline", "scaling.max_failures": 1}))
    assert sorted(file.name for file in tmp_path.glob("killed*")) == ["killed0", "killed2"]
    assert differing(whole, result.folder) == []
    assert [row["step"] for row in rows(result.folder)] == list(range(1, 13))
    assert column(result.folder, "total_val_loss") == column(whole, "total_val_loss")
    assert len({run["run_id"] for run in wandb_files.runs(wandb_files.records(result.folder))}) == 1


def test_a_users_project_moves_in_unchanged_and_is_scored_alike_on_other_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    overrides = ["training.steps=30", "training.batch_size=4", "data.limit=8", "wandb.mode=disabled"]
    result = raydet.train(raydet.load_job(ROOT / "examples/area_head/job.yaml", overrides))
    assert result.hardware["workers"] == 2
    assert list(column(result.folder, "fill_bias")) == list(range(3, 31, 3))
    assert result.metrics["loss_fill"] > 0
    assert "Average Precision" in Path(result.folder, "log.txt").read_text()  # from the project's own COCOEvaluator
    assert raydet.evaluate(result.folder, ["scaling.workers=3"])["bbox/AP"] == result.best.value > 0
    assert raydet.load_model(result.folder)(tmp_path / "demo/images/studio_val_000.png")["instances"].has("pred_fill")


def test_an_error_that_would_repeat_is_not_retried_and_a_worker_uses_its_cpus(tiny, tmp_path):
    hooks = [hook("Watch", folder=str(tmp_path / "seen")), hook("Fail", step=2)]
    job = tiny({"hooks": hooks, "scaling": {"workers": 1, "cpus_per_worker": 3}})
    with pytest.raises(TrainingError, match=r"a mistake in a hook.*hooks\.py, line"):
        raydet.train(job)
    assert [(line["step"], line["threads"]) for line in watched("seen")] == [(1, 3), (2, 3)]
    assert RunResult.read(job.folder).status == "failed"


def test_a_worker_that_keeps_dying_ends_the_run(tiny):
    with pytest.raises(TrainingError, match="failed 2 times in a row: rank 0 died"):
        raydet.train(tiny({"hooks": [hook("Signal", step=1)], "scaling.workers": 1, "scaling.max_failures": 1}))


def test_more_workers_than_the_cluster_has_are_refused(tiny):
    with pytest.raises(InputError, match="there is room for 3"):
        raydet.train(tiny({"scaling.workers": 4}))


def test_an_elastic_run_starts_with_what_is_free_and_grows(tiny, tmp_path, cluster, monkeypatch):
    monkeypatch.setattr(supervisor, "_LEAST_SECONDS_BEFORE_GROWING", 0)
    taken = cluster.util.placement_group([{"CPU": 2}])
    cluster.get(taken.ready())
    hooks = [hook("Watch", folder=str(tmp_path / "seen")), hook("Dawdle")]
    job = tiny({"scaling.workers": [1, 2], "training.steps": 60, "checkpoint.every": 2, "hooks": hooks})
    running = Background(lambda: raydet.train(job))
    while not read_metrics(job.folder) and not running.wait(0.2):
        pass
    cluster.util.remove_placement_group(taken)
    assert running.result().hardware["workers"] == 2
    second = [json.loads(line)["step"] for line in Path("seen/1.jsonl").read_text().splitlines()]
    assert second[0] > 2
    assert sum(len(line["images"]) for line in watched("seen")) == 60 * 4  # no step was lost and done again


def test_a_worker_with_other_code_than_the_drivers_is_named(tiny, monkeypatch):
    monkeypatch.setitem(code_checksums(), "detectron2", "another")
    with pytest.raises(InputError, match=r"another detectron2 than the driver, in .* on the node"):
        raydet.train(tiny({"scaling.workers": 1}))
